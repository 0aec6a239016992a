"""The clock for time limits. It does not count the time spent compiling."""

from __future__ import annotations

import contextlib
import time
from typing import Iterator

#: The seconds that each of this process's compilations has taken.
compilations: list[float] = []


def now() -> float:
    return time.monotonic() - sum(compilations)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    began = time.monotonic()
    yield
    compilations.append(time.monotonic() - began)
