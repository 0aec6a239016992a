"""The table that `review` offers to train from: the user's own, with rows to fill in."""

from __future__ import annotations

import itertools
import os
from typing import Mapping, Sequence

import numpy as np

from ..data.batches.batch_fields import are_known
from ..data.dataset import SPLITS, DataSet
from ..data.listing import TRAIN, SourceTable
from ..data.samples import Samples
from ..data.tables.cells import as_list, exactly, path_cell
from ..data.tables.delimited import plain


def path_of(samples: Samples, index: int) -> str:
    """A table's relative paths start from the table, so these are absolute."""
    return os.path.abspath(samples.name(index))


def extended(table: SourceTable, data: DataSet, new: Sequence[str]) -> list[list[str]]:
    """The header and the rows. A blank row that is to be labelled now moves to the end."""
    columns = {name: list(cells) for name, cells in table.columns.items()}
    columns[table.path_column] = list(map(path_cell, table.files))
    labels, split = list(table.roles["label"]), table.roles["split"]
    if labels == [table.path_column]:
        labels = ["label"]
        columns["label"] = [exactly(os.path.basename(os.path.dirname(x))) for x in table.files]
    if split in ([], [table.path_column]) and (table.splits != TRAIN).any():
        split = ["split"]
        columns["split"] = [SPLITS[code] for code in table.splits]
    # In this table a blank means "not labelled yet", so an image of no class must say so.
    known = {path_of(part, n) for part in data.splits.values() for n in range(len(part))}
    for row, file in enumerate(table.files):
        if file in known and not any(columns[name][row] for name in labels):
            for name in labels:
                columns[name][row] = "[]" if len(labels) == 1 else "0"
    rows = [list(row) for row in zip(*columns.values())]
    blank = {name: columns[name][int((table.splits == TRAIN).argmax())] for name in split}
    listed, asked = dict(zip(table.files, rows)), set(new)
    last = (
        listed.get(file)
        or [{**blank, table.path_column: path_cell(file)}.get(x, "") for x in columns]
        for file in new
    )
    kept = (row for file, row in zip(table.files, rows) if file not in asked)
    return [list(columns), *kept, *last]


def with_cells(table: list[list[str]], columns: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """The last rows get these cells, under these headings."""
    header, *rows = table
    found = [dict(zip(header, row)) for row in rows]
    for name, cells in columns.items():
        heading = next((x for x in header if name in (x, plain(x))), name)
        header = list(dict.fromkeys([*header, heading]))
        for row, cell in zip(found[len(found) - len(cells) :], cells):
            row[heading] = cell
    return [header, *([row.get(name, "") for name in header] for row in found)]


def made_from(data: DataSet, new: Sequence[str]) -> list[list[str]]:
    """As `extended`, for data that has no table, and so no unknown labels or exclusions."""
    rows = [["path", "label", "split"]]
    for split, part in data.splits.items():
        labels = np.asarray(part.labels)
        for index in np.flatnonzero(are_known(labels)).tolist():
            rows.append([path_cell(path_of(part, index)), label_cell(data, labels[index]), split])
    return [*rows, *([path_cell(file), "", "train"] for file in new)]


def label_cell(data: DataSet, label: np.ndarray) -> str:
    if np.ndim(label):
        return as_list(itertools.compress(data.classes, label > 0))
    return repr(float(label)) if data.train.has_numbers else exactly(data.classes[label])
