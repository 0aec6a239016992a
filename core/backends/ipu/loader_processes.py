"""Keeping the processes of PopTorch's loader from hanging a run, or from outliving it."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Iterable, Iterator, Sequence

from ....util.data.batches.collate import Collater
from ....util.data.batches.sampler import Key
from ....util.errors import Failure
from ...models.program import Batch

_PR_SET_PDEATHSIG = 1


class Reporting:
    """A collater that sends its failure to the trainer, to which PopTorch would not pass it."""

    def __init__(self, collater: Collater, line: Connection) -> None:
        self.collater, self.line = collater, line

    def __call__(self, keys: Sequence[Key]) -> Batch:
        try:
            return self.collater(keys)
        except Failure as failure:
            self.line.send(failure)
            raise


def obey_parent(_: int) -> None:
    """A shielded worker must still end when its parent dies, or terminates it and waits."""
    parent = os.getppid()
    if sys.platform == "linux":  # This also ends a worker that is stopped.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if sent and sent.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def noting_children(found: list[BaseProcess]) -> Iterator[None]:
    earlier = multiprocessing.active_children()
    try:
        yield
    finally:
        found += [child for child in multiprocessing.active_children() if child not in earlier]


@contextlib.contextmanager
def killing_after(seconds: float, children: Iterable[BaseProcess]) -> Iterator[None]:
    """PopTorch waits for a stopped fetcher without end, and notices only a dead one."""

    def kill() -> None:
        for child in children:
            child.kill()

    timer = threading.Timer(seconds, kill)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def deaf_to_deaths() -> Iterator[None]:
    """When a worker dies, torch's signal handler raises wherever we are, even within an update.

    Without it, the death is found at the next wait for a batch.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)
