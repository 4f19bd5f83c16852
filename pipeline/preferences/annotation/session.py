"""The kernel's side of the annotators' page.

The page refers to responses by their position on the screen. It is never told their stored order or their origin.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.console import Json
from pipeline.data.group import from_scores, standings
from pipeline.errors import UserError
from pipeline.hashing import digest, number
from pipeline.preferences.annotation.markup import message_view, response_views, to_html, tools_view
from pipeline.preferences.store.records import (
    RANKABLE,
    Item,
    Judgment,
    Record,
    check_label,
    person,
    tidy_name,
    voter_of,
)
from pipeline.preferences.store.store import Store
from pipeline.settings.parsing import explain

Position = Annotated[int, Field(ge=0, lt=RANKABLE.stop)]


class Answer(BaseModel):
    """Responses are named by their position on the page."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    key: str = Field(min_length=1)
    seconds: float = Field(ge=0)
    ranks: list[int] = Field([], max_length=RANKABLE.stop)
    skipped: bool = False
    all_bad: bool = False
    flags: list[tuple[Position, Literal["harmful", "untrue"]]] = []
    written: str = ""
    comment: str = ""


class Request(BaseModel):
    action: Literal["next", "submit", "back", "renew"]
    name: str
    item: int | None = None
    answer: Answer | None = None


def order_for(annotator: str, item: Item) -> list[int]:
    """The responses in the order in which this person sees them: random, and the same at every visit."""
    return sorted(range(len(item.group.responses)), key=lambda index: number(annotator, item.id, index))


class AnnotationSession:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.handed_out: set[tuple[str, int]] = set()

    def handle(self, message: Any) -> Json:
        try:
            request = Request.model_validate(message)
            name = self.spelling(request.name)
            if request.action == "renew":
                self.store.renew(name)
                return {}
            if request.action == "back":
                return self.back(name, request.item)
            answered = self.answered(name, request.item, request.answer) if request.action == "submit" else None
            return self.screen(name, self.store.lease(name, answered=answered))
        except ValidationError as error:
            return {"error": f"The page sent something unexpected ({explain(error.errors()[0])}) Reload it."}
        except UserError as error:
            return {"error": str(error).replace(f" {self.store.name}", "")}  # hide the store's address

    def spelling(self, typed: str) -> str:
        """A name typed with other capitals or spaces is the same person, who must not get an item twice."""
        name = tidy_name(typed)
        if not name:
            raise UserError("Give a name, so that you can continue later.")
        check_label("name", name)
        known = self.store.done()
        if name in known:
            return name
        return next((other for other in sorted(known) if person(other) == person(name)), name)

    def answered(self, name: str, named: int | None, answer: Answer | None) -> Record:
        if named is None or answer is None or (name, named) not in self.handed_out:
            raise UserError("This item was not given to you. Reload the page.")
        item = self.store.record(named).item
        shown = order_for(name, item)
        if len(answer.ranks) != (0 if answer.skipped else len(shown)) or any(
            at >= len(shown) for at, _ in answer.flags
        ):
            raise UserError(f"The answer does not fit this item's {len(shown)} responses. Reload the page.")
        by_position = Judgment(
            name,
            from_scores([-rank for rank in answer.ranks]),
            all_bad=answer.all_bad,
            flags=answer.flags,
            written=answer.written.strip(),
            comment=answer.comment.strip(),
            skipped=answer.skipped,
            shown=range(len(shown)),
            seconds=round(answer.seconds, 2),
            key=digest(name, item.id, answer.key)[:32],
        )
        return Record(item, [by_position.renumbered(shown)])

    def back(self, name: str, before: int | None) -> Json:
        trail = self.store.trail(name)
        earlier = trail[: trail.index(before)] if before in trail else trail
        if not earlier:
            raise UserError("There is no earlier item.")
        record = self.store.record(earlier[-1])
        last = next(judgment for judgment in record.current if judgment.voter == voter_of("human", name))
        shown = order_for(name, record.item)
        shares = [share or 0 for share in standings(len(shown), last.comparisons)]
        places = sorted(set(shares), reverse=True)
        given = {
            "ranks": [1 + places.index(shares[index]) if last.comparisons else None for index in shown],
            "flags": [[shown.index(index), flag] for index, flag in last.flags],
        } | {field: getattr(last, field) for field in ("skipped", "all_bad", "written", "comment")}
        return self.screen(name, record.item) | {"given": given}

    def screen(self, name: str, item: Item | None) -> Json:
        progress = self.store.progress()
        if item:
            self.handed_out.add((name, item.number))
        plan = self.store.plan()
        return {
            "name": name,
            "done": self.store.done().get(name, 0),
            "collected": progress.collected,
            "needed": progress.needed,
            "guidelines": to_html(plan.guidelines),
            "renew_seconds": 60 * plan.lease_minutes / 6,
            "item": item_view(name, item) if item else None,
        }


def item_view(name: str, item: Item) -> Json:
    group = item.group
    tools = [{"role": "tools"} | tools_view(group.tools)] if group.tools else []
    responses = [group.responses[index] for index in order_for(name, item)]
    views = response_views([response.message for response in responses])
    return {
        "number": item.number,
        "draft": digest(name, item.id, group.prompt, [response.message for response in responses])[:16],
        "turns": [*tools, *({"role": turn["role"]} | message_view(turn) for turn in group.prompt)],
        "responses": [view | {"finished": response.finished} for view, response in zip(views, responses, strict=True)],
    }
