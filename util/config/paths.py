"""Whether the data that a flag names is here, told without opening it."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import UserError

_PATTERN_MARKS = frozenset("*?{[")


def check_exists(name: str, path: str | None) -> None:
    if path and _PATTERN_MARKS.isdisjoint(path) and not os.path.exists(os.path.expanduser(path)):
        raise UserError(f"--{name} {path} does not exist.")


def is_here(data_path: str) -> bool:
    """Whether the path exists; for a pattern of shards, whether their folder does."""
    path = Path(data_path).expanduser()
    return (path if _PATTERN_MARKS.isdisjoint(path.name) else path.parent).exists()
