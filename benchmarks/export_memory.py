"""The memory and time that `align export` takes on a random model of several GB, beside its largest shard.

python -m benchmarks.export_memory [--layers 16] [--experts 0] [--quantize none]

It needs disk for two copies of the model, in the temporary folder, and runs on Linux.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

import pipeline
import pipeline.commands.export  # so that it is among the imports that are measured
from pipeline.engine.files.source import locate
from pipeline.engine.libraries import bitsandbytes
from pipeline.outputs.output import FORMAT, MANIFEST, PROMPTS

GB = 1e9
# Llama 3.2 3B's layers, and Qwen3-30B-A3B's.
DENSE = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_key_value_heads": 8}
MIXTURE = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4}


def write_model(folder: Path, options: argparse.Namespace) -> None:
    """A base in bf16, and an adapter on all its layers and on two token rows."""
    bitsandbytes()  # which would fetch a kernel if PEFT imported it
    sizes = {"num_hidden_layers": options.layers, "vocab_size": 32_000, "tie_word_embeddings": True}
    if options.experts:
        config = transformers.Qwen3MoeConfig(num_experts=options.experts, **MIXTURE, **sizes)
    else:
        config = transformers.LlamaConfig(**DENSE, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = (0.02 * torch.randn(10_000_019)).bfloat16()  # drawing every weight anew would take minutes
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise) // 2):
            start = int(torch.randint(len(noise) // 2, ()))
            part.copy_(noise[start : start + len(part)] + (weight.ndim == 1))
    model.save_pretrained(folder / "base", max_shard_size=options.shard)
    backend = Tokenizer(models.BPE({byte: at for at, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if options.experts else None
    layers = [f"{name}_proj" for name in ("q", "k", "v", "o", *(() if stacks else ("gate", "up", "down")))]
    lora = LoraConfig(r=4, target_modules=layers, target_parameters=stacks, trainable_token_indices=[1, 2])
    adapted = get_peft_model(model, lora)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)


def as_quantised_run(folder: Path, bits: str) -> None:
    """The least of a manifest that says so."""
    base = vars(locate(str(folder)).base) | {"quantize": bits}
    manifest = {"format": FORMAT, "stage": "sft", "identity": {}, "base": base}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    (folder / PROMPTS).touch()


def resident(field: str) -> int:
    """In bytes, with the pages of mapped files."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path) -> dict[str, Any]:
    before, start = resident("VmRSS"), time.process_time()
    results = pipeline.export(model=folder / "adapter", out=folder / "export", device="cpu").results
    seconds = time.process_time() - start
    return results | {"imports_gb": before / GB, "peak_gb": resident("VmHWM") / GB, "cpu_seconds": seconds}


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--experts", type=int, default=0)
    parser.add_argument("--shard", default="1GB")
    parser.add_argument("--quantize", default="none", choices=["none", "4bit", "8bit"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(write_model, folder := Path(scratch), options)
        if options.quantize != "none":
            as_quantised_run(folder / "adapter", options.quantize)
        shards = [path.stat().st_size / GB for path in (folder / "base").glob("*.safetensors")]
        print(json.dumps({"model_gb": sum(shards), "largest_shard_gb": max(shards)} | in_new_process(measure, folder)))


if __name__ == "__main__":
    main()
