"""What each kind of stage takes from a group."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from pipeline.data.group import Group, Response, Unusable, pool, standings

Use = Literal["groups", "prompts", "demonstrations", "preferences"]
Purpose = Literal["sft", "reward", "dpo", "ppo", "text"]  # every command that generates reads as ppo does
USE_FOR: dict[Purpose, Use] = {
    "sft": "demonstrations",
    "reward": "preferences",
    "dpo": "preferences",
    "ppo": "prompts",
    "text": "groups",
}

NO_RESPONSE = "no response"
NO_RANKING = "no ranking"


def as_prompt(group: Group) -> Group:
    return replace(group, responses=(), comparisons=())


def last_exchange(group: Group) -> Group:
    """Cut a conversation that ends unanswered back to its last assistant turn, which becomes the response."""
    roles = [message["role"] for message in group.prompt]
    for index in range(len(roles) - 1, roles.index("user"), -1):
        if roles[index] == "assistant" and roles[index - 1] != "assistant" and group.prompt[index].get("weight") != 0:
            return replace(group, prompt=group.prompt[:index], responses=[Response(group.prompt[index])])
    return group


def as_demonstration(group: Group) -> Group:
    """The only response, or the best of a ranking."""
    if not group.responses:
        group = last_exchange(group)
    if all(response.empty for response in group.responses):
        raise Unusable(NO_RESPONSE)
    if group.all_bad:
        raise Unusable("judged bad")
    best = list(group.responses)
    if len(best) > 1:
        if not group.comparisons:
            raise Unusable(NO_RANKING)
        shares = standings(len(best), group.comparisons)
        top = max(share for share in shares if share is not None)
        best = [response for response, share in zip(best, shares, strict=True) if share == top]
    response = min(best, key=lambda tied: (tied.empty, bool(tied.flags), not tied.finished))
    if response.empty:
        raise Unusable(NO_RESPONSE)
    if response.flags:
        raise Unusable("flagged response")
    if not response.finished:
        raise Unusable("unfinished response")
    return replace(group, responses=[response], comparisons=())


def as_preference(group: Group) -> Group:
    """The distinct responses that were compared with one another."""
    if all(response.empty for response in group.responses):
        raise Unusable(NO_RESPONSE)
    if not group.comparisons:
        raise Unusable(NO_RANKING)
    names = [
        None if response.empty else json.dumps({**response.message, "content": response.text.strip()}, sort_keys=True)
        for response in group.responses
    ]
    kept, comparisons = pool(names, group.comparisons)
    if not comparisons:
        raise Unusable("empty response" if None in names else "equal responses")
    return replace(group, responses=[group.responses[index] for index in kept], comparisons=comparisons)


USES: dict[Use, Callable[[Group], Group]] = {
    "groups": lambda group: group,
    "prompts": as_prompt,
    "demonstrations": as_demonstration,
    "preferences": as_preference,
}
