"""`align chat`: a conversation in the terminal. Each of two models keeps its own history."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.console import say, visible
from pipeline.data.group import Message, Unusable, user
from pipeline.errors import UserError
from pipeline.hashing import number
from pipeline.models.loading import Loader
from pipeline.models.origin import locate
from pipeline.models.sampling import Request, sample
from pipeline.models.world import World
from pipeline.settings.using import ChatSettings
from pipeline.stages.inputs import decoding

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
    printed: dict[int, str] = {}

    def show(index: int, text: str) -> None:
        if index not in printed and len(names) > 1:
            print("\n" * bool(printed) + f"{names[index]}: ", end="")
        whole = text.rstrip("\ufffd")  # the next token may complete a character
        print(visible(whole[len(printed.get(index, "")) :]), end="", flush=True)
        printed[index] = max(whole, printed.get(index, ""), key=len)

    try:
        yield show
    finally:
        print()


def questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            if question := input().strip():
                yield question
        except EOFError:
            return


def run(settings: ChatSettings) -> None:
    world = World(settings)
    if world.size > 1:
        raise UserError("align chat runs as one process. Start it without a launcher.")
    origins = [locate(name, settings.trust_remote_code).require_generator() for name in settings.model]
    chats, loader = [origin.chat(settings.template) for origin in origins], Loader(settings, world)
    networks = [loader.frozen(origin) for origin in origins]
    opening: list[Message] = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    histories: list[list[Message]] = [[] for _ in origins]

    def answer(index: int, question: str, turn: int, show: Show) -> None:
        chat, history, limit = chats[index], histories[index], origins[index].length_limit(None)
        how = decoding(settings, chat, limit)
        if len(chat.prompt([*opening, user(question)])) + how.max_new_tokens > limit:
            raise Unusable("it is too long for the model")
        while len(prompt := chat.prompt([*opening, *history, user(question)])) + how.max_new_tokens > limit:
            del history[:2]

        def watch(tokens: list[int]) -> None:
            show(index, chat.response(prompt, tokens).text)

        ((drawn,),) = sample(networks[index], [Request(prompt, [number(settings.seed, turn)])], how, watch)
        history += [user(question), chat.response(prompt, drawn.tokens).message]

    say("Type a message. /new starts a new conversation, and Ctrl-D ends.")
    display = columns if len(origins) > 1 and sys.stdout.isatty() else lines
    for turn, question in zip(count(), questions()):
        if question == "/new":
            histories = [[] for _ in origins]
            continue
        try:
            with display(settings.model) as show:
                for index in range(len(origins)):
                    answer(index, question, turn, show)
        except Unusable as reason:
            say(f"That message was not sent: {reason}.")
