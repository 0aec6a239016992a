"""One pass over every image, in order, on several cores and in bounded memory."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Callable, Iterator, TypeVar

from ...config.batch import usable_cores
from ..codecs.picture import BadImage

T = TypeVar("T")

MOST_WORKERS = 16


@dataclass(frozen=True)
class Unreadable:
    reason: str


def attempt(work: Callable[[int], T], index: int) -> T | Unreadable:
    try:
        return work(index)
    except BadImage as error:
        return Unreadable(str(error))
    except OSError as error:
        return Unreadable(error.strerror or str(error))


def map_images(
    work: Callable[[int], T], count: int, workers: int | None, title: str
) -> Iterator[T | Unreadable]:
    """Yield `work(index)` for each image in order. `workers=None` is a thread for each core."""
    from ...io.bar import Bar

    workers = min(usable_cores(), MOST_WORKERS) if workers is None else workers
    one = partial(attempt, work)
    results = _threaded(one, count, workers) if workers > 1 else map(one, range(count))
    yield from Bar(results, title, count, leave=False, unit=" images", disable=None)


def _threaded(work: Callable[[int], T], count: int, workers: int) -> Iterator[T]:
    # Reading, decoding and resizing release the GIL, and threads hand back pixels uncopied.
    # These are daemons, unlike an executor's: one that waits for storage must not delay an exit.
    tasks: SimpleQueue[tuple[int, Future[T]] | None] = SimpleQueue()

    def serve() -> None:
        for index, future in iter(tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(index))
                except BaseException as error:
                    future.set_exception(error)

    pending: deque[Future[T]] = deque()
    try:
        for index in range(count):
            if index < workers:
                threading.Thread(target=serve, daemon=True).start()
            pending.append(Future())
            tasks.put((index, pending[-1]))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for _ in range(workers):
            tasks.put(None)
        wait([future for future in pending if not future.cancel()], timeout=1)
