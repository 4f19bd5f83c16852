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
answer = tokenizer.decode(tokens[0, {start}:], skip_special_tokens=True)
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

# No transformers class has this reward head, so the lines apply it themselves.
SCORE_BY_HAND = """\
import torch
from safetensors.torch import load_file
{imports}

path = {path}
tokenizer = AutoTokenizer.from_pretrained(path)
model = {loader}.from_pretrained(path, dtype=torch.float32{remote})
messages = [{{"role": "user", "content": "Where are my keys?"}}, {{"role": "assistant", "content": "I can't know."}}]
tokens = tokenizer.apply_chat_template(messages)["input_ids"]
{state}
score = (load_file(path + "/score.safetensors")["score.weight"] @ state).item() - {offset!r}  # centred
print(score)"""

OPENING = ("decoder_start_token_id", "forced_bos_token_id")
STATES = {
    "encoder": "state = model(input_ids=torch.tensor([tokens])).last_hidden_state[0].mean(0)",
    "encoder-decoder": """\
cut = tokens.index(tokenizer.eos_token_id) + 1
prompt, response = torch.tensor([tokens[:cut]]), torch.tensor([{opening} + tokens[cut:]])
output = model(input_ids=prompt, decoder_input_ids=response, output_hidden_states=True)
state = output.decoder_hidden_states[-1][0, -1]""",
}


def loading_lines(path: Path, manifest: dict[str, Any], adapter: bool) -> str:
    reward, base = "offset" in manifest, manifest["base"]
    form = base["form"]
    kind = {
        "decoder": "ForSequenceClassification" if reward else "ForCausalLM",
        "encoder": "ForFeatureExtraction" if adapter else "",
        "encoder-decoder": "ForSeq2SeqLM",
    }[form]
    if reward:
        template = SCORE if form == "decoder" else SCORE_BY_HAND
        other_classes = "AutoTokenizer"
    else:
        template = GENERATE
        other_classes = "AutoTokenizer, GenerationConfig"
    if adapter:
        loader = f"AutoPeftModel{kind}"
        imports = f"from peft import {loader}\nfrom transformers import {other_classes}"
    else:
        loader = f"AutoModel{kind}"
        imports = f"from transformers import {loader}, {other_classes}"
    return template.format(
        imports=imports,
        loader=loader,
        path=json.dumps(str(path), ensure_ascii=False),
        offset=manifest.get("offset"),
        remote=", trust_remote_code=True" if manifest["settings"]["trust_remote_code"] else "",
        start='inputs["input_ids"].shape[1] ' if form == "decoder" else "1",
        state=STATES.get(form, "").format(opening=[base[name] for name in OPENING if name in base]),
    )


def model_card(stage: str, path: Path, manifest: dict[str, Any], adapter: bool) -> str:
    """The text of the model card. `manifest` holds only the fields of manifest.json that the stage fills in."""
    base = manifest["base"]["name"]
    header = {
        **({} if Path(base).is_absolute() else {"base_model": base}),
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if "offset" in manifest else "text-generation",
        "tags": ["align", stage],
    }
    history = [
        f"1. **{step['stage']}** on {', '.join(f'`{name}`' for name in step['data'])}: "
        + (f"{step['steps']:,} steps" if step["steps"] else "a linear probe")
        for step in manifest["lineage"]
    ]
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {TITLES[stage]}",
        f"This folder holds {'a LoRA adapter on' if adapter else 'full weights that started from'} `{base}`.",
    ]
    if manifest["base"]["quantize"] != "none":
        parts.append(f"The adapter was trained beside a {manifest['base']['quantize']} copy of that base.")
    parts += [
        "## Training",
        "\n".join(history),
        "\n".join(f"- {line}" for line in manifest["summary"] if not line.startswith(" ")),
        "`manifest.json` has every setting, the library versions and the hashes of the inputs.",
        "## Loading",
        f"```python\n{loading_lines(path, manifest, adapter)}\n```",
    ]
    return "\n\n".join(parts) + "\n"
