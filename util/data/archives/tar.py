"""Where each file lies inside a tar archive."""

from __future__ import annotations

import io
import os
import re
import tarfile

from ...errors import UserError

_MOST_LINKS = 40  # As Linux follows. It also ends a circle.
_BLOCK = tarfile.BLOCKSIZE
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


def compressed_error(path: str) -> UserError:
    return UserError(
        f"{path} is compressed in a way that is not read, or has the wrong ending. Unpack it to a "
        "folder, or decompress it to a plain .tar file (gunzip, for gzip)."
    )


class _Headers(io.FileIO):
    def read(self, size: int | None = -1) -> bytes:
        """`tarfile` reads a long name whole, whatever length its header claims."""
        if size is None or not 0 <= size <= 1 << 20:
            raise ValueError("too long")
        return super().read(size)


def members(path: str) -> list[tuple[str, int, int]]:
    """(name, offset, size) of each file. A link to nothing inside the archive has offset -1."""
    length = os.path.getsize(path)
    places: dict[str, tuple[int, int]] = {}
    links: dict[str, str] = {}
    position = 0
    with _Headers(path) as file:
        try:
            archive = tarfile.TarFile(fileobj=file)
            # `tarfile` takes a bad header for the end, so the end is found here.
            while (header := os.pread(file.fileno(), _BLOCK, position)) not in (b"", bytes(_BLOCK)):
                member = archive.next()
                archive.members.clear()  # type: ignore[attr-defined]
                if member and member.issparse():
                    raise UserError(
                        f"{path} holds sparse files. Write it again without tar's --sparse."
                    )
                if not member or not 0 <= member.size <= length - member.offset_data:
                    raise ValueError("bad header")
                name = relative(member.name)
                if header[345] and header[257:263] != b"ustar\0":
                    # GNU's incremental form has a time here, which `tarfile` takes for a folder.
                    name = relative(member.name.partition("/")[2])
                if member.isreg() and not member.pax_headers.get("path", name).endswith("/"):
                    places[name] = (member.offset_data, member.size)
                elif member.islnk() or member.issym():
                    links[name] = link_target(name, member)
                position = archive.offset
        except (tarfile.TarError, ValueError, IndexError, RecursionError):
            if position == 0 and os.pread(file.fileno(), _BLOCK, 0).startswith(_COMPRESSED):
                raise compressed_error(path) from None
            raise UserError(
                f"{path} is not a tar file, or is cut or damaged at byte {position:,}. "
                "Copy it again, or remove it."
            ) from None
    return with_links(places, links)


def link_target(name: str, member: tarfile.TarInfo) -> str:
    if member.islnk():
        return relative(member.linkname)
    return os.path.normpath(os.path.join(os.path.dirname(name), member.linkname))


def with_links(
    places: dict[str, tuple[int, int]], links: dict[str, str]
) -> list[tuple[str, int, int]]:
    """(name, offset, size) of each file, with each link resolved to its final target."""
    found = dict(places)
    for name, target in links.items():
        for _ in range(_MOST_LINKS):
            target = target if target in places else links.get(target, target)
        found[name] = places.get(target, (-1, 0))
    return [(name, offset, size) for name, (offset, size) in found.items()]


def relative(name: str) -> str:
    return re.sub(r"^/*(\.\.?/)*", "", name)
