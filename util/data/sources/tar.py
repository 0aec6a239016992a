"""Where each file lies inside a tar archive.

The standard library's reader builds an object for each member, and is several times too slow
for millions of them.
"""

from __future__ import annotations

import os
import zlib
from typing import BinaryIO, Iterator

from ...errors import UserError

BLOCK = 512
_LONGEST_EXTENSION = 1 << 20
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_FILE_KINDS = b"0\x007"
_HARD_LINK, _SYMBOLIC_LINK, _SPARSE, _PAX, _LONG_NAME, _LONG_LINK = b"12SxLK"


def compressed_error(path: str) -> UserError:
    return UserError(
        f"{path} is compressed, so its images cannot be read in place. Unpack it to a folder, "
        "or decompress it to a plain .tar file (gunzip, for .tar.gz)."
    )


def members(file: BinaryIO, path: str) -> Iterator[tuple[str, int, int]]:
    """(name, offset, size) of each file. A link to nothing inside the archive has offset -1."""
    descriptor = file.fileno()
    length = os.fstat(descriptor).st_size
    places: dict[str, tuple[int, int]] = {}
    links: list[tuple[str, str]] = []
    extended: dict[bytes, bytes] = {}
    position = 0
    while True:
        header = os.pread(descriptor, BLOCK, position)
        if header == bytes(BLOCK) or (position and not header):
            break
        start = position + BLOCK
        try:
            size = _size(header, extended)
            if start + size > length:
                raise ValueError("cut short")
            kind = header[156]
            if kind in (_PAX, _LONG_NAME, _LONG_LINK):
                if size > _LONGEST_EXTENSION:
                    raise ValueError("too long")
                extended.update(_extension(kind, os.pread(descriptor, size, start)))
                position = start + size + -size % BLOCK
                continue
        except ValueError:
            if position == 0 and header.startswith(_COMPRESSED):
                raise compressed_error(path) from None
            raise UserError(
                f"{path} is not a tar file, or is cut or damaged at byte {position:,}. "
                "Copy it again, or remove it."
            ) from None
        if kind == _SPARSE or b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
            raise UserError(f"{path} holds sparse files. Write it again without tar's --sparse.")
        name = _text(extended.get(b"path") or _name(header))
        if kind in _FILE_KINDS and not name.endswith("/"):
            places[name] = (start, size)
        elif kind in (_HARD_LINK, _SYMBOLIC_LINK):
            link = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            beside = os.path.join(os.path.dirname(name), os.fsdecode(link))
            links.append((name, _text(link) if kind == _HARD_LINK else os.path.normpath(beside)))
        extended = {}
        position = start + size + -size % BLOCK
    for name, target in links:
        places[name] = places.get(target, (-1, 0))
    return ((name, offset, size) for name, (offset, size) in places.items())


def _size(header: bytes, extended: dict[bytes, bytes]) -> int:
    """A member's size. Raises ValueError unless the header is whole."""
    if len(header) < BLOCK or _number(header[148:156]) != _checksum(header):
        raise ValueError("bad header")
    size = int(extended[b"size"]) if b"size" in extended else _number(header[124:136])
    if size < 0:
        raise ValueError("bad size")
    return size


def _checksum(header: bytes) -> int:
    """The sum of the bytes, with the checksum's own eight counted as spaces."""
    # Adler-32's low half is one more than the sum of up to 256 bytes, and far quicker than sum().
    parts = (header[:148], header[156:400], header[400:])
    return sum((zlib.adler32(part) & 0xFFFF) - 1 for part in parts) + 8 * ord(" ")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for 8 GiB and more.
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _text(name: bytes) -> str:
    text = os.fsdecode(name).lstrip("/")
    while text.startswith(("./", "../")):
        text = text.partition("/")[2]
    return text


def _extension(kind: int, data: bytes) -> dict[bytes, bytes]:
    """What a GNU or pax extension says about the next member."""
    if kind != _PAX:
        return {b"path" if kind == _LONG_NAME else b"linkpath": data.partition(b"\0")[0]}
    fields, start = {}, 0
    while start < len(data):  # Each record is "LENGTH KEY=VALUE\n".
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if end <= space:
            raise ValueError("bad record")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        fields[key], start = value, end
    return fields
