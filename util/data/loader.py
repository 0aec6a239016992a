"""The host's loader: worker processes write their rows straight into a ring of shared batches."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Any, Callable, Dict, Iterable, Iterator, Sequence

import numpy as np
import torch

from ..errors import Failure
from ..process.signals import shielding_children
from .collate import Collater
from .fields import Layout

Tensors = Dict[str, torch.Tensor]
_CHUNKS_AHEAD = 2  # For each worker: one in hand, one waiting.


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

    Workers take `chunk` rows at a time, or else whole batches. With `ahead`, a thread collects
    and `finish`es the next batch while the caller works on this one.
    """
    if not workers and not ahead:
        yield (finish(collater(keys)) for keys in batches)
        return
    with ThreadPoolExecutor(1) as thread:
        pool = _Pool(collater, rows, max(1, workers), chunk or rows, timeout)
        try:
            loaded = map(finish, pool.batches(batches))
            yield _one_ahead(loaded, thread) if ahead else loaded
        finally:
            pool.kill()


def _one_ahead(batches: Iterator[Tensors], thread: ThreadPoolExecutor) -> Iterator[Tensors]:
    def fetch() -> Tensors | None:
        return next(batches, None)

    coming = thread.submit(fetch)
    while (batch := coming.result()) is not None:
        coming = thread.submit(fetch)
        yield batch


class _Ring:
    def __init__(self, layout: Layout, slots: int, rows: int) -> None:
        self.layout, self.slots, self.rows = layout, slots, rows
        self.memory = {
            name: multiprocessing.RawArray(
                "b", slots * rows * math.prod(shape) * np.dtype(kind).itemsize
            )
            for name, (shape, kind) in layout.items()
        }

    def part(self, slot: int, rows: slice) -> dict[str, np.ndarray]:
        arrays = {}
        for name, (shape, kind) in self.layout.items():
            whole = np.frombuffer(memoryview(self.memory[name]), kind)
            arrays[name] = whole.reshape(self.slots, self.rows, *shape)[slot, rows]
        return arrays


class _Pool:
    def __init__(
        self, collater: Collater, rows: int, workers: int, chunk: int, timeout: float
    ) -> None:
        self.chunk, self.timeout = chunk, timeout
        self.depth = math.ceil(_CHUNKS_AHEAD * workers / math.ceil(rows / chunk))
        # Beyond the batches being written: one that the caller holds, one fetched ahead.
        self.ring = _Ring(collater.layout, self.depth + 2, rows)
        self.workers = []
        # A busy worker's pipe fills up. Sending from a thread, we never block without a time-out.
        self.senders = [ThreadPoolExecutor(1) for _ in range(workers)]
        with shielding_children(forked=multiprocessing.get_start_method() == "fork"):
            for _ in range(workers):
                ours, theirs = multiprocessing.Pipe()
                process = multiprocessing.Process(
                    target=_serve, args=(theirs, collater, self.ring), daemon=True
                )
                process.start()
                theirs.close()
                self.workers.append((process, ours))

    def batches(self, batches: Iterable[Sequence[Any]]) -> Iterator[Tensors]:
        started: deque[tuple[int, list[int]]] = deque()
        turn = 0
        for number, keys in enumerate(batches):
            slot, writers = number % self.ring.slots, []
            for start in range(0, len(keys), self.chunk):
                order = (slot, start, keys[start : start + self.chunk])
                # If the worker is dead this fails unseen, and it is named when we wait for it.
                self.senders[turn].submit(self.workers[turn][1].send, order)
                writers.append(turn)
                turn = (turn + 1) % len(self.workers)
            started.append((slot, writers))
            if len(started) > self.depth:
                yield self._collect(*started.popleft())
        while started:
            yield self._collect(*started.popleft())

    def _collect(self, slot: int, writers: list[int]) -> Tensors:
        for index in writers:
            process, pipe = self.workers[index]
            if not wait([pipe, process.sentinel], self.timeout):
                raise Failure(
                    f"loader worker {process.pid} sent nothing for {self.timeout:g} seconds. "
                    "Check the storage, or raise --timeout."
                )
            try:
                problem = pipe.recv()
            except (EOFError, OSError):
                process.join(1)
                raise Failure(_obituary(process.pid, process.exitcode)) from None
            if problem:
                raise Failure(f"loader worker {process.pid} failed:\n{problem}")
        arrays = self.ring.part(slot, slice(None))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def kill(self) -> None:
        for process, _ in self.workers:
            process.kill()
        for process, _ in self.workers:
            process.join(5)
        for sender in self.senders:
            sender.shutdown(wait=False)


def _obituary(pid: int | None, code: int | None) -> str:
    if code is None or code >= 0:
        return f"loader worker {pid} exited with code {code}."
    return (
        f"loader worker {pid} was killed by {signal.Signals(-code).name}. If memory ran out, "
        "lower --num_workers. The same command resumes from the last checkpoint."
    )


def _serve(pipe: Any, collater: Collater, ring: _Ring) -> None:
    torch.set_num_threads(1)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            slot, start, keys = pipe.recv()
            problem = None
            try:
                collater.fill(keys, ring.part(slot, slice(start, start + len(keys))))
            except Exception:
                problem = traceback.format_exc()
            pipe.send(problem)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
