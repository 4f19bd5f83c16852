"""The model card, with loading lines that need none of our code."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pipeline.methods import METHODS
from pipeline.outputs.failure import training_done
from pipeline.outputs.judge_figure import agreement_text
from pipeline.outputs.public import whose_step

GENERATE = """\
import torch
{imports}

path = {path}
tokenizer = AutoTokenizer.from_pretrained(path)
{loading}
messages = [{{"role": "user", "content": "Where are my keys?"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
tokens = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(path), max_new_tokens=32)
answer = tokenizer.decode(tokens[0, {start}:], skip_special_tokens=True)
print(answer)"""

SCORE = """\
import torch
{imports}

path = {path}
tokenizer = AutoTokenizer.from_pretrained(path)
{loading}
model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
messages = [{{"role": "user", "content": "Where are my keys?"}}, {{"role": "assistant", "content": "I can't know."}}]
inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")
score = model(**inputs).logits.item() - {offset!r}  # the offset centres the scores
print(score)"""

# No transformers class has this reward head, so the lines apply it themselves.
SCORE_BY_HAND = """\
import torch
from safetensors.torch import load_file
{imports}

path = {path}
tokenizer = AutoTokenizer.from_pretrained(path)
{loading}
messages = [{{"role": "user", "content": "Where are my keys?"}}, {{"role": "assistant", "content": "I can't know."}}]
tokens = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
{state}
score = (load_file(path + "/score.safetensors")["score.weight"] @ state).item() - {offset!r}  # centred
print(score)"""

# PEFT's own auto classes, by transformers'. It has none that keeps a vision tower.
PEFT_CLASSES = {
    "AutoModel": "AutoPeftModelForFeatureExtraction",
    "AutoModelForCausalLM": "AutoPeftModelForCausalLM",
    "AutoModelForSeq2SeqLM": "AutoPeftModelForSeq2SeqLM",
    "AutoModelForSequenceClassification": "AutoPeftModelForSequenceClassification",
}
OPENING = ("decoder_start_token_id", "forced_bos_token_id")
STATES = {
    "decoder": """\
while tokens[-1] == tokenizer.pad_token_id:
    tokens.pop()
state = {body}(input_ids=torch.tensor([tokens]))[0][0, -1]""",
    "encoder": "state = model(input_ids=torch.tensor([tokens])).last_hidden_state[0].mean(0)",
    "encoder-decoder": """\
cut = tokens.index(tokenizer.eos_token_id) + 1
prompt, response = torch.tensor([tokens[:cut]]), torch.tensor([{opening} + tokens[cut:]])
output = model(input_ids=prompt, decoder_input_ids=response, output_hidden_states=True)
state = output.decoder_hidden_states[-1][0, -1]""",
}


def loading_lines(path: Path | str, manifest: dict[str, Any], adapter: bool, dtype: str = "torch.float32") -> str:
    reward, base = "offset" in manifest, manifest["base"]
    form, classifier = base["form"], base["classifier"] if reward else None
    loader = classifier or base["auto_class"]
    options = f", num_labels=1, dtype={dtype}" if classifier else f", dtype={dtype}"
    if base["attention"]:
        options += f", attn_implementation={quoted(base['attention'])}"
    if manifest["settings"]["trust_remote_code"]:
        options += ", trust_remote_code=True"
    other_classes = "AutoTokenizer" if reward else "AutoTokenizer, GenerationConfig"
    if not adapter:
        imports = f"from transformers import {loader}, {other_classes}"
        loading = f"model = {loader}.from_pretrained(path{options})"
    elif loader in PEFT_CLASSES:
        imports = f"from peft import {PEFT_CLASSES[loader]}\nfrom transformers import {other_classes}"
        loading = f"model = {PEFT_CLASSES[loader]}.from_pretrained(path{options})"
    else:
        imports = f"from peft import PeftModel\nfrom transformers import {loader}, {other_classes}"
        options += f", revision={quoted(base['revision'])}" if base["revision"] else ""
        loading = f"base = {loader}.from_pretrained({quoted(base['name'])}{options})\n"
        loading += "model = PeftModel.from_pretrained(base, path)"
    body = f"model.get_base_model().{base['body']}" if adapter else f"model.{base['body']}"
    template = SCORE if classifier else SCORE_BY_HAND if reward else GENERATE
    return template.format(
        imports=imports,
        loading=loading,
        path=quoted(path),
        offset=manifest.get("offset"),
        start='inputs["input_ids"].shape[1] ' if form == "decoder" else "1",
        state=STATES[form].format(body=body, opening=[base[name] for name in OPENING if name in base]),
    )


def quoted(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def front_matter(metadata: dict[str, Any], library: str, is_reward: bool, tags: list[str]) -> str:
    """The Hub's metadata, with which a card begins."""
    task = "text-classification" if is_reward else "text-generation"
    header = metadata | {"library_name": library, "pipeline_tag": task, "tags": ["align", *tags]}
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---"


def chat_judges_of(step: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The name of each among a step's rewards, and what it did."""
    for reward in step.get("rewards", ()):
        if judge := reward.get("chat_judge"):
            criteria = "by a rubric" if judge["rubric"] else "as helpful, honest and harmless"
            yield reward["reward"], f"ranked its answers {criteria}"


def model_card(stage: str, path: Path, manifest: dict[str, Any], adapter: bool, beyond_lora: str = "") -> str:
    """The text of a run's card. `manifest` holds only the fields of manifest.json that the stage fills in.

    `beyond_lora` names what an adapter holds beside LoRA's factors.
    """
    base = manifest["base"]["name"]
    metadata = {"base_model": base} if manifest["base"]["revision"] else {}
    history = [
        f"1. {whose_step(step, manifest['lineage'])}**{step['stage']}** on "
        + f"{', '.join(f'`{name}`' for name in step['data'])}: "
        + training_done(step)
        + "".join(f", with the {part} `{step[part]}`" for part in ("loss", "reward") if part in step)
        + "".join(f". The chat model `{name}` {ranking}" for name, ranking in chat_judges_of(step))
        + (f", with the teacher `{step['teacher']['name']}`" if "teacher" in step else "")
        + "".join(f", with the tool `{name}`" for name in step.get("tools", ()))
        + "".join(f". The judge `{each['judge']}` {agreement_text(each)}" for each in step.get("judge_agreement", ()))
        for step in manifest["lineage"]
    ]
    parts = [
        front_matter(metadata, "peft" if adapter else "transformers", "offset" in manifest, [stage]),
        f"# {METHODS[stage].method.title}",
        f"This folder holds {'a LoRA adapter on' if adapter else 'full weights that started from'} `{base}`.",
    ]
    if manifest["base"]["quantize"] != "none":
        parts.append(f"The adapter was trained beside a {manifest['base']['quantize']} copy of that base.")
    if beyond_lora:
        parts.append(f"vLLM rejects this adapter, since it holds {beyond_lora}. Serve what `align export` makes of it.")
    parts += [
        "This folder holds local paths and samples of the data. To publish the model, use `align export`.",
        "## Training",
        "\n".join(history),
        "\n".join(f"- {line.removesuffix(' The first:')}" for line in manifest["summary"] if not line.startswith(" ")),
        "`manifest.json` has every setting, the library versions and the hashes of the inputs.",
        "## Loading",
        f"```python\n{loading_lines(path, manifest, adapter)}\n```",
    ]
    return "\n\n".join(parts) + "\n"
