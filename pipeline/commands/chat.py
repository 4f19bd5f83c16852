"""`align chat`: a conversation in the terminal. Each of two models keeps its own history."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.console import say, visible
from pipeline.data.group import Message, Response, Unusable, user
from pipeline.distributed.world import World
from pipeline.engine.files.source import ModelSource, locate
from pipeline.engine.loading import ModelLoader
from pipeline.engine.model import Model
from pipeline.errors import UserError
from pipeline.hashing import number
from pipeline.running.inputs import decoding
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Request
from pipeline.settings.inference import ChatSettings
from pipeline.tokenization.messages import answer_text, reasoning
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

    def __init__(self, source: ModelSource, settings: ChatSettings) -> None:
        self.source = source
        self.chat = source.chat(settings.template).with_defaults(settings.chat_template_kwargs, settings.system_prompt)
        limit = source.length_limit(None)
        self.decoding = decoding(settings, self.chat, limit, [source])
        self.room = limit - self.decoding.max_new_tokens
        self.history: list[Message] = []

    def prompt(self, question: str) -> Tokens:
        """The question after as many of the latest exchanges as fit."""
        for start in range(0, len(self.history) + 1, 2):
            if len(tokens := self.chat.prompt([*self.history[start:], user(question)])) <= self.room:
                return tokens
        raise Unusable(f"it is longer than the {self.room:,} tokens that {self.source.name} has room for")

    def answer(self, model: Model, prompt: Tokens, seed: int, show: Callable[[str, str], None]) -> Response:
        tags = [tag for tag in self.chat.tokenizer.get_added_vocab() if tag.startswith(("<", "["))]

        def watch(tokens: Tokens) -> None:
            message = self.chat.response(prompt, tokens).message
            if not any(tag in message["content"] for tag in tags):  # else a tool call may be under way
                show(answer_text(message), reasoning(message))

        ((drawn,),) = LocalSampler(model).sample([Request(prompt, [seed])], self.decoding, watch)
        response = self.chat.response(prompt, drawn.tokens)
        show(answer_text(response.message), reasoning(response.message))
        return response


def run(settings: ChatSettings) -> None:
    world = World(settings)
    if world.size > 1:
        raise UserError("align chat runs as one process. Start it without a launcher.")
    sources = [locate(name, settings.trust_remote_code).require_generator() for name in settings.model]
    conversations, loader = [Conversation(source, settings) for source in sources], ModelLoader(settings, world)
    models = [loader.frozen(source) for source in sources]
    say("Type a message. /new starts a new conversation, Ctrl-C stops an answer, and Ctrl-D ends.")
    display = columns if len(sources) > 1 and sys.stdout.isatty() else lines
    for turn, question in enumerate(questions()):
        if question == "/new":
            for conversation in conversations:
                conversation.history.clear()
            continue
        try:
            prompts = [conversation.prompt(question) for conversation in conversations]
            with display(settings.model) as show:
                responses = [
                    conversation.answer(
                        models[index], prompts[index], number(settings.seed, turn), partial(show, index)
                    )
                    for index, conversation in enumerate(conversations)
                ]
        except Unusable as reason:
            say(f"That message was not sent: {reason}.")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("Stopped. That exchange is forgotten.")
        else:
            for conversation, response in zip(conversations, responses, strict=True):
                conversation.history += [user(question), response.message]
            if not all(response.finished for response in responses):
                say("Cut off at --max-new-tokens.")
