"""Safetensors files with a JSON header and a checksum.

The header is the one metadata entry, `ipumae`, so equal content gives equal bytes. Its first key
is `checksum`: the SHA-256 of the whole file, taken with that key's 64 digits set to zero.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Iterator, Mapping

from ..errors import UserError
from .files import atomic

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 16 << 20

_KEY = "ipumae"
_MARK = rb"{\"checksum\": \""  # As it stands in the file, inside a JSON string.
_BLANK = b"0" * 64
_LENGTH_BYTES = 8


class DamagedFile(UserError):
    """A file that is cut short, altered, or not what its name says."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.args[1]}. Copy it again, or use another file."


def write_tensors(path: str | Path, tensors: Mapping[str, Tensor], header: dict[str, Any]) -> None:
    """Write the whole file, or leave what was there."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    text = json.dumps({"checksum": _BLANK.decode(), **header})
    with atomic(Path(path)) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # Some releases of safetensors make private files.
        try:
            save_file(_separate(tensors), str(scratch), {_KEY: text})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        with contextlib.suppress(OSError):
            scratch.chmod(mode)
        with scratch.open("r+b") as file:
            start = _start(file, path)
            digest = _digest(start, file)
            file.seek(start.index(_MARK) + len(_MARK))
            file.write(digest)


def has_header(path: str | Path) -> bool:
    """Whether a safetensors file is ours. Either sign will do, since damage may hide the other."""
    with _reading(path) as file:
        start = _start(file, path)
    return _MARK in start or f'"{_KEY}"'.encode() in start


def read_header(path: str | Path) -> dict[str, Any]:
    """The header alone. This notices a cut file, but does not verify the checksum."""
    with _reading(path) as file:
        start = _start(file, path)
        size = os.fstat(file.fileno()).st_size
    try:
        entries = json.loads(start[_LENGTH_BYTES:])
        header = _parse(entries.pop("__metadata__"))
        end = len(start) + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFile(path, "it has no readable ipumae header") from error
    if size != end:
        raise DamagedFile(path, f"it has {size:,} bytes where its header promises {end:,}")
    return header


def read_tensors(
    path: str | Path, skip: str | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The verified tensors, but for those whose names start with `skip`, and the header."""
    from safetensors import safe_open

    read_header(path)
    with _reading(path) as file:
        start = _start(file, path)
        before, mark, after = start.partition(_MARK)
        if _digest(before + mark + _BLANK + after[len(_BLANK) :], file) != after[: len(_BLANK)]:
            raise DamagedFile(path, "its checksum does not match its content")
        with safe_open(str(path), "pt") as stored:
            names = [name for name in list(stored.keys()) if not (skip and name.startswith(skip))]
            # Copies, since a mapping would not outlive the file on a network file system.
            tensors = {name: stored.get_tensor(name).clone() for name in names}
            return tensors, _parse(stored.metadata())


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Dense host tensors that share no memory, copied only where they must be."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        result[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return result


@contextlib.contextmanager
def _reading(path: str | Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}.") from error


def _start(file: BinaryIO, path: object) -> bytes:
    """The bytes before the first tensor."""
    prefix = file.read(_LENGTH_BYTES)
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        limit = MAX_HEADER_BYTES >> 20
        raise DamagedFile(path, f"its header of {length:,} bytes is over the limit of {limit} MiB")
    start = prefix + file.read(length)
    if len(start) < _LENGTH_BYTES + length:
        raise DamagedFile(path, "it ends inside its header")
    return start


def _digest(start: bytes, rest: BinaryIO) -> bytes:
    digest = hashlib.sha256(start)
    while chunk := rest.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest().encode()


def _parse(metadata: Mapping[str, str]) -> dict[str, Any]:
    header = json.loads(metadata[_KEY])
    del header["checksum"]
    return header
