"""The whole pile at once: as a grid's pages, and as a table."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...util.data.tables.cells import exactly, path_cell, several
from ...util.errors import UserError
from ...util.io.result_files import write_table
from .editing import Label
from .opinions import named
from .session import Session

PAGE = 120
#: Who gave an image's label, or why it has none.
SOURCES = ("you", "model", "skipped", "none")


@dataclass(frozen=True)
class Filters:
    #: A class. With several labels, the empty name is that of no class.
    name: str | None = None
    #: ok or unsure for the model's labels, and doubted for the user's.
    status: str | None = None
    source: str | None = None


class Overview:
    """Every image's label, source and status, from the table as it is and the latest opinions."""

    def __init__(self, session: Session, hides_checks: bool = True) -> None:
        self.session, self.opinions = session, session.thinker.opinions
        pile, opinions = session.pile, self.opinions
        self.source = np.full(len(pile), "none", object)
        self.status, self.sureness = np.full(len(pile), "", object), np.full(len(pile), 2.0)
        if opinions:
            found, seen = opinions.assessment, np.flatnonzero(opinions.learner.pool.is_readable)
            seen = np.setdiff1d(seen, session.kept_blind()) if hides_checks else seen
            self.source[seen], self.sureness[seen] = "model", found.confidence[seen]
            self.status[seen] = np.where(found.is_ok[seen], "ok", "unsure")
        with session.table.lock:
            state, self.renames = session.table.state, session.editor.renames()
            self.given = {
                pile.rows[x]: tuple(y[0]) for x, y in state["labels"].items() if x in pile.rows
            }
            skipped = [pile.rows[file] for file in state["skipped"] if file in pile.rows]
            confirmed = {pile.rows.get(x): tuple(y) for x, y in state["confirmed"].items()}
        if hides_checks:
            self.source[skipped], self.status[skipped] = "skipped", ""
        for row, label in self.given.items():
            is_doubted = (
                opinions and confirmed.get(row) != label and opinions.is_doubted(row, label)
            )
            suspicion = opinions.doubts.get(row, (None, 0.0))[1] if opinions else 0.0
            self.source[row], self.status[row] = "you", "doubted" if is_doubted else ""
            self.sureness[row] = 1 - np.nan_to_num(suspicion)

    def label(self, row: int) -> Label:
        if self.source[row] != "model" or not self.opinions:
            return self.given.get(row)
        said = named(self.opinions.learner, self.opinions.assessment.said[row]) or ()
        return tuple(sorted({self.renames.get(name, name) for name in said}))

    def page(self, filters: Filters, start: int) -> tuple[list[dict[str, Any]], int]:
        """Some tiles, the least sure first, and how many pass the filters."""
        if filters.source not in (None, *SOURCES):
            raise UserError(f"there is no source {filters.source!r}.")
        passes = np.ones(len(self.source), bool)
        passes[list(self.session.pile.problems)] = False
        for values, wanted in ((self.source, filters.source), (self.status, filters.status)):
            passes &= wanted is None or values == wanted
        if filters.name is not None:
            passes &= self._have(filters.name)
        rows = np.flatnonzero(passes)
        rows = rows[np.argsort(self.sureness[rows], kind="stable")]
        return [self._tile(row) for row in rows[start : start + PAGE].tolist()], len(rows)

    def write(self, path: Path) -> None:
        pile, is_several = self.session.pile, self.session.table.multi_label

        def cells(row: int) -> list[Any]:
            label, source = self.label(row), self.source[row]
            text = several(label or ()) if is_several else exactly(label[0]) if label else ""
            if source == "you":
                return [text or "[]", "", "", "given"]
            if source == "model":
                return [text or "[]", self.sureness[row], self.status[row], "model"]
            return ["", "", "unreadable" if row in pile.problems else "", ""]

        rows = sorted(range(len(pile)), key=pile.files.__getitem__)
        body = ([path_cell(pile.files[row]), *cells(row)] for row in rows)
        header = ["path", "label", "probability", "status", "source"]
        write_table(path, header, body, self.session.table.sheet.bom)

    def _have(self, name: str) -> np.ndarray:
        found = np.zeros(len(self.source), bool)
        if self.opinions:
            learner, said = self.opinions.learner, self.opinions.assessment.said
            is_it = np.array([self.renames.get(x, x) == name for x in learner.classes])
            if learner.kind.is_exclusive:
                found[: len(said)] = is_it[said]
            else:
                found[: len(said)] = said[:, is_it].any(1) if name else ~said.any(1)
        found &= self.source == "model"
        found[[row for row, label in self.given.items() if name in (label or ("",))]] = True
        return found

    def _tile(self, row: int) -> dict[str, Any]:
        tile = self.session.tile(row, self.label(row))._asdict()
        is_doubted = self.opinions and self.status[row] == "doubted"
        other = self.opinions.doubts[row][2] if self.opinions and is_doubted else None
        return {**tile, "source": self.source[row], "status": self.status[row], "other": other}
