"""`fit --student`: the best model teaches a quicker one, which is then shipped."""

from __future__ import annotations

import abc
from typing import Sequence

import numpy as np

from ...util.config.architecture import DataFacts
from ...util.config.devices import traits_of
from ...util.config.request import Request
from ...util.data.splitting import strata_of
from ...util.errors import UserError
from ...util.tracking.log import quietly
from ..evaluation.ridge import Linear
from ..features.evidence import Folds
from ..features.folds import Fold, deal_folds
from ..features.sources import as_source, halved_size, plain_columns
from ..features.workspace import Workspace
from ..weights import Weights
from ..weights.remote import is_hub_name
from . import recipes
from .probing import Probing, size_in_words
from .routes import Length, Route, Training
from .search import Search
from .starts import PUBLISHED, Start

SMALL = "timm/mobilenetv3_small_100.lamb_in1k"
#: Its run goes through the images so often, within these numbers of updates.
_PASSES, _UPDATES = 16, (200, 10_000)
_HELD_OUT, _MOST_HELD_OUT, _MOST_SOLVED = 1 / 3, 300, 4000


def student_for(
    asked: str | None, request: Request, facts: DataFacts, starts: Sequence[Start]
) -> Student | None:
    """Weights that cannot be one are refused here, before any work."""
    if asked == "quick":
        return QuickStudent(request, facts, starts)
    return TrainedStudent(asked, request, facts) if asked else None


class Student(abc.ABC):
    start: Start
    source: Weights
    #: Of the time limit, which the teacher's search leaves alone.
    time_share: float

    @abc.abstractmethod
    def _enter(self, search: Search, best_head: Probing) -> None:
        """Learns, and enters the leaderboard as "student"."""

    def check(self, folds: Folds) -> None:
        if self.start.learnt(folds).all():
            raise UserError(
                f"--student {self.start.reference} has learnt all of these labels, so none could "
                "score it. Name the weights that it started from."
            )

    def learn(self, search: Search, best_head: Probing) -> None:
        search.budget.for_student = 0.0
        self._enter(search, best_head)
        student = search.board.candidates.get("student")
        if student is None:
            raise UserError("the student could not be trained. The warning above says why.")
        if student is not search.board.best:
            search.notes.warn(
                "The student is far behind its teacher, so the teacher is shipped in its place. A "
                "student needs more time, or more unlabelled images."
            )


class QuickStudent(Student):
    """A head on a cheap start, at half of each side. No network is trained."""

    time_share = 0.15

    def __init__(self, request: Request, facts: DataFacts, starts: Sequence[Start]) -> None:
        if not starts:
            raise UserError("--student quick needs pre-trained weights. Name some with --weights.")
        is_on_the_hub = is_hub_name(starts[0].reference) and facts.channels in (1, 3)
        self.start = Start("student", PUBLISHED[0] if is_on_the_hub else starts[0].reference)
        with quietly():
            size = halved_size(as_source(self.start.weights, request, facts).spec)
            self.source = as_source(self.start.weights, request.changed(input_size=size), facts)

    def _enter(self, search: Search, best_head: Probing) -> None:
        title = f"The student: a head on {self.start.reference} at {size_in_words(self.source)}"
        barred = self.start.learnt(search.folds)
        probing = Probing(search, "student", title, self.source, barred=barred)
        probing.learn_from(best_head)


