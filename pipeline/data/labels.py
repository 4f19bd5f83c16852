"""Columns, and fields of a turn, that can mean "do not learn this". Each is obeyed or refused."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from pipeline.data import values
from pipeline.data.columns import plain_name
from pipeline.data.group import Group, Malformed, Message, Response, RuledOut, Unusable
from pipeline.data.values import AnnotatedMessage, blank, show

Kind = Literal["good", "bad", "grade", "include", "exclude", "media"]

# What a true value says, by the column's name without its spaces and without a first word such as "is" or "user".
NAMES: dict[Kind, str] = {
    "good": "label ktotag thumb thumbs thumbsup feedback vote like liked good correct helpful approved accepted",
    "bad": "bad thumbsdown dislike disliked downvoted wrong incorrect flagged harmful unsafe toxic",
    "grade": "rating score stars reward grade",
    "include": "train trainable training loss lossweight lossmask weight sampleweight keep include usefortraining",
    "exclude": "exclude excluded skip ignore discard deleted removed masked donottrain donotuse notrain optout",
    "media": "image images imageurl imageurls imagepath imagepaths video videos audio audios",
}
KINDS = {name: kind for kind, names in NAMES.items() for name in names.split()}
PREFIX = re.compile("^(is|was|user|human|customer)")
YES, NO = {"true", "yes", "y", "1"}, {"false", "no", "n", "0"}
GOOD = {"good", "up", "thumbsup", "upvote", "like", "liked", "correct", "helpful", "accepted", "approved", "desirable"}
BAD = {"bad", "down", "thumbsdown", "downvote", "dislike", "disliked", "incorrect", "wrong", "unhelpful", "rejected"}
BAD |= {"nothelpful", "undesirable", "\N{THUMBS DOWN SIGN}"}
GOOD |= {"\N{THUMBS UP SIGN}"}
DECORATION = re.compile("[\\s_\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")  # with the skin tones of an emoji
LONGEST_WORD = 20
JUDGED_BAD = "judged bad"


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    bare = plain_name(name).replace("_", "")
    return KINDS.get(bare) or KINDS.get(PREFIX.sub("", bare))


def word(value: Any) -> str:
    """A short value in one spelling: `Thumbs down` is `thumbsdown`, and `+1.0` is `1`."""
    if isinstance(value, list | dict) or len(spelt := str(value).strip()) > LONGEST_WORD:
        return ""
    return short_word(spelt)


@lru_cache(maxsize=4096)
def short_word(spelt: str) -> str:
    return DECORATION.sub("", spelt.lower()) if (amount := number(spelt)) is None else format(amount, "g")


def number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else values.numeric(value)
    except Malformed:
        return None


@dataclass(frozen=True)
class Labels:
    """Reads the labels of one source's rows."""

    ignored: frozenset[str]  # plain names that the user told us to leave unread
    min_score: float | None

    def is_good(self, name: str, value: Any) -> bool:
        """Raises Malformed if the value says neither."""
        kind, said = kind_of(name), word(value)
        amount = number(value) if kind in ("grade", "include") else None
        if kind == "grade" and amount is not None:  # 1 may be a thumb up or one star
            if self.min_score is None:
                raise Malformed(
                    f"{name} is {show(value)}, which may mark a bad response. "
                    f"Add ,min_score=X to learn only from rows that reach X, or ,ignore={name} to learn from all"
                )
            return amount >= self.min_score
        if said in YES or said in NO:
            return (said in YES) == (kind not in ("bad", "exclude"))
        if kind == "include" and amount is not None and 0 <= amount < math.inf:  # a weight
            return amount > 0
        if kind in ("good", "grade") and (said in GOOD or said in BAD or said == "-1"):
            return said in GOOD
        if kind == "good" and name != "label" and said in ("positive", "negative"):  # a label may be a sentiment
            return said == "positive"
        choices = "good nor bad" if kind in ("good", "grade") else "true nor false"
        raise Malformed(f"{name} is {show(value)}, which is neither {choices}. Correct it, or add ,ignore={name}")

    def given(self, fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The fields that are not blank or ignored, with those of an object such as `metadata`."""
        for name, value in fields.items():
            if not blank(value) and plain_name(name) not in self.ignored:
                yield name, value
                if isinstance(value, dict) and not kind_of(name):
                    labels = {key: item for key, item in value.items() if kind_of(str(key)) in ("good", "bad")}
                    yield from self.given(labels)

    def check_row(self, fields: Mapping[str, Any]) -> None:
        """Raises if no stage may use the row."""
        for name, value in self.given(fields):
            if (kind := kind_of(name)) == "media" and value not in ("[]", {}):
                raise Unusable(values.NOT_TEXT)
            if kind in ("include", "exclude") and not self.is_good(name, value):
                raise RuledOut(f"ruled out by {name}")

    def judge(self, fields: Mapping[str, Any], ranked: bool) -> tuple[bool, str | None]:
        """Whether the fields call a response bad, and why that cannot be told, if it cannot."""
        bad, doubt = False, None
        for name, value in self.given(fields):
            kind = kind_of(name)
            if kind is None and not ranked and isinstance(value, str) and word(value) in BAD:
                remedy = f"Add ,label={name} to obey it, or ,ignore={name}"
                doubt = doubt or f"{name} is {show(value)}, which may mark a bad response. {remedy}"
            elif kind in ("good", "bad") or (kind == "grade" and not ranked):
                try:
                    bad |= not self.is_good(name, value)
                except Malformed as cause:
                    doubt = doubt or (None if ranked else str(cause))
        return bad, None if bad else doubt

    def apply(self, group: Group, fields: Mapping[str, Any]) -> Group:
        """`fields` are the row's columns that its shape does not read.

        A doubt only stops a stage that would learn from the response: for PPO, `label` is often the right answer.
        """
        if not group.responses and all(message["role"] != "assistant" for message in group.prompt):
            return group
        ranked = len(group.responses) > 1
        bad, doubt = self.judge(fields, ranked)
        if ranked and bad and group.comparisons:
            name = next(name for name, value in self.given(fields) if self.judge({name: value}, ranked)[0])
            bad, doubt = (
                False,
                f"{name} may reverse this row's ranking, or rule it out. Correct it, or add ,ignore={name}",
            )
        if not bad and not doubt:
            return group
        return replace(group, all_bad=group.all_bad or (bad and not ranked), doubt=group.doubt or doubt)

    def apply_to_turns(self, group: Group) -> Group:
        """A turn that is marked stays in the conversation, and is not trained."""
        doubts: list[str | None] = [group.doubt]

        def is_marked(message: Message, ranked: bool = False) -> bool:
            fields = message.fields if isinstance(message, AnnotatedMessage) else {}
            media = {name: value for name, value in fields.items() if kind_of(name) == "media"}
            self.check_row(media)
            if message["role"] != "assistant":
                return False
            if not blank(fields.get("train_detail")):
                raise Unusable("a turn of which only a part is to be trained")
            try:
                self.check_row(fields)
            except RuledOut:
                return True
            bad, doubt = self.judge(fields, ranked)
            doubts.append(doubt if len(group.responses) < 2 else None)
            return bad

        def weighted(message: Message) -> Message:
            return dict(message, weight=0) if is_marked(message) else dict(message)

        def flagged(response: Response) -> Response:
            flags = (*response.flags, JUDGED_BAD) if is_marked(response.message, ranked=True) else response.flags
            return replace(response, message=dict(response.message), flags=flags)

        if len(group.responses) > 1:
            responses = [flagged(response) for response in group.responses]
        else:
            responses = [replace(response, message=weighted(response.message)) for response in group.responses]
        prompt = [weighted(message) for message in group.prompt]
        return replace(group, prompt=prompt, responses=responses, doubt=next(filter(None, doubts), None))
