"""Tables that list images."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import re
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ...errors import UserError
from ..choices import Choices, either_flag
from ..folders.storage import FileSamples
from ..listing import TRAIN, Layout, Listing, split_named, splits_named
from ..samples import MISSING
from ..strings import Column, Names, some, under_one_folder
from .cells import ROWS, path_cell
from .column_roles import names_folders, table_layout
from .delimited import HEADINGS
from .grid import Grid, joined
from .headers import read_columns
from .locating import Finder
from .table_files import read_grid

log = logging.getLogger("ipumae")

#: Starts the name of the table of images to label next, where blank never means "no class".
TO_FILL_IN = "label_next"
_SAMPLE_ROWS = 200
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class ImageTable(NamedTuple):
    grid: Grid
    column: str  # That of the paths.
    finder: Finder


def list_tables(path: str, files: Sequence[str], choices: Choices) -> Listing:
    """One table; or several, each named after its split."""
    tables = [open_table(file, _finders(file, choices), choices) for file in files]
    splits = [split_named(name) for name in under_one_folder(files)[1]]
    if set(splits) != {None}:
        splits = [TRAIN if _is_to_fill_in(f) else split for f, split in zip(files, splits)]
    if None in splits and set(splits) != {None}:
        raise UserError(
            f"some tables of {path} are named after a split, and {files[splits.index(None)]} is "
            "not. Pass a pattern that leaves it out."
        )
    root, names, sizes, layout = read_rows(path, tables, splits, choices)
    if choices.rules.merges_repeated_rows:
        rows, layout = merge_repeats(path, names, layout)
        names, sizes = [names[row] for row in rows.tolist()], sizes[rows]
    if all(map(os.path.isabs, names)):  # Relative names survive a move of the data.
        root, names = under_one_folder(names)
    return Listing(path, "table", FileSamples(root, Names.of(names), sizes), layout)


def read_whole_table(
    path: str, choices: Choices, moved: Mapping[str, str]
) -> tuple[Layout, Grid, dict[int, bool]]:
    """The table's rows, without merging those that repeat a path. `moved` has files' new paths.

    Also gives the rows whose files are not where they say, each with whether it is in `moved`.
    """
    grid, column, finder = table = open_table(path, _finders(path, choices), choices)
    cells, astray = grid.columns[column], {}
    for row, (name, size) in enumerate(map(finder.exact, cells)):
        if size == MISSING:
            folder, name = os.path.split(os.path.join(finder.root, name))
            new = moved.get(os.path.join(os.path.realpath(folder), name))
            cells[row], astray[row] = path_cell(new) if new else cells[row], bool(new)
    _, _, sizes, layout = read_rows(path, [table], [None], choices)
    found = np.flatnonzero(sizes != MISSING).tolist()
    return layout, grid, {row: astray[row] for row in found if row in astray}


def _is_to_fill_in(path: str) -> bool:
    return os.path.basename(path).lower().startswith(TO_FILL_IN)


def _finders(path: str, choices: Choices) -> list[Finder]:
    roots = [os.path.dirname(path)]
    if choices.image_root:
        root = os.path.expanduser(choices.image_root)
        if not os.path.isdir(root):
            choices.refuse(["image_root"], "it is not a folder")
        else:
            roots = [root, *roots] if choices.shared else [root]
    return [Finder(root, choices) for root in roots]


def open_table(path: str, finders: Sequence[Finder], choices: Choices) -> ImageTable:
    """Read a table and find its path column, with the first finder that has any of its images."""
    if not choices.rules.reads_any_table:
        return ImageTable(read_columns(path, HEADINGS), "path", finders[0])
    for finder in finders:
        grid = read_grid(path, finder)
        column, is_found = _path_column(grid, finder, choices)
        if column and choices.rules.knows_folder_and_split_columns:
            is_found = _join_folders(grid, column, finder) or is_found
        if is_found:
            break
    if column is None:
        root = os.path.abspath(finder.root)
        first = ", ".join(cells[0][:40] for cells in grid.columns.values())
        raise UserError(
            f"{path} has no path column: no cell names an image under {root}. Its columns are "
            f"{some(map(repr, grid.columns), 10)}, and its first row is {first[:200]!r}. Pass the "
            "images' folder as --image_root."
        )
    return ImageTable(grid, column, finder)


def _join_folders(grid: Grid, column: str, finder: Finder) -> bool:
    """Where a column of folders and one of names make the paths, write those in the latter."""
    step, names = max(1, len(grid.lines) // _SAMPLE_ROWS), grid.columns[column]
    alone = finder.match_score(names[::step], search=False)
    is_repeated = len(set(names)) < len(names)
    if alone == 2 * len(set(names[::step])) and not is_repeated:
        return False
    # Where names repeat, a column such as `camera` may tell them apart. The splits do so anyway.
    others = [x for x in grid.columns if x not in (column, *grid.headed(HEADINGS["split"]))]
    headed = [x for x in others if names_folders(x)]
    for heading in dict.fromkeys([*headed, *others] if is_repeated else headed):
        pairs = zip(grid.columns[heading], names)
        paths = [f"{folder}/{name}" if folder and name else name for folder, name in pairs]
        if finder.match_score(paths[::step], search=False) > alone or (
            not alone and finder.match_score(paths[::step], search=True) > len(set(names[::step]))
        ):
            log.info("The columns %r and %r of %s make the paths.", heading, column, grid.path)
            grid.columns[column], grid.folder_column = paths, heading
            return True
    return False


def _path_column(grid: Grid, finder: Finder, choices: Choices) -> tuple[str | None, bool]:
    """The column of paths, and whether it names any file."""
    asked = grid.named(choices, "path_column")
    headed = asked or grid.headed(HEADINGS["path"])
    step = max(1, len(grid.lines) // _SAMPLE_ROWS)
    samples = {name: grid.columns[name][::step] for name in asked or grid.columns}
    for search in (False, True):  # A search lists the whole folder.
        scores = {name: finder.match_score(cells, search) for name, cells in samples.items()}
        best = max(scores.values())
        if best >= (1 if search else max(1, len(grid.lines[::step]) // 4)):
            break
    if not best:
        return (headed[0] if headed else None), False
    fitting = [name for name, score in scores.items() if 2 * score >= best]
    # A count of the rows, or a numbered class, may well fit files that are named by numbers.
    fitting = [name for name in fitting if name in headed] or [
        name for name in fitting if scores[name] >= 0.9 * best
    ]
    fitting = [name for name in fitting if name not in grid.unnamed] or fitting
    if len(fitting) > 1:
        options = either_flag("path_column", fitting)
        raise UserError(f"{grid.path} has several columns that name files. Choose with {options}.")
    return fitting[0], True


def read_rows(
    path: str, tables: Sequence[ImageTable], splits: Sequence[int | None], choices: Choices
) -> tuple[str, list[str], np.ndarray, Layout]:
    """The root folder, each row's path from there, each file's size, and the rows' layout."""
    roots = [table.finder.root for table in tables]
    root, prefixes = roots[0], [""] * len(roots)
    if len(set(roots)) > 1:
        root, prefixes = under_one_folder([os.path.join(each, "") for each in roots])
    names, sizes, codes, column = [], [], [], tables[0].column
    for table, prefix, split in zip(tables, prefixes, splits):
        _drop_total(table)
        found, their_sizes = _find_files(table, split, choices)
        names += [os.path.join(prefix, name) for name in found] if prefix else found
        sizes.append(their_sizes)
        codes.append(np.full(len(found), split if split and len(tables) > 1 else TRAIN, np.int8))
        if table.column != column:
            table.grid.columns[column] = table.grid.columns.pop(table.column)
    new = [_is_to_fill_in(table.grid.path) for table in tables]
    if any(new) and not all(new) and choices.labelled:
        for table in itertools.compress(tables, new):
            _match_headings(table.grid, tables[new.index(False)]._replace(column=column), choices)
    grid = joined(path, [table.grid for table in tables])
    layout = table_layout(grid, names, column, np.concatenate(codes), choices)
    assert layout.table
    files = (os.path.abspath(os.path.join(root, name)) for name in names)
    kept = layout.table._replace(files=list(files)) if choices.keeps_table else None
    layout = dataclasses.replace(layout, table=kept)
    if any(new):
        pending = Column(np.repeat(new, list(map(len, codes))).astype(np.int32), ("", "yes"))
        layout = layout.with_column("pending", pending)
    return root, names, np.concatenate(sizes), layout


