"""Finding a table's delimiter and header row: by known headings, or by cells that name files."""

from __future__ import annotations

import contextlib
import csv
import itertools
import logging
import re
from collections import Counter
from typing import Iterable, List, Mapping, Sequence, Tuple

from ...errors import UserError
from ...io.text import from_spreadsheet, read_text
from ..folders.walk import is_image_name
from ..strings import some
from .delimited import BLANK, HEADINGS, TABLE_LIMIT_BYTES, Headings, csv_rows, plain
from .grid import Grid, headings_of
from .locating import Finder

log = logging.getLogger("ipumae")

#: Each row's line and cells.
Rows = List[Tuple[int, List[str]]]
_SAMPLE_ROWS = 120
_HEADER_WITHIN_LINES = 50
_DELIMITERS = "\t,;| "  # In order of preference.
_HEADING = re.compile(r"id$|name|image|img|file|path|photo|picture|label|class|categor")


def known_header(lines: Sequence[str], wanted: Headings) -> tuple[str, int, int]:
    """Find the row with the most `wanted` headings, of which the first is required.

    Returns its delimiter, the number of lines above it, and the number of headings found.
    """
    key = next(iter(wanted))
    best, found = (0, 0), ("\t", 0)
    numbered = enumerate(lines[:_HEADER_WITHIN_LINES])
    for (number, line), delimiter in itertools.product(numbered, ",;\t|"):
        try:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        cells = [plain(cell) for cell in row]
        known = [name for name, headings in wanted.items() if not set(headings).isdisjoint(cells)]
        # A title such as "Images" has fewer cells than the header, and data comes after it.
        score = (len(known), min(len(cells), 2))
        if key in known and score > best:
            # With one column, a comma is part of a cell.
            best, found = score, (delimiter if len(cells) > 1 else "\t", number)
    return (*found, best[0])


def read_columns(path: str, wanted: Headings) -> Grid:
    """The `wanted` columns that a CSV file has, under their keys. The first is required."""
    if path.lower().endswith((".xlsx", ".xls", ".xlsm", ".ods", ".numbers")):
        raise UserError(f"{path} is a workbook. Save the sheet as CSV, and pass that file.")
    grid = grid_of_text(path, read_text(path, TABLE_LIMIT_BYTES), None, wanted)
    columns = {}
    for key, headings in wanted.items():
        names = grid.headed(headings)
        if len(names) > 1:
            raise UserError(
                f"{path} has several columns that could be the {key}: {some(map(repr, names))}. "
                f"Name exactly one {key!r}."
            )
        if names:
            columns[key] = grid.columns[names[0]]
    return Grid(path, columns, grid.lines)


def grid_of_text(path: str, text: str, finder: Finder | None, wanted: Headings = HEADINGS) -> Grid:
    """Parse delimited text. With a `finder`, it may have any headings, or none."""
    lines = text[: 1 << 20].split("\n")[:_SAMPLE_ROWS]
    delimiter, above, known = known_header(lines, wanted)
    header: list[str] | None = None
    if not known and finder is None:
        raise UserError(
            f"{path} has no {next(iter(wanted))} column. It needs a header row such as "
            f"{','.join(list(wanted)[:2])}, with commas, semicolons or tabs."
        )
    if known < 2 and finder is not None:
        samples = {d: _sample(lines, d) for d in _DELIMITERS}
        best, place = _best_path_column(samples, finder)
        if best is not None:
            delimiter = best
            start, header = _header_above_data(samples[best], place, finder, delimiter)
            above = start - 1
        elif not known:
            delimiter = max(samples, key=lambda d: _evenness(samples[d]))
    if delimiter == " ":
        text = text.replace("\t", " ")
    rows = csv_rows(path, text, delimiter, above)
    if header is None:
        header = next((row for _, row in rows if any(row)), [])
    return _grid(path, rows, header, delimiter)


def grid_of_sheets(path: str, sheets: Mapping[str, Rows], finder: Finder) -> Grid:
    """Read the workbook's sheet that names the most files."""
    filled = {name: [row for row in rows if any(row[1])] for name, rows in sheets.items()}
    filled = {name: rows for name, rows in filled.items() if rows}
    if not filled:
        raise UserError(f"{path} is empty.")
    best, place = _best_path_column(
        {name: rows[:_SAMPLE_ROWS] for name, rows in filled.items()}, finder
    )
    name = next(iter(filled)) if best is None else best
    rows = filled.pop(name)
    if filled:
        log.warning(
            "Only the sheet %r of %s is read, and not %s. Save another as a file of its own to "
            "read it, or join them with a split column.",
            *(name, path, some(map(repr, filled))),
        )
    start, header = rows[0][0] + 1, rows[0][1]
    if best is not None:
        start, header = _header_above_data(rows[:_SAMPLE_ROWS], place, finder, "")
    width = max(len(cells) for _, cells in rows) if header else 0
    body = (row for row in rows if row[0] >= start)
    return _grid(path, body, header + [""] * (width - len(header)), "")


