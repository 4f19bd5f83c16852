"""Columns, and fields of a turn, that can mean "do not learn this". Each is obeyed or refused."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from pipeline.data import values
from pipeline.data.columns import plain_name
from pipeline.data.group import Group, Malformed, Message, Response, RuledOut, Thumb, Unusable
from pipeline.data.values import AnnotatedMessage, blank, show

Kind = Literal["good", "bad", "grade", "include", "exclude", "media"]

# What a true value says, by the column's name without its spaces and without a first word such as "is" or "user".
NAMES: dict[Kind, str] = {
    "good": "label ktotag thumb thumbs thumbsup feedback feedbacktype feedbackvalue vote like liked good correct "
    "helpful safe valid passed approved accepted",
    "bad": "bad thumbsdown dislike disliked downvoted wrong incorrect invalid rejected flagged harmful unsafe toxic",
    "grade": "rating score stars reward grade feedbackscore feedbackrating qualityscore",
    "include": "train trainable training loss lossweight lossmask weight sampleweight keep include usefortraining",
    "exclude": "exclude excluded skip ignore discard deleted removed mask masked donottrain donotuse notrain optout",
    "media": "image images imageurl imageurls imagepath imagepaths video videos audio audios",
}
KINDS = {name: kind for kind, names in NAMES.items() for name in names.split()}
PREFIX = re.compile("^(is|was|user|human|customer)")
OFTEN_TEXT = ("mask", "rejected")  # these are labels only where they are true or false
REVIEWS = ("approved", "accepted")  # beside an edit, these judge the edit, and any other label the first response
FILTERS = ("safe", "valid")  # a response that passes these has not yet been praised
UP_BUTTONS, DOWN_BUTTONS = {"thumbsup", "like", "liked"}, {"thumbsdown", "dislike", "disliked", "downvoted"}
YES, NO = {"true", "yes", "y", "1"}, {"false", "no", "n", "0"}
GOOD = {"good", "up", "thumbsup", "upvote", "like", "liked", "correct", "helpful", "accepted", "approved", "desirable"}
BAD = {"bad", "down", "thumbsdown", "downvote", "dislike", "disliked", "incorrect", "wrong", "unhelpful", "rejected"}
BAD |= {"nothelpful", "undesirable", "\N{THUMBS DOWN SIGN}"}
GOOD |= {"\N{THUMBS UP SIGN}"}
DECORATION = re.compile("[\\s_\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")  # with the skin tones of an emoji
LONGEST_WORD = 20
JUDGED_BAD = "judged bad"


@lru_cache(maxsize=4096)
def bare_name(name: str) -> str:
    """Of a field inside an object, such as `metadata.is_good`, only the last part counts."""
    bare = plain_name(name.rpartition(".")[2]).replace("_", "")
    bare = bare if bare in KINDS else PREFIX.sub("", bare)
    return bare.rstrip("0123456789") if KINDS.get(bare.rstrip("0123456789")) == "media" else bare


def kind_of(name: str) -> Kind | None:
    return KINDS.get(bare_name(name))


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


class Label(NamedTuple):
    name: str
    value: Any
    kind: Kind | None  # None for a column of another name, whose value is a word such as "thumbs down"

    def __str__(self) -> str:
        return f"{self.name} is {show(self.value)}"


@dataclass
class LabelReader:
    """For one source."""

    ignored: frozenset[str] = frozenset()  # plain names that the user told us to leave unread
    min_score: float | None = None
    has_met_scores: bool = False
    has_down_button: bool = False
    spellings: set[tuple[str, str]] = field(default_factory=set)  # the labels met so far whose value is 0 or -1

    def find(self, fields: Mapping[str, Any], parent: str = "") -> Iterator[Label]:
        """The labels among some fields, and inside those that are objects, such as `metadata`."""
        for key, value in fields.items():
            name = f"{parent}{key}"
            if self.ignored and {plain_name(name), plain_name(str(key))} & self.ignored:
                continue
            if kind := kind_of(name):
                self.has_down_button |= bare_name(name) in DOWN_BUTTONS
                may_be_text = bare_name(name) in OFTEN_TEXT or ("." in name and kind in ("include", "exclude"))
                if not blank(value) and (not may_be_text or word(value) in YES | NO):
                    yield Label(name, value, kind)
            elif isinstance(value, dict):
                yield from self.find(value, f"{name}.")
            elif isinstance(value, str) and word(value) in BAD:
                yield Label(name, value, None)
            elif isinstance(value, str) and value.startswith("{"):
                with suppress(Malformed):
                    yield from self.find(values.record(value), f"{name}.")

    def is_good(self, label: Label) -> bool:
        """Raises Malformed if the label says neither."""
        (name, value, kind), said = label, word(label.value)
        amount = number(value) if kind in ("grade", "include") else None
        if kind is None:
            obey = "" if "." in name else f",label={name} to obey it, or "
            raise Malformed(f"{label}, which may mark a bad response. Add {obey},ignore={name}")
        if kind == "grade" and amount is not None:  # 1 may be a thumb up or one star
            self.has_met_scores = True
            if self.min_score is None:
                raise Malformed(
                    f"{label}, which may mark a bad response. "
                    f"Add ,min_score=X to learn only from rows that reach X, or ,ignore={name} to learn from all"
                )
            return amount >= self.min_score
        if said in YES or said in NO:
            return (said in YES) == (kind not in ("bad", "exclude"))
        if kind == "include" and amount is not None and 0 <= amount < math.inf:  # a weight
            return amount > 0
        if kind in ("good", "grade") and (said in GOOD or said in BAD or said == "-1"):
            return said in GOOD
        if kind == "good" and bare_name(name) != "label" and said in ("positive", "negative"):  # else a sentiment
            return said == "positive"
        choices = "good nor bad" if kind in ("good", "grade") else "true nor false"
        raise Malformed(f"{label}, which is neither {choices}. Correct it, or add ,ignore={name}")

    def check_row(self, labels: Sequence[Label]) -> None:
        """Raises if no stage may use the row."""
        for label in labels:
            if label.kind == "media" and label.value not in ("[]", {}):
                raise Unusable(values.NOT_TEXT)
            if label.kind in ("include", "exclude") and not self.is_good(label):
                raise RuledOut(f"ruled out by {label.name}")

    def judge(self, labels: Sequence[Label], kinds: Sequence[Kind | None]) -> tuple[Label | None, str | None]:
        """A label of these kinds that calls a response bad, or else why one of them is unclear."""
        doubt = None
        for label in labels:
            try:
                if label.kind in kinds and not self.is_good(label):
                    return label, None
            except Malformed as cause:
                doubt = doubt or str(cause)
        return None, doubt

    def thumb(self, labels: Sequence[Label], turn: int) -> list[Thumb]:
        """One, or none where no clear label gives a verdict."""
        praised, blamed, doubt = False, False, None
        for label in labels:
            name, said = bare_name(label.name), word(label.value)
            if label.kind == "good" and said in ("0", "-1"):
                self.spellings.add((label.name, said))
                if self.spellings >= {(label.name, "0"), (label.name, "-1")}:
                    doubt = f"{label.name} holds both -1 and 0, so 0 may mean no vote. Leave those cells empty"
            with suppress(Malformed):
                if label.kind in ("good", "bad", "grade") and self.is_good(label):
                    praised |= label.kind != "bad" and name not in FILTERS
                elif label.kind in ("good", "bad", "grade"):  # of two buttons, one that was not pressed says nothing
                    blamed |= not (self.has_down_button and name in UP_BUTTONS)
        return [Thumb(turn, not blamed, doubt)] if praised or blamed else []

    def apply(self, group: Group, labels: Sequence[Label]) -> Group:
        """A doubt only stops a stage that would learn from the response: for PPO, `label` is often the right answer."""
        if group.edited:
            if self.judge([label for label in labels if bare_name(label.name) in REVIEWS], ["good"])[0]:
                raise RuledOut("the edit was not approved")
            return group
        if len(group.responses) > 1:
            if flag := self.judge(labels, ["bad"])[0]:
                raise RuledOut(f"ruled out by {flag.name}")
            if group.comparisons and (bad := self.judge(labels, ["good"])[0]):
                remedy = f"Correct it, or add ,ignore={bad.name}"
                return replace(group, doubt=f"{bad.name} may reverse this row's ranking, or rule it out. {remedy}")
            return group
        if not group.responses and all(message["role"] != "assistant" for message in group.prompt):
            return group
        bad, doubt = self.judge(labels, ["good", "bad", "grade", None])
        answers = [turn for turn, message in enumerate(group.prompt) if message["role"] == "assistant"]
        last = len(group.prompt) if group.responses else answers[-1]
        is_left_out = (group.responses[0].message if group.responses else group.prompt[last]).get("weight") == 0
        thumbs = group.thumbs if is_left_out else [*group.thumbs, *self.thumb(labels, last)]
        return replace(group, all_bad=group.all_bad or bool(bad), doubt=group.doubt or doubt, thumbs=thumbs)

    def apply_to_turns(self, group: Group) -> Group:
        """A turn that is marked stays in the conversation, and is not trained."""
        doubts: list[str | None] = [group.doubt]
        ranked = len(group.responses) > 1

        def is_marked(message: Message) -> bool:
            fields = message.fields if isinstance(message, AnnotatedMessage) else {}
            labels = list(self.find(fields))
            self.check_row([label for label in labels if label.kind == "media"])
            if message["role"] != "assistant":
                if not ranked and (bad := self.judge(labels, ["good", "bad"])[0]):
                    remedy = f"Move it to the answer that it judges, or add ,ignore={bad.name}"
                    doubts.append(f"{bad} in a {message['role']}'s turn. {remedy}")
                return False
            if not blank(fields.get("train_detail")):
                raise Unusable("a turn of which only a part is to be trained")
            try:
                self.check_row(labels)
            except RuledOut:
                return True
            bad, doubt = self.judge(labels, ["good", "bad"] if ranked else ["good", "bad", "grade", None])
            doubts.append(None if ranked else doubt)
            return bool(bad)

        def weighted(message: Message) -> Message:
            return dict(message, weight=0) if is_marked(message) else dict(message)

        def judged(response: Response) -> Response:
            if not ranked:
                return replace(response, message=weighted(response.message))
            flags = (*response.flags, JUDGED_BAD) if is_marked(response.message) else response.flags
            return replace(response, message=dict(response.message), flags=flags)

        prompt, responses = list(map(weighted, group.prompt)), list(map(judged, group.responses))
        doubt, thumbs = next(filter(None, doubts), None), [*group.thumbs, *self.turn_thumbs(group)]
        return replace(group, prompt=prompt, responses=responses, doubt=doubt, thumbs=thumbs)

    def turn_thumbs(self, group: Group) -> Iterator[Thumb]:
        """A turn that is left out of training has none, whatever else it says."""
        lone = [response.message for response in group.responses if len(group.responses) == 1]
        for turn, message in enumerate([*group.prompt, *lone]):
            if isinstance(message, AnnotatedMessage) and message["role"] == "assistant":
                labels = list(self.find(message.fields))
                with suppress(RuledOut):
                    self.check_row(labels)
                    if message.get("weight") != 0:
                        yield from self.thumb(labels, turn)
