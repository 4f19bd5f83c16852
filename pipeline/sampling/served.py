"""Sampling from a model behind an OpenAI-compatible server. It takes and gives messages, since it shows no tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline import cache
from pipeline.console import Json
from pipeline.data.group import Group, Response
from pipeline.distributed.world import World
from pipeline.endpoints import Endpoint, Rejected, as_answered
from pipeline.errors import UserError
from pipeline.hashing import digest
from pipeline.sampling.chat_api import obstacle, request_messages, response_of
from pipeline.settings.inference import EvalSettings, SampleSettings
from pipeline.settings.served import ServedName

SEEDS = 1 << 31  # some servers take no larger one
REMEDY = "Check the model's name, its endpoint= and its key_env=, then repeat the command, which resumes."


class Reply(NamedTuple):
    response: Response
    served_as: str  # the name that the server gave its model
    tokens: dict[str, int]  # `prompt_tokens` and `completion_tokens`, where the server counts them


@dataclass
class Usage:
    """What one command has asked of a server."""

    replies: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    uncounted: int = 0  # replies without a count of their tokens
    cached: int = 0  # further replies, which an earlier command had paid for
    refused: int = 0
    first_refusal: str = ""

    def add(self, tokens: dict[str, int]) -> None:
        self.replies += 1
        self.prompt_tokens += tokens.get("prompt_tokens", 0)
        self.completion_tokens += tokens.get("completion_tokens", 0)
        self.uncounted += not tokens

    def summary(self, name: str) -> str:
        text = f"{name} gave {self.replies:,} new replies"
        if self.replies > self.uncounted:
            text += f", for {self.prompt_tokens:,} tokens read and {self.completion_tokens:,} written"
        text += f". It did not count the tokens of {self.uncounted:,}." if self.uncounted else "."
        if self.cached:
            text += f" {self.cached:,} came from the cache: if the server's model has changed, add ,version=2."
        if self.refused:
            text += f" It refused {self.refused:,} of the requests. The first: {self.first_refusal.rstrip('.')}."
        return text


class ServedModel:
    """Making one sends nothing. It adds no system prompt: a group is sent as it is."""

    def __init__(self, name: ServedName, settings: SampleSettings | EvalSettings, max_new_tokens: int) -> None:
        if name.key_variable and not os.environ.get(name.key_variable, "").strip():
            raise UserError(f"The variable that key_env= names for {name.model} is not set. Set it to the key.")
        self.name, self.max_new_tokens, self.usage = name, max_new_tokens, Usage()
        self.endpoint = Endpoint(name.endpoint, name.model, name.key_variable)
        self.system_prompt, self.template_kwargs = settings.system_prompt or "", settings.chat_template_kwargs
        self.temperature, self.top_p = settings.temperature, settings.top_p
        self.identity = digest(*self.endpoint.identity, name.version)

    @property
    def template(self) -> object:
        """What we decide of it. The rest is the server's."""
        return [self.system_prompt, self.template_kwargs]

    def takes(self, group: Group) -> bool:
        return not obstacle(group)

    def request(self, group: Group, seed: int) -> Json:
        """`wishes` are left out if the server rejects them. Any other option would change what is sampled."""
        options: Json = {"max_tokens": self.max_new_tokens, "temperature": self.temperature}
        wishes: Json = {"seed": seed % SEEDS}
        (options if self.top_p < 1 else wishes)["top_p"] = self.top_p
        if group.tools:
            options["tools"] = group.tools
        if kwargs := self.template_kwargs | (group.chat_template_kwargs or {}):
            options["chat_template_kwargs"] = kwargs
        return {"messages": request_messages(group.prompt), "wishes": wishes, **options}

    def fetch(self, requests: Sequence[Json]) -> tuple[list[Reply | None], Usage]:
        keys = [digest("served reply", self.identity, request) for request in requests]
        distinct, usage = dict(zip(keys, requests, strict=True)), self.usage
        found = {key: stored for key in distinct if (stored := cache.read_value("answers", key))}
        usage.cached += len(found)

        def ask(key: str) -> Any:
            """The reply is saved by the thread that gets it, so an interruption of the main one does not lose it."""
            try:
                completion = self.endpoint.complete(**distinct[key])
            except Rejected as rejection:
                return rejection
            stored = {name: getattr(completion, name) for name in ("message", "finished", "model", "usage")}
            cache.write_value("answers", key, stored)
            return stored

        try:
            for key, reply in as_answered(ask, [key for key in distinct if key not in found], self.name.connections):
                if isinstance(reply, Rejected):
                    usage.refused += 1
                    usage.first_refusal = usage.first_refusal or str(reply)
                else:
                    found[key] = reply
                    usage.add(reply["usage"])
        except UserError as error:
            so_far = f" {usage.summary(self.name.model)}" if usage.replies else ""
            raise UserError(f"{error} {REMEDY}{so_far}") from None
        replies = {
            key: Reply(response_of(stored["message"], stored["finished"]), stored["model"], stored["usage"])
            for key, stored in found.items()
        }
        return [replies.get(key) for key in keys], usage

    def sample(self, seeded: Sequence[tuple[Group, int]], world: World) -> list[Reply | None]:
        """None where the server refuses. Every process calls this together, and the main one alone asks."""
        replies, self.usage = world.once(lambda: self.fetch([self.request(group, seed) for group, seed in seeded]))
        return replies
