"""The annotators' widget."""

import os
from pathlib import Path
from typing import Any

import anywidget

from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.store import Store

PAGE = Path(__file__).with_name("annotation") / "page"


class RankingWidget(anywidget.AnyWidget):
    """Rank the items of a store. No item or vote is part of the widget's state, so none is saved with a notebook."""

    # anywidget takes one module as text, so the script's parts are joined here.
    _esm = "\n".join((PAGE / name).read_text("utf-8") for name in ("ranking.js", "view.js", "widget.js"))
    _css = (PAGE / "widget.css").read_text("utf-8")

    def __init__(self, store: str | os.PathLike[str]) -> None:
        session = AnnotationSession(Store(store, "write"))
        super().__init__()

        def reply(_: Any, message: dict[str, Any], __: Any) -> None:
            self.send({"id": message.get("id")} | session.handle(message))

        self.on_msg(reply)
