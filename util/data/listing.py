"""A source's images, with their splits and labels as raw text."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from .samples import Samples
from .strings import Column, some

TRAIN, VAL, TEST = range(3)
#: The split of an image that lies beside the split folders.
OUTSIDE = -1
SPLIT_NAMES = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VAL,
    "valid": VAL,
    "validation": VAL,
    "test": TEST,
    "testing": TEST,
}
#: Where `predict --sort_into` leaves the images that it gives no class.
UNSORTED_FOLDERS = ("_unsure", "_unfamiliar")
#: The label of a sample that is always ignored. No file name or table cell can hold it.
IGNORED = "\0"


class SourceTable(NamedTuple):
    """A table as its user wrote it, with each row's file and split."""

    columns: Mapping[str, Sequence[str]]
    path_column: str
    #: The headings of the label, split, group, exclude and picked columns.
    roles: Mapping[str, Sequence[str]]
    files: Sequence[str]
    splits: np.ndarray


@dataclass(frozen=True)
class Layout:
    """The split, label, group and exclusions of each image."""

    splits: np.ndarray  # int8 [N]
    #: label, group, exclude, picked, unknown; and pending, filled where a label is still to come.
    columns: dict[str, Column] = field(default_factory=dict)
    classes: tuple[str, ...] = ()  # Where the source fixes their order.
    whole_labels: bool = False  # A folder's name is one label, whatever it holds.
    label_problem: str = ""  # Why the labels cannot be used, with the remedy.
    split_problem: str = ""  # Likewise for the splits.
    label_name: str = ""  # The heading of the labels, where they have one.
    table: SourceTable | None = None

    @property
    def has_label_cells(self) -> bool:
        """Whether the labels are text to parse, such as "cat;dog", and not whole class names."""
        return "label" in self.columns and not self.whole_labels

    def with_column(self, role: str, column: Column) -> Layout:
        return dataclasses.replace(self, columns={**self.columns, role: column})

    def take(self, rows: np.ndarray) -> Layout:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return dataclasses.replace(self, splits=self.splits[rows], columns=columns)


@dataclass(frozen=True)
class Listing:
    """Every image of a source."""

    path: str
    form: str  # Such as "folder" or "table".
    samples: Samples
    layout: Layout
    #: How many files that are not images have each ending.
    ignored: Mapping[str, int] = field(default_factory=dict)
    #: The flags that it was read with.
    flags: Mapping[str, Sequence[str]] = field(default_factory=dict)


def split_named(path: str) -> int | None:
    """The split of a path's folder, as in `val/0.tar`, or else of a word, as in `x-val-3.tar`."""
    *folders, name = path.lower().split("/")
    for words in (folders, re.split(r"[^a-z]+", name), re.split(r"[^a-z]+", "/".join(folders))):
        named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
        if len(named) == 1:
            return named.pop()
    return None


def splits_named(paths: Sequence[str]) -> np.ndarray:
    """int8 [N]: `split_named` of each path, or -1 where it names none."""
    distinct = Column.of(paths)
    codes = [-1 if code is None else code for code in map(split_named, distinct.values)]
    return np.array(codes, np.int8)[distinct.codes]


def splits_of_files(path: str, files: Sequence[str]) -> tuple[np.ndarray | None, str]:
    """The split of each of several shards, if their names give any; and what is wrong."""

    def split_of(file: str) -> int | None:
        *folders, name = file.lower().split("/")
        return split_named("/".join([*(f for f in folders if f in SPLIT_NAMES), name]))

    splits = [split_of(file) for file in files]
    unnamed = [file for file, split in zip(files, splits) if split is None]
    if len(unnamed) == len(files) or len(files) == 1:  # A lone shard is like a lone folder.
        return None, ""
    problem = (
        f"some shards of {path} are named after a split, and these are not: {some(unnamed)}. "
        "Put the shards in train/, val/ and test/ folders, or pass a pattern that picks one split."
    )
    codes = np.array([TRAIN if split is None else split for split in splits], np.int8)
    return codes, problem if unnamed else ""
