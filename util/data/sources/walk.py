"""Finding the files under a folder."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from .samples import MISSING

log = logging.getLogger("ipumae")

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".npy",
)
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip", ".7z", ".rar")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0{4}|\x93NUMPY", re.S
)
_LITTER = frozenset(
    ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
)


@dataclass
class Found:
    """Paths are relative, with / between their parts, in an order that depends only on them."""

    images: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    ignored: int = 0
    ignored_kinds: dict[str, str] = field(default_factory=dict)  # An example for each suffix.


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name in _LITTER


def has_image_signature(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return bool(_SIGNATURE.match(file.read(16)))
    except OSError:
        return False


def walk(root: str) -> Found:
    """List a tree, following links except those that lead back up it."""
    found = Found()
    real = Path(os.path.realpath(root))
    pending = [("", frozenset(_identity(str(parent)) for parent in real.parents))]
    while pending:
        prefix, above = pending.pop()
        folder = os.path.join(root, prefix)
        identity = _identity(folder)
        if identity in above:
            log.warning("%s links back to a folder above it, and is skipped.", folder)
            continue
        inside = above | {identity}
        pending += [(name + "/", inside) for name in reversed(_list(folder, prefix, found))]
    return found


def _identity(folder: str) -> object:
    status = os.stat(folder)
    # Some mounted object stores give every folder the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def _list(folder: str, prefix: str, found: Found) -> list[str]:
    """Add one folder's files to `found`, and return its subfolders."""
    images, folders, shards = {}, [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if is_litter(name):
                found.ignored += 1
                continue
            lower = name.lower()
            named_as_image = lower.endswith(IMAGE_SUFFIXES)
            try:
                if entry.is_dir():
                    folders.append(prefix + name)
                    continue
                if named_as_image or (_has_no_suffix(entry) and has_image_signature(entry.path)):
                    size = entry.stat().st_size
                    if entry.is_file():  # Reading a pipe would never end.
                        images[name] = size
                        continue
            except OSError:
                if named_as_image:  # A broken link is a bad file, to be reported when it is read.
                    images[name] = MISSING
                    continue
            if lower.endswith(".tar"):
                shards.append(prefix + name)
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):
                log.warning("%s is a broken link, and is skipped.", entry.path)
            found.ignored += 1
            found.ignored_kinds.setdefault(os.path.splitext(lower)[1], prefix + name)
    for name in sorted(images):
        found.images.append(prefix + name)
        found.sizes.append(images[name])
    found.shards += sorted(shards)
    return sorted(folders)


def _has_no_suffix(entry: os.DirEntry[str]) -> bool:
    _, dot, suffix = entry.name.rpartition(".")
    return (not dot or suffix.isdigit()) and entry.is_file()
