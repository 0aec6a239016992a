"""Reading images from disk, with retries that tell a storage outage from a missing file."""

from __future__ import annotations

import abc
import contextlib
import errno
import logging
import mmap
import os
import stat
import time
from typing import BinaryIO, Iterator, Sequence

import numpy as np

from ...errors import Outage, UserError
from ..codecs.picture import Payload
from ..samples import MISSING, Samples
from ..strings import Names

log = logging.getLogger("ipumae")

#: A larger file is mapped, so that looking at its header does not read the rest.
MAP_ABOVE_BYTES = 16 << 20
#: How long an image that was taken out of its folder is waited for. A sync tool puts it back.
GRACE_S = 2.0
#: These errors are about the storage, or the way to it, and not about one file.
TRANSIENT_ERRORS = frozenset(
    getattr(errno, name)
    for name in (
        *("EIO", "ESTALE", "EREMOTEIO", "ENODEV", "ENXIO", "EBUSY", "EAGAIN", "EMFILE", "ENFILE"),
        *("ENOTCONN", "ETIMEDOUT", "ECONNRESET", "ECONNABORTED", "ECONNREFUSED", "ESHUTDOWN"),
        *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH", "ENETRESET"),
    )
    if hasattr(errno, name)
)
_ABSENT = (errno.ENOENT, errno.ENOTDIR)
_DENIED = (errno.EACCES, errno.EPERM)  # One file's mode, or credentials that have expired.
_PROBED_FILES = 32
_BRIEF_S = 0.05
_CLOCK_TICK_S = 0.02  # File times come from a coarser clock than ours.
_WARN_AFTER_S = 5.0


