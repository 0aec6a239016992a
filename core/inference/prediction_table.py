"""The columns that `predict` writes."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

import numpy as np

from ...util.config.inference import Predicting
from ...util.config.spec import ModelSpec
from ...util.data.strings import some
from ...util.data.tables.cells import exactly, path_cell, several, split_cell
from ...util.errors import UserError
from ...util.io.journal import Row
from ..label_kinds import kind_for
from ..weights.limits import Limits
from .predictions import ANOMALY_COLUMNS, Predictions, Values

log = logging.getLogger("ipumae")


class PredictionTable:
    def __init__(
        self,
        spec: ModelSpec,
        s: Predicting,
        limits: Limits | None,
        columns: Mapping[str, Sequence[str]],
    ) -> None:
        """`spec` has the thresholds that apply, and `columns` are the data's own."""
        self.kind, self.columns = kind_for(spec), {} if s.per else columns
        is_several = self.kind.has_probabilities and not self.kind.is_exclusive
        self.top_k = min(s.top_k, len(spec.classes))
        self.all_classes = s.all_classes or is_several
        self.names = {x.strip() if is_several else exactly(x): x for x in spec.classes}
        ours = [*self._headings(spec, s, limits), *["status"] * bool(limits)]
        ours += ["source"] * bool(s.labels)
        #: The place of each row's answer.
        self._answer = 2 if s.per else 1
        self.header = [*_unique([s.per], ["images", *ours]), "images"] if s.per else ["path"]
        self.header += ours
        self.whole_header = [*self.header, *_unique(list(self.columns), self.header)]
        _say_thresholds(spec, "with --threshold" if s.threshold else "stored with the weights")

    def _headings(self, spec: ModelSpec, s: Predicting, limits: Limits | None) -> list[str]:
        if not self.kind.has_probabilities:
            if s.top_k != 1 or s.all_classes:
                flag = "--all_classes" if s.all_classes else "--top_k"
                raise UserError(f"{flag} is refused: these weights predict a number.")
            has_range = limits and limits.error is not None
            return ["value", "value_low", "value_high"] if has_range else ["value"]
        if not self.kind.is_exclusive and s.top_k != 1:
            raise UserError(
                "--top_k is refused: multi-label weights list every class's probability, and "
                "--threshold chooses the labels."
            )
        if self.top_k < s.top_k:
            log.warning(f"--top_k {s.top_k} lists all the {self.top_k} classes that there are.")
        headings = ["label", "probability"]
        headings += [f"{x}_{rank}" for rank in range(2, self.top_k + 1) for x in headings]
        if self.all_classes:
            named = [f"probability_{name}" for name in spec.classes]
            if twice := min(set(headings).intersection(named), default=None):
                raise UserError(
                    f"--top_k and --all_classes would both write a column {twice}, as the classes "
                    "are numbers. Leave one of them out."
                )
            headings += named
        return [*headings, *ANOMALY_COLUMNS] if spec.classifier.normal_only else headings

    def rows(self, batch: Predictions | Values) -> list[Row]:
        starts: Any = ([path_cell(path)] for path in batch.paths)
        if batch.images:
            starts = zip(batch.paths, map(str, batch.images))
        ends = list(zip(*(x for x in (batch.status, batch.source) if x))) or [()] * len(batch)
        return [[*x, *y, *z] for x, y, z in zip(starts, self._answers(batch), ends)]

    def with_given(self, row: Row, index: int) -> Row:
        return [*row, *(cells[index] for cells in self.columns.values())]

    def answer_in(self, row: Row) -> tuple[list[str], str]:
        """The classes and the status of one of `rows`. With no status, every answer is ok."""
        status = str(row[self.header.index("status")]) if "status" in self.header else "ok"
        if not self.kind.has_probabilities:
            return [], status
        if self.kind.is_exclusive:
            return [self.names[str(row[self._answer])]], status
        return [self.names[x.strip()] for x in split_cell(str(row[self._answer]))], status

    def _answers(self, batch: Predictions | Values) -> list[Row]:
        if isinstance(batch, Values):
            columns = (x.tolist() for x in (batch.values, batch.low, batch.high) if x is not None)
            return [list(values) for values in zip(*columns)]
        cells = _rankings(batch, self.top_k) if self.kind.is_exclusive else _label_sets(batch)
        shares = batch.probabilities[:, : None if self.all_classes else 0].tolist()
        rows = [[*first, *rest] for first, rest in zip(cells, shares)]
        if batch.anomaly_score is None:
            return rows
        found = zip(*(getattr(batch, name).tolist() for name in ANOMALY_COLUMNS))
        return [[*row, score, str(x), str(y)] for row, (score, x, y) in zip(rows, found)]


def _unique(given: Sequence[str], ours: Sequence[str]) -> list[str]:
    """The user's headings. One that we use too gets a prefix."""
    found: list[str] = []
    for heading in given:
        name = heading
        while name in ours or name in found or (name != heading and name in given):
            name = f"given_{name}"
        found.append(name)
    return found


def _rankings(batch: Predictions, k: int) -> list[Row]:
    """The label comes first, even where a threshold has chosen the less likely class."""
    ranked = batch.label_indices[:, None]
    if k > 1:
        order = -batch.probabilities
        np.put_along_axis(order, ranked, -np.inf, axis=1)
        ranked = np.argsort(order, axis=1, kind="stable")[:, :k]
    return [
        [cell for index in best for cell in (exactly(batch.classes[index]), float(shares[index]))]
        for best, shares in zip(ranked, batch.probabilities)
    ]


def _label_sets(batch: Predictions) -> list[Row]:
    return [[several(x), share] for x, share in zip(batch.above(), batch.confidence.tolist())]


def _say_thresholds(spec: ModelSpec, source: str) -> None:
    values = spec.classifier.thresholds
    if not values:
        return
    if len(values) == 1 and kind_for(spec).is_exclusive:
        (first, second), least = spec.classes, values[0] or 0.0
        log.info(
            f"The label is {second!r} where its probability is at least {least:.6g}, and {first!r} "
            f"where its own is above {1 - least:.6g} ({source})."
        )
        return
    named = (f"{name!r} {x:.6g}" for name, x in zip(spec.classes, values) if x is not None)
    log.info(f"A class is given where its probability is at least: {some(named)} ({source}).")
