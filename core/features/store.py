"""Features on disk, by their source and their image's digest. Any job may share them.

A file is a row of records, with no header. Each record has its own digest and checksum, so damage
and a stale index are found when it is read, and no lock is needed between hosts.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...util.errors import UserError
from ...util.io.files import atomic, cache_folder

#: Part of every key, so a release that computes or stores features otherwise starts afresh.
VERSION = 3
LIMIT_VARIABLE, _DEFAULT_GB = "IPUMAE_STORE_GB", 10
_SUFFIX, _INDEX = ".features", "index"
#: Where a record lies: its file's name, as a number, and its row there.
_ENTRY = np.dtype([("digest", "<u8"), ("file", "<u8"), ("row", "<u4")])
#: The index is saved once so many files have had to be opened for it.
_UNINDEXED_FILES = 16
#: The store's size is checked each time that this share of its limit has been written.
_EVICTING_SHARE = 0.01
log = logging.getLogger("ipumae")


@dataclass
class Features:
    """The feature vectors of some images, and which of them were found."""

    #: float16 [images, width]. A row that is not `found` holds zeros.
    values: np.ndarray
    found: np.ndarray
    #: What one image has taken to compute, in the quickest pass; infinite if none has.
    seconds_an_image: float = math.inf

    @classmethod
    def empty(cls, images: int, width: int) -> Features:
        return cls(np.zeros((images, width), np.float16), np.zeros(images, bool))


def folder_for(source: str) -> Path:
    name = hashlib.sha256(f"{VERSION} {source}".encode()).hexdigest()[:32]
    return cache_folder() / "features" / name


class Store:
    """One source's features. `source` is all that they depend on, beside the image."""

    def __init__(self, source: str, width: int) -> None:
        self.folder, self.width, self.limit = folder_for(source), width, _limit()
        self.root = self.folder.parent
        self.record = np.dtype(
            [
                ("checksum", "<u4"),
                ("digest", "<u8"),
                ("seconds", "<f4"),
                ("values", "<f2", (width,)),
            ]
        )
        self.is_writable, self.unchecked_bytes = True, math.inf
        #: Sorted by digest; and the files that it covers.
        self.index = self._saved_index()
        self.indexed = set(np.unique(self.index["file"]).tolist())

    def __len__(self) -> int:
        self._update_index()
        return len(self.index)

    def has(self, digests: np.ndarray) -> np.ndarray:
        """By the index alone, so a `read` may yet find a record damaged or gone."""
        self._update_index()
        return self._places(digests) >= 0

    def read(self, digests: np.ndarray) -> Features:
        """A damaged file is dropped, so its features are made again."""
        self._update_index()
        result, places = Features.empty(len(digests), self.width), self._places(digests)
        rows = np.flatnonzero(places >= 0)
        entries = self.index[places[rows]]
        for file in np.unique(entries["file"]).tolist():
            own = entries["file"] == np.uint64(file)
            records = self._records(file, entries[own])
            if records is not None:
                result.values[rows[own]], result.found[rows[own]] = records["values"], True
                least = float(records["seconds"].min())
                result.seconds_an_image = min(result.seconds_an_image, least)
        return result

    def write(self, digests: np.ndarray, features: np.ndarray, seconds_an_image: float) -> None:
        if not len(digests) or not self.is_writable:
            return
        records = np.zeros(len(digests), self.record)
        records["digest"], records["values"] = digests, features
        records["seconds"] = seconds_an_image
        records["checksum"] = _checksums(records)
        file = int.from_bytes(hashlib.sha256(digests.tobytes()).digest()[:8], "little")
        try:
            with atomic(self._path(file)) as scratch:
                scratch.write_bytes(records.tobytes())
        except UserError:
            self.is_writable = False
            log.warning(f"{self.folder} cannot be written, so these features are not stored.")
        self.unchecked_bytes += records.nbytes
        if self.unchecked_bytes >= _EVICTING_SHARE * self.limit:
            self._evict()

    def _path(self, file: int) -> Path:
        return self.folder / f"{file:016x}{_SUFFIX}"

    def _places(self, digests: np.ndarray) -> np.ndarray:
        """Each image's place in the index, or -1."""
        if not len(self.index):
            return np.full(len(digests), -1)
        places = np.searchsorted(self.index["digest"], digests).clip(max=len(self.index) - 1)
        return np.where(self.index["digest"][places] == digests, places, -1)

    def _records(self, file: int, entries: np.ndarray) -> np.ndarray | None:
        """None if the file has gone or is damaged."""
        path, size = self._path(file), self.record.itemsize
        with contextlib.suppress(OSError):
            with path.open("rb") as opened:
                rows = entries["row"].tolist()
                content = b"".join(os.pread(opened.fileno(), size, n * size) for n in rows)
            if len(content) == size * len(entries):
                records = np.frombuffer(content, self.record)
                is_whole = (records["checksum"] == _checksums(records)).all()
                if is_whole and (records["digest"] == entries["digest"]).all():
                    with contextlib.suppress(OSError):  # Another user's file is still of use.
                        os.utime(path)
                    return records
            path.unlink()
        self._forget({file})
        return None

    def _forget(self, files: set[int]) -> None:
        self.index = self.index[~np.isin(self.index["file"], np.array(list(files), np.uint64))]
        self.indexed -= files

    def _update_index(self) -> None:
        """Only the files that it lacks are opened. Other jobs may have written or removed some."""
        present = set()
        with contextlib.suppress(OSError):
            for name in (x for x in os.listdir(self.folder) if x.endswith(_SUFFIX)):
                with contextlib.suppress(ValueError):
                    present.add(int(name[: -len(_SUFFIX)], 16))
        if gone := self.indexed - present:
            self._forget(gone)
        if new := present - self.indexed:
            entries = np.concatenate([self.index, *map(self._entries, new)])
            self.index, self.indexed = entries[entries["digest"].argsort(kind="stable")], present
        if len(new) >= _UNINDEXED_FILES:
            content = self.index.tobytes()
            with contextlib.suppress(UserError), atomic(self.folder / _INDEX) as scratch:
                scratch.write_bytes(hashlib.sha256(content).digest() + content)

    def _entries(self, file: int) -> np.ndarray:
        digests = np.zeros(0, np.uint64)
        with contextlib.suppress(OSError, ValueError):  # It has gone, or has been cut short.
            digests = np.array(np.memmap(self._path(file), self.record, "r")["digest"])
        entries = np.zeros(len(digests), _ENTRY)
        entries["digest"], entries["file"], entries["row"] = digests, file, range(len(digests))
        return entries

    def _saved_index(self) -> np.ndarray:
        with contextlib.suppress(OSError):
            saved = (self.folder / _INDEX).read_bytes()
            if hashlib.sha256(saved[32:]).digest() == saved[:32]:
                return np.frombuffer(saved[32:], _ENTRY)
        return np.zeros(0, _ENTRY)

    def _evict(self) -> None:
        """The least recently used go first. Other jobs may be removing files too."""
        files, self.unchecked_bytes = [], 0
        for path in self.root.glob("*/*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in files) - self.limit
        for _, size, path in sorted(files):
            if excess <= 0:
                return
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= size


def _checksums(records: np.ndarray) -> list[int]:
    """Of all that follows each record's own checksum."""
    return [zlib.crc32(row) for row in records.view(np.uint8).reshape(len(records), -1)[:, 4:]]


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return 1e9 * float(text)
    raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}.")
