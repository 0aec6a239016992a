"""One loader worker: a child process that fills chunks of shared-memory batches.

`multiprocessing` is of no use here. It may import the caller's script again, refuses to start
from a daemonic process, fixes the caller's start method, and waits for its children at exit.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import deque
from typing import Any, NamedTuple, NoReturn, Sequence

import numpy as np
import torch

from ...errors import Failure
from ...process.signals import shielding_children
from .batch_fields import Layout
from .collate import Collater

FORKS = sys.platform == "linux"  # macOS's own libraries do not survive a fork.
_DONE, _FAILED = b".", b"!"
_ALIGNMENT = 64
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG.
_START = (
    "import pickle, sys; given = sys.stdin.buffer; sys.path[:] = pickle.load(given);"
    "serve, *arguments = pickle.load(given); serve(*arguments)"
)


class Task(NamedTuple):
    """Fill the rows of ring slot `slot` from `start` on, one for each key."""

    slot: int
    start: int
    keys: Sequence[Any]


class Ring:
    """A few batches in memory that the workers share."""

    def __init__(self, layout: Layout, slots: int, rows: int, descriptor: int = -1) -> None:
        self.layout, self.slots, self.rows, self.descriptor = layout, slots, rows, descriptor
        offsets = [0]
        for shape, kind in layout.values():
            size = slots * rows * math.prod(shape) * np.dtype(kind).itemsize
            offsets.append(offsets[-1] + math.ceil(size / _ALIGNMENT) * _ALIGNMENT)
        if descriptor < 0 and not FORKS:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.truncate(offsets[-1])
            self.descriptor = self._file.fileno()
        memory = mmap.mmap(self.descriptor, offsets[-1])
        self.arrays: dict[str, np.ndarray] = {
            name: np.ndarray((slots, rows, *shape), kind, memory, offset)
            for (name, (shape, kind)), offset in zip(layout.items(), offsets)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Ring, (self.layout, self.slots, self.rows, self.descriptor)

    def part(self, slot: int, rows: slice) -> dict[str, np.ndarray]:
        return {name: array[slot, rows] for name, array in self.arrays.items()}


class Worker:
    """The parent's handle on a worker. No method blocks for long, even if the worker hangs."""

    def __init__(self) -> None:
        #: The unfinished tasks, the oldest first.
        self.tasks: deque[Task] = deque()
        self._unsent = bytearray()
        #: Workers in a row that were lost over the oldest task.
        self.losses = 0
        self.pid, self._end = 0, ""
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, collater: Collater, ring: Ring) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(False)
        with theirs, shielding_children(forked=True):
            arguments = (theirs.fileno(), collater, ring, os.getpid())
            if FORKS:
                self._fork(arguments)
            else:
                self._spawn(arguments, (theirs.fileno(), ring.descriptor))

    def _fork(self, arguments: tuple[Any, ...]) -> None:
        with warnings.catch_warnings():  # Of a lock held at the fork. That worker is replaced.
            warnings.simplefilter("ignore", DeprecationWarning)
            parent = os.getpid()
            try:
                self.pid = os.fork()
                if not self.pid:
                    gc.freeze()  # Collecting the parent's pinned tensors would call CUDA.
                    self.channel.close()
                    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
                    _serve(*arguments)
            finally:
                if os.getpid() != parent:  # The child must never return into the caller's code.
                    os._exit(1)

    def _spawn(self, arguments: tuple[Any, ...], descriptors: Sequence[int]) -> None:
        with tempfile.TemporaryFile() as given:
            pickle.dump(sys.path, given)
            pickle.dump((_serve, *arguments), given)
            given.seek(0)
            command = [sys.executable, "-c", _START]
            self._process = subprocess.Popen(command, stdin=given, pass_fds=descriptors)
        self.pid = self._process.pid

    def give(self, task: Task) -> None:
        self.tasks.append(task)
        self._unsent += pickle.dumps(task)

    def send(self) -> None:
        """Send as much of the queued tasks as the socket takes without blocking."""
        if self._unsent:
            with contextlib.suppress(OSError):  # The channel is full, or `trouble` will tell.
                del self._unsent[: self.channel.send(self._unsent, _NO_SIGPIPE)]

    def is_filling(self, slot: int) -> bool:
        return bool(self.tasks) and self.tasks[0].slot == slot

    def poll_result(self) -> bool:
        """Whether the worker has finished its oldest task. Raises its error if that failed."""
        answer = b""
        with contextlib.suppress(OSError):
            answer = self.channel.recv(1)
        if answer == _FAILED:
            self._raise_worker_error()
        if answer:
            self.tasks.popleft()
            self.losses = 0
        return bool(answer)

    def _raise_worker_error(self) -> NoReturn:
        self.channel.settimeout(10)
        try:
            with self.channel.makefile("rb") as answer:
                error = pickle.load(answer)
        except Exception as lost:
            error = Failure(f"loader worker {self.pid} failed, and its reason was lost: {lost!r}")
        raise error

    def trouble(self) -> str:
        """How the process has ended or been stopped, if it has."""
        try:
            pid, status = (0, 0) if self._end else os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
        except ChildProcessError:  # The caller's program collects or ignores its children.
            pid, self._end = 0, "has ended"
        if pid and os.WIFSTOPPED(status):
            return "was stopped"
        if pid and os.WIFSIGNALED(status):
            self._end = f"was killed by {signal.Signals(os.WTERMSIG(status)).name}"
        elif pid:
            self._end = f"exited with code {os.WEXITSTATUS(status)}"
        return self._end

    def kill(self) -> None:
        if self.pid and not self._end:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        if hasattr(self, "channel"):
            self.channel.close()

    def collect(self, deadline: float) -> None:
        """Reap the killed process, but only until `deadline`: a dead disk can make it hang."""
        while self.pid and not self._end and time.monotonic() < deadline:
            if not self.trouble():
                time.sleep(0.001)
        if self._process:
            self._process.poll()


def _serve(descriptor: int, collater: Collater, ring: Ring, parent: int) -> NoReturn:
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    torch.set_num_threads(1)
    if not FORKS:
        threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    tasks = channel.makefile("rb")
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while os.getppid() == parent:
            slot, start, keys = pickle.load(tasks)
            answer = _DONE
            try:
                collater.fill(keys, ring.part(slot, slice(start, start + len(keys))))
            except (Failure, MemoryError) as error:
                answer = _FAILED + pickle.dumps(error)
            except Exception:
                message = f"loader worker {os.getpid()} failed:\n{traceback.format_exc()}"
                answer = _FAILED + pickle.dumps(Failure(message))
            channel.sendall(answer)
    os._exit(0)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
