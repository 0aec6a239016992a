"""Writing files on a background thread."""

from __future__ import annotations

import threading
from typing import Callable

Job = Callable[[], object]


class BackgroundWriter:
    """Runs jobs in order, on a thread that exists only while some are waiting."""

    def __init__(self) -> None:
        self._lock, self._idle = threading.Lock(), threading.Event()
        self._idle.set()
        self._waiting: dict[str, Job] = {}
        self._failed: dict[str, Job] = {}
        self._error: Exception | None = None

    def submit(self, name: str, job: Job) -> None:
        """Queue a job. It replaces a waiting job of that name, which bounds the memory held."""
        with self._lock:
            self._failed.pop(name, None)
            self._waiting[name] = job
            if self._idle.is_set():
                threading.Thread(target=self._work, name="writer", daemon=True).start()
                self._idle.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._idle.set()
                    return
                name = next(iter(self._waiting))
                job = self._waiting.pop(name)
            try:
                job()
            except Exception as error:
                with self._lock:
                    self._error = self._error or error
                    if name not in self._waiting:
                        self._failed[name] = job

    def wait(self, seconds: float | None = None) -> None:
        """Wait for all jobs, or for `seconds`. Raises the first error since the last call."""
        self._idle.wait(seconds)
        with self._lock:
            error, self._error = self._error, None
        if error:
            raise error

    def try_again(self) -> None:
        """Queue the failed jobs again."""
        self._idle.wait()
        self._error = None
        for name, job in list(self._failed.items()):
            self.submit(name, job)

    def abandon(self) -> None:
        with self._lock:
            self._waiting.clear()
