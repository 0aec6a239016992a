"""Safetensors files with a JSON header and a checksum.

The header is the one metadata entry, `ipumae`, so equal content gives equal bytes. Its first key
is `checksum`: the SHA-256 of the whole file, taken with that key's 64 digits set to zero.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Iterable, Iterator, Mapping

from ..errors import UserError
from .files import atomic

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 16 << 20

_KEY = "ipumae"
_MARK = rb"{\"checksum\": \""  # As it stands in the file, inside a JSON string.
_BLANK = b"0" * 64
_LENGTH_BYTES = 8
# In the order of the format's own writer: the widest first, so that every tensor is aligned.
_TYPES = {
    **{"int64": "I64", "float64": "F64", "float32": "F32", "int32": "I32", "bfloat16": "BF16"},
    **{"float16": "F16", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
}


class DamagedFile(UserError):
    """A file that is cut short, altered, or not what its name says."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.args[1]}. Copy it again, or use another file."


def write_tensors(path: str | Path, tensors: Mapping[str, Tensor], header: dict[str, Any]) -> None:
    """Write the whole file, or leave what was there.

    The library's writer would copy every tensor, keep the GIL from the training loop, and leave
    the checksum to a second pass over the file.
    """
    start, bodies = _laid_out(tensors, json.dumps({"checksum": _BLANK.decode(), **header}))
    with atomic(Path(path)) as scratch, scratch.open("wb") as file, ThreadPoolExecutor(1) as thread:
        digest = thread.submit(_digest, start, bodies)
        file.writelines([start, *bodies])
        file.flush()
        os.fsync(file.fileno())  # While the hashing ends.
        file.seek(start.index(_MARK) + len(_MARK))
        file.write(digest.result())


def _laid_out(tensors: Mapping[str, Tensor], text: str) -> tuple[bytes, list[Any]]:
    """The bytes before the first tensor, and a view of each tensor's bytes."""
    import torch

    types = list(_TYPES)
    kinds = {name: str(x.dtype)[len("torch.") :] for name, x in tensors.items()}
    entries: dict[str, Any] = {"__metadata__": {_KEY: text}}
    bodies, end = [], 0
    for name in sorted(tensors, key=lambda name: (types.index(kinds[name]), name)):
        tensor = tensors[name].detach().cpu().contiguous()
        flat = tensor.as_strided([tensor.numel()], [1])
        bodies.append(flat.view(torch.uint8).numpy() if len(flat) else b"")
        offsets = [end, end := end + len(bodies[-1])]
        entries[name] = {
            "dtype": _TYPES[kinds[name]],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    table = json.dumps(entries, separators=(",", ":")).encode()
    table += b" " * (-len(table) % _LENGTH_BYTES)
    return len(table).to_bytes(_LENGTH_BYTES, "little") + table, bodies


def has_header(path: str | Path) -> bool:
    """Whether we wrote this safetensors file. One sign will do, as damage may hide the other."""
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
        rest = iter(lambda: file.read(1 << 20), b"")
        if _digest(before + mark + _BLANK + after[len(_BLANK) :], rest) != after[: len(_BLANK)]:
            raise DamagedFile(path, "its checksum does not match its content")
        with safe_open(str(path), "pt") as stored:
            names = [name for name in list(stored.keys()) if not (skip and name.startswith(skip))]
            # Copies, since a mapping would not outlive the file on a network file system.
            tensors = {name: stored.get_tensor(name).clone() for name in names}
            return tensors, _parse(stored.metadata())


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


def _digest(start: bytes, rest: Iterable[Any]) -> bytes:
    digest = hashlib.sha256(start)
    for chunk in rest:
        digest.update(chunk)
    return digest.hexdigest().encode()


def _parse(metadata: Mapping[str, str]) -> dict[str, Any]:
    header = json.loads(metadata[_KEY])
    del header["checksum"]
    return header
