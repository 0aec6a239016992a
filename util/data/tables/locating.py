"""Finding the files that a table's cells name."""

from __future__ import annotations

import functools
import os
import re
import statistics
import unicodedata
from typing import Iterable, Iterator, Sequence
from urllib.parse import unquote

import numpy as np

from ...errors import UserError
from ..choices import Choices
from ..folders.storage import file_size
from ..folders.walk import FolderFiles, is_image_name, walk
from ..listing import split_named
from ..samples import MISSING
from .cells import listed

_ABSOLUTE_OR_URL = re.compile(r"[/\\]|[a-zA-Z]+:")


class Finder:
    """Resolves a cell to a file: by its path from `root`, or else by the end of its path."""

    def __init__(self, root: str, choices: Choices, listed: FolderFiles | None = None) -> None:
        """`listed` is what `root` holds, if that is known."""
        self.root, self.choices, self._listed = root, choices, listed
        self._tails: dict[int, dict[str, list[int]]] = {}

    def exact(self, cell: str) -> tuple[str, int]:
        """The spelling of a cell under which its file exists, and that file's size."""
        for spelling in _spellings(cell):
            name = _on_disk(spelling)
            size = file_size(os.path.join(self.root, name))
            if size != MISSING:
                return name, size
        return _on_disk(next(_spellings(cell))), MISSING

    def match_score(self, cells: Iterable[str], search: bool) -> int:
        """A score of how many files these cells name: 2 for an exact path, 1 for a search hit."""
        return sum(
            2 if self.exact(cell)[1] != MISSING else bool(search and self._best_matches(cell)[1])
            for cell in set(cells)
            if cell
        )

    def locate(self, cells: Sequence[str], splits: np.ndarray) -> tuple[list[str], np.ndarray, int]:
        """Each cell's name and size, and how many were found by a search.

        Where half the paths are right as they stand, the rest are sought only in another letter
        case, or if they are another machine's.
        """
        names, sizes = [], np.empty(len(cells), np.int64)
        for row, cell in enumerate(cells):
            name, sizes[row] = self.exact(cell)
            names.append(name)
        rows = np.flatnonzero(sizes == MISSING).tolist()
        are_few = 2 * len(rows) <= len(cells)
        rules = self.choices.rules
        if not rows or not (rules.searches_for_few_files if are_few else rules.searches_for_files):
            return names, sizes, 0
        fits = [self._best_matches(cells[row]) for row in rows]
        usual = statistics.median_low([depth for depth, files in fits if files] or [0])
        for row, (depth, files) in zip(rows, fits):
            if are_few and files and not _ABSOLUTE_OR_URL.match(cells[row]):
                whole = names[row].count("/")
                files = [x for x in files if self._found.images[x].count("/") == whole == depth - 1]
            elif are_few and os.path.isdir(os.path.dirname(names[row])):
                files = []  # Its folder is here, so it is missing.
            # Where the other cells' folders are right, a namesake elsewhere is another image.
            if files and depth >= min(usual, names[row].count("/") + 1):
                file = self._single_match(cells[row], files, int(splits[row]))
                names[row], sizes[row] = self._found.images[file], self._found.sizes[file]
        return names, sizes, len(rows) - int((sizes == MISSING).sum())

    @functools.cached_property
    def _found(self) -> FolderFiles:
        return self._listed or walk(self.root or ".").without(self.choices)

    @functools.cached_property
    def _suffixes(self) -> set[str]:
        return {
            name[name.rfind(".") :].lower() for name in self._found.images if is_image_name(name)
        }

    def _ending_in(self, parts: Sequence[str]) -> list[int]:
        """The files whose last folders and stem are these. Each depth is indexed once."""
        depth = len(parts)
        if depth not in self._tails:
            index = self._tails[depth] = {}
            for number, name in enumerate(self._found.images):
                tail = name.split("/")[-depth:]
                if len(tail) == depth:
                    index.setdefault(_key(tail), []).append(number)
        return self._tails[depth].get(_key(parts), [])

    def _best_matches(self, cell: str) -> tuple[int, list[int]]:
        """How many trailing path parts of a cell can be matched, and the files that match them."""
        images = self._found.images
        for spelling in _loose_spellings(cell):
            parts = [part for part in spelling.split("/") if part not in ("", ".")]
            if not parts:
                continue
            name, depth, files = parts[-1], 0, []
            while depth < len(parts) and (more := self._ending_in(parts[-depth - 1 :])):
                depth, files = depth + 1, more
            # Where no file ends as the cell does, the images were converted.
            if (suffix := os.path.splitext(name)[1].lower()) in self._suffixes:
                files = [file for file in files if images[file].lower().endswith(suffix)]
            if len(files) > 1:
                files = [f for f in files if _stem(images[f]) == _stem(name)] or files
            if files:
                return depth, files
        return 0, []

    def _single_match(self, cell: str, files: list[int], split: int) -> int:
        images = self._found.images
        if len(files) > 1:
            files = [f for f in files if split_named(os.path.dirname(images[f])) == split] or files
        if len(files) > 1:
            first, second = (os.path.join(self.root, images[file]) for file in files[:2])
            raise UserError(
                f"{cell!r} fits both {first} and {second}. Pass the folder that holds the right "
                "ones as --image_root, or leave the others out with --ignore_files PATTERN."
            )
        return files[0]


def _on_disk(name: str) -> str:
    """Encode a name as UTF-8 whatever the locale, even if JSON gave it lone surrogates."""
    try:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="backslashreplace"))


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] if is_image_name(name) else name


def _key(parts: Sequence[str]) -> str:
    stem = _stem(parts[-1])
    if stem.isdigit():  # A spreadsheet drops the zeros of 0042.
        stem = stem.lstrip("0")
    return unicodedata.normalize("NFC", "/".join([*parts[:-1], stem])).casefold()


def _spellings(cell: str) -> Iterator[str]:
    if cell.startswith('["') and (items := listed(cell)):  # As we write what a cell cannot hold.
        yield items[0]
    name = os.path.expanduser(cell.replace("\\", "/"))
    if ".." not in name:  # After a link, `..` is not the folder that the text suggests.
        name = os.path.normpath(name)
    yield name
    others: tuple[str, ...] = (
        cell,
        unicodedata.normalize("NFC", name),
        unicodedata.normalize("NFD", name),
    )
    # Reading a table changes its line breaks, and writing one spells out bytes that are no UTF-8.
    others += (cell.replace("\n", "\r"), cell.replace("\n", "\r\n"))
    others += (re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda x: chr(int(x[1], 16)), cell),)
    yield from (other for other in others if other != name)


def _loose_spellings(cell: str) -> Iterator[str]:
    """The cell, the cell decoded as a URL, and that without Label Studio's upload hash."""
    yield (name := cell.replace("\\", "/"))
    address = unquote(name.replace("?d=", "/").partition("?")[0])
    if address != name:
        yield address
    original = re.sub(r"(?<=/)[0-9a-f]{4,8}-(?=[^/]+$)", "", address)
    if original != address:
        yield original
