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
    Outage. If they can, this file is bad: it raises OSError, and files that fail alike share one
    wait.
    """

    #: The longest wait for a file that has gone from a folder that is still there.
    _grace_s = float("inf")

    def __init__(self, root: str, names: Names, sizes: np.ndarray) -> None:
        super().__init__(root, names, sizes)
        self._folder = os.path.join(os.getcwd(), root)
        #: The errors that a bad file has had its wait for. Subsets share it.
        self._waited_for: set[int | None] = set()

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
        path, start, has_warned = self.file_of(index), time.monotonic(), False
        for wait in retry_delays():
            is_away = not self._others_are_readable(path)
            try:  # After the others, since the storage may have come back just before them.
                return self._read(index)
            except OSError as again:
                if not _is_retryable(error := again):
                    raise
            waited = time.monotonic() - start
            if is_away and waited >= self.retry_seconds:
                raise outage(self.root or path, error, self.retry_seconds)
            if not is_away and waited >= self._patience(path, error):
                break
            if waited > _WARN_AFTER_S and not has_warned:
                has_warned = True
                log.warning(
                    f"Cannot read {path}: {error.strerror}. Trying again for up to "
                    f"{self.retry_seconds:g} seconds."
                )
            time.sleep(wait)
        self._waited_for.add(error.errno)
        raise error

    def _patience(self, path: str, error: OSError) -> float:
        """The seconds to wait for one file, while others can be read."""
        if error.errno in (*_DENIED, *self._waited_for):
            return 0.0
        is_deleted = error.errno in _ABSENT and os.path.isdir(os.path.dirname(path))
        return min(self.retry_seconds, self._grace_s) if is_deleted else self.retry_seconds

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
