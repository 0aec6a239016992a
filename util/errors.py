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


class Diverged(Failure):
    """Too many updates in a row were not finite."""

    exit_code = 3


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence, with a leading space, that offers the nearest known name; or nothing."""
    near = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {prefix}{near[0]}?" if near else ""
