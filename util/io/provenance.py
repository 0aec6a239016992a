"""Checksums of the files that we wrote, so that a user's own or edited file is not replaced."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ..errors import UserError
from .files import cache_folder, write_text


def remember(path: Path) -> None:
    """Record that we wrote `path`. If the cache is unwritable, it will count as the user's."""
    with contextlib.suppress(UserError, OSError):
        write_text(_record(path), _digest(path))


def is_ours(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return _record(path).read_text() == _digest(path)
    return False


def refuse_to_replace(path: Path, remedy: str = "Choose another name, or pass --overwrite") -> None:
    if path.is_file() and path.stat().st_size and not is_ours(path):
        raise UserError(
            f"{path} would be replaced, and it has been edited or was not written by ipumae. "
            f"{remedy}."
        )


def _record(path: Path) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
    return cache_folder() / "written" / name


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