def _match_headings(grid: Grid, old: ImageTable, choices: Choices) -> None:
    """Rename the columns of a table of new labels, so that it joins `old` as training rows."""
    theirs = old.grid
    labels, split, group = (
        theirs.named(choices, f"{role}_column") or theirs.headed(HEADINGS[role])
        for role in ("label", "split", "group")
    )
    labels = labels or [name for name in theirs.columns if name not in (old.column, *split, *group)]
    if len(labels) != 1:
        raise UserError(
            f"to join {grid.path} to {theirs.path}, name the latter's one column of labels with "
            "--label_column."
        )
    if "label" in grid.columns:
        grid.columns[labels[0]] = grid.columns.pop("label")
    if split and any(theirs.columns[split[0]]):
        grid.columns.setdefault(split[0], ["train"] * len(grid.lines))


def _drop_total(table: ImageTable) -> None:
    """Drop a spreadsheet's last row if it is a total."""
    grid = table.grid
    first = next((cells[-1] for cells in grid.columns.values() if cells[-1]), "")
    last = grid.columns[table.column][-1]
    word = last if _TOTAL.fullmatch(last) or table.finder.match_score([last], False) else first
    if len(grid.lines) > 1 and _TOTAL.fullmatch(word):
        log.warning("%s: %r is no image, and is skipped.", grid.where(-1), word)
        grid.lines.pop()
        for cells in grid.columns.values():
            cells.pop()


