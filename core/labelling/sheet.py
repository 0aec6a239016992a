"""A label table's text. Whatever we do not change is written back as its user wrote it."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from ...util.data.choices import Choices
from ...util.data.labels import combines_labels, is_multi_label, splitter
from ...util.data.listing import IGNORED, TRAIN
from ...util.data.tables.cells import as_list, composed, exactly, path_cell, several
from ...util.data.tables.delimited import HEADINGS, TABLE_LIMIT_BYTES
from ...util.data.tables.headers import known_header
from ...util.data.tables.image_table import read_whole_table
from ...util.errors import UserError
from ...util.io.text import read_text, spreadsheet_safe
from .pool import Pool, file_key

#: Ours, where the user has a column called batch.
_OTHER_BATCH = "label_batch"
_READ = ("picked", "batch", "group")


@dataclass
class Line:
    """A row, or with no `file` a title, a blank or a total. `text` goes once a cell changes."""

    cells: list[str]
    text: str | None = None
    file: str | None = None
    #: Its classes and how it was picked, as a history has them; None if it has no label.
    entry: Any = None
    batch: int = 0
    group: str = ""
    is_training: bool = True


@dataclass
class Sheet:
    path: Path
    pool: Pool
    choices: Choices
    multi_label: bool | None
    bom: bool
    #: By role.
    headings: dict[str, str] = field(default_factory=dict)
    header: list[str] = field(default_factory=list)
    above: list[Line] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    delimiter: str = ","
    ending: str = "\n"
    #: Whether some rows' files have moved, and the rows have followed them.
    has_new_paths: bool = False

    def __post_init__(self) -> None:
        """A new table has the columns that the flags name, which then read it and the pool."""
        choices, theirs = self.choices, self.pool.headings
        self.delimiter = "\t" if self.path.suffix.lower() == ".tsv" else ","
        self.headings = {role: role for role in ("path", "label", "picked")}
        if choices.label_column:
            self.headings["label"] = choices.label_column[0]
        for role, heading in theirs.items():
            is_in_paths = role != "path" and heading == theirs.get("path")
            if (role == "group" or getattr(choices, f"{role}_column")) and not is_in_paths:
                self.headings[role] = heading
        self.headings["batch"] = _OTHER_BATCH if "batch" in self.headings.values() else "batch"
        self.header = list(dict.fromkeys(self.headings.values()))
        self._header_cells = list(map(spreadsheet_safe, self.header))

    @property
    def rows(self) -> list[Line]:
        return [line for line in self.lines if line.file]

    @property
    def mark(self) -> int:
        return max((row.batch for row in self.rows), default=0)

    def entries(self) -> dict[str, Any]:
        """By file, in the table's order. An image's rows are joined."""
        found: dict[str, Any] = {}
        for row in (row for row in self.rows if row.entry):
            assert row.file
            first = found.setdefault(row.file, row.entry)
            if self.multi_label:
                found[row.file] = [sorted({*first[0], *row.entry[0]}), first[1]]
        return found

    def read(self, moved: Mapping[str, str]) -> Sheet:
        """`moved` says where some files have gone."""
        text = read_text(self.path, TABLE_LIMIT_BYTES) if self.path.exists() else ""
        filled = [line for line in text.split("\n") if line.strip(' ,;\t"')]
        if not filled or (len(filled) == 1 and known_header(filled, HEADINGS)[2]):
            return self
        data = self.path.read_bytes()
        is_utf8 = data.decode("utf-8", "ignore").encode() == data
        self.bom = self.bom or data.startswith(codecs.BOM_UTF8) or not is_utf8
        self.ending = "\r\n" if b"\r" in data[: 1 << 16] else "\n"
        layout, grid, sought = read_whole_table(str(self.path), self.choices, moved)
        self._take_columns(layout, grid.columns, grid.folder_column)

        records = dict(_records(text, grid.delimiter))
        keeps_text = len(grid.columns) > 1 and grid.delimiter != " "
        self.delimiter = grid.delimiter if keeps_text else self.delimiter
        self.above = [line for number, line in records.items() if number < grid.lines[0]]
        self._take_header(has_one=len(grid.unnamed) < len(grid.columns), width=len(grid.columns))
        column, split = layout.columns.get("label"), splitter(layout, bool(self.multi_label))
        labels = column.cells() if column else [""] * len(grid.lines)
        assert layout.table
        for n, number in enumerate(grid.lines):
            row = records[number]
            row.file, row.is_training = file_key(layout.table.files[n]), layout.splits[n] == TRAIN
            cells = {role: grid.columns.get(name) for role, name in self.headings.items()}
            picked, batch, row.group = ((cells.get(x) or {n: ""})[n] for x in _READ)
            names = sorted({composed(x) for x in split(labels[n])} - {"", IGNORED})
            row.entry = [names, picked.lower()] if names or self.multi_label else None
            row.batch = _number(batch)
            if not keeps_text:
                row.cells, row.text = [spreadsheet_safe(x[n]) for x in grid.columns.values()], None
            if n in sought or (grid.folder_column and not keeps_text):
                self._set_path(row, row.file)
        self.lines = [line for number, line in records.items() if number >= grid.lines[0]]
        self.has_new_paths = any(sought.values())
        return self

    def _take_columns(
        self, layout: Any, columns: Mapping[str, Sequence[str]], folders: str
    ) -> None:
        table = layout.table
        roles = {"path": [table.path_column], **table.roles}
        if layout.split_problem or (layout.label_problem and len(columns) > 1):
            raise UserError(layout.split_problem or layout.label_problem)
        in_paths = {table.path_column, folders} & {*roles["label"], *roles["split"]}
        if len(roles["label"]) > 1 or in_paths:
            raise UserError(
                f"{self.path} has its labels in several columns, or its labels or splits in its "
                "paths, so rows cannot be added to it. Choose another --output."
            )
        if self.multi_label is None:
            self.multi_label = is_multi_label(layout) or combines_labels(layout)
        if self.multi_label and not any(any(columns[name]) for name in roles["label"]):
            raise UserError(
                f"{self.path} has only empty labels, which in a multi-label table mean that no "
                "class applies. Choose another --output."
            )
        self.headings = {x: (roles[x] or [x])[0] for x in ("path", "label", "picked")}
        if folders:
            self.headings["folder"] = folders
        if roles["split"] and any(columns[roles["split"][0]]):
            self.headings["split"] = roles["split"][0]
        if roles["group"]:
            self.headings["group"] = roles["group"][0]
        elif self.pool.groups:
            self.headings["group"] = self.pool.headings["group"]
        # Ours come after the column of picks. One before it, or without it, is the user's own.
        names = list(columns)
        later = names[names.index(roles["picked"][0]) :] if roles["picked"] else []
        taken = [x for x in names if x.lower() == "batch"]
        ours = [x for x in later if x in taken and x not in self.headings.values()]
        is_free = not taken and "batch" not in self.headings.values()
        if _OTHER_BATCH in names or not (ours or is_free):
            ours = [_OTHER_BATCH]
        self.headings["batch"] = ours[0] if ours else "batch"
        self.header = list(dict.fromkeys([*names, *self.headings.values()]))

    def _take_header(self, has_one: bool, width: int) -> None:
        roles = {name: role for role, name in self.headings.items()}
        own = [roles.get(name, name) for name in self.header[:width]]
        if has_one:
            place = max(n for n, line in enumerate(self.above) if "".join(line.cells).strip())
            own, self.above = [*self.above[place].cells, *[""] * width][:width], self.above[:place]
        self._header_cells = [*own, *map(spreadsheet_safe, self.header[width:])]

    def hold(self, entries: Mapping[str, Any], set_by: Mapping[str, int], ours: set[str]) -> None:
        """Makes the rows say this. The rows of the files that are `ours` go with their labels."""
        now, lines, placed = self.entries(), [], set()
        for row in self.lines:
            entry = entries.get(row.file or "")
            if row.file and now.get(row.file) != entry:
                if row.file in placed or (not entry and (row.file in ours or self.multi_label)):
                    continue
                self._label(row, entry)
            placed.add(row.file)
            lines.append(row)
        end = max((n + 1 for n, line in enumerate(lines) if line.file), default=0)
        new = [self._new_row(file, entry) for file, entry in entries.items() if file not in placed]
        self.lines = [*lines[:end], *new, *lines[end:]]
        for row in self.rows:
            assert row.file
            if row.batch != set_by.get(row.file, 0):
                row.batch = set_by.get(row.file, 0)
                self._set(row, "batch", str(row.batch or ""))
            if not row.group and "group" in self.headings and self.pool.groups.get(row.file):
                row.group = self.pool.groups[row.file]
                self._set(row, "group", row.group)

    def to_bytes(self) -> bytes:
        lines = [*self.above, Line(self._header_cells), *self.lines]
        text = "".join(self._text(line) + self.ending for line in lines)
        return text.encode("utf-8-sig" if self.bom else "utf-8", "backslashreplace")

    def _text(self, line: Line) -> str:
        lacking = max(0, len(self.header) - len(line.cells)) if line.file else 0
        if line.text is not None:
            return line.text + self.delimiter * lacking
        # Spreadsheets also split at these, which would let the rest of a name start a cell.
        splits = set(";\t\r") - {self.delimiter}
        quoting: Any = (
            csv.QUOTE_MINIMAL if splits.isdisjoint("".join(line.cells)) else csv.QUOTE_ALL
        )
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter, lineterminator="\n", quoting=quoting)
        writer.writerow([*line.cells, *[""] * lacking])
        return text.getvalue()[:-1]

    def _set(self, row: Line, role: str, cell: str) -> None:
        row.cells = [*row.cells, *[""] * (len(self.header) - len(row.cells))]
        row.cells[self.header.index(self.headings[role])], row.text = spreadsheet_safe(cell), None

    def _label(self, row: Line, entry: Any) -> None:
        names, picked = entry or (None, "")
        parting = r"\s" if self.multi_label else "[;|]"
        if names is None or len(names) != 1 or re.search(parting, names[0]):
            cell = "" if names is None else as_list(names)
        else:
            cell = several(names) if self.multi_label else exactly(names[0])
        row.entry = entry
        self._set(row, "label", cell)
        self._set(row, "picked", picked)

    def _new_row(self, file: str, entry: Any) -> Line:
        row = Line([], file=file)
        self._set_path(row, file)
        self._label(row, entry)
        if "split" in self.headings:  # In the table's own word for training.
            place = self.header.index(self.headings["split"])
            words = (x.cells[place] for x in self.lines if x.file and x.is_training)
            self._set(row, "split", next(filter(None, words), "train"))
        return row

    def _set_path(self, row: Line, file: str) -> None:
        inside = os.path.relpath(file, self.path.parent)
        is_outside = inside.startswith(("../", "~")) or self.choices.image_root
        path = file if is_outside else inside
        if "folder" in self.headings:
            folder, path = os.path.split(path)
            self._set(row, "folder", folder and path_cell(folder))
        self._set(row, "path", path_cell(path))


def _number(cell: str) -> int:
    """pandas writes a column with blanks as floats."""
    whole = cell.partition(".")[0]
    return int(whole) if whole.isdecimal() else 0


def _records(text: str, delimiter: str) -> Iterator[tuple[int, Line]]:
    """Each record, by the number of its first line."""
    lines = text.rstrip("\n").split("\n")
    reader = csv.reader((f"{x}\n" for x in lines), delimiter=delimiter, skipinitialspace=True)
    start = 0
    for cells in reader:
        record = "\n".join(lines[start : reader.line_num])
        yield start + 1, Line(cells if '"' in record else record.split(delimiter), record)
        start = reader.line_num
