"""The model card, with loading lines that need none of our code."""

import json
from pathlib import Path
from typing import Any

import yaml

TITLES = {
    "sft": "An instruction-tuned model",
    "reward": "A reward model",
    "dpo": "A model aligned with DPO",
    "ppo": "A model aligned with PPO",
    "export": "An exported model",
}

GENERATE = """\
import torch
{imports}

path = {path}
tokenizer = AutoTokenizer.from_pretrained(path)
model = {loader}.from_pretrained(path, dtype=torch.float32{remote})
messages = [{{"role": "user", "content": "Where are my keys?"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(path), max_new_tokens=32)
answer = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
print(answer)"""

SCORE = """\
import torch
{imports}

path = {path}
tokenizer = AutoTokenizer.from_pretrained(path)
model = {loader}.from_pretrained(
    path, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32{remote}
)
messages = [{{"role": "user", "content": "Where are my keys?"}}, {{"role": "assistant", "content": "I can't know."}}]
inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
score = model(**inputs).logits.item() - {offset!r}  # the offset centres the scores
print(score)"""


def loading_lines(path: Path, manifest: dict[str, Any], adapter: bool) -> str:
    reward = "offset" in manifest
    loader = f"Auto{'Peft' if adapter else ''}ModelFor{'SequenceClassification' if reward else 'CausalLM'}"
    names = [*[loader] * (not adapter), "AutoTokenizer", *["GenerationConfig"] * (not reward)]
    imports = f"from peft import {loader}\n" * adapter + f"from transformers import {', '.join(names)}"
    return (SCORE if reward else GENERATE).format(
        imports=imports,
        loader=loader,
        path=json.dumps(str(path), ensure_ascii=False),
        offset=manifest.get("offset"),
        remote=", trust_remote_code=True" * manifest["settings"]["trust_remote_code"],
    )


def model_card(stage: str, path: Path, manifest: dict[str, Any], adapter: bool) -> str:
    """`manifest` is the part that the stage fills in."""
    base = manifest["base"]["name"]
    header = {
        **({} if Path(base).is_absolute() else {"base_model": base}),
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if "offset" in manifest else "text-generation",
        "tags": ["align", stage],
    }
    history = [
        f"1. **{step['stage']}** on {', '.join(f'`{name}`' for name in step['data'])}: {step['steps']:,} steps"
        for step in manifest["lineage"]
    ]
    quantized = manifest["base"]["quantize"] != "none"
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {TITLES[stage]}",
        f"This folder holds {'a LoRA adapter on' if adapter else 'full weights that started from'} `{base}`.",
        *[f"The adapter was trained beside a {manifest['base']['quantize']} copy of that base."] * quantized,
        "## Training",
        "\n".join(history),
        "\n".join(f"- {line}" for line in manifest["summary"] if not line.startswith(" ")),
        "`manifest.json` has every setting, the library versions and the hashes of the inputs.",
        "## Loading",
        f"```python\n{loading_lines(path, manifest, adapter)}\n```",
    ]
    return "\n\n".join(parts) + "\n"
