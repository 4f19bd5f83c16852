"""A group becomes token sequences, in the form that a stage trains on."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pipeline.data.group import Comparison, Group, Response, Unusable, pool
from pipeline.data.uses import Use
from pipeline.models.chat import Chat

Purpose = Literal["sft", "reward", "dpo", "generate"]


@dataclass(frozen=True)
class Example:
    """A tokenised group. A reward model reads whole conversations, so there `prompt` is empty."""

    prompt: list[int]
    responses: Sequence[list[int]] = ()
    comparisons: Sequence[Comparison] = ()
    trained: Sequence[bool] = ()  # for SFT, which tokens of the one response are the assistant's
    characters: Sequence[int] = ()  # each response's length, for the "longer reply wins" baseline
    group: Group | None = field(default=None, compare=False)  # for generation, which hands text to a reward
    sound: Sequence[bool] = ()  # which compared responses are fit to be imitated

    @property
    def sequences(self) -> list[list[int]]:
        return [self.prompt + response for response in self.responses] or [self.prompt]


def encode_demonstration(chat: Chat, group: Group, limit: int) -> tuple[list[Example], int]:
    """Every assistant turn is trained after exactly the prompt that would generate it.

    Turns join into one sequence for as long as the template leaves the history as it was generated.
    """
    (last,) = chat.turns(group.prompt, group.responses, group.tools)
    length = max(len(last.whole), len(last.prompt) + len(last.response))
    if length > limit:
        return [], length
    opening = next(index for index, message in enumerate(group.prompt) if message["role"] == "user")
    turns = [
        chat.turns(group.prompt[:index], [Response(message)], group.tools)[0]
        for index, message in enumerate(group.prompt)
        if index > opening and message["role"] == "assistant"
        if message.get("weight") != 0 and not Response(message).empty
    ]
    examples: list[Example] = []
    for prompt, response, _ in turns + ([last] if group.responses[0].message.get("weight") != 0 else []):
        length = max(length, len(prompt) + len(response))
        so_far = examples[-1].sequences[0] if examples else None
        if so_far is None or prompt[: len(so_far)] != so_far:
            examples.append(Example(prompt, [response], trained=[True] * len(response)))
            continue
        earlier, between = examples.pop(), prompt[len(so_far) :]
        trained = [*earlier.trained, *[False] * len(between), *[True] * len(response)]
        examples.append(Example(earlier.prompt, [earlier.responses[0] + between + response], trained=trained))
    if not examples:
        raise Unusable("every turn has weight 0")
    return examples, length


def encode_preference(chat: Chat, group: Group, whole: bool) -> tuple[list[Example], int]:
    turns = chat.turns(group.prompt, group.responses, group.tools)
    responses = [chat.scored(turn.whole) if whole else turn.response for turn in turns]
    kept, comparisons = pool([tuple(response) for response in responses], group.comparisons)
    if not comparisons:
        raise Unusable("equal responses")
    characters = [len(group.responses[index].text) for index in kept]
    fit = [group.responses[i].finished and not group.responses[i].flags and not group.all_bad for i in kept]
    example = Example(
        [] if whole else turns[0].prompt, [responses[i] for i in kept], comparisons, (), characters, sound=fit
    )
    return [example], max(max(len(turn.whole), len(turn.prompt) + len(turn.response)) for turn in turns)


def encode_prompt(chat: Chat, group: Group, limit: int) -> tuple[list[Example], int]:
    prompt = chat.prompt(group.prompt, group.tools)
    return [Example(prompt, group=group)], len(prompt)


# For each purpose: what is taken from a group, and a function that returns its examples and its length.
ENCODERS: dict[Purpose, tuple[Use, Callable[[Chat, Group, int], tuple[list[Example], int]]]] = {
    "sft": ("demonstrations", encode_demonstration),
    "reward": ("preferences", lambda chat, group, _: encode_preference(chat, group, whole=True)),
    "dpo": ("preferences", lambda chat, group, _: encode_preference(chat, group, whole=False)),
    "generate": ("prompts", encode_prompt),
}


def latest_turns(group: Group, fits: Callable[[Group], bool]) -> Group | None:
    """Drop as few of the oldest exchanges as will make a conversation fit. System messages stay."""
    starts = [index for index, message in enumerate(group.prompt) if message["role"] == "user"][1:]

    def since(start: int) -> Group:
        system = [message for message in group.prompt[:start] if message["role"] == "system"]
        return replace(group, prompt=system + group.prompt[start:])

    found = bisect_left(starts, True, key=lambda start: fits(since(start)))
    return since(starts[found]) if found < len(starts) else None
