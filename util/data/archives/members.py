"""The members of zip files, and of tar files whether plain or compressed."""

from __future__ import annotations

import bz2
import gzip
import lzma
import mmap
import os
import struct
import tarfile
import threading
import zipfile
import zlib
from typing import IO, Any, Callable

from ...errors import UserError
from ..codecs.picture import Payload
from ..codecs.size_limit import check_bytes
from .tar import link_target, relative, with_links
from .tar import members as tar_members

_UNPACKERS: dict[str, Callable[..., Any]] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
#: These can be read only from their start.
STREAM_SUFFIXES = tuple(_UNPACKERS)
ARCHIVE_SUFFIXES = (".tar", ".zip", *STREAM_SUFFIXES)
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, struct.error)
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_LOCAL_HEADER = struct.Struct("<6xHH4xI8xHH")  # Flags, method, CRC, and two lengths to skip.
_ENCRYPTED, _CRC_FOLLOWS, _UTF8 = 0x1, 0x8, 0x800


class Streams:
    """Reads from compressed files. The last stays open, so that reading in order is linear."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._key: object = None
        self._file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Streams, ()

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def read(self, key: object, opener: Callable[[], IO[bytes]], offset: int, size: int) -> bytes:
        with self._lock:
            try:
                if self._file is None or self._key != (key, os.getpid()):
                    self.__del__()
                    self._file, self._key = opener(), (key, os.getpid())
                self._file.seek(offset)
                data = self._file.read(size)
            except DAMAGE as error:
                raise OSError(f"its archive is damaged: {error}") from None
            except OSError:
                self._key = None  # A handle that has gone stale must be opened again.
                raise
        if len(data) < size:
            raise OSError("its archive is cut short")
        return data


def members(path: str) -> list[tuple[str, int, int]]:
    """(name, offset, size) of each file."""
    try:
        if path.lower().endswith(".zip"):
            return _zip_members(path)
        if not path.lower().endswith(STREAM_SUFFIXES):
            return tar_members(path)
        with _unpacker(path)(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
            places, links = {}, {}
            for member in archive:
                name = relative(member.name)
                if member.isreg():
                    places[name] = (member.offset_data, member.size)
                elif member.islnk() or member.issym():
                    links[name] = link_target(name, member)
            return with_links(places, links)
    except (*DAMAGE, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is cut, damaged or misnamed ({error}). Copy it again.") from None


def read_member(path: str, offset: int, size: int, streams: Streams, map_above: int) -> Payload:
    if offset < 0:
        raise OSError("it is a link to a file outside its shard")
    if not path.lower().endswith(".tar"):
        check_bytes(size, "unpacking it")
    if path.lower().endswith(STREAM_SUFFIXES):
        return streams.read(path, lambda: _unpacker(path)(path), offset, size)
    with open(path, "rb", buffering=0) as file:
        if path.lower().endswith(".zip"):
            return _unzipped(file, offset, size)
        if offset + size > os.fstat(file.fileno()).st_size:
            raise OSError("its shard was cut short after it was listed")
        if size <= map_above:
            return os.pread(file.fileno(), size, offset)
        whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(whole)[offset : offset + size]


def zip_data_offset(file: IO[bytes], offset: int) -> int:
    """Where the data starts of the member whose header is at `offset`."""
    *_, name, extra = _LOCAL_HEADER.unpack(os.pread(file.fileno(), _LOCAL_HEADER.size, offset))
    return offset + _LOCAL_HEADER.size + name + extra


def _unpacker(path: str) -> Callable[..., Any]:
    return next(opener for suffix, opener in _UNPACKERS.items() if path.lower().endswith(suffix))


def _zip_members(path: str) -> list[tuple[str, int, int]]:
    """Sorted as the files of the unpacked folder would be."""
    found = {}
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if info.flag_bits & _ENCRYPTED or info.compress_type not in _METHODS:
                raise UserError(f"{path} has a password or a rare compression. Unpack it first.")
            # macOS and Linux write UTF-8 without saying so.
            name = info.filename
            name = name if info.flag_bits & _UTF8 else os.fsdecode(name.encode("cp437", "replace"))
            name = relative(name.replace("\\", "/"))
            if not name.endswith("/"):
                found[name] = (name, info.header_offset, info.file_size)
    return sorted(found.values(), key=lambda member: (member[0].split("/")[:-1], member[0]))


def _unzipped(file: IO[bytes], offset: int, size: int) -> bytes:
    """Read a member by offset, since a ZipFile would hold its whole index in each worker."""
    try:
        header = os.pread(file.fileno(), _LOCAL_HEADER.size, offset)
        info = zipfile.ZipInfo()
        flags, info.compress_type, crc, _, _ = _LOCAL_HEADER.unpack(header)
        info.file_size, info.compress_size = size, size + size // 4 + 4096  # Or less.
        if not flags & _CRC_FOLLOWS:
            info.CRC = crc
        file.seek(zip_data_offset(file, offset))
        return zipfile.ZipExtFile(file, "r", info).read(size)  # type: ignore[call-overload]
    except (*DAMAGE, NotImplementedError) as error:
        raise OSError(f"its bytes in the archive are damaged: {error}") from None
