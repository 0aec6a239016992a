"""Atomic file writes, JSON output and format versions."""

from __future__ import annotations

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any, Callable, Iterator

from ..errors import UserError

PARTIAL_SUFFIX = ".partial"


def cache_folder() -> Path:
    """This user's cache folder. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ipumae"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. Free some space or choose a "
            "writable --output; the files that were there are unharmed."
        ) from error


@contextlib.contextmanager
def atomic(path: Path, only_if: Callable[[], bool] = lambda: True) -> Iterator[Path]:
    """Yield a scratch path that replaces `path`, synced to disk, if the block ends well.

    The new file has the old one's mode. `only_if` is asked at the last moment, after the sync.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            mode = path.stat().st_mode & 0o777 if path.is_file() else None
            if mode is not None:  # A private file is never readable by others, even for a moment.
                scratch.touch(mode | 0o600)
            yield scratch
            if mode is not None:
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    scratch.chmod(mode)
            sync(scratch)
            if only_if():
                os.replace(scratch, path)
            with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
                sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_version(found: Any, newest: int, what: object) -> None:
    """Refuse a stored format that this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(
            f"{what} has format version {found!r}, and this ipumae reads up to version {newest}. "
            "Upgrade ipumae."
        )
