"""Parsing the labels in a cell, and writing cells that parse back exactly."""

from __future__ import annotations

import ast
import json
import re
import unicodedata
from typing import Iterable, Sequence

from ...io.text import from_spreadsheet
from .delimited import BLANK, NO_VALUE

#: Joins the cells of rows that list one image. No cell can hold it.
ROWS = "\n"
SEPARATORS = re.compile(r"[;|,]")
#: Space at an item's ends is written as an escape, and only then read back.
_EDGE, _ESCAPE = re.compile(r'(?<=^")\s|\s(?="$)'), re.compile(r'"\\[untr]|\\(u00[2a]0|[ntr])"')
_BREAKS = re.compile(r"[\n\r\ud800-\udfff]")
_LIST_KEYS = ("choices", "labels", "label", "tags", "classes")
_WHOLE = re.compile(r"[+-]?\d{1,18}(\.0+)?")
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
_SAME_SHAPE = ("<wide>", "<narrow>", "<noBreak>", "<compat>")
_DASHES_AND_QUOTES = str.maketrans("\u2010\u2011\u2012\u2013\u2212\u2018\u2019", "-----''")
#: Cyrillic and Greek letters that are drawn as Latin ones are.
_HOMOGLYPHS = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0455\u0458\u03bf"
    "\u0410\u0412\u0415\u041a\u041c\u041d\u041e\u0420\u0421\u0422\u0425"
    "\u0391\u0392\u0395\u0397\u0399\u039a\u039c\u039d\u039f\u03a1\u03a4\u03a7",
    "aeopcyxisjoABEKMHOPCTXABEHIKMNOPTX",
)


def as_list(labels: Iterable[object]) -> str:
    """A cell that holds exactly these labels, whatever their characters."""
    items = (json.dumps(label, ensure_ascii=False, default=str) for label in labels)
    return "[" + ", ".join(_EDGE.sub(lambda x: f"\\u{ord(x[0]):04x}", x) for x in items) + "]"


def exactly(text: str) -> str:
    """A cell that is read back as this one label: itself, or else a list of it."""
    is_changed = NO_VALUE.fullmatch(text) or text != from_spreadsheet(text).strip().strip(BLANK)
    is_changed = is_changed or _BREAKS.search(text) or listed(text) is not None
    return as_list([text]) if is_changed else text


def path_cell(path: str) -> str:
    """As `exactly`, for a path. Line breaks and undecodable bytes need no escaping there."""
    plain = _BREAKS.sub("_", path)
    return path if exactly(plain) == plain and path == path.strip() else as_list([path])


def several(labels: Sequence[str]) -> str:
    """A cell of several labels: joined by semicolons if that parses back, and else a list."""
    cell = ";".join(labels)
    return cell if exactly(cell) == cell and separated(cell) == list(labels) else as_list(labels)


def listed(cell: str) -> list[str] | None:
    """The items of a list that JSON, Python, NumPy or a labelling tool wrote; else None."""
    if not cell.startswith(("[", "{", "('")):
        return None
    spaced = re.sub(r"(?<=[^\[,\s]['\"])\s+(?=['\"])", ", ", cell)  # NumPy writes no commas.
    for parse, text in ((json.loads, cell), (ast.literal_eval, spaced)):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict):
            value = next((value[key] for key in _LIST_KEYS if key in value), None)
            value = [value] if isinstance(value, (str, int)) else value
        if isinstance(value, (list, tuple, set)) and all(
            isinstance(item, (str, int, float)) for item in value
        ):
            is_exact = parse is json.loads and _ESCAPE.search(cell)
            return [
                text for text in (str(x) if is_exact else str(x).strip() for x in value) if text
            ]
    return None


def separated(cell: str) -> list[str]:
    """The labels between a cell's semicolons, bars or commas, inside brackets or not."""
    if cell.startswith("[") and cell.endswith("]"):
        parts = [part.strip().strip("'\"") for part in SEPARATORS.split(cell[1:-1])]
    else:
        parts = [part.strip() for part in SEPARATORS.split(cell)]
    return [part for part in parts if part]


def split_cell(cell: str) -> list[str]:
    items = listed(cell)
    return separated(cell) if items is None else items


def spaced_cells(cells: Iterable[str]) -> list[str]:
    """The cells that seem to be space-separated labels, judging by the whole column."""
    plain = [cell for cell in dict.fromkeys(cells) if cell and listed(cell) is None]
    if any(map(SEPARATORS.search, plain)):
        return []
    words = {cell: cell.strip("[]").split() for cell in plain}
    alone = {found[0] for found in words.values() if len(found) == 1}
    several = [cell for cell in plain if len(words[cell]) > 1]
    # Names of several words bring new words. Combinations of a few labels do not.
    if 2 * len({word for found in words.values() for word in found}) <= len(plain):
        return several
    return [cell for cell in several if alone.issuperset(words[cell])]


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters.


def appearance(name: str) -> str:
    """A key that is equal for names that look the same, such as with a Cyrillic a."""
    shown = "".join(
        unicodedata.normalize("NFKC", c)
        if unicodedata.decomposition(c).startswith(_SAME_SHAPE)
        else c
        for c in name
        if unicodedata.category(c) != "Cf" and not "\ufe00" <= c <= "\ufe0f"
    )
    words = composed(shown).translate(_DASHES_AND_QUOTES).split()
    # A word with no Latin letter is really Cyrillic or Greek.
    return " ".join(w.translate(_HOMOGLYPHS) if re.search("[A-Za-z]", w) else w for w in words)


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort as numbers if all are whole numbers, and else as text."""
    ordered = sorted(names)
    if all(map(_WHOLE.fullmatch, ordered)):
        ordered.sort(key=lambda name: int(name.partition(".")[0]))
    return ordered


def is_number(cell: str) -> bool:
    return _DECIMAL.fullmatch(cell) is not None


def look_like_measurements(classes: Sequence[str]) -> bool:
    numbers = len(classes) > 2 and all(map(is_number, classes))
    return numbers and not all(map(_WHOLE.fullmatch, classes))
