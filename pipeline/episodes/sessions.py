"""The other side of one episode: its environment, and the calls that the model makes."""

import asyncio
import copy
import inspect
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from pipeline.data.agent_responses import error_text
from pipeline.data.group import Group, Message, user
from pipeline.data.values import BROKEN, show
from pipeline.episodes.episode import AnsweredCall, Failure
from pipeline.episodes.tool_health import ToolFailed
from pipeline.episodes.toolbox import GET_REWARD, REPLY_AS_USER, RESET, Environment, Tool, Toolbox
from pipeline.episodes.workers import Worker
from pipeline.judges.event_loop import loop_for
from pipeline.tokenization.vocabulary import RESERVED
from pipeline.users_code import failure_and_place
from pipeline.waiting import GaveUp, is_done_within

LONGEST_RESULT = 50_000  # characters
LONGEST_ERROR = 300
UNREADABLE = "The tool call could not be read. Write it again, in exactly the form that you were shown."
AT_ONCE = threading.Semaphore(64)  # calls in one process


class Overdue(Exception):
    """The user's code did not return in time."""


class TurnReply(NamedTuple):
    """One message for the model. `call` is None if that is the user's next turn."""

    message: Message
    call: AnsweredCall | None = None


def as_text(value: object) -> str:
    """As in TRL, a list of text blocks stands for their text, and anything else for its `str`."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(each, dict) and each.get("type") == "text" for each in value)
    ):
        value = "".join(str(block.get("text", "")) for block in value)
    return RESERVED.sub("\ufffd", BROKEN.sub("\ufffd", str(value)))


def failed(message: Message, failure: Failure, cause: str, detail: str = "") -> TurnReply:
    short = cause if len(cause) <= LONGEST_ERROR else f"{cause[:LONGEST_ERROR]}..."
    call = AnsweredCall(message.get("name", ""), failure, detail or short.rstrip("."))
    return TurnReply(message | {"content": error_text(as_text(short))}, call)


def too_large(message: Message) -> TurnReply:
    cause = f"The result is too long, at {len(message['content']):,} characters. Ask for less."
    return failed(message, Failure.TOO_LARGE, cause)


def fits(function: Tool, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True


class Session:
    """Make it on the command's own thread. Its methods wait for the user's code, and can be called from any."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.toolbox, self.functions = toolbox, dict(toolbox.functions)
        self.chosen: Environment | None = None  # by the row, once the episode has begun
        self.environment: Any = None  # its instance
        self.worker: Worker | None = None
        self.loop = loop_for(os.getpid(), threading.get_ident())  # that of async rewards, which may share a client

    def run(self, work: Callable[[], Any], convert: Callable[[Any], Any] = lambda result: result) -> Any:
        """The result of the user's code, plain or async. Converting it may run their code too."""

        async def awaited(result: Any) -> Any:
            return convert(await result)

        def start() -> Any:
            result = work()
            if inspect.isawaitable(result):
                return asyncio.run_coroutine_threadsafe(awaited(result), self.loop)
            return convert(result)

        with AT_ONCE:
            self.worker = worker = self.worker or Worker()
            if not is_done_within(outcome := worker.submit(start), self.toolbox.timeout):
                worker.abandon()
                self.worker = None
                raise Overdue
            if isinstance(result := outcome.result(), Future):
                if not is_done_within(result, self.toolbox.timeout):
                    result.cancel()
                    raise Overdue
                return result.result()
            return result

    def ask(self, method: str, work: Callable[[], Any]) -> Any:
        """For what the model did not ask of the environment. If that fails, no episode can be trusted."""
        assert self.chosen
        title = f"`{method}` of the environment {self.chosen.name}"
        try:
            return self.run(work)
        except Overdue:
            raise ToolFailed(f"{title} took over {self.toolbox.timeout:g} seconds. Raise --tool-timeout.") from None
        except GaveUp:
            raise
        except BaseException as error:
            raise ToolFailed(f"{title} failed: {failure_and_place(error)}.") from error

    def begin(self, group: Group) -> Message | None:
        """The prompt's last message, if the environment adds to it. An environment that has begun goes on as it is."""
        if self.environment is not None or not (environment := self.toolbox.environment_of(group)):
            return None
        self.chosen = environment
        self.environment = self.ask("__init__", environment.make)
        self.functions |= {name: getattr(self.environment, name) for name in environment.tools}
        added = self.ask(RESET, partial(self.environment.reset, **copy.deepcopy(environment.row_of(group))))
        last = group.prompt[-1]
        return None if added is None else last | {"content": last["content"] + self.text_from(RESET, added)}

    def text_from(self, method: str, value: object) -> str:
        if not isinstance(value, str | list):
            raise ToolFailed(f"The environment's `{method}` returned {show(value)}. Return text or None.")
        return as_text(value)

    def call(self, call: Message) -> TurnReply:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        message = {"role": "tool", "name": name} | ({"tool_call_id": call["id"]} if call.get("id") else {})
        if (function := self.functions.get(name)) is None:
            return failed(message, Failure.UNKNOWN_TOOL, f"Tool {name} not found.")
        try:
            message["content"] = self.run(partial(function, **copy.deepcopy(arguments)), as_text)
        except Overdue:
            return failed(message, Failure.TIMED_OUT, f"{name} did not answer in {self.toolbox.timeout:g} seconds.")
        except GaveUp:
            raise
        except BaseException as error:
            failure = Failure.RAISED if fits(function, arguments) else Failure.MALFORMED
            return failed(message, failure, str(error) or type(error).__name__, failure_and_place(error))
        return (
            too_large(message) if len(message["content"]) > LONGEST_RESULT else TurnReply(message, AnsweredCall(name))
        )

    def replies_to(self, turn: Message, is_malformed: bool) -> list[TurnReply]:
        """A turn's calls run in the order in which the model wrote them, since one may depend on another."""
        if calls := turn.get("tool_calls"):
            return [self.call(call) for call in calls]
        if is_malformed:  # many templates and servers refuse a result that follows no call
            return [failed(user(""), Failure.MALFORMED, UNREADABLE)]
        said = self.ask(REPLY_AS_USER, partial(self.environment.reply_as_user, turn["content"]))
        return [] if said is None else [TurnReply(user(self.text_from(REPLY_AS_USER, said)))]

    def reward(self) -> float | None:
        if not self.chosen or not self.chosen.has(GET_REWARD):
            return None
        given = self.ask(GET_REWARD, self.environment.get_reward)
        try:
            return None if given is None or math.isnan(given) else float(given)
        except (TypeError, ValueError):
            raise ToolFailed(
                f"The environment's `get_reward` returned {show(given)}. Return a number or None."
            ) from None

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None
