"""The label table of `label`. The file is the truth: it is read again whenever it has changed."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import os
import re
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, Optional, Tuple

from ...util.data.choices import Choices
from ...util.data.labels import combines_labels, is_multi_label, splitter
from ...util.data.listing import IGNORED, TRAIN
from ...util.data.tables.cells import as_list, composed, exactly, path_cell, several
from ...util.data.tables.delimited import HEADINGS, TABLE_LIMIT_BYTES
from ...util.data.tables.headers import known_header
from ...util.data.tables.image_table import read_whole_table
from ...util.errors import UserError
from ...util.io.result_files import write_table
from ...util.io.text import read_text
from .pool import Pool, file_key

#: An image's classes, or None if it has not been labelled.
Label = Optional[Tuple[str, ...]]
#: Another program that is saving the file has finished after so long without a change.
_SETTLING_S = 0.3


class Change(NamedTuple):
    """A new label for an image. It applies only if the image still has the label `before`."""

    before: Label
    after: Label
    is_random: bool = False


@dataclass(frozen=True)
class Row:
    file: str
    cells: Mapping[str, str]
    label: Label
    is_random: bool = True
    is_training: bool = True


class LabelTable:
    def __init__(
        self, path: Path, pool: Pool, choices: Choices, multi_label: bool | None, bom: bool
    ) -> None:
        self.path, self.choices = Path(os.path.realpath(path)), choices.but(keeps_table=True)
        self.pool, self.multi_label, self.bom = pool, multi_label, bom
        # A new table has the columns that the flags name, so that they read it and the pool alike.
        self.headings = {"path": "path", "label": "label", "picked": "picked"}
        if choices.label_column:
            self.headings["label"] = choices.label_column[0]
        for role, heading in pool.headings.items():
            is_in_paths = role != "path" and heading == pool.headings.get("path")
            if (role == "group" or getattr(choices, f"{role}_column")) and not is_in_paths:
                self.headings[role] = heading
        self.header = list(dict.fromkeys(self.headings.values()))
        self.rows: list[Row] = []
        #: Rises with every change, whoever made it.
        self.version, self.restored = 0, 0
        #: Each batch since the start: its changes, and the files that it added rows for.
        self._batches: list[tuple[dict[str, Change], set[str]]] = []
        self._stamp: object = None
        self.refresh()
        self.multi_label = bool(self.multi_label)

    def labelled(self) -> dict[str, Row]:
        """The labelled rows by file, in the table's order. An image's rows are joined."""
        found: dict[str, Row] = {}
        for row in (row for row in self.rows if row.label is not None):
            if (first := found.get(row.file)) and self.multi_label:
                row = replace(
                    first, label=tuple(sorted({*(first.label or ()), *(row.label or ())}))
                )
            found[row.file] = row
        return found

    def group_of(self, row: Row) -> str:
        """By the table, or else by the pool. Empty if it has none."""
        if "group" in self.headings and row.cells.get(self.headings["group"]):
            return row.cells[self.headings["group"]]
        return self.pool.groups.get(row.file, "")

    def refresh(self) -> None:
        with self._locked():
            self._refresh()

    def apply(self, changes: Mapping[str, Change]) -> dict[str, Change]:
        """Returns those that were made, once they are on disk."""
        with self._locked():
            self._refresh()
            now = {file: row.label for file, row in self.labelled().items()}
            made = {f: x for f, x in changes.items() if now.get(f) == x.before != x.after}
            if made:
                added = set(made).difference(row.file for row in self.rows)
                self._write(self._rows_with(made))
                self._batches.append((made, added))
            return made

    def _rows_with(self, changes: Mapping[str, Change]) -> list[Row]:
        ours, pending, rows = set().union(*(x for _, x in self._batches)), dict(changes), []
        for row in self.rows:
            if row.file not in changes:
                rows.append(row)
            elif (change := pending.pop(row.file, None)) and (
                change.after is not None or not (row.file in ours or self.multi_label)
            ):
                rows.append(self._changed(row, change))
        return rows + [self._changed(self._blank(f), x) for f, x in pending.items()]

    def _blank(self, file: str) -> Row:
        inside = os.path.relpath(file, self.path.parent)
        is_outside = inside.startswith(("../", "~")) or self.choices.image_root
        cells = {self.headings["path"]: path_cell(file if is_outside else inside)}
        if split := self.headings.get("split"):  # In the table's own word for training.
            words = (row.cells.get(split) for row in self.rows if row.is_training)
            cells[split] = next(filter(None, words), "train")
        return Row(file, cells, None)

    def _changed(self, row: Row, change: Change) -> Row:
        names, is_new = change.after, row.label is None
        parting = r"\s" if self.multi_label else "[;|]"
        if names is None or len(names) != 1 or re.search(parting, names[0]):
            cell = "" if names is None else as_list(names)
        else:
            cell = several(names) if self.multi_label else exactly(names[0])
        cells = {**row.cells, self.headings["label"]: cell}
        if is_new:
            cells[self.headings["picked"]] = "random" if change.is_random else "model"
            row = replace(row, is_random=change.is_random)
        return replace(row, cells=cells, label=names)

    def _write(self, rows: list[Row]) -> None:
        write_table(self.path, self.header, map(self._cells, rows), self.bom)
        self.rows, self._stamp, self.version = rows, self._stamp_now(), self.version + 1

    def _cells(self, row: Row) -> list[str]:
        cells = dict(row.cells)
        if "group" in self.headings:
            cells[self.headings["group"]] = self.group_of(row)
        return [cells.get(name, "") for name in self.header]

    def _stamp_now(self) -> object:
        with contextlib.suppress(FileNotFoundError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    def _refresh(self) -> None:
        stamp = self._stamp
        while (now := self._stamp_now()) != stamp:
            stamp = now
            time.sleep(_SETTLING_S)
        if stamp == self._stamp:
            return
        rows = self._read()
        if self.rows and not rows:
            self._write(self.rows)
            self.restored += len(self.rows)
            return
        self.rows, self.version = rows, self.version + 1
        if missing := self._missing():
            self._write(self._rows_with(missing))
            self.restored += len(missing)
        else:
            self._stamp = stamp

    def _missing(self) -> dict[str, Change]:
        """A spreadsheet that was opened earlier saves the table without the batches since.

        Those are the batches after the last one of which the table shows any trace.
        """
        files = {row.file for row in self.rows}
        now = {file: row.label for file, row in self.labelled().items()}
        earlier: dict[str, set[Label]] = defaultdict(set)
        missing: dict[str, Change] = {}
        for changes, added in self._batches:
            for file, x in changes.items():
                earlier[file].add(x.before)
                so_far = missing.get(file, Change(now.get(file), now.get(file)))
                if so_far.after == x.before:
                    is_random = x.is_random if x.before is None else so_far.is_random
                    missing[file] = Change(so_far.before, x.after, is_random)
            if added & files or any(
                now.get(f) == x.after not in earlier[f] for f, x in changes.items()
            ):
                missing = {}
        return {file: x for file, x in missing.items() if x.after not in (None, x.before)}

    def _read(self) -> list[Row]:
        text = read_text(self.path, TABLE_LIMIT_BYTES) if self.path.exists() else ""
        lines = [line for line in text.split("\n") if line.strip(' ,;\t"')]
        if not lines or (len(lines) == 1 and known_header(lines, HEADINGS)[2]):
            return []
        with self.path.open("rb") as file:
            self.bom = self.bom or file.read(3) == codecs.BOM_UTF8
        layout = read_whole_table(str(self.path), self.choices)
        table, column = layout.table, layout.columns.get("label")
        assert table
        roles = {"path": [table.path_column], **table.roles}
        others = set(table.columns) - {table.path_column}
        if layout.split_problem or (layout.label_problem and others):
            raise UserError(layout.split_problem or layout.label_problem)
        if len(roles["label"]) > 1 or roles["path"] in (roles["label"], roles["split"]):
            raise UserError(
                f"{self.path} has its labels in several columns, or its labels or splits in its "
                "paths, so rows cannot be added to it. Choose another --output."
            )
        if self.multi_label is None:
            self.multi_label = is_multi_label(layout) or combines_labels(layout)
        cells = column.cells() if column else [""] * len(table.files)
        if self.multi_label and not any(cells):
            raise UserError(
                f"{self.path} has only empty labels, which in a multi-label table mean that no "
                "class applies. Choose another --output."
            )
        self.headings = {x: (roles[x] or [x])[0] for x in ("path", "label", "picked")}
        if roles["split"] and any(table.columns[roles["split"][0]]):
            self.headings["split"] = roles["split"][0]
        if roles["group"]:
            self.headings["group"] = roles["group"][0]
        elif self.pool.groups:
            self.headings["group"] = self.pool.headings["group"]
        self.header = list(dict.fromkeys([*table.columns, *self.headings.values()]))
        split = splitter(layout, bool(self.multi_label))

        def label(cell: str) -> Label:
            names = tuple(sorted({composed(x) for x in split(cell)} - {"", IGNORED}))
            return names if names or self.multi_label else None

        picked, values = table.columns.get(self.headings["picked"]), zip(*table.columns.values())
        return [
            Row(
                file_key(file),
                dict(zip(table.columns, row)),
                label(cells[n]),
                not picked or picked[n].lower() != "model",
                table.splits[n] == TRAIN,
            )
            for n, (file, row) in enumerate(zip(table.files, values))
        ]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Against a second `label` on this table. Some network file systems cannot."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                folder = os.open(self.path.parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # A forked loader has it too.
            yield
