"""What the model thinks, as snapshots. The page is answered from the latest, whatever its age."""

from __future__ import annotations

import itertools
import math
import threading
from dataclasses import dataclass, field
from typing import Any, Mapping

import numpy as np
from scipy.special import bdtr

from ..label_kinds.kind import ClassKind
from .editing import Label
from .learner import Assessment, Learner
from .pile import Pile
from .table import LabelTable

#: A label is doubted from this probability of being wrong.
_LIKELY_WRONG = 0.5
#: The checks that are wanted narrow the score to this much either way.
_HALF_WIDTH = 0.05
#: Corrections are suspiciously few below this share of the checks' mistakes, beyond this chance.
_TOO_FEW_CORRECTIONS, _BY_CHANCE = 0.5, 0.05


@dataclass(frozen=True)
class Opinions:
    learner: Learner
    assessment: Assessment
    #: By row: the label that was judged, how wrong it looks, and what it looks like instead.
    doubts: Mapping[int, tuple[Label, float, Label]] = field(default_factory=dict)
    #: How many random picks the model that the user started from has right, and of how many.
    start_score: tuple[int, int] | None = None

    def is_doubted(self, row: int, label: Label) -> bool:
        judged, suspicion, other = self.doubts.get(row, (None, 0.0, None))
        return judged == label != other and suspicion >= _LIKELY_WRONG


def named(learner: Learner, label: np.ndarray) -> Label:
    assert isinstance(learner.kind, ClassKind)
    return learner.kind.names(label, learner.classes)


class Thinker:
    def __init__(self, pile: Pile, table: LabelTable) -> None:
        self.pile, self.table = pile, table
        self.opinions: Opinions | None = None
        self._learnt: tuple[object, Learner | None, np.ndarray] = (None, None, np.zeros(0, bool))
        self._thought_at: object = None
        self._thinking = threading.Lock()

    @property
    def is_behind(self) -> bool:
        return self._thought_at != self._moment()

    def learner(self) -> Learner | None:
        """Of the labels as they are now."""
        return self._current()[0]

    def think(self) -> Opinions | None:
        """Brings the snapshot up to date, which takes seconds."""
        with self._thinking:
            if self.is_behind:
                moment, (learner, is_random) = self._moment(), self._current()
                self.opinions = _opinions(learner, is_random) if learner else None
                self._thought_at = moment
            return self.opinions

    def score(self) -> dict[str, Any] | None:
        """The snapshot's, and what it says of the user's checks and corrections."""
        score = self.opinions and self.opinions.assessment.score
        if not score:
            return None
        count, wrong = score["images"], score["wrong"]
        share = (wrong + 2) / (count + 4)
        wanted = math.ceil(1.96**2 * share * (1 - share) / _HALF_WIDTH**2)
        notes = [step.notes for step in self.table.history.steps]
        suggested, corrected = (sum(x.get(y, 0) for x in notes) for y in ("suggested", "corrected"))
        # The model picks hard images, so those should be wrong more often than the checks.
        rate = (corrected + 1) / (suggested + 2)
        is_lax = rate < _TOO_FEW_CORRECTIONS * wrong / count
        is_lax = suggested > 0 and is_lax and 1 - bdtr(wrong - 1, count, rate) < _BY_CHANCE
        lax = {"suggested": suggested, "corrected": corrected} if is_lax else None
        return {**score, "more_checks": max(0, wanted - count), "lax": lax}

    def _moment(self) -> object:
        """While features arrive, the snapshot follows them only as they double."""
        done = self.pile.computed
        return self.table.history.number, done == len(self.pile) or done.bit_length()

    def _current(self) -> tuple[Learner | None, np.ndarray]:
        with self.table.lock:
            key = self.table.history.number, self.pile.computed
            if self._learnt[0] != key:
                self._learnt = key, *self._new_learner()
            return self._learnt[1:]

    def _new_learner(self) -> tuple[Learner | None, np.ndarray]:
        pile, pool, table = self.pile, self.pile.embedding, self.table
        lines = {line.file: line for line in table.sheet.rows}
        entries = {
            file: entry
            for file, entry in table.state["labels"].items()
            if pool and pile.rows.get(file, len(pool)) < len(pool)
            if pool.is_readable[pile.rows[file]] and (file not in lines or lines[file].is_training)
        }
        is_random = np.array([picked != "model" for _, picked in entries.values()], bool)
        given = [tuple(names) for names, _ in entries.values()]
        theirs = [table.history.renamed(name) for name in pile.start_classes]
        classes = sorted({*itertools.chain(*given), *theirs} & table.state["classes"].keys())
        if not pool or (len(set(given)) < 2 and not (theirs and len(classes) > 1)):
            return None, is_random
        marks = np.array([[name in names for name in classes] for names in given], np.int8)
        marks = marks.reshape(len(given), len(classes))
        groups = [(x in lines and lines[x].group) or table.pool.groups.get(x) or x for x in entries]
        start = None
        if theirs:
            joins = np.array([[x == y for y in classes] for x in theirs], np.float32)
            start = np.where(joins.any(0), (pile.start[: len(pool)] @ joins).clip(0, 1), np.nan)
        rows = np.array([pile.rows[file] for file in entries], int)
        labels = marks if table.multi_label else marks.argmax(1)
        return Learner(pool, rows, labels, classes, np.array(groups), start), is_random


def _opinions(learner: Learner, is_random: np.ndarray) -> Opinions:
    doubts, start_score, kind = {}, None, learner.kind
    if learner.has_head:
        for row, label, suspicion, said in zip(learner.rows, learner.labels, *learner.doubts()):
            doubts[int(row)] = named(learner, label), float(suspicion), named(learner, said)
    if learner.start is not None and is_random.any():
        chances = np.nan_to_num(learner.start[learner.rows[is_random]])
        is_right = kind.agree(kind.answers(chances - 0.5), learner.labels[is_random])
        start_score = int(is_right.sum()), len(is_right)
    return Opinions(learner, learner.assess(is_random), doubts, start_score)
