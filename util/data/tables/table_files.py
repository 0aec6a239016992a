"""Reading a table of images from text, a workbook, JSON or Parquet."""

from __future__ import annotations

import bz2
import gzip
import json
import logging
import lzma
import os
import warnings
import zipfile
import zlib
from typing import Any, Callable, Iterator

from ...errors import UserError
from ...io.text import decode_text, read_text, read_up_to
from ..archives.parquet import parquet_grid
from ..choices import library
from ..codecs.formats import missing_decoder
from ..codecs.size_limit import memory_limit
from ..listing import SPLIT_NAMES
from . import labelling_tools
from .delimited import TABLE_LIMIT_BYTES
from .grid import Grid, as_cell, grid_of_records
from .headers import Rows, grid_of_sheets, grid_of_text
from .locating import Finder

log = logging.getLogger("ipumae")

_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_GROWTH = 8  # A table in memory is at least this many times the size of its text.
_TEXT = (".csv", ".tsv", ".txt", ".tab", ".lst")
_JSON = (".json", ".jsonl", ".ndjson", ".labels")  # The last is Edge Impulse's.
_WORKBOOKS = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (
    *(suffix + packed for suffix in (*_TEXT, *_JSON) for packed in ("", *_UNPACKERS)),
    *_WORKBOOKS,
    ".parquet",
    ".xml",
)
KINDS = (
    "a folder, an image, a table (CSV, text, .xlsx, JSON or JSON lines), Parquet, .npz, .zip, tar "
    "shards or a pack"
)


def read_grid(path: str, finder: Finder) -> Grid:
    """`finder` helps to tell the cells that name files from titles and headings."""
    stem, suffix = os.path.splitext(path.lower())
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is a kind of workbook that is not read. Save it as .xlsx or CSV.")
    if suffix in _WORKBOOKS:
        return grid_of_sheets(path, _sheets(path), finder)
    if suffix == ".parquet":
        return parquet_grid(path)
    if suffix in _UNPACKERS:
        data, suffix = _unpacked(path, _UNPACKERS[suffix]), os.path.splitext(stem)[1]
        _refuse_unknown(path, suffix, data[:4096])
        text = decode_text(data, path)
    else:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                _refuse_unknown(path, suffix, file.read(4096))
        text = read_text(path, TABLE_LIMIT_BYTES)
    if not text.strip():
        raise UserError(f"{path} is empty.")
    if suffix == ".xml":
        return grid_of_records(path, enumerate(labelling_tools.from_cvat(path, text), 1))
    is_json = suffix in _JSON and (suffix != ".labels" or text.lstrip().startswith("{"))
    return _from_json(path, text, finder) if is_json else grid_of_text(path, text, finder)


def _refuse_unknown(path: str, suffix: str, start: bytes) -> None:
    """Refuse a binary file. Text has no control codes 1 to 8, in any encoding."""
    is_wide = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    if is_wide or (
        suffix in (*_TEXT, *_JSON, ".xml") and not start.startswith((b"PK\x03", b"\x1f\x8b"))
    ):
        return
    if remedy := missing_decoder(suffix):
        raise UserError(f"{path} cannot be read: {remedy}")
    if not start or (start.strip(b"\0") and set(start).isdisjoint(range(1, 9))):
        return
    raise UserError(f"{path} is a file of an unknown kind, or has the wrong ending. Give {KINDS}.")


def _unpacked(path: str, unpacker: Callable[..., Any]) -> bytes:
    most = min(TABLE_LIMIT_BYTES, memory_limit() // _GROWTH)
    try:
        with unpacker(path, "rb") as file:
            data = read_up_to(file, most + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot unpack {path}: {error}. Copy it again.") from None
    if len(data) > most:
        raise UserError(f"{path} unpacks to over {most:,} bytes, too much for a table.")
    return data


def _sheets(path: str) -> dict[str, Rows]:
    openpyxl, sheets = library("openpyxl", path), {}
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of styles and extensions, which are not data.
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
                rows = enumerate(sheet.iter_rows(values_only=True), 1)
                sheets[sheet.title] = [(n, list(map(as_cell, row))) for n, row in rows]
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{path} is damaged, locked or no workbook ({error}). Save it again as .xlsx or CSV."
        ) from None
    return sheets


def _from_json(path: str, text: str, finder: Finder) -> Grid:
    try:
        document = json.loads(text)
        exported = labelling_tools.from_json(path, document)
        records = list(enumerate(_records(path, document) if exported is None else exported, 1))
    except (ValueError, RecursionError) as whole:
        records = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                records += [(number, json.loads(line))] if line.strip() else []
            except (ValueError, RecursionError) as error:
                fault = f"line {number}: {getattr(error, 'msg', error)}" if records else whole
                raise UserError(f"{path} is not valid JSON: {fault}. Correct it.") from None
    if all(isinstance(record, dict) for _, record in records):
        return grid_of_records(path, records)
    rows = [(n, [as_cell(x) for x in (r if isinstance(r, list) else [r])]) for n, r in records]
    return grid_of_sheets(path, {"": rows}, finder)


def _records(path: str, document: Any) -> Iterator[Any]:
    """The records in a list, in lists under keys, or in a map from file to label or fields."""
    if not isinstance(document, dict):
        yield from document if isinstance(document, list) else [document]
        return
    lists = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], (dict, list))
    }
    if lists and all(key.lower() in SPLIT_NAMES for key in lists):
        for key, items in lists.items():
            for item in items:
                cells = item if isinstance(item, list) else [item]
                fields = item if isinstance(item, dict) else dict(enumerate(cells, 1))
                yield {**fields, "split": key}
    elif lists:
        key = max(lists, key=lambda key: len(lists[key]))
        if len(lists) > 1:
            log.warning("Of the lists in %s, only the longest is read: %r.", path, key)
        yield from lists[key]
    elif path.lower().endswith(".json"):
        for key, value in document.items():
            yield {"path": key, **(value if isinstance(value, dict) else {"label": value})}
    else:
        yield document
