"""A disk cache of archives' indexes, so that the next job need not scan them again."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import zlib
from pathlib import Path
from typing import Any, Callable

from ...errors import UserError
from ...io.files import atomic, cache_folder

_CACHE_VERSION = 2
_CLOCK_TICK_S = 2  # A file younger than this may change again and keep its time.
_NO_CACHE = (OSError, KeyError, RuntimeError)  # The last two: the user has no home.


def cached(path: str, question: str, find: Callable[[], list[Any]]) -> list[Any]:
    """The JSON value that `find()` gives, cached by the file's size and time, and `question`."""
    status = os.stat(path)
    key = [_CACHE_VERSION, status.st_size, status.st_mtime_ns]
    with contextlib.suppress(*_NO_CACHE, ValueError, TypeError, zlib.error):
        stored_key, stored = json.loads(zlib.decompress(_entry(path, question).read_bytes()))
        if stored_key == key:
            return stored
    found = find()
    if abs(time.time() - status.st_mtime) > _CLOCK_TICK_S:
        with contextlib.suppress(*_NO_CACHE, UserError), atomic(_entry(path, question)) as scratch:
            scratch.write_bytes(zlib.compress(json.dumps([key, found]).encode()))
    return found


def _entry(path: str, question: str) -> Path:
    name = hashlib.sha256(os.fsencode(f"{os.path.realpath(path)}\0{question}")).hexdigest()
    return cache_folder() / "indexes" / name
