"""Taking labels from a table that lies inside a folder of images."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
from collections import Counter
from typing import Sequence

import numpy as np

from ...errors import UserError
from ..choices import TABLE_FLAGS, Choices, either_flag, flag
from ..listing import OUTSIDE, SPLIT_NAMES, TRAIN, Layout, split_named
from ..strings import Column, some
from ..tables.delimited import HEADINGS
from ..tables.image_table import ImageTable, merge_repeats, open_table, read_rows
from ..tables.labelling_tools import NoImageLabels
from ..tables.locating import Finder
from ..tables.table_files import TABLE_SUFFIXES
from .walk import FolderFiles

log = logging.getLogger("ipumae")

_MOST_OF_A_KIND = 8  # In one folder. More are notes on each image, not tables.
_OUR_OUTPUTS = (("path", "label", "probability"), ("path", "label", "suggested"))
_NO_LABELS = re.compile(r"readme|licen[cs]e|submission|^~\$", re.IGNORECASE)


def candidates(found: FolderFiles) -> list[str]:
    """The files that may be tables: at the top, in split folders, or in a folder of no images."""
    tables = [name for name in found.others if name.lower().endswith(TABLE_SUFFIXES)]
    kinds = Counter((os.path.dirname(name), os.path.splitext(name)[1]) for name in tables)
    return sorted(
        name
        for name in tables
        if kinds[os.path.dirname(name), os.path.splitext(name)[1]] <= _MOST_OF_A_KIND
        and not _NO_LABELS.search(os.path.basename(name))
        and (name.count("/") <= 1 or name.split("/")[-2].lower() in SPLIT_NAMES)
    )


def with_tables(path: str, found: FolderFiles, layout: Layout, choices: Choices) -> Layout:
    """`layout`, with the tables' labels if the folders give none or a flag asks for a table."""
    asked = not choices.shared and bool(choices.given().keys() & set(TABLE_FLAGS))
    choices.refuse(["image_root"], f"{path} is a folder. Pass its table as --data_path")
    names = candidates(found)
    # A folder for each class may hold a note each. Only a few are worth opening.
    names = names if len(names) <= 3 * _MOST_OF_A_KIND else [n for n in names if "/" not in n]
    faults: list[UserError] = []
    tables, whole = {}, Finder(path, choices, found)
    for name in names:
        try:
            if table := _naming_images(path, name, whole, choices):
                tables[name] = table
        except UserError as error:
            faults.append(error)
    # `predict` writes these headings for numbers, so such a table is used only as a last resort.
    surer = {n: t for n, t in tables.items() if list(t.grid.columns) != ["path", "value"]}
    tables = surer or tables
    fault = f" A table in it is of no use: {faults[0]}" if faults else ""
    if not tables:
        choices.refuse(TABLE_FLAGS, f"{path} is a folder with no table of its images.{fault}"[:-1])
        problem = layout.label_problem and layout.label_problem + fault
        if len(layout.columns["label"].values) < 2:  # Its one folder is then no class.
            problem = next((str(x) for x in faults if isinstance(x, NoImageLabels)), problem)
        return dataclasses.replace(layout, label_problem=problem)
    files = [os.path.join(path, name) for name in tables]
    classes = set(layout.columns["label"].values) - {""}
    has_classes = len(classes) > 1 and not layout.label_problem
    if has_classes and all(split_named(name) is not None for name in classes):
        has_classes = False  # As in train_images/ test_images/.
    if not (asked or choices.labelled):
        has_splits = (table.grid.headed(HEADINGS["split"]) for table in tables.values())
        if (layout.splits != TRAIN).any() or not (any(has_splits) or any(map(split_named, tables))):
            return layout  # The tables could add only labels.
    if not asked and has_classes and all(name.split("/")[-2:][0] in classes for name in tables):
        return layout  # Each describes one class.
    if not asked and (has_classes or not choices.labelled):
        read = (
            f"Its {len(classes):,} folders are taken as the classes. " if choices.labelled else ""
        )
        log.warning(
            "%s lists images of %s, and is not read. %sTo read the table: `ipumae check %s`.",
            *(some(files), path, read),
            flag("data_path", min(files, key=lambda file: split_named(file) != TRAIN)),
        )
        return layout
    splits = [split_named(name) for name in tables]
    homes = {os.path.dirname(name) for name in tables}
    by_split = None not in splits and len(set(splits)) == len(splits)
    if len(tables) > 1 and not by_split and len(homes) < len(tables):
        options = either_flag("data_path", files)
        problem = f"several tables list the images of {path}. Choose with {options}."
        if asked:
            raise UserError(problem)
        return dataclasses.replace(layout, label_problem=problem)
    log.info("The labels come from %s.", some(files))
    try:
        return _joined_to(path, found.images, layout, list(tables.values()), splits, choices)
    except UserError as error:
        if asked:
            raise
        return dataclasses.replace(layout, label_problem=str(error))


def _naming_images(path: str, name: str, whole: Finder, choices: Choices) -> ImageTable | None:
    """The table, if it lists images: beside it, or else anywhere in the folder."""
    file, folder = os.path.join(path, name), os.path.dirname(name)
    finders = [Finder(os.path.join(path, folder), choices)] if folder else []
    if not folder or split_named(folder) is None:
        finders.append(whole)
    table = open_table(file, finders, choices)
    is_prediction = tuple(table.grid.columns)[:3] in _OUR_OUTPUTS
    return table if _finds_any(table) and not is_prediction else None


def _finds_any(table: ImageTable) -> bool:
    cells = table.grid.columns[table.column]
    cells = cells[:: max(1, len(cells) // 50)]
    return any(2 * table.finder.match_score(cells, s) >= len(set(cells)) for s in (False, True))


def _joined_to(
    path: str,
    images: Sequence[str],
    layout: Layout,
    tables: list[ImageTable],
    splits: list[int | None],
    choices: Choices,
) -> Layout:
    """Match the tables' rows to the folder's images. An image in no table has no label."""
    root, names, _, theirs = read_rows(path, tables, splits, choices)
    rows, theirs = merge_repeats(path, names, theirs, always=True)
    root, folder = os.path.abspath(root), os.path.abspath(path)
    row_of = {os.path.normpath(os.path.join(root, names[r])): n for n, r in enumerate(rows)}
    places = np.array([row_of.get(os.path.join(folder, name), -1) for name in images])
    columns = {}
    for role, column in theirs.columns.items():
        cells = [*column.cells(), ""]  # The last is for the place -1: an image in no table.
        columns[role] = Column.of([cells[place] for place in places.tolist()])
    codes = layout.splits
    if (theirs.splits != TRAIN).any():
        codes = np.where(places >= 0, theirs.splits[places], codes).astype(np.int8)
    elif (codes != TRAIN).any():
        codes = np.where((places >= 0) & (codes == OUTSIDE), TRAIN, codes).astype(np.int8)
    problem = theirs.split_problem or layout.split_problem
    return dataclasses.replace(theirs, splits=codes, columns=columns, split_problem=problem)
