"""A table that lists images."""

from __future__ import annotations

import logging
import os
import re
import stat
import unicodedata
from typing import Iterator, Sequence

import numpy as np

from ...errors import UserError
from .listing import SPLIT_NAMES, TRAIN, Layout, Listing
from .samples import MISSING, FileSamples
from .strings import Column, Names, some, under_one_folder
from .tables import Table, read_table

log = logging.getLogger("ipumae")

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split",),
    "group": ("group",),
    "exclude": ("exclude",),
}
#: What pandas, R and spreadsheets write for a cell with no value. "None" is too often a real class.
_NO_VALUE = re.compile(r"N/?A|n/a|NaN|nan|NULL|<NA>|#N/A|#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?")


def list_table(path: str) -> Listing:
    table = read_table(path, HEADINGS)
    _drop_total(path, table)
    cells = table.columns["path"]
    if "" in cells:
        line = table.lines[cells.index("")]
        raise UserError(f"{path}, line {line}: the path is empty. Fill it in or delete the row.")
    samples = _find_files(path, table)
    columns: dict[str, Column] = {
        name: _column(path, name, table.columns[name])
        for name in ("label", "group", "exclude")
        if name in table.columns
    }
    label_problem = ""
    if "label" not in columns:
        label_problem = (
            f"{path} has no label column, only {some(map(repr, table.header), 10)}. "
            "Name the column of classes 'label'."
        )
    splits, split_problem = _splits(path, table)
    layout = Layout(splits, columns, label_problem=label_problem, split_problem=split_problem)
    return Listing(path, "table", samples, layout)


def _column(path: str, name: str, cells: Sequence[str]) -> Column:
    raw = Column.of(cells)
    markers = [value for value in raw.values if _NO_VALUE.fullmatch(value)]
    if markers:
        log.warning("In the %s column of %s, %s is read as empty.", name, path, some(markers))
    # East Asian keyboards type digits at full width.
    texts = [unicodedata.normalize("NFKC", v) if v.isdecimal() else v for v in raw.values]
    clean = Column.of(["" if text in markers else text for text in texts])
    return Column(clean.codes[raw.codes], clean.values)


def _drop_total(path: str, table: Table) -> None:
    """A spreadsheet's last row may sum the others."""
    last = table.columns["path"][-1]
    if len(table.lines) > 1 and re.fullmatch(r"(grand )?(totals?|sum):?", last, re.IGNORECASE):
        log.warning("%s, line %d: %r is no image, and is skipped.", path, table.lines[-1], last)
        table.lines.pop()
        for column in table.columns.values():
            column.pop()


def _splits(path: str, table: Table) -> tuple[np.ndarray, str]:
    cells = table.columns.get("split", [])
    if not any(cells):
        return np.full(len(table.lines), TRAIN, np.int8), ""
    column = Column.of(cells)
    codes = np.array([SPLIT_NAMES.get(value.lower(), -1) for value in column.values], np.int8)
    splits = codes[column.codes]
    if (splits >= 0).all():
        return splits, ""
    row = int(splits.argmin())
    found = repr(cells[row]) if cells[row] else "empty"
    return splits, f"{path}, line {table.lines[row]}: the split is {found}. Use train, val or test."


def _find_files(path: str, table: Table) -> FileSamples:
    root, cells = os.path.dirname(path), table.columns["path"]
    names, sizes = [], np.empty(len(cells), np.int64)
    for row, cell in enumerate(cells):
        name, sizes[row] = _locate(root, cell)
        names.append(name)
    missing = np.flatnonzero(sizes == MISSING)
    if len(missing):
        row = int(missing[0])
        looked = os.path.abspath(os.path.join(root, names[row]))
        where = (
            f"{len(missing):,} of the {len(names):,} files in {path} do not exist. Line "
            f"{table.lines[row]} has {cells[row]!r}, which was looked for at {looked}."
        )
        if 2 * len(missing) > len(names):
            hint = " It exists under the working folder." if os.path.isfile(names[row]) else ""
            raise UserError(
                f"{where}{hint} Paths are absolute or relative to the table's own folder, and "
                "include the extension: correct them, or move the table."
            )
        log.warning("%s", where)
    repeats = len(names) - len(set(names))
    if repeats:
        log.warning(
            "%s: %d rows repeat an earlier path. Each row counts as an image.", path, repeats
        )
    if all(map(os.path.isabs, names)):  # Relative names survive a move of the data.
        root, names = under_one_folder(names)
    return FileSamples(root, Names.of(names), sizes)


def _locate(root: str, cell: str) -> tuple[str, int]:
    """The spelling of a cell under which its file exists, and that file's size."""
    for spelling in _spellings(cell):
        name = os.fsdecode(spelling.encode())  # Names on disk are UTF-8, whatever the locale.
        size = _size(os.path.join(root, name))
        if size != MISSING:
            return name, size
    return os.fsdecode(next(_spellings(cell)).encode()), MISSING


def _spellings(cell: str) -> Iterator[str]:
    name = os.path.expanduser(cell.replace("\\", "/"))
    if ".." not in name:  # After a link, `..` is not the folder that the text suggests.
        name = os.path.normpath(name)
    yield name
    others = (cell, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    yield from (other for other in others if other != name)


def _size(path: str) -> int:
    try:
        status = os.stat(path)
    except OSError:
        return MISSING
    return status.st_size if stat.S_ISREG(status.st_mode) else MISSING
