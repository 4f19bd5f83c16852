"""The script and style of the lead's view, which the server and the notebook's widget share."""

from pathlib import Path

PAGE = Path(__file__).with_name("page")
PARTS = ("parts.js", "overview.js", "items.js", "item.js", "review.js")


def script(entry: str) -> str:
    """One module, as anywidget needs it: the parts, and then the entry that connects them to Python."""
    return "\n".join((PAGE / name).read_text("utf-8") for name in (*PARTS, entry))


def style() -> str:
    """It adds to the style of the annotators' page."""
    return (PAGE / "review.css").read_text("utf-8")
