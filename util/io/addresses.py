"""Web addresses, whose passwords and queries must reach no log and no file."""

from __future__ import annotations

import re

_ADDRESS = re.compile(r"([a-zA-Z][\w+.-]*://)(?:[^/]*@)?([^?#]*)(?:[?#].*)?", re.DOTALL)


class Address(str):
    """As text it has no secret. Only a download asks for the `whole`."""

    whole: str


def concealed(text: str) -> str:
    """Any other text is returned as it is."""
    match = _ADDRESS.fullmatch(text)
    if match is None or match[1] + match[2] == text:
        return text
    address = Address(match[1] + match[2])
    address.whole = text
    return address


def revealed(text: str) -> str:
    return text.whole if isinstance(text, Address) else text
