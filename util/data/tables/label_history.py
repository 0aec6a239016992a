"""What has been done to a label table: an append-only file of steps, one line of JSON each.

docs/label.md gives the format. On disk a file inside the table's folder is named from there, and in
memory every file is named by its absolute path.
"""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Mapping

from ...errors import UserError
from ...io.files import check_version, writing

VERSION = 1
_FORMAT = "ipumae label history"
#: `labels` gives a file its classes and how it was picked. `classes` gives a name its key and its
#: colour. `skipped` says whether the file was a random pick, and `confirmed` which label was meant.
SECTIONS = ("labels", "skipped", "confirmed", "classes", "settings")
_BY_FILE = SECTIONS[:3]

#: By section and key: the value before and the value after. None stands for no entry.
Changes = Dict[str, Dict[str, Any]]


@dataclass
class Step:
    number: int
    what: str
    changes: Changes = field(default_factory=dict)
    #: The highest number in the table's column of batches, once it held this step.
    mark: int = 0
    #: By file: the size and digest of those that it labelled, and the new names of moved ones.
    files: dict[str, list[int]] = field(default_factory=dict)
    moved: dict[str, str] = field(default_factory=dict)
    #: The files that it added rows for.
    added: list[str] = field(default_factory=list)
    #: Facts that change no state, such as a renaming's two names or the suggestions corrected.
    notes: dict[str, Any] = field(default_factory=dict)

    def with_files_named(self, name: Callable[[str], str]) -> Step:
        def keyed(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {name(file): value for file, value in entries.items()}

        changes = {x: keyed(y) if x in _BY_FILE else y for x, y in self.changes.items()}
        named = {"changes": changes, "files": keyed(self.files), "added": [*map(name, self.added)]}
        return Step(**{**vars(self), **named})


def history_path(table: Path) -> Path:
    return table.with_name(f"{table.name}.history")


class History:
    def __init__(self, table: Path) -> None:
        self.table, self.path = table, history_path(table)
        self.steps: list[Step] = []
        #: Each file that has moved, and where it is now.
        self.moved: dict[str, str] = {}
        self._read_bytes = 0
        self._replay()

    @property
    def number(self) -> int:
        return self.steps[-1].number if self.steps else 0

    def read_on(self) -> None:
        """Takes in the steps that were appended since, by any process."""
        if not self.path.exists():
            return
        with writing(self.path), self.path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            if not self._read_bytes:
                self._check(line)
            else:
                with contextlib.suppress(ValueError):  # A kill cut it short, so it never counted.
                    self._take(Step(**json.loads(line)))
            self._read_bytes += len(line)

    def append(self, step: Step) -> None:
        """It is on disk when this returns. The caller holds the table's lock."""
        record = vars(step.with_files_named(self._stored_name))
        record["moved"] = {
            self._stored_name(x): self._stored_name(y) for x, y in step.moved.items()
        }
        line = json.dumps({name: value for name, value in record.items() if value})
        mode = self.table.stat().st_mode & 0o666 if self.table.exists() else 0o666
        with writing(self.path):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode | 0o200)
            with open(descriptor, "w", encoding="ascii") as file:
                size = os.fstat(descriptor).st_size
                if not self._read_bytes:
                    os.ftruncate(descriptor, 0)
                    file.write(json.dumps({"format": _FORMAT, "format_version": VERSION}) + "\n")
                elif size > self._read_bytes:  # What a kill left must not become a whole line.
                    file.write("...\n")
                file.write(f"{line}\n")
                file.flush()
                os.fsync(descriptor)
        self.read_on()

    def start_again_if_deleted(self) -> bool:
        """If the file has gone, so has all that it said."""
        is_gone = bool(self._read_bytes) and not self.path.exists()
        if is_gone:
            self.steps, self.moved, self._read_bytes = [], {}, 0
            self._replay()
        return is_gone

    def versions(self, mark: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """The steps after which the table may have had this mark, each with its labels then."""
        labels: dict[str, Any] = {}
        if not mark:
            yield 0, {}
        for step in self.steps:
            _play(labels, step.changes.get("labels", {}))
            if mark in (step.mark, step.number):
                yield step.number, dict(labels)

    def renamed(self, name: str, since: int = 0) -> str:
        """What a class that had this name after the step `since` is called now."""
        for step in self.steps:
            old, new = step.notes.get("renamed", (None, None))
            name = new if step.number > since and name == old else name
        return name

    def _check(self, line: bytes) -> None:
        header = json.loads(line) if line.startswith(b'{"format"') else {}
        if header.get("format") != _FORMAT:
            raise UserError(f"{self.path} is in the way, and ipumae did not write it. Move it.")
        check_version(header.get("format_version"), VERSION, self.path)

    def _take(self, stored: Step) -> None:
        self.steps.append(step := stored.with_files_named(self._whole_name))
        if not step.moved:
            self._apply(step)
            return
        moved = {self._whole_name(x): self._whole_name(y) for x, y in step.moved.items()}
        self.moved = {**{x: moved.get(y, y) for x, y in self.moved.items()}, **moved}
        self.steps = [x.with_files_named(lambda file: moved.get(file, file)) for x in self.steps]
        self._replay()

    def _replay(self) -> None:
        #: Each section as it is now.
        self.state: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
        #: By file: the step that last set its label, and its size and digest.
        self.set_by: dict[str, int] = {}
        self.files: dict[str, list[int]] = {}
        self.added: set[str] = set()
        for step in self.steps:
            self._apply(step)

    def _apply(self, step: Step) -> None:
        for section, changes in step.changes.items():
            _play(self.state[section], changes)
        self.set_by.update(dict.fromkeys(step.changes.get("labels", ()), step.number))
        self.files.update(step.files)
        self.added.update(step.added)

    def _stored_name(self, file: str) -> str:
        inside = os.path.relpath(file, self.table.parent)
        return file if inside.startswith("../") else inside

    def _whole_name(self, name: str) -> str:
        return os.path.join(self.table.parent, name)


def _play(entries: dict[str, Any], changes: Mapping[str, Any]) -> None:
    for key, (_, after) in changes.items():
        if after is None:
            entries.pop(key, None)
        else:
            entries[key] = after


def labels_lacking(table: Path, listed: set[str]) -> int:
    """How many files have a label in this table's history, and are not among those `listed`."""
    history = History(table)
    history.read_on()
    return len(set(map(os.path.realpath, history.state["labels"])) - listed)
