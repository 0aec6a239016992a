"""Compact storage for many strings, and helpers for lists of names."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Iterable, Iterator, Sequence

import numpy as np


class Names:
    """File names in one block of bytes.

    A list of str would be several times larger, and each forked worker would copy it by touching
    its reference counts.
    """

    def __init__(self, blob: bytes, bounds: np.ndarray) -> None:
        self.blob = blob
        self.bounds = bounds  # int64 [N + 1]

    @classmethod
    def of(cls, names: Iterable[str]) -> Names:
        return cls._join(list(map(os.fsencode, names)))

    @classmethod
    def _join(cls, parts: list[bytes]) -> Names:
        bounds = np.zeros(len(parts) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, parts), np.int64, len(parts)), out=bounds[1:])
        return cls(b"".join(parts), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self.blob[self.bounds[index] : self.bounds[index + 1]])

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def take(self, rows: np.ndarray) -> Names:
        starts, ends = self.bounds[:-1][rows].tolist(), self.bounds[1:][rows].tolist()
        return self._join([self.blob[start:end] for start, end in zip(starts, ends)])


@dataclass(frozen=True)
class Column:
    """A categorical column: one text for each sample, stored as codes into the distinct texts."""

    codes: np.ndarray  # int32 [N], into `values`.
    values: tuple[str, ...]

    @classmethod
    def of(cls, cells: Sequence[str]) -> Column:
        seen: dict[str, int] = {}
        codes = np.fromiter((seen.setdefault(c, len(seen)) for c in cells), np.int32, len(cells))
        return cls(codes, tuple(seen))

    @classmethod
    def from_codes(cls, codes: np.ndarray, texts: Sequence[str]) -> Column:
        """The column whose cells are `texts[code]`. Equal texts come to share one code."""
        distinct = cls.of(texts)
        return cls(distinct.codes[codes], distinct.values)

    def take(self, rows: np.ndarray) -> Column:
        """The given rows, without the texts that none of them holds."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Column(codes.astype(np.int32), tuple(self.values[code] for code in used))

    def with_values(self, texts: Sequence[str]) -> Column:
        """A copy in which each of `values` is replaced by the matching one of `texts`."""
        return Column.from_codes(self.codes, texts)

    def cells(self) -> list[str]:
        return [self.values[code] for code in self.codes.tolist()]

    def filled(self) -> np.ndarray:
        """bool [N]: which cells are not empty."""
        return np.array([bool(value) for value in self.values], bool)[self.codes]


def under_one_folder(paths: Sequence[str]) -> tuple[str, list[str]]:
    """The deepest folder that all paths start with, and each path from there."""
    root, last = os.path.dirname(min(paths)), max(paths)
    while not last.startswith(os.path.join(root, "")) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    return root, [path[len(root) :].lstrip("/") if root else path for path in paths]


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names`, for a message."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
