"""TRL's side, tuned for a CPU: fp32, no checkpointing, no padding to multiples, and padding-free SFT."""

import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.speed import workloads
from benchmarks.speed.workloads import MODEL, NEW_TOKENS, SAMPLES, Json, Workload
from pipeline.data.group import user

TUNED = {
    **dict.fromkeys(["bf16", "gradient_checkpointing"], False),
    **dict.fromkeys(["use_cpu", "disable_tqdm"], True),
    "learning_rate": workloads.RATE,
    "report_to": "none",
    "save_strategy": "no",
}


def lora(task: str) -> LoraConfig:
    return LoraConfig(task_type=task, r=workloads.RANK, lora_alpha=workloads.ALPHA, target_modules="all-linear")


def policy() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def supervised(work: Workload, size: int, folder: Path) -> Any:
    kind = {"sft": "SFT", "reward": "Reward", "dpo": "DPO"}[work.stage]
    rows = work.demonstrations if kind == "SFT" else work.pairs
    config = getattr(trl, f"{kind}Config")(
        str(folder),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=work.batch * len(rows) // len(work.groups) // size,
        num_train_epochs=1,
        max_length=None,
        pad_to_multiple_of=1,
        **({"padding_free": True} if kind == "SFT" else {}),
        **TUNED,
    )
    scores = kind == "Reward"
    return getattr(trl, f"{kind}Trainer")(
        model=AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype=torch.float32)
        if scores
        else policy(),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        peft_config=lora("SEQ_CLS" if scores else "CAUSAL_LM"),
    )


def prompt_tokens(work: Workload, tokenizer: Any) -> list[list[int]]:
    prompts = [[user(group["prompt"])] for group in work.groups]
    return list(tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"])


def ppo(work: Workload, size: int, folder: Path, reward: Path) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = "<|endoftext|>"  # TRL's PPO masks by token id, so the stop token cannot pad
    options = {"num_labels": 1, "dtype": torch.float32}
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
        response_length=NEW_TOKENS,
        temperature=1,
        stop_token="eos",
        num_sample_generations=0,
        **TUNED,
    )
    rows = Dataset.from_dict({"input_ids": prompt_tokens(work, tokenizer) * SAMPLES})
    models = policy(), None, scorer, rows, critic.get_base_model()
    return PPOTrainer(config, tokenizer, *models, eval_dataset=rows, peft_config=lora("CAUSAL_LM"))


def sampling(work: Workload, size: int) -> Json:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL, padding_side="left"), policy()
    prompts, tokens = sorted(prompt_tokens(work, tokenizer), key=len), 0
    torch.manual_seed(0)
    started = time.perf_counter()
    for start in range(0, len(prompts), size):
        inputs = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt")
        drawn = model.generate(
            **inputs, do_sample=True, top_k=0, num_return_sequences=SAMPLES, max_new_tokens=NEW_TOKENS
        )
        lengths = (drawn[:, inputs["input_ids"].shape[1] :] != tokenizer.eos_token_id).sum(1) + 1
        tokens += int(lengths.clamp(max=NEW_TOKENS).sum())
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


def run(work: Workload, size: int, folder: Path, reward: Path) -> Json:
    if work.stage == "sample":
        return sampling(work, size)
    trainer = ppo(work, size, folder, reward) if work.stage == "ppo" else supervised(work, size, folder)
    started = time.perf_counter()
    trainer.train()
    return {"seconds": time.perf_counter() - started, "version": trl.__version__}