def _find_files(
    table: ImageTable, split: int | None, choices: Choices
) -> tuple[list[str], np.ndarray]:
    grid, cells, root = table.grid, table.grid.columns[table.column], table.finder.root
    for row, cell in enumerate(cells):
        if not cell or ("\n" in cell and table.finder.exact(cell)[1] == MISSING):
            fault = "runs over several lines. Close its quote" if cell else "is empty. Fill it in"
            raise UserError(f"{grid.where(row)}: the path {fault} or delete the row.")
    split = split_named(os.path.basename(grid.path)) if split is None else split
    splits = np.full(len(cells), -1 if split is None else split, np.int8)
    if headings := grid.named(choices, "split_column") or grid.headed(HEADINGS["split"]):
        splits = splits_named(grid.columns[headings[0]])
    names, sizes, sought = table.finder.locate(cells, splits)
    if sought or table.column not in grid.headed(HEADINGS["path"]):
        row = int((sizes != MISSING).argmax())
        example = f"{cells[row]!r} is {os.path.join(root, names[row])}"
        log.info("The column %r of %s names the images: %s.", table.column, grid.path, example)
    missing = np.flatnonzero(sizes == MISSING)
    if len(missing):
        row = int(missing[0])
        looked = os.path.abspath(os.path.join(root, names[row]))
        where = (
            f"{len(missing):,} of the {len(names):,} files in {grid.path} do not exist. Line "
            f"{grid.lines[row]} has {cells[row]!r}, which was looked for at {looked}."
        )
        if 2 * len(missing) > len(names):
            hint = " It exists under the working folder." if os.path.isfile(names[row]) else ""
            raise UserError(
                f"{where}{hint} No image under {os.path.abspath(root)} fits its name either. "
                "Pass the images' folder as --image_root, or correct the table."
            )
        log.warning("%s", where)
    return names, sizes


def merge_repeats(
    path: str, names: Sequence[str], layout: Layout, always: bool = False
) -> tuple[np.ndarray, Layout]:
    """The rows to keep. Those that give one image different labels become one row with them all.

    Unless `always`, a table whose repeats all agree keeps them, as a way to weigh images.
    """
    keys = Column.of(names).codes * np.int64(5) + layout.splits + 1
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    rows, repeats = np.sort(first), len(names) - len(first)
    label = layout.columns.get("label")
    differ = label is not None and bool((label.codes != label.codes[first[which]]).any())
    if not (repeats and (differ or always)):
        if repeats:
            log.warning(
                "%s: %d rows repeat an earlier path. Each row counts as an image.", path, repeats
            )
        return np.arange(len(names)), layout
    log.info("%s: %s rows repeat an earlier path, and are joined to it.", path, f"{repeats:,}")
    merged = layout.take(rows)
    if label is not None:
        cells: dict[int, dict[str, None]] = {}
        for row, cell in zip(first[which].tolist(), label.cells()):
            cells.setdefault(row, {})[cell] = None
        texts = [ROWS.join(filter(None, cells[row])) for row in rows.tolist()]
        merged = merged.with_column("label", Column.of(texts))
    return rows, merged
