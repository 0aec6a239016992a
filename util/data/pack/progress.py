"""An unfinished pack: its hidden folder, and the journal from which packing resumes."""

from __future__ import annotations

import contextlib
import json
import shutil
import zlib
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

import numpy as np

from ...io.files import PARTIAL_SUFFIX
from ...io.lock import locked
from .reader import DATA

ALIGNMENT = 64
JOURNAL = "progress.jsonl"
JOURNAL_VERSION = 1


class Entry(NamedTuple):
    """One image in the data file."""

    offset: int
    size: int
    checksum: int
    shape: list[int]
    dtype: str
    shrunk: bool
    source: list[int]  # A checksum of its name, and the size and time of its file.


@contextlib.contextmanager
def scratch_for(target: Path) -> Iterator[Path]:
    """Lock `target`, and give the folder that will become it, with any earlier attempt's work."""
    scratch = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    with locked(target):
        scratch.mkdir(exist_ok=True)
        yield scratch


def recover(target: Path) -> None:
    """Tidy up after a process that was killed in the middle of `replace`."""
    if _aside(target).exists() and not target.exists():
        _aside(target).rename(target)
    shutil.rmtree(_aside(target), ignore_errors=True)


def replace(target: Path, scratch: Path) -> None:
    try:
        if target.exists():
            target.rename(_aside(target))
        scratch.rename(target)
    finally:
        recover(target)


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.old")


class PackJournal:
    """The data file, and a line for each image: its Entry, or why it is unreadable.

    Neither is synced while it grows, since going on checks every image against its checksum.
    """

    def __init__(self, folder: Path, key: object) -> None:
        """Only a journal with the same `key` is continued."""
        self._head = (json.dumps({"format_version": JOURNAL_VERSION, "key": key}) + "\n").encode()
        self._lines, self._data = (open(folder / name, "a+b") for name in (JOURNAL, DATA))  # noqa: SIM115
        self.end = 0

    def close(self) -> None:
        with self._lines, self._data:
            pass

    def earlier(self, holds: Callable[[int, Entry | str], bool]) -> Iterator[Entry | str]:
        """Yield the finished entries while `holds` accepts them, and truncate the rest."""
        self._lines.seek(0)
        is_ours = self._lines.readline() == self._head
        kept = len(self._head) if is_ours else 0
        for row, line in enumerate(self._lines if is_ours else ()):
            entry = self._intact(line)
            if entry is None or not holds(row, entry):
                break
            kept += len(line)
            if isinstance(entry, Entry):
                self.end = entry.offset + entry.size
            yield entry
        for file, length in ((self._lines, kept), (self._data, self.end)):
            file.truncate(length)
            file.seek(length)
        if not is_ours:
            self._lines.write(self._head)

    def _intact(self, line: bytes) -> Entry | str | None:
        try:
            value = json.loads(line) if line.endswith(b"\n") else None
            if isinstance(value, str):
                return value
            entry = Entry(*value)  # type: ignore[misc]
        except (ValueError, TypeError):
            return None
        self._data.seek(entry.offset)
        return entry if zlib.crc32(self._data.read(entry.size)) == entry.checksum else None

    def add(self, array: np.ndarray, shrunk: bool, source: list[int]) -> Entry:
        self.end += self._data.write(bytes(-self.end % ALIGNMENT))
        checksum, shape = zlib.crc32(array.data), list(array.shape)
        entry = Entry(self.end, array.nbytes, checksum, shape, array.dtype.str, shrunk, source)
        self.end += self._data.write(array.data)
        self.note(entry)
        return entry

    def note(self, entry: Entry | str) -> None:
        self._lines.write(json.dumps(entry).encode() + b"\n")
        self._lines.flush()
