"""`align chat`: a conversation in the terminal. Each of two models keeps its own history."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TextIO

from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.console import say, visible
from pipeline.data.group import Group, Message, Response, Unusable, user
from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.engine.loading import ModelLoader
from pipeline.episodes.episode import Episode
from pipeline.episodes.models import PromptedModel
from pipeline.episodes.rolling_out import LocalActor, Task, rendered, roll_out
from pipeline.episodes.sessions import Session
from pipeline.episodes.toolbox import find_toolbox
from pipeline.errors import UserError
from pipeline.hashing import number
from pipeline.settings.inference import ChatSettings
from pipeline.tokenization.messages import reasoning, turn_text
from pipeline.tokenization.rows import Tokens

Show = Callable[[int, str, str], None]  # a model's index, and its answer and its reasoning so far
HALF_TAG = re.compile(r"\s*[<\[][/|:_a-zA-Z]{0,20}\Z")


@contextmanager
def columns(names: list[str]) -> Iterator[Show]:
    cells = [Text() for _ in names]

    def show(index: int, answer: str, thought: str) -> None:
        cells[index] = Text.assemble((f"{visible(thought)}\n\n" if thought else "", "dim italic"), visible(answer))

    def table() -> Table:
        grid = Table(expand=True)
        for name in names:
            grid.add_column(Text(name), ratio=1, overflow="fold")
        grid.add_row(*cells)
        return grid

    with Live(get_renderable=table):
        yield show


class Stream:
    """A growing text, printed as it grows."""

    def __init__(self, file: TextIO, label: str) -> None:
        self.file, self.label = file, label
        self.text = self.printed = ""
        self.ended = False

    def write(self, text: str) -> None:
        print(visible(self.label + text.removeprefix(self.printed)), end="", file=self.file, flush=True)
        self.label, self.printed = "", text

    def show(self, text: str) -> None:
        self.text = text
        settled = HALF_TAG.sub("", text).rstrip("\ufffd")  # the next token may complete a tag or a character
        if settled and settled.startswith(self.printed) and not self.ended:
            self.write(settled)

    def end(self) -> None:
        if not self.ended:
            if not self.text.startswith(self.printed):  # what looked like an answer turned out to be a tool call
                print(file=self.file)
            self.write(self.text)
            print(file=self.file, flush=True)
        self.ended = True


@contextmanager
def lines(names: list[str]) -> Iterator[Show]:
    """Reasoning goes to standard error, so that a pipe gets only answers."""
    streams: list[tuple[Stream, Stream]] = []

    def end() -> None:
        for thoughts, answers in streams:
            if thoughts.text:
                thoughts.end()
            answers.end()

    def show(index: int, answer: str, thought: str = "") -> None:
        if index == len(streams):
            end()
            label = f"{names[index]}: " if len(names) > 1 else ""
            streams.append((Stream(sys.stderr, f"{label}Reasoning: "), Stream(sys.stdout, label)))
        thoughts, answers = streams[index]
        thoughts.show(thought)
        if thought and answer:
            thoughts.end()
        answers.show(answer)

    try:
        yield show
    finally:
        end()


def questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            if question := input().strip():
                yield question
        except UnicodeDecodeError:
            raise UserError(f"The input is not {sys.stdin.encoding} text. Convert it, or set the locale.") from None
        except EOFError:
            return


class Conversation:
    """One model, and its side of the conversation."""

    def __init__(self, model: PromptedModel) -> None:
        self.model, self.chat = model, model.chat
        self.history: list[Message] = []
        self.session = Session(model.toolbox) if model.toolbox else None

    def task(self, question: str, seed: int) -> Task:
        """The question after as many of the latest exchanges as fit."""
        messages, toolbox = [*self.history, user(question)], self.model.toolbox
        for start in (index for index, message in enumerate(messages) if message["role"] == "user"):
            group = toolbox.equipment.given_to(Group(messages[start:])) if toolbox else Group(messages[start:])
            if len(tokens := rendered(self.chat, group)) <= self.model.room:
                return Task([seed], group, tokens, self.session)
        raise Unusable(f"it is longer than the {self.model.room:,} tokens that {self.model.name} has room for")

    def answer(self, actor: LocalActor, task: Task, show: Callable[[str, str], None]) -> Episode:
        """Calls and their results are shown as part of the answer."""
        tags = [tag for tag in self.chat.tokenizer.get_added_vocab() if tag.startswith(("<", "["))]
        so_far = Episode(tokens=task.prompt or [])

        def show_turns(turns: Sequence[Response]) -> None:
            texts = (turn_text(turn.message) for turn in turns)
            thoughts = (reasoning(turn.message) for turn in turns)
            show("\n".join(filter(None, texts)), "\n\n".join(filter(None, thoughts)))

        def on_token(tokens: Tokens) -> None:
            turn = self.chat.response(so_far.tokens, tokens)
            if not any(tag in turn.text for tag in tags):  # else a tool call may be under way
                show_turns([*so_far.turns, turn])

        def on_reply(episode: Episode) -> None:
            nonlocal so_far
            so_far = episode
            show_turns(episode.turns)

        ((episode,),) = roll_out(replace(actor, on_token=on_token, on_reply=on_reply), [task])
        show_turns(episode.turns)
        return episode


def run(settings: ChatSettings) -> None:
    world = World(settings)
    if world.size > 1:
        raise UserError("align chat runs as one process. Start it without a launcher.")
    sources = [locate(name, settings.trust_remote_code).require_generator() for name in settings.model]
    if (toolbox := find_toolbox(settings, world)) and toolbox.rows_choose:
        raise UserError("A chat has no row that chooses among environments. Give --environment one of their classes.")
    conversations = [Conversation(PromptedModel.of(source, settings).with_toolbox(toolbox)) for source in sources]
    loader = ModelLoader(settings, world)
    actors = [conversation.model.actor(loader) for conversation in conversations]
    say("Type a message. /new starts a new conversation, Ctrl-C stops an answer, and Ctrl-D ends.")
    display = columns if len(sources) > 1 and sys.stdout.isatty() else lines
    for turn, question in enumerate(questions()):
        if question == "/new":
            conversations = [Conversation(conversation.model) for conversation in conversations]
            continue
        try:
            tasks = [conversation.task(question, number(settings.seed, turn)) for conversation in conversations]
            with display(settings.model) as show:
                episodes = [
                    conversation.answer(actors[index], tasks[index], partial(show, index))
                    for index, conversation in enumerate(conversations)
                ]
        except Unusable as reason:
            say(f"That message was not sent: {reason}.")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("Stopped. That exchange is forgotten.")
        else:
            for conversation, episode in zip(conversations, episodes, strict=True):
                conversation.history += [episode.asked or user(question), *(each.message for each in episode.turns)]
            if any(episode.is_out_of_turns for episode in episodes):
                say("Cut off at --max-turns.")
            elif not all(episode.stopped for episode in episodes):
                say("Cut off at --max-new-tokens.")
