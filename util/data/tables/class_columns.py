"""Labels spread over several columns: multi-hot, or a class name in each."""

from __future__ import annotations

import itertools
import logging
import unicodedata
from typing import Iterable, Mapping, Sequence

import numpy as np

from ...errors import UserError
from ..strings import Column
from .cells import as_list, is_number, listed
from .delimited import NO_VALUE
from .grid import Grid

log = logging.getLogger("ipumae")

_WORDS = {"true": 1, "yes": 1, "y": 1, "x": 1, "false": 0, "no": 0, "n": 0, "": 0}
_BLANK = 2


def parse_mark(cell: str) -> int | None:
    """1 for yes, 0 for no or nothing, -1 for unsure, and None for any other text."""
    number = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    if is_number(number):
        value = float(number.replace(",", "."))
        return int(value) if value in (-1, 0, 1) else None
    return 0 if NO_VALUE.fullmatch(cell) else _WORDS.get(cell.lower())


def is_marks(cells: Iterable[str]) -> bool:
    return all(parse_mark(cell) is not None for cell in cells)


def class_columns(
    grid: Grid, columns: Mapping[str, Column]
) -> tuple[dict[str, Column], tuple[str, ...]]:
    """Merge the columns into `label` and perhaps `unknown`. Also returns the classes."""
    values = {value for column in columns.values() for value in column.values}
    if not any(value and parse_mark(value) is not None for value in values):
        rows = zip(*(column.cells() for column in columns.values()))
        cells = [as_list(dict.fromkeys(filter(None, row))) if any(row) else "" for row in rows]
        if not any(map(is_number, values)):
            return {"label": Column.of(cells)}, ()
    marks = np.empty((len(grid.lines), len(columns)), np.int8)
    for place, (name, column) in enumerate(columns.items()):
        truths = [parse_mark(value) if value else _BLANK for value in column.values]
        if None in truths:
            code = truths.index(None)
            raise UserError(
                f"{grid.where(int((column.codes == code).argmax()))}: {name} is "
                f"{column.values[code]!r}. Several label columns mean one for each class, with 1, "
                "0, -1 or nothing in each cell. Correct it, or give one --label_column."
            )
        marks[:, place] = np.array(truths, np.int8)[column.codes]
    filled = marks[(marks != _BLANK).any(axis=1)]
    if (filled == -1).any() and np.isin(filled, (-1, 1)).all():
        log.info("The class columns of %s hold only 1 and -1, so -1 means no.", grid.path)
        marks[marks == -1] = 0
    return columns_of_marks(marks, tuple(columns)), tuple(columns)


def columns_of_marks(marks: np.ndarray, classes: Sequence[str]) -> dict[str, Column]:
    """`label` and `unknown` columns from int8 [N, classes], where 1 is yes and -1 unknown."""
    rows, codes = np.unique(marks, axis=0, return_inverse=True)
    codes = codes.reshape(-1)

    def having(mark: int, row: np.ndarray) -> str:
        return as_list(itertools.compress(classes, row == mark))

    labels = ["" if (row == _BLANK).all() else having(1, row) for row in rows]
    found = {"label": Column.from_codes(codes, labels)}
    if (rows == -1).any():
        unknown = [having(-1, row) if -1 in row else "" for row in rows]
        found["unknown"] = Column.from_codes(codes, unknown)
    return found


def multi_hot_to_indices(column: Column) -> Column:
    """If every cell is a multi-hot list such as [0, 1, 0], replace it by its class indices."""
    lists = [listed(value) for value in column.values if value]
    length = len(lists[0] or ()) if lists else 0
    if length < 2 or not all(x and len(x) == length and all(map(is_number, x)) for x in lists):
        return column
    if not all(parse_mark(item) in (0, 1) for items in lists for item in items or ()):
        return column
    places = (
        [place for place, item in enumerate(listed(value) or ()) if parse_mark(item)]
        for value in column.values
    )
    return column.with_values([cell and as_list(x) for cell, x in zip(column.values, places)])
