"""Web addresses, whose passwords and queries must reach no log and no file."""

from __future__ import annotations

import re

_ADDRESS = re.compile(r"([a-zA-Z][\w+.-]*://)(?:[^/]*@)?([^?#]*)(?:[?#].*)?", re.DOTALL)


class Address(str):
    """A URL whose text has no password or query. Downloads use `whole`."""

    whole: str


def concealed(text: str) -> str:
    """An `Address` if `text` is a URL with a password or query, and else `text` itself."""
    match = _ADDRESS.fullmatch(text)
    if match is None or match[1] + match[2] == text:
        return text
    address = Address(match[1] + match[2])
    address.whole = text
    return address


def revealed(text: str) -> str:
    return text.whole if isinstance(text, Address) else text
