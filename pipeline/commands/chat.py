"""`align chat`: a conversation in the terminal. Each of two models keeps its own history."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.console import say, visible
from pipeline.data.group import Message, Response, Unusable, user
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.engine.model import Model
from pipeline.engine.source import ModelSource, locate
from pipeline.errors import UserError
from pipeline.hashing import number
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Request
from pipeline.settings.inference import ChatSettings
from pipeline.tokenization.rows import Tokens
from pipeline.training.inputs import decoding

Show = Callable[[int, str], None]  # a model's index, and all that it has written so far


@contextmanager
def columns(names: list[str]) -> Iterator[Show]:
    texts = [""] * len(names)

    def table() -> Table:
        grid = Table(expand=True)
        for name in names:
            grid.add_column(Text(name), ratio=1, overflow="fold")
        grid.add_row(*(Text(visible(text)) for text in texts))
        return grid

    with Live(get_renderable=table):
        yield texts.__setitem__


@contextmanager
def lines(names: list[str]) -> Iterator[Show]:
    texts: list[str] = []
    printed = 0

    def write(text: str) -> None:
        nonlocal printed
        print(visible(text[printed:]), end="", flush=True)
        printed = max(printed, len(text))

    def end() -> None:
        nonlocal printed
        if texts:
            write(texts[-1])
            print(flush=True)
        printed = 0

    def show(index: int, text: str) -> None:
        if index == len(texts):
            end()
            texts.append("")
            if len(names) > 1:
                print(f"{visible(names[index])}: ", end="")
        texts[index] = text
        write(text.rstrip("\ufffd"))  # the next token may complete a character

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
        self.source, self.chat = source, source.chat(settings.template)
        limit = source.length_limit(None)
        self.decoding = decoding(settings, self.chat, limit)
        self.room = limit - self.decoding.max_new_tokens
        self.opening = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
        self.history: list[Message] = []

    def prompt(self, question: str) -> Tokens:
        """The question after as many of the latest exchanges as fit."""
        for start in range(0, len(self.history) + 1, 2):
            if len(tokens := self.chat.prompt([*self.opening, *self.history[start:], user(question)])) <= self.room:
                return tokens
        raise Unusable(f"it is longer than the {self.room:,} tokens that {self.source.name} has room for")

    def answer(self, model: Model, prompt: Tokens, seed: int, show: Callable[[str], None]) -> Response:
        def watch(tokens: Tokens) -> None:
            show(self.chat.response(prompt, tokens).text)

        ((drawn,),) = LocalSampler(model).sample([Request(prompt, [seed])], self.decoding, watch)
        return self.chat.response(prompt, drawn.tokens)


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
