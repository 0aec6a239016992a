"""A table as text, whatever file it came from."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Iterable, Mapping, Sequence

from ...errors import UserError, did_you_mean
from ..choices import Choices, flag
from ..strings import some
from .cells import as_list
from .delimited import BLANK, plain


@dataclass
class Grid:
    path: str
    #: By heading. Where there is none, that is the position, counted from 1.
    columns: dict[str, list[str]]
    lines: list[int]  # Where each row starts in its file, counted from 1.
    #: The classes of a column, where the file declares them.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: The columns that have no heading of their own.
    unnamed: frozenset[str] = frozenset()
    #: Each row's file, where several were joined.
    files: list[str] | None = None
    #: Empty unless it came from delimited text.
    delimiter: str = ""
    #: The column whose folders have been put before the names of the files.
    folder_column: str = ""

    def where(self, row: int) -> str:
        return f"{self.files[row] if self.files else self.path}, line {self.lines[row]}"

    def headed(self, headings: Sequence[str]) -> list[str]:
        """The columns with one of these plain headings. The first wins over the rest."""
        found = {name: plain(name.partition("#")[0] or name) for name in self.columns}
        accepted = headings[:1] if headings[0] in found.values() else headings
        return [name for name, heading in found.items() if heading in accepted]

    def is_declined(self, choices: Choices, setting: str) -> bool:
        """Whether --split_column or --group_column is "none"."""
        word = getattr(choices, setting)
        may = setting in ("split_column", "group_column") and word and word not in self.columns
        return bool(may and word.lower() == "none")

    def named(self, choices: Choices, setting: str) -> list[str]:
        """The columns that a flag gives by heading or position; none if it is unset."""
        names, found = list(self.columns), []
        for word in () if self.is_declined(choices, setting) else choices.given().get(setting, ()):
            matches = self._called(word) or [n for w in word.split(",") for n in self._called(w)]
            if not matches or (not self._called(word) and len(matches) <= word.count(",")):
                hint = did_you_mean(word, names)
                reason = f"{self.path} has no column {word!r}, only {some(map(repr, names), 30)}"
                choices.refuse([setting], f"{reason}.{hint.rstrip('?')}" if hint else reason)
                return []
            found += matches
        if len(found) > 1 and setting != "label_column":
            raise UserError(f"{flag(setting, *found)}: give one column.")
        return list(dict.fromkeys(found))

    def _called(self, word: str) -> list[str]:
        names = list(self.columns)
        if word in self.columns:
            return [word]
        alike = [name for name in names if plain(name) == plain(word) != ""]
        if len(alike) == 1:
            return alike
        place = int(word) if word.isdecimal() and len(word) < 10 else 0
        return [names[place - 1]] if 0 < place <= len(names) else []


def headings_of(header: Sequence[str]) -> list[str]:
    """A different name for each column: a repeated heading gets its position, as in label#3."""
    names: list[str] = []
    for place, cell in enumerate(header, 1):
        name = " ".join(cell.split()) or str(place)
        names.append(f"{name}#{place}" if name in names else name)
    return names


def as_cell(value: Any) -> str:
    """A value of JSON, a workbook or Parquet, as a CSV file would have it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, dict) and "choices" in value:
        value = value["choices"]
    if isinstance(value, (list, tuple)):
        return as_list(value)
    return str(value).strip(BLANK)


def grid_of_records(path: str, records: Iterable[tuple[int, Mapping[str, Any]]]) -> Grid:
    """From each record's line and fields. A nested field is headed outer.inner."""
    grid = Grid(path, {}, [])

    def add(prefix: str, record: Mapping[str, Any]) -> None:
        for key, value in record.items():
            if isinstance(value, dict) and "choices" not in value:
                add(f"{prefix}{key}.", value)
            else:
                cells = grid.columns.setdefault(f"{prefix}{key}", [])
                cells[len(grid.lines) :] = []
                cells += [""] * (len(grid.lines) - len(cells)) + [as_cell(value)]

    for line, record in records:
        add("", record)
        grid.lines.append(line)
    if not grid.columns:
        raise UserError(f"{path} has no records.")
    for cells in grid.columns.values():
        cells += [""] * (len(grid.lines) - len(cells))
    return grid


def joined(path: str, grids: Sequence[Grid]) -> Grid:
    """Concatenate tables. A column that one of them lacks is empty in its rows."""
    if len(grids) == 1:
        return grids[0]
    whole = Grid(path, {name: [] for grid in grids for name in grid.columns}, [])
    whole.files = [grid.path for grid in grids for _ in grid.lines]
    for grid in grids:
        whole.lines += grid.lines
        whole.unnamed |= grid.unnamed
        whole.classes = {**grid.classes, **whole.classes}
        for name, cells in whole.columns.items():
            cells += grid.columns.get(name) or [""] * len(grid.lines)
    return whole
