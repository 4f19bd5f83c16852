"""`align sample`: distinct responses to each prompt, into a store."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from pipeline.console import Result, program, progress, say
from pipeline.data.group import Group, Response
from pipeline.errors import UserError
from pipeline.hashing import digest, number
from pipeline.models.loading import Loader
from pipeline.models.sampling import Request, sample
from pipeline.models.world import World
from pipeline.preferences.records import Item
from pipeline.preferences.store import Store
from pipeline.settings.using import SampleSettings
from pipeline.stages.inputs import Data
from pipeline.stages.prompts import Speaker, prompt_corpus

ROUNDS = 6  # draws for each response, before a prompt is left with fewer

Drawn = dict[int, Response]  # by place; place k belongs to model k modulo the number of models


def draw(groups: Sequence[Group], speakers: Sequence[Speaker], loader: Loader, settings: SampleSettings) -> list[Drawn]:
    """A response that is empty or repeats another is drawn again."""
    found: list[Drawn] = [{} for _ in groups]
    for attempt in range(ROUNDS if settings.temperature else 1):
        for turn, speaker in enumerate(speakers):
            places = range(turn, settings.responses, len(speakers))
            gaps = {i: own for i, drawn in enumerate(found) if (own := [k for k in places if k not in drawn])}
            requests = [
                Request(speaker.prompt(groups[i]), [number(settings.seed, groups[i].identity, k, attempt) for k in own])
                for i, own in gaps.items()
            ]
            samples = sample(loader.frozen(speaker.origin), requests, speaker.decoding) if requests else []
            for (i, own), request, results in zip(gaps.items(), requests, samples, strict=True):
                for k, result in zip(own, results, strict=True):
                    response = speaker.chat.response(request.prompt, result.tokens)
                    if not response.empty and all(response.text != other.text for other in found[i].values()):
                        found[i][k] = response
    return [dict(sorted(drawn.items())) for drawn in found]


def run(settings: SampleSettings) -> Result:
    if len(settings.model) > settings.responses:
        raise UserError(f"{len(settings.model)} models need --responses {len(settings.model)} or more.")
    if not settings.temperature and len(settings.model) < settings.responses:
        raise UserError("At temperature 0 a model has only one response. Raise --temperature.")
    world, speakers = World(settings), [Speaker.named(name, settings) for name in settings.model]
    corpus = prompt_corpus(Data(settings.data, "prompts", world), speakers, settings)
    say(corpus.census.summary())
    how = {name: getattr(settings, name) for name in ("temperature", "top_p", "seed")}
    origins = [
        {"model": each.origin.name, "hash": each.origin.identity, "max_new_tokens": each.decoding.max_new_tokens} | how
        for each in speakers
    ]
    batch = [origin | {"model": digest(each.chat.template)} for origin, each in zip(origins, speakers, strict=True)]
    loader, counts = Loader(settings, world), Counter[str]()
    world.once(lambda: Store(settings.store, "create").close())
    groups = (example.group for example in corpus if example.group)
    with Store(settings.store, "write") as store, progress("sample", len(corpus)) as advance:
        while chunk := list(islice(groups, settings.checkpoint_every)):
            ids = {digest(group.identity, batch, settings.responses)[:20]: group for group in chunk}
            known = world.gather(store.existing(ids))[0]
            new = {
                id: group
                for id, group in ids.items()
                if id not in known and all(each.prompt(group) for each in speakers)
            }
            items = [
                Item.of(replace(group, responses=list(drawn.values())), id, [origins[k % len(origins)] for k in drawn])
                for (id, group), drawn in zip(
                    new.items(), draw(list(new.values()), speakers, loader, settings), strict=True
                )
                if len(drawn) > 1
            ]
            if world.is_main:
                store.add(items)
            fewer = sum(len(item.group.responses) < settings.responses for item in items)
            counts.update(added=len(items), known=len(known), fewer=fewer, left_out=len(ids) - len(known) - len(items))
            advance(len(chunk))
    if not counts["added"] and not counts["known"]:
        raise UserError(f"No prompt got two distinct responses in {ROUNDS} tries. Raise --temperature.")
    notes = {
        "known": "were there already",
        "fewer": f"have fewer than {settings.responses} distinct responses",
        "left_out": "prompts got no two distinct responses, or do not fit a model",
    }
    details = "".join(f"; {counts[name]:,} {note}" for name, note in notes.items() if counts[name])
    text = f"{counts['added']:,} items added to {store.name}{details}.\n"
    text += f"Rank them yourself: {program()} annotate --store {shlex.quote(store.name)}"
    return Result(text, {"store": store.name, **counts})
