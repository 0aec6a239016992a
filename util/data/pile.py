"""Every image of a source, with what its table says of each."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from ..errors import UserError, did_you_mean
from .choices import Choices
from .opening import list_source
from .samples import Samples
from .strings import some

FOLDER = "folder"


@dataclass(frozen=True)
class Pile:
    samples: Samples
    #: By heading, each image's cell in the table's other columns.
    columns: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, path: str, choices: Choices) -> Pile:
        """Every image of any source, whatever its split."""
        listing = list_source(path, choices.but(labelled=False, keeps_table=True))
        samples, table = listing.samples, listing.layout.table
        if table is None:
            return cls(samples)
        rows: Sequence[int] = range(len(samples))
        if len(table.files) != len(samples):  # Rows that repeat a path were joined.
            first = {file: row for row, file in reversed(list(enumerate(table.files)))}
            rows = [first[os.path.abspath(samples.name(n))] for n in rows]
        others = (name for name in table.columns if name != table.path_column)
        return cls(samples, {name: [table.columns[name][row] for row in rows] for name in others})

    def subset(self, rows: np.ndarray) -> Pile:
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Pile(self.samples.subset(rows), columns)

    def column(self, name: str, flag: str) -> Sequence[str]:
        """The word folder gives each image's folder, unless the table has such a column."""
        if name in self.columns:
            return self.columns[name]
        if name == FOLDER:
            root, names = self.samples.root, map(os.path.dirname, self.samples.names)
            return [folder or os.path.basename(os.path.abspath(root)) for folder in names]
        has = (
            f"Its others are {some(map(repr, self.columns), 30)}" if self.columns else "It has none"
        )
        hint = did_you_mean(name, [*self.columns, FOLDER])
        raise UserError(
            f"{flag}: the data has no column {name!r}.{hint} {has}; the word folder always works."
        )

    def cells(self, names: Sequence[str], flag: str) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """The combinations of these columns' values, as they first occur, and each image's."""
        keys = (
            zip(*(self.column(name, flag) for name in names)) if names else [()] * len(self.samples)
        )
        numbers: dict[tuple[str, ...], int] = {}
        codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)
        return list(numbers), codes
