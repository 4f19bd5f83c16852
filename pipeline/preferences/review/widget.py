"""The lead's view in a notebook."""

import json
import os
from typing import Any

import anywidget

from pipeline.preferences.annotation import assets
from pipeline.preferences.review.session import ReviewSession
from pipeline.preferences.store.store import Store


class ReviewWidget(anywidget.AnyWidget):
    """Review a store and rule on it. No item or vote is in its state, so none is saved with a notebook."""

    _esm = assets.REVIEW_SCRIPT + assets.joined(assets.REVIEW, "notebook.js")
    _css = assets.REVIEW_STYLE

    def __init__(self, store: str | os.PathLike[str]) -> None:
        session = ReviewSession(Store(store))
        super().__init__()

        def reply(_: Any, message: dict[str, Any], __: Any) -> None:
            # As text, since a model's answer may hold half of a surrogate pair, which the kernel cannot send.
            self.send({"id": message.get("id"), "json": json.dumps(session.handle(message.get("request")))})

        self.on_msg(reply)
