"""Finding the files under a folder."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..choices import Choices
from ..codecs.formats import START_BYTES, format_of, image_suffixes
from ..migrations import CURRENT, FIRST_SIGNATURE, Rules
from ..samples import MISSING
from .storage import TRANSIENT_ERRORS

log = logging.getLogger("ipumae")

_SYSTEM_NAMES = frozenset(
    ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
)
#: The bins, snapshots and thumbnails of Synology, QNAP, NetApp, Samba, Windows and macOS.
_HOUSEKEEPING = re.compile(
    r"[#@~$](recycle(\.bin)?|snapshots?|recently-snapshot|tmp|transcode|__thumb|eadir|sharebin)"
    r"|(?-i:RECYCLER)|network trash folder|temporary items|thevolumesettingsfolder|found\.\d{3}"
    r"|dfsrprivate|_vti_cnf",
    re.IGNORECASE,
)


@dataclass
class FolderFiles:
    """A folder's files, as relative paths with / between their parts, in a stable order."""

    images: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # Without hidden and system files.
    ignored: Counter[str] = field(default_factory=Counter)  # Non-images, by suffix.

    def without(self, choices: Choices) -> FolderFiles:
        """A copy without the images that --ignore_files matches."""
        if not choices.ignore_files:
            return self
        kept = (~choices.ignores(self.images)).nonzero()[0].tolist()
        images, sizes = [self.images[n] for n in kept], [self.sizes[n] for n in kept]
        return replace(self, images=images, sizes=sizes)


@functools.lru_cache(maxsize=None)
def _suffixes() -> frozenset[str]:
    return image_suffixes()


def is_image_name(name: str, rules: Rules = CURRENT) -> bool:
    return name[name.rfind(".") :].lower() in (rules.image_suffixes or _suffixes())


def ending(name: str) -> str:
    """The suffix under which an ignored file is counted, or "hidden"."""
    if any(map(is_system_file, name.split("/"))):
        return "hidden"
    found = re.search(r"\.[a-z][a-z0-9]{0,7}(\.gz)?$", name.lower())
    return found[0] if found else "no ending"


def is_system_file(name: str, rules: Rules = CURRENT) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    is_housekeeping = rules.knows_housekeeping_folders and _HOUSEKEEPING.fullmatch(name)
    return name.startswith(".") or name in _SYSTEM_NAMES or bool(is_housekeeping)


def is_special(path: str) -> bool:
    """Whether it is a pipe, a socket or a device, whose reading might never end."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def has_image_signature(path: str, rules: Rules = CURRENT) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(START_BYTES)
    except OSError as error:
        if error.errno in TRANSIENT_ERRORS:
            raise
        return False
    return bool(FIRST_SIGNATURE.match(start) or (not rules.image_suffixes and format_of(start)))


def walk(root: str, rules: Rules = CURRENT) -> FolderFiles:
    """List a tree, following links except those that lead back up it."""
    found = FolderFiles()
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
        below = _list(folder, prefix, found, rules)
        pending += [(name + "/", inside) for name in reversed(below)]
    return found


def _identity(folder: str) -> object:
    status = os.stat(folder)
    # Some mounted object stores give every folder the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def _list(folder: str, prefix: str, found: FolderFiles, rules: Rules) -> list[str]:
    """Add one folder's files to `found`, and return its subfolders."""
    images, folders, shards = {}, [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if is_system_file(name, rules):
                found.ignored[ending(name)] += 1
                continue
            lower = name.lower()
            named_as_image = is_image_name(name, rules)
            try:
                if entry.is_dir():
                    folders.append(prefix + name)
                    continue
                if named_as_image or (
                    _has_no_suffix(entry) and has_image_signature(entry.path, rules)
                ):
                    size = entry.stat().st_size
                    if entry.is_file():  # Reading a pipe would never end.
                        images[name] = size
                        continue
            except OSError as error:
                if error.errno in TRANSIENT_ERRORS:
                    raise
                if named_as_image:  # A broken link is a bad file, to be reported when it is read.
                    images[name] = MISSING
                    continue
            if not entry.is_file(follow_symlinks=False) and is_special(entry.path):
                found.ignored[ending(name)] += 1
                continue
            if lower.endswith(".tar"):
                shards.append(prefix + name)
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):
                log.warning("%s is a broken link, and is skipped.", entry.path)
            found.ignored[ending(name)] += 1
            found.others.append(prefix + name)
    for name in sorted(images):
        found.images.append(prefix + name)
        found.sizes.append(images[name])
    found.shards += sorted(shards)
    return sorted(folders)


def _has_no_suffix(entry: os.DirEntry[str]) -> bool:
    _, dot, suffix = entry.name.rpartition(".")
    return (not dot or suffix.isdigit()) and entry.name != "DICOMDIR" and entry.is_file()
