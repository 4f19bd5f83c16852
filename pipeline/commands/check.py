"""`align data check`: what a stage would read, skip and train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.text import Text

from pipeline.console import visible
from pipeline.data import shapes
from pipeline.data.columns import PROMPT_PARTS, name_columns
from pipeline.data.group import Group
from pipeline.data.reading import read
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
SHOWN_CHARACTERS = 600
SHOWN_RESPONSES = 4
OPEN, CLOSE = "⟦", "⟧"


class Span(NamedTuple):
    text: str
    trained: bool


@dataclass(frozen=True)
class Report:
    stage: str
    stats: DataStats
    columns: dict[str, str]  # a column's name in the file, and what it is read as
    objection: str | None
    example: list[list[Span]]
    max_length: int | None = None
    skipped_list: str | None = None

    def facts(self) -> list[tuple[str, str]]:
        stats, tokens = self.stats, self.stats.tokens
        named = [
            in_file if in_file == read_as else f"{in_file} (as {read_as})" for in_file, read_as in self.columns.items()
        ]
        facts = [
            ("Shape", ", ".join(f"{name} ({count:,})" for name, count in stats.shapes.items())),
            ("Columns", ", ".join(named)),
            ("Kept", f"{stats.kept:,} of {stats.rows:,} rows, as {stats.use}"),
        ]
        for reason, count in sorted(stats.skipped.items(), key=lambda item: -item[1]):
            facts.append(("Skipped", f"{count:,} {reason} (first: {stats.first_skipped[reason]})"))
        if self.skipped_list:
            facts.append(("Listed in", self.skipped_list))
        if stats.shortened:
            facts.append(("Shortened", f"{stats.shortened:,} keep only their latest turns"))
        facts.append(("Duplicates", f"{stats.duplicates:,}"))
        if stats.longer_wins is not None:
            facts.append(("Length", f"the longer reply wins {stats.longer_wins:.0%} of comparisons"))
        if tokens:
            spread = f"median {tokens['median']:,}, 95% within {tokens['p95']:,}, longest {tokens['max']:,}"
            facts.append(("Tokens", f"{spread}; the limit is {self.max_length:,}"))
        unchecked = "" if self.max_length else " Add --model to check lengths and the chat template too."
        verdict = f"would refuse this data. {self.objection}" if self.objection else f"accepts this data.{unchecked}"
        return [(label, text) for label, text in [*facts, ("Verdict", f"`align {self.stage}` {verdict}")] if text]

    def pieces(self, coloured: bool) -> list[tuple[str, str]]:
        """The report as text and styles."""
        pieces = []
        for label, text in self.facts():
            style = "red" if label == "Verdict" and self.objection else ""
            pieces += [(f"{label:<12}", "bold"), (f"{text}\n", style)]
        if self.example:
            what = "the scored token" if self.stage == "reward" else "trained tokens"
            legend = f", with {what} {'in green' if coloured else f'between {OPEN} and {CLOSE}'}"
            marked = any(span.trained for sequence in self.example for span in sequence)
            pieces.append((f"\nExample{legend if marked else ''}:", "bold"))
        for sequence in self.example:
            pieces.append(("\n\n", ""))
            for text, trained in sequence:
                if trained and coloured:
                    pieces.append((abridged(text).replace("\n", "↵\n"), "black on green"))
                else:
                    pieces.append((f"{OPEN}{abridged(text)}{CLOSE}" if trained else abridged(text), ""))
        return [(visible(text.encode(errors="backslashreplace").decode()), style) for text, style in pieces]

    def __str__(self) -> str:
        return "".join(text for text, _ in self.pieces(coloured=False)).rstrip("\n")

    def __rich__(self) -> Text:
        return Text.assemble(*self.pieces(coloured=True))

    def to_json(self) -> dict[str, Any]:
        example = [[span._asdict() for span in sequence] for sequence in self.example]
        verdict = {"stage": self.stage, "accepted": self.objection is None, "objection": self.objection}
        details = {"read_as": self.columns, "max_length": self.max_length, "skipped_list": self.skipped_list}
        return verdict | self.stats.to_json() | details | {"example": example}


def abridged(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    hidden = len(text) - 2 * half
    return f"{text[:half]} [... {hidden:,} characters ...] {text[-half:]}" if hidden > 40 else text


def run(settings: CheckSettings) -> Report:
    data = pinned(settings.data)
    likely, columns = glance(as_files(data, quiet=True))
    stage = likely if settings.stage == "auto" else settings.stage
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
    most = 0
    columns: dict[str, str] = {}
    for source in sources:
        groups = [entry.content for entry in islice(read([source]), GLANCE) if isinstance(entry.content, Group)]
        most = max([most, *(len(group.responses) for group in groups)])
        for group in groups[:1]:
            named = name_columns(tuple(group.columns), tuple(source.columns.items()))
            columns |= {
                in_file: read_as
                for read_as, in_file in named.items()
                if shapes.known(read_as) or read_as in PROMPT_PARTS
            }
    return "dpo" if most > 1 else "sft" if most else "ppo", columns


def outline(group: Group) -> str:
    turns = [(message["role"], message) for message in group.prompt]
    turns += [(f"response {n}", response.message) for n, response in enumerate(group.responses[:SHOWN_RESPONSES], 1)]
    return "\n".join(f"{name}: {message['content'] or message.get('tool_calls', '')}" for name, message in turns)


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
