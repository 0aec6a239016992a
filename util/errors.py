"""The ways a command ends early, and their exit codes."""

from __future__ import annotations

import difflib
from typing import Iterable


class Failure(Exception):
    """An end with a known cause: people see the message and no traceback."""

    exit_code = 1
    #: Whether every rank raises it at the same point, so that the first may speak for all.
    on_all_ranks = False
    shown = False

    def shared(self) -> Failure:
        self.on_all_ranks = True
        return self


class UserError(Failure):
    """Bad settings, data or weights. The message names the cause and the remedy."""

    exit_code = 2


class Outage(UserError):
    """The data's storage stayed away for longer than --retry_seconds."""


class Diverged(Failure):
    """Too many updates in a row were not finite."""

    exit_code = 3


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence, with a leading space, that offers the nearest known name; or nothing."""
    typed, names = word.lower(), {name.lower(): name for name in known}
    for name in difflib.get_close_matches(typed, names, n=3, cutoff=0.5):
        if _is_close(typed, name):
            return f" Did you mean {prefix}{names[name]}?"
    return ""


def _is_close(word: str, name: str) -> bool:
    """A slip of the fingers, or a name with its start or its end left off."""
    short, long = sorted((word, name), key=len)
    if len(short) >= 4 and (long.startswith(short) or long.endswith(short)):
        return True
    is_swap = sorted(word) == sorted(name) and sum(a != b for a, b in zip(word, name)) == 2
    blocks = difflib.SequenceMatcher(None, word, name).get_opcodes()
    slips = sum(max(b - a, d - c) for kind, a, b, c, d in blocks if kind != "equal")
    return is_swap or slips <= min(3, max(1, (len(long) + 2) // 4))