def open_regular(path: str) -> BinaryIO:
    """Open a regular file. A pipe would wait for a writer, and a device might never end."""
    try:
        file = open(path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    except ValueError as error:  # A null character.
        raise OSError(str(error)) from None
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError("it is a pipe or a device, not a file")
    return file


def read_file(path: str) -> Payload:
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size > MAP_ABOVE_BYTES:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return file.read()


def file_size(path: str) -> int:
    """The size, or MISSING unless it is a regular file. Raises OSError if the storage fails."""
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in TRANSIENT_ERRORS:
            raise
        return MISSING
    return status.st_size if stat.S_ISREG(status.st_mode) else MISSING


def stamp(file: str | int) -> tuple[int, int]:
    """(size, mtime), which change when a file is written but not when it is moved."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def retry_delays() -> Iterator[float]:
    yield from (0.01, 0.02, 0.05, 0.1)
    while True:
        yield 0.25


def outage(path: str, error: Exception, seconds: float) -> Outage:
    reason = getattr(error, "strerror", None) or error
    return Outage(
        f"{path or os.curdir} could not be read for {seconds:g} seconds ({reason}). If it was "
        "moved or unmounted, bring it back and run the same command. --retry_seconds sets the wait."
    )


class StoredSamples(Samples):
    """Images on a disk or a network. A read that fails is tried again, for `retry_seconds`.

    If other files cannot be read either, the storage is down: every read waits, and then raises
    Outage. If they can, this file is bad: it raises OSError, and all such files share one wait.
    """

    _grace_s = float("inf")

    def __init__(self, root: str, names: Names, sizes: np.ndarray) -> None:
        super().__init__(root, names, sizes)
        self._folder = os.path.join(os.getcwd(), root)
        self._listed_at = time.time()
        self._given_up: set[str] = set()  # Subsets share these two.
        self._waited_for: set[str] = set()  # The kinds of fault whose one shared wait is over.

    @abc.abstractmethod
    def file_of(self, index: int) -> str: ...

    @abc.abstractmethod
    def _read(self, index: int) -> Payload:
        """One attempt."""

    def read(self, index: int) -> Payload:
        try:
            return self._read(index)
        except OSError as error:
            if self.sizes[index] == MISSING or not _is_retryable(error):
                raise
            return self._retry(index, error)

    def _retry(self, index: int, error: OSError) -> Payload:
        path, start, was_away, warned = self.file_of(index), time.time(), False, False
        kind, deadline = self._deadline(path, error, start)
        waits = retry_delays()
        while True:
            is_away = not self._others_are_readable(path)
            if was_away and not is_away:  # It is back, and perhaps not yet all of it.
                deadline = max(deadline, time.time() + min(GRACE_S, self.retry_seconds))
            was_away = is_away
            try:  # After the others, since the storage may have come back just before them.
                return self._read(index)
            except OSError as again:
                if not _is_retryable(again):
                    raise
                error = again
            now = time.time()
            if is_away and now >= start + self.retry_seconds:
                raise outage(self.root or path, error, self.retry_seconds)
            if not is_away and now >= deadline:
                self._given_up.add(path)
                # A busy folder's time keeps moving, so each deleted file would get a new wait.
                is_busy = kind == "removed" and _last_change(path)[1] > start
                if is_busy or kind in ("failing", "unexplained"):
                    self._waited_for.add(kind)
                raise error
            if not warned and now > start + _WARN_AFTER_S:
                warned = True
                log.warning(
                    "Cannot read %s: %s. Trying again for up to %g seconds.",
                    *(path, error.strerror, self.retry_seconds),
                )
            time.sleep(next(waits))

    def _deadline(self, path: str, error: OSError, now: float) -> tuple[str, float]:
        """The kind of fault, and the time to give up on this file if others can be read."""
        kind, since, wait = "failing", now, self.retry_seconds
        if error.errno in _ABSENT:
            file = os.path.realpath(path)  # A link's target may be what went.
            folder, changed = _last_change(file)
            kind = "unexplained"
            # The folder's time says when the file went, so every worker waits for the same moment.
            if changed > self._listed_at - _CLOCK_TICK_S:
                kind, since = "removed", min(now, changed)
                wait = min(wait, self._grace_s) if folder == os.path.dirname(file) else wait
        elif error.errno in _DENIED:
            kind = "denied"
        if kind == "denied" or (path in self._given_up and kind != "removed"):
            wait = 0
        elif kind in self._waited_for:
            wait = min(wait, _BRIEF_S) if kind == "failing" else 0
        return kind, since + wait

    def _others_are_readable(self, path: str) -> bool:
        """Whether any of a few other files can be read; for a lone image, its folder."""
        rows = np.linspace(0, len(self) - 1, min(len(self), _PROBED_FILES)).astype(int).tolist()
        files = {self.file_of(row): None for row in rows if self.sizes[row] != MISSING}
        files.pop(path, None)
        for file in files:
            with contextlib.suppress(OSError), open_regular(file) as opened:
                opened.read(1)
                return True
        return not files and self._grace_s == GRACE_S and os.path.isdir(os.path.dirname(path))


def _is_retryable(error: OSError) -> bool:
    return error.errno in TRANSIENT_ERRORS or error.errno in (*_ABSENT, *_DENIED)


def _last_change(path: str) -> tuple[str, float]:
    """The nearest existing folder above `path`, and that folder's mtime."""
    while path != (folder := os.path.dirname(path)):
        with contextlib.suppress(OSError):
            return folder, os.stat(folder).st_mtime
        path = folder
    return path, 0.0


class FileSamples(StoredSamples):
    """A file for each image."""

    reads_in_threads = True

    _grace_s = GRACE_S

    def file_of(self, index: int) -> str:
        return os.path.join(self._folder, self.names[index])

    def _read(self, index: int) -> Payload:
        return read_file(self.file_of(index))


class ContainedSamples(StoredSamples):
    """Images inside a few large files. An offset into one that was replaced gives other images."""

    _per_sample = (*Samples._per_sample, "places")

    def __init__(
        self, root: str, names: Names, sizes: np.ndarray, files: Sequence[str], places: np.ndarray
    ) -> None:
        super().__init__(root, names, sizes)
        self.places = places  # For each sample: its file's number, and where it is in that file.
        self._files = [os.path.join(self._folder, file) for file in files]
        self._stamps = list(map(stamp, self._files))

    def file_of(self, index: int) -> str:
        return self._files[self.places[index, 0]]

    @abc.abstractmethod
    def _extract(self, index: int) -> Payload: ...

    def _read(self, index: int) -> Payload:
        payload = self._extract(index)
        if stamp(self.file_of(index)) != self._stamps[self.places[index, 0]]:
            raise replaced(self.file_of(index))
        return payload


def replaced(path: str) -> UserError:
    return UserError(
        f"{path} was changed or replaced while it was being read. Put the earlier one back and "
        "run the same command, or start a new run on the new data."
    )
