"""Progress through a set of images: a bar on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import contextlib
import logging
import sys
from time import monotonic
from typing import Callable, Iterator

from ..io.bar import Bar

_SECONDS_BETWEEN_LINES = 10.0
log = logging.getLogger("ipumae")


@contextlib.contextmanager
def counting(total: int) -> Iterator[Callable[[int], object]]:
    """Yields the function to call with each number of images done."""
    if sys.stderr.isatty():
        with Bar(total=total, unit=" images", leave=False, dynamic_ncols=True, delay=1) as bar:
            yield bar.update
        return
    done, start = 0, monotonic()
    last = start

    def advance(count: int) -> None:
        nonlocal done, last
        done, now = done + count, monotonic()
        if now - last >= _SECONDS_BETWEEN_LINES and 0 < done < total:
            last, rate = now, done / (now - start)
            left = Bar.format_interval((total - done) / rate)
            log.info(f"{done:,}/{total:,} images, {rate:,.1f} images/s, {left} left")

    yield advance
