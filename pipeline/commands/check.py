"""`align data check`: what a stage would read, skip and train on."""

from collections.abc import Sequence
from itertools import groupby, islice
from typing import TYPE_CHECKING

from pipeline.data import shapes
from pipeline.data.columns import PROMPT_PARTS, name_columns
from pipeline.data.group import Group
from pipeline.data.reading import read
from pipeline.data.report import SHOWN_RESPONSES, Report, Span, outline
from pipeline.data.sources import Source
from pipeline.data.stats import DataStats
from pipeline.data.uses import USE_FOR, Purpose
from pipeline.preferences.store.snapshot import as_files, pinned
from pipeline.settings.data import CheckSettings
from pipeline.settings.parts import new_tokens

if TYPE_CHECKING:
    from pipeline.tokenization.examples import Example
    from pipeline.tokenization.renderer import Chat

GLANCE = 200  # rows of each source from which the stage is guessed


def run(settings: CheckSettings) -> Report:
    data = pinned(settings.data)
    likely_stage, columns = glance(as_files(data, quiet=True))
    stage = likely_stage if settings.stage == "auto" else settings.stage
    use = USE_FOR[stage]
    sources = as_files(data, use)
    example: list[list[Span]] = []
    if settings.model is None:
        stats = DataStats(use)
        for group, _ in stats.select(read(sources), lambda _: None):
            example = example or [[Span(outline(group), False)]]
        return Report(stage, stats, columns, stats.objection(settings.max_skipped), example)

    from pipeline.engine.source import locate
    from pipeline.tokenization.corpus import load_corpus

    model_source = locate(settings.model, settings.trust_remote_code)
    if model_source.form == "encoder":
        if settings.stage == "auto" and stage == "dpo":
            stage = "reward"
        if stage != "reward":
            model_source.require_generator()
    chat, limit = model_source.chat(settings.template), model_source.length_limit(settings.max_length)
    if stage == "ppo":
        limit -= new_tokens(settings, limit)
    corpus = load_corpus(sources, chat, stage, limit, settings.keep_latest_turns)
    example = marked(chat, corpus[0], stage) if len(corpus) else []
    listed = str(corpus.skipped) if corpus.stats.skipped else None
    return Report(stage, corpus.stats, columns, corpus.stats.objection(settings.max_skipped), example, limit, listed)


def glance(sources: Sequence[Source]) -> tuple[Purpose, dict[str, str]]:
    """The stage that the first rows suit, and what their columns are read as."""
    most_responses = 0
    columns: dict[str, str] = {}
    for source in sources:
        groups = [entry.content for entry in islice(read([source]), GLANCE) if isinstance(entry.content, Group)]
        most_responses = max([most_responses, *(len(group.responses) for group in groups)])
        for group in groups[:1]:
            named = name_columns(tuple(group.columns), tuple(source.columns.items()))
            columns |= {
                in_file: read_as
                for read_as, in_file in named.items()
                if shapes.known(read_as) or read_as in PROMPT_PARTS
            }
    return "dpo" if most_responses > 1 else "sft" if most_responses else "ppo", columns


def marked(chat: "Chat", example: "Example", stage: str) -> list[list[Span]]:
    """Each sequence of an example, cut wherever training starts or stops."""
    result = []
    for tokens in example.sequences[:SHOWN_RESPONSES]:
        after_prompt = len(tokens) - len(example.prompt)
        trained = [True] if stage == "reward" else list(example.trained) or [True] * after_prompt
        spans, end, shown = [], 0, 0
        for flag, run in groupby([False] * (len(tokens) - len(trained)) + trained):
            end += len(list(run))
            text = chat.decode(tokens[:end])  # from the start, since a piece decoded alone may lose its space
            spans.append(Span(text[shown:], flag))
            shown = len(text)
        result.append(spans)
    return result
