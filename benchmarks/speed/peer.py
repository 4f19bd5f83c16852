"""TRL's side, tuned: our precision, no checkpointing, no padding to multiples, and padding-free SFT."""

from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.speed import workloads
from benchmarks.speed.measuring import clock
from benchmarks.speed.workloads import SAMPLES, Json, Workload
from pipeline.data.group import user


def tuned(work: Workload) -> Json:
    place = {"use_cpu": work.device == "cpu", "bf16": work.device != "cpu", "gradient_checkpointing": False}
    return place | {"learning_rate": workloads.RATE, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def dtype(work: Workload) -> torch.dtype:
    return torch.float32 if work.device == "cpu" else torch.bfloat16


def lora(task: str) -> LoraConfig:
    return LoraConfig(task_type=task, r=workloads.RANK, lora_alpha=workloads.ALPHA, target_modules="all-linear")


def policy(work: Workload) -> Any:
    return AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype(work)).to(work.device)


def supervised(work: Workload, size: int, folder: Path) -> Any:
    kind = {"sft": "SFT", "reward": "Reward", "dpo": "DPO"}[work.stage]
    rows = work.demonstrations if kind == "SFT" else work.pairs
    config = getattr(trl, f"{kind}Config")(
        str(folder),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=work.batch * len(rows) // len(work.groups) // size,
        num_train_epochs=1,
        max_length=None,
        pad_to_multiple_of=1 if work.device == "cpu" else 8,
        **({"padding_free": work.device == "cpu" or size <= 32} if kind == "SFT" else {}),  # its mask is dense
        **tuned(work),
    )
    scores = kind == "Reward"
    return getattr(trl, f"{kind}Trainer")(
        model=AutoModelForSequenceClassification.from_pretrained(work.model, num_labels=1, dtype=dtype(work))
        if scores
        else policy(work),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(work.model),
        peft_config=lora("SEQ_CLS" if scores else "CAUSAL_LM"),
    )


def prompt_tokens(work: Workload, tokenizer: Any) -> list[list[int]]:
    prompts = [[user(group["prompt"])] for group in work.groups]
    return list(tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"])


def ppo(work: Workload, size: int, folder: Path, reward: Path) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    tokenizer.pad_token = "<|endoftext|>"  # TRL's PPO masks by token id, so the stop token cannot pad
    options = {"num_labels": 1, "dtype": dtype(work)}
    scorer = AutoPeftModelForSequenceClassification.from_pretrained(reward, **options).merge_and_unload()
    critic = AutoPeftModelForSequenceClassification.from_pretrained(reward, is_trainable=True, **options)
    episodes = len(work.groups) * SAMPLES
    config = PPOConfig(
        str(folder),
        total_episodes=episodes,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=episodes // size,
        num_mini_batches=workloads.MINIBATCHES,
        num_ppo_epochs=workloads.PPO_EPOCHS,
        response_length=work.new_tokens,
        temperature=1,
        stop_token="eos",
        num_sample_generations=0,
        **tuned(work),
    )
    rows = Dataset.from_dict({"input_ids": prompt_tokens(work, tokenizer) * SAMPLES})
    models = policy(work), None, scorer, rows, critic.get_base_model()
    return PPOTrainer(config, tokenizer, *models, eval_dataset=rows, peft_config=lora("CAUSAL_LM"))


def sampling(work: Workload, size: int) -> Json:
    tokenizer, model = AutoTokenizer.from_pretrained(work.model, padding_side="left"), policy(work)
    prompts, tokens = sorted(prompt_tokens(work, tokenizer), key=len), 0
    torch.manual_seed(0)
    started = clock()
    for start in range(0, len(prompts), size):
        inputs = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt").to(work.device)
        drawn = model.generate(
            **inputs, do_sample=True, top_k=0, num_return_sequences=SAMPLES, max_new_tokens=work.new_tokens
        )
        lengths = (drawn[:, inputs["input_ids"].shape[1] :] != tokenizer.eos_token_id).sum(1) + 1
        tokens += int(lengths.clamp(max=work.new_tokens).sum())
    return {"seconds": clock() - started, "tokens": tokens}


def run(work: Workload, size: int, folder: Path, reward: Path) -> Json:
    if work.stage == "sample":
        return sampling(work, size)
    trainer = ppo(work, size, folder, reward) if work.stage == "ppo" else supervised(work, size, folder)
    sizes = [0]
    if work.stage != "ppo":
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel()))
    started = clock()
    trainer.train()
    return {"seconds": clock() - started, "largest_pass": max(sizes), "version": trl.__version__}