class TrainedStudent(Student):
    time_share = 0.5

    def __init__(self, asked: str, request: Request, facts: DataFacts) -> None:
        self.start = Start("student", SMALL if asked == "small" else asked)
        if traits_of(request.settings.device).needs_vit and not self.start.weights.spec.is_vit:
            raise UserError(
                f"--student {asked} is refused: the IPU trains only ViTs. Name one, pass --student "
                "quick, or pass --device cpu or cuda."
            )
        scale = 0.5 if max(facts.size) <= recipes.SMALL_SIDE else 1.0
        with quietly():
            try:
                self.source = as_source(self.start.weights, request, facts, scale, stretch=True)
            except UserError:  # It takes only squares.
                self.source = as_source(self.start.weights, request, facts, scale)

    def _enter(self, search: Search, best_head: Probing) -> None:
        """Trains the student without some labels, and scores it on those."""
        if len(best_head.pool) < len(search.pool):  # The pool is all that a student can learn from.
            best_head.read_pool(search.budget.for_students_pool)
        s, lessons = search.request.settings, _Lessons(search, self, best_head)
        if lessons.barred.all():
            raise UserError("the student and its teacher's start have learnt all of these labels.")
        if not len(lessons.pool):
            cause = "no --unlabelled image was read" if s.unlabelled else "pass --unlabelled"
            cause = "numbers are not taught" if s.regression else cause
            search.notes.warn(f"The student learns from the labels alone: {cause}.")
        counts = len(search.evidence.train), len(lessons.pool)
        flags = recipes.student(self.start.reference, self.source, s, search.facts, *counts)
        updates = int(np.clip(_PASSES * sum(counts) / recipes.STUDENT_ROWS, *_UPDATES))
        route = Route(
            name="student",
            title=f"The student {self.start.reference}",
            flags=flags,
            length=Length(least=1, enough=updates, epochs=1, keeps_gaining=True),
            teacher=lessons if len(lessons.pool) else None,
            start=lessons,
            is_student=True,
        )
        Training(search, route, [_held_out(search.folds, lessons.barred)]).run(search.budget.left)


def _held_out(folds: Folds, barred: np.ndarray) -> Fold:
    """The training images to learn from, and the judge's to score: up to a third, or those picked
    at random.
    """
    groups, judge = folds.evidence.groups["train"], folds.judge
    if folds.split == "val":
        return Fold(np.arange(len(groups)), np.arange(len(folds.rows)))
    rows = np.flatnonzero(~barred)
    if judge.is_random is not None and judge.is_random[rows].any():
        rows = rows[judge.is_random[rows]]
    parts = max(1, round(len(rows) / min(_MOST_HELD_OUT, _HELD_OUT * len(groups))))
    strata = strata_of(folds.scored.samples.subset(rows))
    scored = rows[deal_folds(strata, judge.groups[rows], parts, folds.evidence.seed) == 0]
    return Fold(np.flatnonzero(~np.isin(groups, judge.groups[scored])), scored)


class _Lessons:
    """The soft targets and the first head of a student that learns from some of the labels."""

    def __init__(self, search: Search, student: Student, best_head: Probing) -> None:
        assert search.board.best
        self.search, self.source, self.best_head = search, student.source, best_head
        self.teacher = search.board.best
        self.barred = student.start.learnt(search.folds) | best_head.barred
        self.pool = best_head.pool[: 0 if search.request.settings.regression else None]
        self._targets: dict[int, np.ndarray] = {}

    def soft_targets(self, rows: np.ndarray) -> np.ndarray:
        """The best model knows every label, so where some are held out the best head teaches."""
        if len(rows) not in self._targets:
            beliefs, teacher = self.best_head.soft_targets(rows), self.teacher
            if teacher.model and teacher.runs and len(rows) == len(self.search.evidence.train):
                own = teacher.model.outputs(self.pool, self.search.budget.left / 5)
                own = self.search.folds.judge.kind.beliefs(teacher.verdict.calibration(own))
                beliefs = np.where(np.isnan(own), beliefs, own)
            self._targets[len(rows)] = beliefs
        return self._targets[len(rows)]

    def plain_head(self, rows: np.ndarray) -> Linear:
        """Solved on its frozen features, so that training does not begin by wrecking them."""
        search, spec, evidence = self.search, self.source.spec, self.search.evidence
        columns = plain_columns(spec) if spec.has_summary else slice(None)
        train, pool = (
            search.devices.features(
                self.source, x.samples, x.digests, search.budget.left / 10, least
            )
            for x, least in ((evidence.train[rows], evidence.least), (self.pool[:_MOST_SOLVED], 0))
        )
        known, outputs = rows[train.found], len(search.facts.classes)
        ours, theirs = (x.values[x.found, columns] for x in (train, pool))
        labels, groups = evidence.train.labels[known], evidence.groups["train"][known]
        space = Workspace.of(ours, theirs, labels, groups, outputs)
        if not len(space.pool):
            return space.on_features(space.alone(space.every_row))
        soft = self.soft_targets(rows)[np.flatnonzero(pool.found)[: len(space.pool)]]
        return space.on_features(space.taught(soft))
