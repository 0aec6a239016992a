"""Candidates from one source's stored features: a head on the labels, and one with the pool."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ...util.errors import UserError
from ..evaluation.held_out import Verdict
from ..evaluation.ridge import Linear
from ..features.evidence import Images
from ..features.folds import Fold
from ..features.solved_head import with_head
from ..features.sources import descriptors_in, part_weights, plain_columns
from ..features.store import Features
from ..features.workspace import Head, Workspace
from ..weights import Weights
from .leaderboard import Candidate, Seen
from .publishing import calibrated
from .search import Search

#: With few labels, a head that lacks a fifth of them would be clearly worse than the one shipped.
_FOLDS, _FOLDS_OF_MANY, _MANY = 10, 5, 500
_CURVE_SHARES, _LEAST_CURVE_LABELS = (1 / 8, 1 / 4, 1 / 2, 1), 8
_MOST_SEEN, _MOST_OUTPUTS = 2000, 1 << 22


class FeatureTable:
    """Features of the training images that have them, of the pool and of the scored images."""

    def __init__(
        self,
        search: Search,
        found: np.ndarray,
        values: np.ndarray,
        pool: np.ndarray,
        val: Features | None,
        plain: slice = slice(0),
        **more: Any,
    ) -> None:
        """`values` has a row for each training image that is `found`.

        Only the `plain` columns are kept, since a large pool's features take gigabytes.
        """
        self.search, self.found, self.val, self.plain = search, found, val, plain
        self.kept = values[:, plain].copy(), pool[:, plain].copy()
        labels, groups = search.evidence.train.labels[found], search.evidence.groups["train"][found]
        self.space = Workspace.of(values, pool, labels, groups, len(search.facts.classes), **more)
        #: Each training image's row in the workspace.
        self.row = np.cumsum(found) - 1
        self.parts = search.folds.parts(found, _FOLDS if found.sum() <= _MANY else _FOLDS_OF_MANY)

    def of_plain_columns(self) -> FeatureTable:
        val = self.val and dataclasses.replace(self.val, values=self.val.values[:, self.plain])
        return FeatureTable(self.search, self.found, *self.kept, val)

    def verdict(self, head: Head, barred: np.ndarray | None = None) -> Verdict | None:
        """Cross-validates a head. The judge's images that are `barred` get no score."""
        folds, space = self.search.folds, self.space
        outputs = folds.judge.blank()
        if self.val:
            x = space.components(self.val.values[self.val.found])
            outputs[self.val.found] = space.outputs(head(space.every_row), x)
        else:
            own = [Fold(self.row[x.learnt], self.row[folds.rows[x.scored]]) for x in self.parts]
            is_found = self.found[folds.rows]
            outputs[is_found] = space.held_out(head, own)[self.row[folds.rows[is_found]]]
        if barred is not None:
            outputs[barred] = np.nan
        pool = None
        if folds.judge.catch and len(space.pool):
            pool = space.outputs(head(space.every_row), space.pool[: _MOST_OUTPUTS // space.width])
        return folds.judge.verdict(outputs, space.kind.is_exclusive, pool=pool)

    @property
    def basis(self) -> str:
        return self.search.folds.basis(len(self.parts), self.parts)


def baselines(search: Search) -> list[Candidate]:
    evidence, folds, judge = search.evidence, search.folds, search.folds.judge
    constant = judge.kind.constant_outputs(evidence.train.labels, len(judge.classes))
    # The judge adds the classes' shares itself. What is left of them here only breaks a tie.
    outputs = np.tile(constant * (1e-3 if judge.kind.is_exclusive else 1), (len(judge.labels), 1))
    verdict = judge.verdict(outputs, is_balanced=True)
    assert verdict
    title = f"The {judge.kind.baselines[0]}"
    began, val = search.budget.spent, None
    if folds.split == "val":
        val = Features(evidence.pixels["val"][folds.rows], np.ones(len(folds.rows), bool))
    # Pixels share one scale, and standardising each would magnify the empty corners.
    found = np.arange(len(evidence.train)) < max(evidence.least, 2 * _MANY)
    pixels = evidence.pixels["train"][found]
    table = FeatureTable(search, found, pixels, pixels[:0], val, rescale=False)
    result = [Candidate("majority", title, verdict, table.basis)]
    if verdict := table.verdict(table.space.alone):
        seconds = search.budget.spent - began
        result.append(
            Candidate("pixels", "A linear model of the pixels", verdict, table.basis, seconds)
        )
    return result


def size_in_words(source: Weights) -> str:
    sides = dict.fromkeys(source.spec.preprocessing.input_size)
    return f"{' x '.join(map(str, sides))} pixels"


class Probing:
    """Solves heads on one source's features, which it computes while time allows."""

    def __init__(
        self,
        search: Search,
        name: str,
        title: str,
        source: Weights,
        barred: np.ndarray | None = None,
        is_stopgap: bool = False,
    ) -> None:
        self.search, self.name, self.title, self.is_stopgap = search, name, title, is_stopgap
        self.began, self.seconds_an_image = search.budget.spent, math.inf
        self.source = search.with_bank(source)
        #: The judge's images whose labels, or whose groups' labels, the source has learnt.
        self.barred = np.zeros(len(search.folds.rows), bool) if barred is None else barred
        #: The pool's images that `table` has.
        self.pool = search.pool[:0]
        self.table: FeatureTable | None = None
        self.heads: list[Candidate] = []

    @property
    def labels(self) -> int:
        """Those that its heads learn from."""
        return self.table.space.count if self.table else 0

    def features(self, images: Images, seconds: float, least: int = 0) -> Features:
        devices = self.search.devices
        found = devices.features(self.source, images.samples, images.digests, seconds, least)
        self.seconds_an_image = min(self.seconds_an_image, found.seconds_an_image)
        return found

    def read_labelled(self, seconds: float, count: int | None = None) -> None:
        """The first `count`, or all."""
        search, least, val = self.search, self.search.evidence.least, None
        train = search.evidence.train
        if search.folds.split == "val":
            began, scored = search.budget.spent, search.folds.scored
            val = _padded(self.features(scored[:count], seconds / 3, least // 2), len(scored))
            seconds -= search.budget.spent - began
        self.labelled = _padded(self.features(train[:count], seconds, least), len(train))
        self.val = val
        self._solve(self._table(self.labelled.values[:0]))

    def read_pool(self, seconds: float) -> None:
        pool = self.features(self.search.pool, seconds)
        if pool.found.any():
            self.pool = self.search.pool[pool.found]
            table = self._table(pool.values if pool.found.all() else pool.values[pool.found])
            del pool
            self._solve(table)

    def learn_from(self, teacher: Probing) -> None:
        """A student's head: on the very images that the teacher's has, and its soft targets."""
        search, theirs = self.search, teacher.table
        assert theirs

        def same(images: Images, found: np.ndarray) -> Features:
            own = self.features(images[found], math.inf)
            if not own.found.all():
                raise UserError("some images have changed or gone during the fit. Run it again.")
            values = np.zeros((len(images), own.values.shape[1]), own.values.dtype)
            values[found] = own.values
            return Features(values, found)

        self.labelled, self.pool = same(search.evidence.train, theirs.found), teacher.pool
        self.val = theirs.val and same(search.folds.scored, theirs.val.found)
        self.table = table = self._table(same(self.pool, np.ones(len(self.pool), bool)).values)
        model = _Head(self, table, uses_pool=True, teacher=theirs.space)
        if verdict := table.verdict(model.head(table.space), self.barred | teacher.barred):
            seconds = search.budget.spent - self.began
            found = Candidate(self.name, self.title, verdict, table.basis, seconds, model)
            search.board.enter(dataclasses.replace(found, is_student=True))

    def _table(self, pool: np.ndarray) -> FeatureTable:
        spec, found = self.source.spec, self.labelled.found
        plain = plain_columns(spec) if spec.has_summary else slice(0)
        values, weights = self.labelled.values[found], part_weights(spec)
        return FeatureTable(self.search, found, values, pool, self.val, plain, part_weights=weights)

    def _solve(self, table: FeatureTable) -> None:
        search, self.table = self.search, table
        self.pool, self.heads = self.pool[: len(table.space.pool)], []
        for uses_pool in (False, True)[: 1 + bool(len(self.pool))]:
            solve = table.space.with_pool if uses_pool else table.space.alone
            if verdict := table.verdict(solve, self.barred):
                name = f"{self.name}-{'pool' if uses_pool else 'probe'}"
                title = f"A head on {self.title}" + (
                    ", with the unlabelled images" if uses_pool else ""
                )
                seconds, model = search.budget.spent - self.began, _Head(self, table, uses_pool)
                found = Candidate(name, title, verdict, table.basis, seconds, model)
                self.heads.append(dataclasses.replace(found, is_stopgap=self.is_stopgap))
        search.board.enter(*self.heads)
        search.checkpoint()

    def soft_targets(self, rows: np.ndarray) -> np.ndarray:
        """What a head that learns from only these training rows believes of `pool`."""
        assert self.table
        space = self.table.space
        head = space.with_pool(self.table.row[rows[self.table.found[rows]]])
        return space.kind.beliefs(head(space.pool))

    def plain_head(self, rows: np.ndarray) -> Linear:
        """A head on the network's usual pooled features, from only these training rows."""
        assert self.table
        table = self.table.of_plain_columns() if self.source.spec.has_summary else self.table
        return table.space.on_features(table.space.with_pool(table.row[rows[table.found[rows]]]))

    def curve(self) -> dict[str, Any]:
        """The score of the head on the labels alone, against their number."""
        assert self.table
        table, points, verdicts = self.table, [], []
        labels = np.mean([len(rows) for rows, _ in table.parts])
        least = max(_LEAST_CURVE_LABELS, len(self.search.facts.classes))
        for share in (x for x in _CURVE_SHARES if x == 1 or x * labels >= least):

            def solve(rows: np.ndarray, share: float = share) -> Linear:
                return table.space.alone(rows[: math.ceil(share * len(rows))])

            if verdict := table.verdict(solve, self.barred):
                found = {"score": verdict.score, "interval": verdict.interval}
                points.append({"labels": round(share * labels), **found})
                verdicts.append(verdict)
        # In standard errors: what the last two doublings have gained.
        lead = self.search.folds.judge.lead(verdicts[-1], verdicts[-3:][0])[0]
        first = self.heads[0]
        return {"name": first.name, "title": first.title, "points": points, "lead": lead}


def _padded(features: Features, count: int) -> Features:
    more = count - len(features.found)
    if not more:
        return features
    return Features(np.pad(features.values, ((0, more), (0, 0))), np.pad(features.found, (0, more)))


class _Head:
    """The source's network with a linear layer, as a leaderboard's `Model`."""

    def __init__(
        self,
        probing: Probing,
        table: FeatureTable,
        uses_pool: bool,
        teacher: Workspace | None = None,
    ) -> None:
        """The pool's soft targets come from `teacher`, or else from the table's own features."""
        self.probing, self.table, self.uses_pool = probing, table, uses_pool
        self.teacher = teacher or table.space
        space, tensors = table.space, probing.source.tensors.values()
        count = sum(x.numel() for x in tensors) + len(space.projection.mean) * space.width
        self.megabytes, self.seconds_an_image = 4e-6 * count, probing.seconds_an_image
        self.learnt_from = (space.count, len(space.pool) * uses_pool)

    def head(self, space: Workspace) -> Head:
        return (lambda rows: space.with_pool(rows, self.teacher)) if self.uses_pool else space.alone

    @functools.cached_property
    def _on_all_labels(self) -> Linear:
        return self.head(self.table.space)(self.table.space.every_row)

    def outputs(self, images: Images, seconds: float) -> np.ndarray:
        features = self.probing.features(images, seconds, self.probing.search.evidence.least)
        outputs = self.table.space.on_features(self._on_all_labels)(features.values)
        outputs[~features.found] = np.nan
        return outputs

    def seen(self) -> Seen:
        probing, search, spec = self.probing, self.probing.search, self.probing.source.spec
        space = self.table.space
        pool = space.outputs(self._on_all_labels, space.pool[: _MOST_OUTPUTS // space.width])
        if spec.is_timm:  # Its descriptor is more than the stored features.
            return search.seen_by(probing.source, self.seconds_an_image)._replace(pool=pool)
        train = search.evidence.train[self.table.found]
        *sets, groups = search.some_seen(train, probing.pool, _MOST_SEEN)
        features = np.concatenate([probing.features(x, math.inf).values for x in sets if len(x)])
        outputs = space.on_features(self._on_all_labels)(features)
        return Seen(descriptors_in(features, spec), outputs, groups, pool)

    def weights(self) -> tuple[Weights, Verdict | None]:
        source, search, verdict = self.probing.source, self.probing.search, None
        space = self.table.space
        spec = source.spec.changed(
            classes=search.facts.classes,
            target_scale=space.scale,
            **space.kind.flags,
        )
        tensors = with_head(spec, source.tensors, space.on_features(self._on_all_labels))
        if spec.has_summary:
            plain = self.table.of_plain_columns()
            solve = self.head(plain.space)
            verdict = plain.verdict(solve, self.probing.barred)
            assert verdict
            head = plain.space.on_features(solve(plain.space.every_row))
            tensors = with_head(spec, tensors, head, "plain_head")
            tensors = calibrated(tensors, "plain_head", verdict.calibration)
            spec = spec.changed(plain_thresholds=verdict.calibration.thresholds)
        learnt = search.evidence.train.digests[self.table.found]
        if source.trained_on is not None:
            learnt = np.union1d(learnt, source.trained_on)
        return Weights(spec, tensors, trained_on=learnt), verdict
