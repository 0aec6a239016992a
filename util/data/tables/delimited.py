"""CSV and TSV files as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from ...errors import UserError
from ...io.text import from_spreadsheet, read_text
from ..strings import some

TABLE_LIMIT_BYTES = 2 << 30
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
BLANK = " \t\n\xa0\u2007\u202f\u3000\u200b\ufeff"

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split",),
    "group": ("group",),
    "exclude": ("exclude",),
}
#: What pandas, R and spreadsheets write for a cell with no value. "None" is too often a real class.
NO_VALUE = re.compile(r"N/?A|n/a|NaN|nan|NULL|<NA>|#N/A|#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?")

#: For each column, the headings that may stand for it. The first wins over the rest.
Headings = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Table:
    header: list[str]
    lines: list[int]  # Where each row starts in the file, counted from 1.
    columns: dict[str, list[str]]  # Those of the wanted columns that the file has.


def read_table(path: str, wanted: Headings) -> Table:
    """The wanted columns, of which the first must exist. Cells are trimmed; empty rows dropped."""
    if path.lower().endswith(SPREADSHEET_SUFFIXES):
        raise UserError(f"{path} is a workbook. Save the sheet as CSV, and pass that file.")
    text = read_text(path, TABLE_LIMIT_BYTES)
    delimiter, above = _find_header(path, text, wanted)
    rows = csv_rows(path, text, delimiter, above)
    _, header = next(rows)
    places = _places(path, header, wanted)
    width = len(header)
    table = Table([cell for cell in header if cell], [], {name: [] for name in places})
    targets = [(place, table.columns[name]) for name, place in places.items()]
    for line, row in rows:
        if not any(row) or row == header:  # Files joined end to end repeat their header.
            continue
        if any(row[width:]):
            raise UserError(
                f"{path}, line {line}: there are {len(row)} cells under {width} headings. "
                f'Put "quotes" around a cell that holds {delimiter!r}.'
            )
        row += [""] * (width - len(row))
        table.lines.append(line)
        for place, column in targets:
            if "\n" in row[place]:
                raise UserError(
                    f"{path}, line {line}: the {header[place]} cell runs over several lines. "
                    "Remove the line break, or close the quote."
                )
            column.append(from_spreadsheet(row[place]))
    if not table.lines:
        raise UserError(f"{path} has no rows under its header.")
    return table


def plain(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading).casefold()


def known_header(lines: Sequence[str], wanted: Headings) -> tuple[str, int, int]:
    """The delimiter, the lines above the row with most known headings, and how many it has."""
    key = next(iter(wanted))
    best, found = (0, 0), ("\t", 0)
    numbered = enumerate(lines[:_HEADER_WITHIN_LINES])
    for (number, line), delimiter in itertools.product(numbered, _DELIMITERS):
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


def _find_header(path: str, text: str, wanted: Headings) -> tuple[str, int]:
    lines = text[: 1 << 20].split("\n")[:_HEADER_WITHIN_LINES]
    delimiter, above, known = known_header(lines, wanted)
    if not known:
        first = next((line for line in lines if line.strip()), None)
        if first is None:
            raise UserError(f"{path} is empty.")
        raise UserError(
            f"{path} has no {next(iter(wanted))} column: its first line is {first[:100]!r}. It "
            f"needs a header row such as {','.join(list(wanted)[:2])}, with commas, semicolons "
            "or tabs."
        )
    return delimiter, above


def csv_rows(path: str, text: str, delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    # The added row goes missing when a quote that is never closed swallows the rest of the file.
    lines = itertools.chain(itertools.islice(io.StringIO(text), above, None), ["\n"])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line, start, row = above + 1, 0, []
    try:
        for row in reader:
            start, line = line, above + reader.line_num + 1
            yield start, [cell.strip(BLANK) for cell in row]
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a quote left open?") from None
    if row:
        raise UserError(f"{path}, line {start}: a quote is never closed. Close or remove it.")


def _places(path: str, header: list[str], wanted: Headings) -> dict[str, int]:
    cells = [plain(cell) for cell in header]
    places = {}
    for name, headings in wanted.items():
        accepted = headings[:1] if headings[0] in cells else headings
        matches = [place for place, cell in enumerate(cells) if cell in accepted]
        if len(matches) > 1:
            raise UserError(
                f"{path} has several columns that could be the {name}: "
                f"{some(repr(header[place]) for place in matches)}. Name exactly one {name!r}."
            )
        if matches:
            places[name] = matches[0]
    return places


def read_parents(path: str) -> dict[str, str]:
    """Each class's parent, from a table with the columns `class` and `parent`."""
    wanted = {
        "class": ("class", "label", "classname", "child"),
        "parent": ("parent", "parentclass", "superclass"),
    }
    table = read_table(str(path), wanted)
    if "parent" not in table.columns:
        raise UserError(f"{path} has no parent column, only {some(table.header)}. Add one.")
    parents: dict[str, str] = {}
    for line, *cells in zip(table.lines, table.columns["class"], table.columns["parent"]):
        name, parent = (unicodedata.normalize("NFC", cell) for cell in cells)
        if not name or not parent:
            raise UserError(f"{path}, line {line}: fill in both the class and its parent.")
        if parents.setdefault(name, parent) != parent:
            raise UserError(
                f"{path}, line {line}: {name!r} has the parents {parents[name]!r} and {parent!r}. "
                "Keep one."
            )
    return parents
