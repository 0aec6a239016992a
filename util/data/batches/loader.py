"""A data loader whose workers write straight into a ring buffer of shared-memory batches."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import resource
import select
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Dict, Iterable, Iterator, Sequence

import torch

from ...errors import Failure
from ...process.signals import waiting
from .collate import Collater
from .workers import Ring, Task, Worker

Tensors = Dict[str, torch.Tensor]
_CHUNKS_AHEAD = 2  # For each worker: one in hand, one waiting.
_REPLACEMENTS = 3  # Over one chunk. More would only hide a file that crashes its decoder.
_STALL_S, _STALL_FACTOR = 30.0, 10
_POLL_S, _REAP_S = 0.1, 2.0
_SPARE_FILES = 12  # For reading images, logging and saving.
log = logging.getLogger("ipumae")


class LostWorker(Failure):
    """A worker died in a loader that cannot replace it. Opening the loader again may help."""


@contextlib.contextmanager
def load(
    collater: Collater,
    batches: Iterable[Sequence[Any]],
    rows: int,
    *,
    workers: int = 0,
    chunk: int | None = None,
    ahead: bool = False,
    finish: Callable[[Tensors], Tensors] = lambda batch: batch,
    timeout: float = 1800,
) -> Iterator[Iterator[Tensors]]:
    """Batches for lists of `rows` keys. Each is valid until the next is asked for.

    Workers take `chunk` keys at a time, or else whole batches. With `ahead`, a thread collects
    and `finish`es the next batch while the caller works on this one.
    """
    if not workers and not ahead:
        yield _interruptible(finish(collater(keys)) for keys in batches)
        return
    pool = _Pool(collater, rows, _within_file_limit(max(1, workers)), chunk or rows, timeout)
    with contextlib.closing(pool), ThreadPoolExecutor(1) as thread:
        try:
            pool.start()
            loaded = map(finish, pool.batches(batches))
            yield _interruptible(_one_ahead(loaded, thread) if ahead else loaded)
        finally:
            pool.closing.set()


def _interruptible(batches: Iterator[Tensors]) -> Iterator[Tensors]:
    while True:
        with waiting():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def _one_ahead(batches: Iterator[Tensors], thread: ThreadPoolExecutor) -> Iterator[Tensors]:
    """Fetch each batch on `thread` while the caller works on the one before."""

    def fetch() -> Tensors | None:
        return next(batches, None)

    coming = thread.submit(fetch)
    while (batch := coming.result()) is not None:
        coming = thread.submit(fetch)
        yield batch


def _within_file_limit(workers: int) -> int:
    """Cap the workers by the limit on open files, since each needs one."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with contextlib.suppress(OSError):
        room = max(1, limit - len(os.listdir("/dev/fd")) - _SPARE_FILES)
        if limit > 0 and room < workers:
            log.warning(
                f"`ulimit -n` allows {limit} open files, so the loader has {room} of its {workers} "
                "workers."
            )
            return room
    return workers


class _Pool:
    """The workers. A chunk depends only on its keys, so any worker can fill it or redo it."""

    def __init__(
        self, collater: Collater, rows: int, size: int, chunk: int, timeout: float
    ) -> None:
        self.collater, self.size, self.chunk, self.timeout = collater, size, chunk, timeout
        self.depth = math.ceil(_CHUNKS_AHEAD * size / math.ceil(rows / chunk))
        # Beyond the batches being written: one that the caller holds, one fetched ahead.
        self.ring = Ring(collater.layout, self.depth + 2, rows)
        self.workers: list[Worker] = []
        self.longest_wait = 0.0
        self.closing = threading.Event()
        self.owner = os.getpid()

    def start(self) -> None:
        for _ in range(self.size):
            self.workers.append(Worker())
            self._start(self.workers[-1])

    def _start(self, worker: Worker) -> None:
        """The worker must be in `workers` already, so that an interrupt here still kills it."""
        try:
            worker.start(self.collater, self.ring)
        except OSError as error:
            raise Failure(
                f"cannot start a loader worker: {error.strerror or error}. Lower --num_workers."
            ) from error

    def batches(self, batches: Iterable[Sequence[Any]]) -> Iterator[Tensors]:
        started: deque[int] = deque()
        turns = itertools.cycle(range(self.size))
        for number, keys in enumerate(batches):
            started.append(number % self.ring.slots)
            for start in range(0, len(keys), self.chunk):
                task = Task(started[-1], start, keys[start : start + self.chunk])
                self.workers[next(turns)].give(task)
            for worker in self.workers:
                worker.send()
            if len(started) > self.depth:
                yield self._collect(started.popleft())
        while started:
            yield self._collect(started.popleft())

    def _collect(self, slot: int) -> Tensors:
        for index in range(self.size):
            while self.workers[index].is_filling(slot):
                self._await(index)
        arrays = self.ring.part(slot, slice(None))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _await(self, index: int) -> None:
        """Wait until this worker finishes its oldest task, or replace it if it dies or hangs."""
        worker, waited = self.workers[index], 0.0
        poll = select.poll()
        poll.register(worker.channel, select.POLLIN)
        while not worker.poll_result():
            if self.closing.is_set():
                raise Failure("the loader is closed.")
            trouble, patience = worker.trouble(), self._stall_limit(worker)
            if trouble or waited >= patience:
                self._replace(index, trouble or f"sent nothing for {patience:.3g} seconds")
                return
            for other in self.workers:
                other.send()
            # Counting the polls leaves out the time for which the whole job was suspended.
            if not poll.poll(1000 * _POLL_S):
                waited += _POLL_S
        self.longest_wait = max(self.longest_wait, waited)

    def _stall_limit(self, worker: Worker) -> float:
        """Seconds to wait. The last replacement gets the whole time-out, for slow storage."""
        retrying = getattr(self.collater, "retry_seconds", 0)
        usual = retrying + _STALL_S + _STALL_FACTOR * self.longest_wait
        return self.timeout if worker.losses == _REPLACEMENTS else min(self.timeout, usual)

    def _replace(self, index: int, trouble: str) -> None:
        lost = self.workers[index]
        lost.kill()
        lost.collect(time.monotonic() + _REAP_S)
        if lost.losses == _REPLACEMENTS:
            raise Failure(
                f"loader worker {lost.pid} {trouble}, and {_REPLACEMENTS} before it were lost over "
                "the same images. If memory ran out, lower --num_workers; if the storage is slow, "
                "raise --timeout; `ipumae check` looks for damaged files."
            )
        log.warning(f"Loader worker {lost.pid} {trouble}. A new one takes over its work.")
        worker = self.workers[index] = Worker()
        self._start(worker)
        worker.losses = lost.losses + 1
        for task in lost.tasks:
            worker.give(task)

    def close(self) -> None:
        if os.getpid() != self.owner:  # A forked child's garbage may hold an open loader.
            return
        for worker in self.workers:
            worker.kill()
        deadline = time.monotonic() + _REAP_S
        for worker in self.workers:
            worker.collect(deadline)
