"""Labelling without the page: its batches of images, and what it shows of the whole."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from typing import Any, NamedTuple, Sequence

import numpy as np

from ...util.data.digests import digests
from ...util.errors import UserError
from .choice import choose, likeness, membership
from .editing import Answer, Done, Editor, Label
from .opinions import Thinker, named
from .pile import Pile
from .table import LabelTable

BATCH = 20
#: The first batch waits for this many images' features, but only until so long after the start.
_ENOUGH_TO_BEGIN, _PATIENCE_S = 400, 11.0
#: So many of the images that chance will pick next are never shown with the model's answer.
_KEPT_BLIND = 2 * BATCH
#: A search has run dry after so many batches that found nothing.
_DRY_BATCHES = 2
_MOST_PROBLEMS, _WATCHING_S = 200, 0.5


class Tile(NamedTuple):
    """An image on the page, with its label in the table and the one that is filled in."""

    id: str
    name: str
    before: Label
    label: Label
    is_random: bool = False
    #: What was filled in at first.
    suggested: Label = None


class Batch(NamedTuple):
    tiles: list[Tile]
    #: Why there are none: waiting, copies, done or example. With tiles, it may be dry.
    reason: str = ""


class Session:
    """`pile.compute` runs on one thread, and any others may call the rest."""

    def __init__(self, pile: Pile, table: LabelTable, began: float) -> None:
        self.pile, self.table, self.began = pile, table, began
        self.editor, self.thinker = Editor(table), Thinker(pile, table)
        self.ready_at = min(len(pile), len(table.state["labels"]) + _ENOUGH_TO_BEGIN)
        self.takes_copies = False

    def watch(self, stop: threading.Event) -> None:
        """Merges the table whenever it is saved, with or without a page."""
        while not stop.wait(_WATCHING_S):
            self.table.refresh()

    def keep_thinking(self, stop: threading.Event) -> None:
        """It waits for a quiet moment, so that the next batch comes first."""
        number = None
        while not stop.wait(_WATCHING_S):
            if number == (number := self.table.history.number):
                self.thinker.think()

    def state(self) -> dict[str, Any]:
        pile, table, opinions = self.pile, self.table, self.thinker.opinions
        with table.lock:
            labels, records = table.state["labels"], table.state["classes"]
            counts = Counter(name for names, _ in labels.values() for name in names or [""])
            problems = itertools.islice(list(pile.problems.items()), _MOST_PROBLEMS)
            return {
                "version": table.history.number,
                "several": table.multi_label,
                "classes": [
                    {"name": name, "count": counts[name], **records[name]}
                    for name in self.editor.classes
                ],
                "with_no_class": counts[""],
                "renames": self.editor.renames(),
                "labels": len(labels),
                "skipped_checks": sum(table.state["skipped"].values()),
                "images": len(pile),
                "computed": pile.computed,
                "left_out": len(pile.problems),
                "problems": [{"name": pile.files[row], "reason": x} for row, x in problems],
                "table_problem": table.problem,
                "put_back": table.put_back and [table.put_back.number, len(table.put_back.changes)],
                "score": self.thinker.score(),
                "start_score": opinions and opinions.start_score,
                "is_thinking": self.thinker.is_behind,
            }

    def next_batch(self) -> Batch:
        """The images that would teach the model most, after those that chance picks."""
        pile, pool = self.pile, self.pile.embedding
        if pile.computed < self.ready_at and time.monotonic() < self.began + _PATIENCE_S:
            return Batch([], "waiting")
        is_free, labelled, unchecked = self._masks()
        free, is_whole = self._seen(is_free), pile.computed == len(pile)
        if not pool or (len(free) < BATCH and not is_whole):  # Chance needs no features.
            return self.checks()
        learner = self.thinker.learner()
        said, doubt = learner.suggestions() if learner else (None, None)
        if learner:
            pool, free = learner.pool, free[free < len(learner.pool)]
        known, again = (x[x < len(pool)] for x in map(self._seen, (labelled, unchecked)))
        again = again[: len(again) * bool(len(free))]
        picks = choose(pool, pile.lots, BATCH, known, free, doubt, 0, self.takes_copies, again)
        tiles = [self.tile(x.row, is_random=True) for x in picks if x.is_random]
        tiles += self._suggesting([x.row for x in picks if not x.is_random], learner, said, True)
        if all(tile.before is not None for tile in tiles):
            return Batch([], "waiting" if not is_whole else "copies" if len(free) else "done")
        return Batch(tiles)

    def checks(self) -> Batch:
        """Only random picks."""
        readable = filter(self.pile.can_be_read, self._next_checks().tolist())
        rows = np.array(list(itertools.islice(readable, 2 * BATCH)), int)
        first = np.unique(digests(self.pile.samples.subset(rows)), return_index=True)[1]
        tiles = [self.tile(row, is_random=True) for row in rows[np.sort(first)][:BATCH]]
        return Batch(tiles, "" if tiles else "done")

    def likeliest(self, name: str) -> Batch:
        """The unlabelled images that are likeliest to be of a class."""
        pile, pool = self.pile, self.pile.embedding
        if not pool or (pile.computed < self.ready_at):
            return Batch([], "waiting")
        with self.table.lock:
            labelled = self._seen(self._masks()[1])
            labelled = labelled[labelled < len(pool)]
            is_member = np.array([name in (self.label_of(row) or ()) for row in labelled], bool)
            notes = [x.notes for x in self.table.history.steps if x.notes.get("sought") == name]
        if is_member.any():
            batch = self._first(membership(pool, labelled, is_member))
        elif name in pile.start_classes:
            batch = self._first(pile.start[: len(pool), pile.start_classes.index(name)])
        else:
            return Batch([], "example")
        is_dry = [x["found"] for x in notes[-_DRY_BATCHES:]] == [0] * _DRY_BATCHES
        return batch._replace(reason=batch.reason or "dry" * is_dry)

    def like(self, image: str) -> Batch:
        row, pool = self.row_of(image), self.pile.embedding
        if not pool or row >= len(pool):
            return Batch([], "waiting")
        scores = likeness(pool, np.array([row]))
        scores[row] = -np.inf
        return self._first(scores)

    def accept(self, tiles: Sequence[Tile], request: str = "", sought: str | None = None) -> Done:
        """A tile with no label is skipped. `sought` is the class that these were found for."""
        answers = [
            Answer(self.pile.files[self.row_of(x.id)], x.before, x.label, x.is_random)
            for x in tiles
        ]
        offered = [x for x in tiles if x.suggested is not None and x.label is not None]
        notes: dict[str, Any] = {"suggested": len(offered)}
        notes["corrected"] = sum(set(x.label or ()) != set(x.suggested or ()) for x in offered)
        if sought is not None:
            notes = {"sought": sought, "found": sum(sought in (x.label or ()) for x in tiles)}
        return self.editor.answer(answers, request, **notes)

    def row_of(self, image: str) -> int:
        if image not in self.pile.rows_by_id:
            raise UserError("that image is not among these any more.")
        return self.pile.rows_by_id[image]

    def label_of(self, row: int) -> Label:
        entry = self.table.state["labels"].get(self.pile.files[row])
        return entry and tuple(entry[0])

    def tile(self, row: Any, label: Label = None, is_random: bool = False) -> Tile:
        name = self.pile.files[row].rpartition("/")[2]
        return Tile(self.pile.ids[row], name, self.label_of(row), label, is_random)

    def kept_blind(self) -> np.ndarray:
        """The rows that chance will pick next. Of a small pile, only its share."""
        return self._next_checks()[: min(_KEPT_BLIND, len(self.pile) // 10)]

    def _next_checks(self) -> np.ndarray:
        is_free, _, unchecked = self._masks()
        order = self.pile.checking_order
        return order[(is_free | unchecked)[order]]

    def _masks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The images that are free to be offered, the labelled ones, and of those the unchecked."""
        pile = self.pile

        def mask(files: Any) -> np.ndarray:
            found = np.zeros(len(pile), bool)
            found[[pile.rows[file] for file in files if file in pile.rows]] = True
            return found

        with self.table.lock:
            state = self.table.state
            labelled, skipped = mask(state["labels"]), mask(state["skipped"])
            unchecked = mask(x for x, (_, picked) in state["labels"].items() if picked == "model")
        is_listed = pile.lots >= 0
        return is_listed & ~labelled & ~skipped, labelled, is_listed & unchecked

    def _seen(self, mask: np.ndarray) -> np.ndarray:
        """Its rows that have features."""
        pool = self.pile.embedding
        return np.flatnonzero(mask[: len(pool)] & pool.is_readable) if pool else np.zeros(0, int)

    def _first(self, scores: np.ndarray) -> Batch:
        free = self._seen(self._masks()[0])
        free = free[free < len(scores)]
        free = free[np.isfinite(scores[free])]
        rows, learner = free[np.argsort(-scores[free])[:BATCH]].tolist(), self.thinker.learner()
        said = learner.suggestions()[0] if learner else None
        return Batch(self._suggesting(rows, learner, said, False), "" if rows else "done")

    def _suggesting(self, rows: list[int], learner: Any, said: Any, by_class: bool) -> list[Tile]:
        blind = set() if by_class else set(self.kept_blind().tolist())
        tiles = []
        for row in rows:
            is_shown = learner and row < len(said) and row not in blind
            label = named(learner, said[row]) if is_shown else None
            tiles.append(self.tile(row, label)._replace(suggested=label))
        if by_class:
            places = {name: n for n, name in enumerate(self.editor.classes)}
            tiles.sort(key=lambda x: [places.get(name, 0) for name in x.label or ()])
        return tiles