def _sample(lines: list[str], delimiter: str) -> Rows:
    rows = []
    for number, line in enumerate(lines, 1):
        line = line.replace("\t", " ").strip() if delimiter == " " else line
        with contextlib.suppress(csv.Error):
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            rows.append((number, [from_spreadsheet(cell.strip(BLANK)) for cell in row]))
    return [row for row in rows if any(row[1])]


def _columns(rows: Rows) -> list[tuple[str, ...]]:
    return list(itertools.zip_longest(*(cells for _, cells in rows), fillvalue=""))


def _evenness(rows: Rows) -> int:
    """How many rows have the commonest number of cells, above one."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _best_path_column(samples: Mapping[str, Rows], finder: Finder) -> tuple[str | None, int]:
    """The sample with the column that names most files, and that column's place."""
    for search in (False, True):  # A search lists the whole folder.
        scores = {
            (key, place): (finder.match_score(cells, search), _evenness(rows))
            for key, rows in samples.items()
            for place, cells in enumerate(_columns(rows))
        }
        if not scores:
            break
        key, place = max(scores, key=scores.__getitem__)
        if scores[key, place][0] >= (1 if search else max(1, len(samples[key]) // 4)):
            return key, place
    return None, 0


def _header_above_data(
    rows: Rows, place: int, finder: Finder, delimiter: str
) -> tuple[int, list[str]]:
    """The line where the data starts, and the header above it, which is empty if there is none."""
    cells = _columns(rows)[place]
    search = not finder.match_score(cells, False)
    found = [bool(finder.match_score([cell], search)) for cell in cells]
    first = found.index(True)
    data = rows[first:]
    shapes = {_digit_pattern(cell) for cell in cells[first:] if re.search(r"\d", cell)}
    lengths = set(map(len, cells[first:]))

    below = [set(column) - {""} for column in _columns(data)]

    def is_data(row: list[str], cell: str) -> bool:  # Of a file that is missing.
        numbered = re.search(r"\d", cell) and (
            _digit_pattern(cell) in shapes or len(cell) in lengths - {1}
        )
        recurs = any(x in values for x, values in zip(row, below))
        return is_image_name(cell) or bool(numbered) or (recurs and not _headings([cell]))

    while first and cells[first - 1] and is_data(rows[first - 1][1], cells[first - 1]):
        first -= 1
    least = min(2, *(sum(map(bool, row)) for _, row in data[:1]))
    above = [(n, row) for n, row in rows[:first] if sum(map(bool, row)) >= least]
    # With one column of names beside pandas' index, the header has one heading.
    above = above or [(n, row) for n, row in rows[:first][-1:] if len(row) > 1 and not row[0]]
    if delimiter == " ":  # A sentence is no header.
        above = [(n, row) for n, row in above if len(row) <= max(len(x) for _, x in data) + 1]
        above = [] if sum(row[0].startswith("#") for _, row in rows[:first]) > 1 else above
    if not above:
        return rows[first][0], []
    line, header = max(
        reversed(above),
        key=lambda row: (sum(map(bool, row[1])), _headings(row[1])),
    )
    if line > rows[0][0]:
        log.info("Line %d is taken as the header, and the lines above it as titles.", line)
    # R gives its row names no heading.
    is_spaced = delimiter in ("\t", " ")
    if is_spaced and len(header) > 1 and all(len(row) == len(header) + 1 for _, row in data):
        header = ["", *header]
    return line + 1, [header[0].lstrip("# "), *header[1:]]


def _headings(row: list[str]) -> int:
    return sum(bool(_HEADING.search(plain(cell))) for cell in row)


def _digit_pattern(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _grid(
    path: str, rows: Iterable[tuple[int, list[str]]], header: list[str], delimiter: str
) -> Grid:
    # Files joined end to end repeat their header.
    body = (r for r in rows if r[1] != header and any(r[1]))
    width = len(header)
    if delimiter == " ":
        head = list(itertools.islice(body, _SAMPLE_ROWS))
        widths = [sum(map(bool, row)) for _, row in head]
        width = width or max(min(widths, default=0), min(2, max(widths, default=0)))
        body = (row for row in itertools.chain(head, body))
    columns: list[list[str]] = [[] for _ in range(width)]
    lines: list[int] = []
    for line, row in body:
        if any(row[width:]):
            if delimiter == " ":  # The last cell keeps its spaces.
                row[width - 1 :] = [" ".join(filter(None, row[width - 1 :]))]
            elif header:
                raise UserError(
                    f"{path}, line {line}: there are {len(row)} cells under {width} headings. "
                    f'Put "quotes" around a cell that holds {delimiter!r}.'
                )
            else:
                columns += [[""] * len(lines) for _ in row[width:]]
                width = len(row)
        lines.append(line)
        for column, cell in zip(columns, itertools.chain(row, itertools.repeat(""))):
            column.append(from_spreadsheet(cell))
    if not lines:
        raise UserError(f"{path} has no rows under its header.")
    header = header or [""] * width
    names = headings_of(header)
    unnamed = frozenset(name for name, cell in zip(names, header) if not cell)
    return Grid(path, dict(zip(names, columns)), lines, unnamed=unnamed, delimiter=delimiter)
