"""The finished batches of a long job, kept beside its output until that is whole.

The file is a line of JSON that describes the job, and then a record for each batch: two lengths
and a checksum, JSON, and float32 values. A record that a kill cut short fails its checksum.
"""

from __future__ import annotations

import contextlib
import glob
import json
import logging
import os
import struct
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterator, List, Mapping, Sequence, Union

import numpy as np

from ..errors import UserError
from .files import PARTIAL_SUFFIX, check_version, writing
from .lock import locked

Row = List[Union[str, float]]
VERSION = 1
_START = b'{"format": "ipumae partial output"'
_LONGEST_HEADER = 1 << 16
_LENGTHS = struct.Struct("<QQI")
_SECONDS_BETWEEN_SYNCS = 10.0
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Part:
    """The results of consecutive images."""

    #: The places, in the whole data, of the images that could be used, and a row for each.
    indices: list[int]
    rows: list[Row]
    #: The others, each with its name and the reason.
    unreadable: list[str]
    #: The rows' features, as little-endian float32.
    values: bytes = b""
    #: A digest of the images' files.
    stamp: str = ""

    @property
    def count(self) -> int:
        return len(self.indices) + len(self.unreadable)

    @property
    def features(self) -> np.ndarray:
        return np.frombuffer(self.values, "<f4").reshape(len(self.rows), -1)

    @classmethod
    def joined(cls, parts: Sequence[Part]) -> Part:
        return cls(
            [index for part in parts for index in part.indices],
            [row for part in parts for row in part.rows],
            [complaint for part in parts for complaint in part.unreadable],
            b"".join(part.values for part in parts),
        )


class Journal:
    """An append-only file of a job's finished batches. Open it with `journal_of`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file, self._synced = path, file, time.monotonic()
        #: Whether the file holds nothing that is worth keeping.
        self.is_spent = not os.fstat(file.fileno()).st_size

    def resume(self, job: Mapping[str, str], holds: Callable[[Part], bool]) -> None:
        """Keep the stored parts while `holds` accepts them. Those of another job are dropped."""
        file = self._file
        with writing(self.path):
            earlier = self._job()
            self.is_spent, end = True, 0
            if earlier == job:
                end = file.tell()
                for part in self.parts():
                    if not holds(part):
                        break
                    self.is_spent, end = self.is_spent and not part.rows, file.tell()
            elif earlier:
                changed = ", ".join(name for name in job if earlier.get(name) != job[name])
                log.warning(f"Starting over: the job in {self.path} differed in its {changed}.")
            file.truncate(end)
            file.seek(end)
            if not end:
                rest = json.dumps({"version": VERSION, "job": job})
                self._write(_START + f", {rest[1:]}\n".encode())

    def add(self, part: Part) -> None:
        text = json.dumps({k: v for k, v in vars(part).items() if k != "values"}).encode()
        checksum = zlib.crc32(part.values, zlib.crc32(text))
        with writing(self.path):
            self._write(_LENGTHS.pack(len(text), len(part.values), checksum) + text + part.values)
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:  # The host may die too.
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self.is_spent = self.is_spent and not part.rows

    def parts(self) -> Iterator[Part]:
        """Read the stored parts from the start, up to the first damaged one."""
        file, size = self._file, os.fstat(self._file.fileno()).st_size
        self._job()
        while len(lengths := file.read(_LENGTHS.size)) == _LENGTHS.size:
            text_bytes, value_bytes, checksum = _LENGTHS.unpack(lengths)
            if not text_bytes or file.tell() + text_bytes + value_bytes > size:
                return
            text, values = file.read(text_bytes), file.read(value_bytes)
            if zlib.crc32(values, zlib.crc32(text)) != checksum:
                return
            yield Part(**json.loads(text), values=values)

    def _job(self) -> dict[str, Any]:
        """The job that the first line describes; empty if that line is incomplete."""
        self._file.seek(0)
        line = self._file.readline(_LONGEST_HEADER)
        if not _START.startswith(line[: len(_START)].rstrip(b"\0")):
            raise UserError(f"{self.path} is in the way, and ipumae did not write it. Move it.")
        try:
            header = json.loads(line if line.endswith(b"\n") else b"")
        except ValueError:
            return {}
        check_version(header.get("version"), VERSION, self.path)
        return header.get("job", {})

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()


@contextlib.contextmanager
def journal_of(output: Path) -> Iterator[Journal]:
    """Lock `output` and open its journal, which is removed after success or if it has no rows."""
    path = output.with_name(output.name + PARTIAL_SUFFIX)
    with locked(output):
        _remove_scratch_files(output)
        with writing(path):
            file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")  # noqa: SIM115
        journal = Journal(path, file)
        try:
            yield journal
            journal.is_spent = True
        finally:
            with contextlib.suppress(OSError):  # After a full disk, it would try the write again.
                file.close()
            with contextlib.suppress(OSError):
                if journal.is_spent:
                    path.unlink()


def _remove_scratch_files(output: Path) -> None:
    """Remove what `atomic` left, if a job was killed as it wrote `output`."""
    with contextlib.suppress(OSError):
        for leftover in output.parent.glob(f".{glob.escape(output.name)}.*{PARTIAL_SUFFIX}"):
            if leftover.name[len(output.name) + 2 : -len(PARTIAL_SUFFIX)].isdigit():
                leftover.unlink()
