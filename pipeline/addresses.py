"""Addresses of stores and servers, with their secrets kept apart."""

import re
from collections.abc import Iterable
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

HIDDEN = "***"
# Every other parameter of a URL is taken for a secret.
PUBLIC_PARAMETERS = {"host", "port", "user", "dbname", "options", "service", "sslmode", "connect_timeout"}
PUBLIC_PARAMETERS |= {"application_name", "api-version", "model"}
URL_START = re.compile(r"\s*[A-Za-z][\w+.:-]*://")
# What people type for a URL: one with a slash or its scheme missing, or libpq's `host=... password=...`.
ALMOST_URL = re.compile(r"\s*([\w+.-]{2,}:|[\w+]+//)[^\\]*@|(.*[\s;])?password\s*=", re.IGNORECASE)
MALFORMED = "The address is malformed. Write a store's as postgresql://USER:PASSWORD@HOST/NAME, with @ as %40."


class Address(str):
    """A path or a URL. As text it holds no secret, so it is safe in any file or message. `whole` is for connecting."""

    whole: str
    secrets: tuple[str, ...]

    def __new__(cls, whole: str) -> Self:
        whole = getattr(whole, "whole", whole)
        public, secrets = split_secrets(whole.strip()) if is_url(whole) else (whole, [])
        address = super().__new__(cls, public)
        address.whole, address.secrets = whole.strip() if is_url(whole) else whole, tuple(filter(None, secrets))
        return address

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (self.whole,)

    def hide(self, text: str) -> str:
        """For the words of a driver or a server, which may quote what they were sent."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text


def is_url(text: str) -> bool:
    return bool("://" in text or ALMOST_URL.match(text))


def split_secrets(url: str) -> tuple[str, list[str]]:
    """The URL without its secrets, and those. Raises ValueError, which quotes nothing, if they cannot be told apart."""
    if not URL_START.match(url):  # it may be in quotes, or follow NAME=
        raise ValueError(MALFORMED)
    split = split_web_login if url.lower().startswith("http") else split_database_login
    start, password, rest = split(url)
    place, mark, query = rest.partition("?")
    shown, secrets = [], [password, unquote(password)]
    for parameter in query.split("&") if query else ():
        name, equals, value = parameter.partition("=")
        if name in PUBLIC_PARAMETERS and "password" not in value.lower():
            shown.append(parameter)
        else:
            shown.append(f"{name}={HIDDEN}" if equals else HIDDEN)
            secrets += [value if equals else name, *(plain for _, plain in parse_qsl(parameter))]
    return f"{start}{place}{mark}{'&'.join(shown)}", secrets


def split_web_login(url: str) -> tuple[str, str, str]:
    """The URL up to its host, its password, and the rest."""
    try:
        parts = urlsplit(url)
        has_login = "@" in parts.netloc or (parts.port is None and ":" in parts.netloc.rpartition("]")[2])
    except ValueError:
        has_login = True
    if has_login:
        raise ValueError(
            "An http or https URL takes a host and a port, and no user or password. A key goes in ALIGN_JUDGE_KEY."
        )
    return "", "", url.partition("#")[0]


def split_database_login(url: str) -> tuple[str, str, str]:
    from sqlalchemy import make_url  # slow to import, and most addresses are paths
    from sqlalchemy.exc import ArgumentError

    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise ValueError(MALFORMED) from None
    if parsed.password is None:
        return "", "", url
    scheme, _, login = url.partition("://")
    user, _, after_user = login.partition(":")
    password, _, rest = after_user.partition("@")
    if "@" in rest:  # a part of the password would pass for the host's name
        raise ValueError(MALFORMED)
    return f"{scheme}://{user}:{HIDDEN}@", password, rest


def public(text: str) -> str:
    """Text that holds an address from some point to its end, such as `--store=URL`, without the secrets."""
    start = re.search(r"[A-Za-z][\w+.-]*://", text)
    before, address = (text[: start.start()], text[start.start() :]) if start else ("", text)
    try:
        return before + Address(address)
    except ValueError:
        return before + HIDDEN


def without_secrets(message: str, given: Iterable[str]) -> str:
    """For an error that quotes what the user typed, before anything was known to be an address."""
    for text in sorted(given, key=len, reverse=True):
        message = message.replace(text, public(text))
    return message
