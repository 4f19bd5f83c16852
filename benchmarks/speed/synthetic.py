"""Work that needs no network and no data: a random 1B Llama, and generated rows with the real sets' lengths."""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.speed.workloads import Json, Workload
from pipeline.tokenization.templates import CHATML, CHATML_MARKERS

LLAMA_1B = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# In SmolLM2's tokens: the median, the deviation of the logarithm, and the maximum, of prompts and then of responses.
HH = (12, 0.54, 55), (37, 0.97, 450)
QA_FEEDBACK = (696, 0.41, 1092), (97, 0.47, 288)
WORDS = 200  # that the rows are made of


def save_model(folder: Path, device: str, size: Json = LLAMA_1B) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    special = ["<|endoftext|>", *CHATML_MARKERS]
    words = [*special, "unknown", *(f"w{index}" for index in range(size["vocab_size"] - 4))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "unknown"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    names = {"pad_token": special[0], "eos_token": special[2], "chat_template": CHATML}
    PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    config = LlamaConfig(**size, tie_word_embeddings=True, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def groups(count: int, responses: int, lengths: tuple[tuple[int, float, int], ...]) -> list[Json]:
    rng = random.Random(0)

    def text(median: int, spread: float, most: int) -> str:
        length = min(most, max(3, round(median * rng.lognormvariate(0, spread))))
        return " ".join(f"w{rng.randrange(WORDS)}" for _ in range(length))

    prompt, response = lengths
    return [{"prompt": text(*prompt), "responses": [text(*response) for _ in range(responses)]} for _ in range(count)]


def generated(model: Path, device: str) -> dict[str, Workload]:
    """Sized for one large GPU."""
    pairs, ranked, work = groups(1024, 2, HH), groups(32, 4, QA_FEEDBACK), partial(Workload, str(model), device)
    return {
        "sft": work("SFT, 1,024 replies", "sft", pairs, 64, (32, 64)),
        "reward": work("Reward model, 512 pairs", "reward", pairs[:512], 32, (8, 16)),
        "dpo": work("DPO, 512 pairs", "dpo", pairs[:512], 32, (8, 16)),
        "reward-rankings": work("Reward model, 32 rankings of 4", "reward", ranked, 8, (8,)),
        "dpo-rankings": work("DPO, 32 rankings of 4", "dpo", ranked, 8, (8,)),
        "ppo": work("PPO, 32 prompts with 4 samples", "ppo", pairs[:32], 32, (64,)),
        "sampling": work("Sampling, 64 prompts with 4 samples", "sample", pairs[:64], 64, (64,)),
    }


def shortened(work: Workload) -> Workload:
    """Enough of it to see that both sides run."""
    title = f"{work.title} (cut to 4 prompts)"
    return replace(work, title=title, groups=work.groups[:4], batch=4, peer_batches=(2,), new_tokens=8)
