"""The links that `align annotate` prints."""

import os
import secrets
from dataclasses import dataclass

from filelock import FileLock
from platformdirs import user_state_path

from pipeline.console import Json
from pipeline.errors import UserError
from pipeline.preferences.annotation.access import TOKEN


def chosen_token() -> str | None:
    token = os.environ.get("ALIGN_TOKEN") or None
    if token and not TOKEN.fullmatch(token):
        raise UserError("ALIGN_TOKEN must be at least 16 letters, digits, - or _. Unset it to get a random token.")
    return token


def lead_key() -> str:
    """The secret from which this user's tokens are derived, so that the same links can be printed again.

    It is kept apart from the store, which gets copied and shared. If it is lost, the printed links still work.
    """
    path = user_state_path("align") / "link-key"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
            if not (key := file.read()):
                file.write(key := secrets.token_hex(32))
    except OSError as error:
        raise UserError(
            f"The key to the links cannot be kept in {path}: {error.strerror}. Set XDG_STATE_HOME to another folder."
        ) from None
    return key


@dataclass(frozen=True)
class Invitations:
    """Tokens for the lead, for the whole team, and for single people."""

    url: str
    lead: str
    shared: str | None
    people: dict[str, str]
    revoked: list[str]

    def to_json(self) -> Json:
        return {
            "lead": f"{self.url}lead/?token={self.lead}",
            "shared": self.shared and f"{self.url}?token={self.shared}",
            "people": {name: f"{self.url}?token={token}" for name, token in self.people.items()},
            "revoked": self.revoked,
        }

    def __str__(self) -> str:
        """Only what may be passed on to annotators."""
        links = self.to_json()
        people = [f"{name}\t{link}" for name, link in links["people"].items()]
        return "\n".join([links["shared"], *people] if self.shared else people)
