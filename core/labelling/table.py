"""The label table of `label`, kept in step with its history by a three-way merge.

A saved table's highest batch says which step it descends from. What differs from that step is the
user's edit, and stands. The later steps are put back on top.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import logging
import os
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping

from ...util.data.choices import Choices
from ...util.data.digests import file_digest
from ...util.data.folders.storage import file_size
from ...util.data.tables.label_history import Changes, History, Step
from ...util.errors import Failure, UserError
from ...util.io.files import atomic
from ...util.tracking.log import ALOUD
from .pool import Pool, file_key
from .sheet import Sheet

#: Another program that is saving the file has finished after so long without a change.
_SETTLING_S = 0.2
_KEYS = "123456789"

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class PutBack:
    """What a saved table lacked. By file: what it said, and what it says now."""

    number: int
    changes: dict[str, Any]


class LabelTable:
    """Read `state` and `sheet` inside `lock`. Make steps inside `editing`."""

    def __init__(
        self, path: Path, pool: Pool, choices: Choices, multi_label: bool | None, bom: bool
    ) -> None:
        self.path, self.choices = Path(os.path.realpath(path)), choices.but(keeps_table=True)
        self.pool, self.bom, self.lock = pool, bom, threading.RLock()
        self.history = History(self.path)
        self.history.read_on()
        remembered = self.state["settings"].get("multi_label")
        if multi_label is False and remembered:
            raise UserError(f"{path} has several labels an image. Choose another --output.")
        self.sheet = Sheet(self.path, pool, self.choices, multi_label or remembered, bom)
        self.put_back: PutBack | None = None
        #: Why the file does not hold the labels, for as long as that is so.
        self.problem = ""
        self._stamp: object = "never read"
        with self.editing():
            self.sheet.multi_label = bool(self.sheet.multi_label)

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        return self.history.state

    @property
    def multi_label(self) -> bool:
        return bool(self.sheet.multi_label)

    def refresh(self) -> None:
        """Merges the file if it has changed. What goes wrong is kept as the `problem`."""
        try:
            with self.editing():
                pass
        except Failure as error:
            self.problem = str(error)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """The state is current, and no other thread or `label` changes it."""
        with self.lock, self._locked():
            self._merge()
            yield

    def step(self, what: str, changes: Changes, **notes: Any) -> int | None:
        """Makes the changes that change something. Returns its number, once it is on disk."""
        step = self._record(what, changes, notes)
        if step and "labels" in step.changes:
            try:
                self._write()
            except Failure as error:  # The history has it, and each merge tries again.
                self.problem, self._stamp = str(error), "unwritten"
        return step.number if step else None

    def class_record(self, taken: Mapping[str, Any]) -> dict[str, Any]:
        """A new class gets the first free key, and a colour that no class has had."""
        keys = {record["key"] for record in taken.values()}
        past = (x for step in self.history.steps for x in step.changes.get("classes", {}).values())
        records = [*taken.values(), *(after for _, after in past if after)]
        colour = 1 + max((record["colour"] for record in records), default=-1)
        return {"key": next((key for key in _KEYS if key not in keys), None), "colour": colour}

    def _record(
        self, what: str, changes: Changes, notes: dict[str, Any], holds: bool = True
    ) -> Step | None:
        """Unless `holds`, the table's rows stay as they are."""
        history, made = self.history, self._with_classes(changes)
        if not made:
            return None
        step = Step(1 + max(history.number, self.sheet.mark), what, made, notes=notes)
        labels = {file: after for file, (_, after) in made.get("labels", {}).items()}
        listed = {row.file for row in self.sheet.rows}
        step.added = [file for file, entry in labels.items() if entry and file not in listed]
        if holds:
            new = (x for x, entry in labels.items() if entry and x not in history.files)
            step.files = {file: [file_size(file), file_digest(file)] for file in new}
            entries = {x: y for x, y in {**self.state["labels"], **labels}.items() if y}
            set_by = {**history.set_by, **dict.fromkeys(labels, step.number)}
            self.sheet.hold(entries, set_by, history.added)
        step.mark = self.sheet.mark
        stamp, self._stamp = self._stamp, "unwritten"  # If this fails, the file is read again.
        history.append(step)
        self._stamp = stamp
        return step

    def _with_classes(self, changes: Changes) -> Changes:
        """Those that change something, and a class for each label's name that lacks one."""
        made = {x: {k: list(v) for k, v in y.items() if v[0] != v[1]} for x, y in changes.items()}
        own = made.setdefault("classes", {})
        after = {**self.state["classes"], **{name: new for name, (_, new) in own.items()}}
        after = {name: record for name, record in after.items() if record}
        labels = {**self.state["labels"], **{x: y[1] for x, y in made.get("labels", {}).items()}}
        for name in sorted({x for entry in labels.values() if entry for x in entry[0]} - {*after}):
            if name in self.state["classes"]:
                after[name] = own.pop(name)[0]
            else:
                own[name] = [None, after.setdefault(name, self.class_record(after))]
        made = {section: entries for section, entries in made.items() if entries}
        if made and self.multi_label and not self.state["settings"].get("multi_label"):
            made["settings"] = {"multi_label": [None, True]}
        return made

    def _merge(self) -> None:
        history = self.history
        is_new = history.start_again_if_deleted()
        history.read_on()
        if _stamp_of(self.path) == self._stamp and not is_new:
            return
        self._follow_moves()
        old = self.sheet
        self.sheet, stamp = self._read_when_saved()
        saved = self.sheet.entries()
        if not self.sheet.rows and old.rows:  # An emptied table gets its other columns back too.
            self.sheet, mark = old, 0
        else:
            mark = self.sheet.mark
        was_unwritten, is_first = self._stamp == "unwritten", not history.set_by
        self._stamp = stamp
        edits = self._edits(saved, mark)
        changes = {file: (self.state["labels"].get(file), entry) for file, entry in edits.items()}
        notes = {"saved_from": mark}
        step = self._record("the table's edits", {"labels": changes}, notes, holds=not is_first)
        now = self.state["labels"]
        lacking = {x: (saved.get(x), now.get(x)) for x in {*saved, *now} - {*edits}}
        lacking = {file: pair for file, pair in lacking.items() if pair[0] != pair[1]}
        if lacking or self.sheet.has_new_paths or (step and not is_first):
            self._write()
        if lacking and not was_unwritten:
            self.put_back = PutBack(1 + (self.put_back.number if self.put_back else 0), lacking)
            log.info(
                f"{self.path.name} was saved without {len(lacking):,} of the latest changes, so "
                f"they were put back from {history.path.name}.",
                extra=ALOUD,
            )
        self.problem = ""

    def _read_when_saved(self) -> tuple[Sheet, object]:
        """The file and its stamp. What is read while a program saves it is read again."""
        while True:
            if stamp := _stamp_of(self.path):
                time.sleep(_SETTLING_S)
            sheet = Sheet(
                self.path, self.pool, self.choices, self.sheet.multi_label, self.sheet.bom
            )
            try:
                sheet.read(self.history.moved)
            except Exception:
                if _stamp_of(self.path) == stamp:
                    raise
            else:
                if _stamp_of(self.path) == stamp:
                    return sheet, stamp

    def _edits(self, saved: Mapping[str, Any], mark: int) -> dict[str, Any]:
        """By file, where a saved table differs from the step that it descends from."""

        def differing(base: Mapping[str, Any]) -> list[str]:
            return [file for file in {**saved, **base} if saved.get(file) != base.get(file)]

        history = self.history
        versions = [(differing(labels), number) for number, labels in history.versions(mark)]
        files, since = min(versions[::-1] or [(differing({}), 0)], key=lambda x: len(x[0]))
        edits = {file: saved.get(file) for file in files}
        for file, entry in edits.items():
            if entry and since:
                edits[file] = [sorted({history.renamed(x, since) for x in entry[0]}), entry[1]]
        # A spreadsheet that stays open saves its earlier edits again.
        last_saved = {
            file: after
            for step in history.steps
            if step.number > since and step.notes.get("saved_from") == mark
            for file, (_, after) in step.changes.get("labels", {}).items()
        }
        for file, after in last_saved.items():
            if file in edits and after in (edits[file], saved.get(file)):
                del edits[file]
        return edits

    def _follow_moves(self) -> None:
        """Finds labelled files that have gone: by their content, or else by a name that one has."""
        history, samples = self.history, self.pool.samples
        gone = [file for file in self.state["labels"] if not os.path.exists(file)]
        if not gone:
            return
        by_size, by_name = defaultdict(list), defaultdict(list)
        for index, size in enumerate(samples.sizes.tolist()):
            if (file := file_key(samples.name(index))) not in self.state["labels"]:
                by_size[size].append(file)
                by_name[os.path.basename(file)].append(file)
        moved: dict[str, str] = {}
        taken: set[str] = set()
        digest_of = functools.lru_cache(maxsize=None)(file_digest)
        for file in gone:
            namesakes = by_name[os.path.basename(file)]
            found = namesakes * (len(namesakes) == 1)
            if file in history.files:
                size, digest = history.files[file]
                alike = [x for x in by_size[size] if x not in taken and digest_of(x) == digest]
                found = sorted(alike, key=lambda x: x not in namesakes)
            if found and os.path.exists(found[0]):
                moved[file] = found[0]
                taken.add(found[0])
        if moved:
            history.append(
                Step(history.number + 1, "moved files", mark=history.steps[-1].mark, moved=moved)
            )

    def _write(self) -> None:
        """If the file is saved meanwhile, that save stays, and the next merge has both."""
        history = self.history
        self.sheet.hold(self.state["labels"], history.set_by, history.added)
        merged, self._stamp = self._stamp, "unwritten"
        with atomic(self.path, only_if=lambda: _stamp_of(self.path) == merged) as scratch:
            scratch.write_bytes(self.sheet.to_bytes())
            written = _stamp_of(scratch)
        self._stamp = written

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


def _stamp_of(path: Path) -> object:
    """It changes when the file is saved, but not when it is renamed."""
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
