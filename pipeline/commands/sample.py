"""`align sample`: distinct responses to each prompt, into a store."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from pipeline.console import Result, program, progress, say
from pipeline.data.group import Group, Response, instructed
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.errors import UserError
from pipeline.evaluation.prompts import PromptedModel, common_system_prompt, prompt_corpus
from pipeline.hashing import digest, number
from pipeline.preferences.store.records import Item, fingerprint, other_columns
from pipeline.preferences.store.samples import bring_up_to_date, for_training
from pipeline.preferences.store.store import Store
from pipeline.sampling.batching import chunk_size
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Request
from pipeline.settings.inference import SampleSettings
from pipeline.tokenization.messages import answer_text, reasoning
from pipeline.tokenization.renderer import MALFORMED
from pipeline.training.inputs import Data
from pipeline.training.signals import uninterrupted

ROUNDS = 6  # draws for each response, before a prompt is left with fewer
NOTES = {
    "corrected": "have new values in their other columns",
    "retired": "earlier ones are retired",
    "known": "were there already",
    "fewer": "have fewer than {} distinct responses",
    "left_out": "prompts got no two distinct responses, or do not fit a model",
}
UNUSABLE = {
    "cut_off": "samples were cut off in their reasoning, and left out. Raise --max-new-tokens.",
    "malformed": "samples had a control token out of place, and were left out. Lower --temperature, or run sft first.",
}

Drawn = dict[int, Response]  # by place; place k belongs to model k modulo the number of models


def spelling(response: Response) -> tuple[str, str]:
    return reasoning(response.message), answer_text(response.message)


def draw(
    groups: Sequence[Group],
    models: Sequence[PromptedModel],
    loader: ModelLoader,
    settings: SampleSettings,
    unusable: Counter[str],
) -> list[Drawn]:
    """A response that has no answer, is malformed or repeats another is drawn again. `unusable` counts the causes."""
    found: list[Drawn] = [{} for _ in groups]
    for attempt in range(ROUNDS if settings.temperature else 1):
        for turn, model in enumerate(models):
            places = range(turn, settings.responses, len(models))
            gaps = {i: missing for i, drawn in enumerate(found) if (missing := [k for k in places if k not in drawn])}
            requests = [
                Request(
                    model.prompt(groups[i]), [number(settings.seed, groups[i].identity, k, attempt) for k in missing]
                )
                for i, missing in gaps.items()
            ]
            samples = LocalSampler(loader.frozen(model.source)).sample(requests, model.decoding) if requests else []
            for (i, missing), request, results in zip(gaps.items(), requests, samples, strict=True):
                for k, result in zip(missing, results, strict=True):
                    response = model.chat.response(request.prompt, result.tokens, groups[i])
                    if response.empty and not response.finished and reasoning(response.message):
                        unusable["cut_off"] += 1
                    elif MALFORMED in response.flags:  # it would not render back to the tokens that were sampled
                        unusable["malformed"] += 1
                    elif not response.empty and spelling(response) not in map(spelling, found[i].values()):
                        found[i][k] = response
    return [dict(sorted(drawn.items())) for drawn in found]


def origin_of(model: PromptedModel, settings: SampleSettings) -> dict[str, Any]:
    how = {name: getattr(settings, name) for name in ("temperature", "top_p", "seed")}
    named = {"model": model.source.name, "hash": model.source.identity}
    return named | {"max_new_tokens": model.decoding.max_new_tokens} | how


def run(settings: SampleSettings) -> Result:
    if len(settings.model) > settings.responses:
        raise UserError(f"{len(settings.model)} models need --responses {len(settings.model)} or more.")
    if not settings.temperature and len(settings.model) < settings.responses:
        raise UserError("At temperature 0 a model has only one response. Raise --temperature.")
    world, models = World(settings), PromptedModel.named(settings.model, settings)
    corpus = prompt_corpus(Data(settings.data, "prompts", world), models, settings)
    say(corpus.stats.summary())
    origins = [origin_of(model, settings) for model in models]
    # An item's id is a hash of its prompt and these settings, so a repeated command finds it without sampling again.
    # The model's name is left out of the hash: its template takes that place.
    asked = [origin | {"model": digest(model.chat.template)} for origin, model in zip(origins, models, strict=True)]
    loader, counts = ModelLoader(settings, world), Counter(dict.fromkeys(("added", *NOTES), 0))
    unusable: Counter[str] = Counter()
    columns: dict[int, dict[str, Any]] = {}  # by prompt
    current: set[str] = set()  # the ids of the items that this command stands for
    world.once(lambda: Store(settings.store, "create").close())
    system_prompt = common_system_prompt(models)
    groups = (instructed(example.group, system_prompt) for example in corpus if example.group)
    with Store(settings.store, "write") as store, progress("sample", len(corpus)) as advance:
        # Other settings may draw the very same responses, and people must not rank those twice.
        contents = world.once(
            lambda: {fingerprint(record.item.group): record.item.id for record in for_training(store)}
        )
        while chunk := list(islice(groups, settings.checkpoint_every or chunk_size(world, settings.responses))):
            wanted = {digest(group.identity, asked, settings.responses)[:20]: group for group in chunk}
            known = world.once(partial(store.existing, wanted))
            new = [id for id in wanted if id not in known and all(model.prompt(wanted[id]) for model in models)]
            with uninterrupted(world):
                drawn = draw([wanted[id] for id in new], models, loader, settings, unusable)
                items = [
                    Item.of(
                        replace(wanted[id], responses=[*by_place.values()]),
                        id,
                        [origins[k % len(origins)] for k in by_place],
                    )
                    for id, by_place in zip(new, drawn, strict=True)
                    if len(by_place) > 1
                ]
                fresh = [item for item in items if fingerprint(item.group) not in contents]
                added = world.once(partial(store.add, fresh))
            columns |= {group.identity: other_columns(group) for group in chunk}
            current |= known | {contents.get(fingerprint(item.group), item.id) for item in items}
            counts.update(
                added=added,
                known=len(known) + len(items) - added,
                fewer=sum(len(item.group.responses) < settings.responses for item in fresh),
                left_out=len(wanted) - len(known) - len(items),
            )
            advance(len(chunk))
        if current:
            counts.update(world.once(lambda: bring_up_to_date(store, columns, current, settings.retire_others)))
    return outcome(store.name, counts, unusable, settings)


def outcome(store: str, counts: Counter[str], unusable: Counter[str], settings: SampleSettings) -> Result:
    causes = [f"{count:,} {UNUSABLE[name]}" for name, count in sorted(unusable.items())]
    if not counts["added"] and not counts["known"]:
        remedy = "Raise --temperature or --top-p, or add a model."
        raise UserError(" ".join(["No prompt got two distinct responses.", *(causes or [remedy])]))
    for cause in causes:
        say(cause)
    notes = [f"{counts[name]:,} {note.format(settings.responses)}" for name, note in NOTES.items() if counts[name]]
    text = "; ".join([f"{counts['added']:,} items added to {store}", *notes])
    text += f".\nRank them yourself: {program()} annotate --store {shlex.quote(store)}"
    return Result(text, {"store": store, **counts})
