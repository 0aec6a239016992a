"""The columns that `predict` writes."""

from __future__ import annotations

import logging

import numpy as np

from ...util.config.inference import Predicting
from ...util.config.spec import ModelSpec
from ...util.data.strings import some
from ...util.data.tables.cells import exactly, path_cell, several, split_cell
from ...util.errors import UserError
from ...util.io.journal import Row
from ..weights.limits import Limits
from .predictions import Predictions, Values

log = logging.getLogger("ipumae")


class PredictionTable:
    def __init__(self, spec: ModelSpec, s: Predicting, limits: Limits | None) -> None:
        """`spec` has the thresholds that apply."""
        has_status, self.regression = bool(limits), spec.regression
        self.top_k = min(s.top_k, len(spec.classes))
        self.all_classes = s.all_classes or spec.multi_label
        self.multi_label = spec.multi_label
        self.names = {x.strip() if spec.multi_label else exactly(x): x for x in spec.classes}
        if spec.regression:
            if s.top_k != 1 or s.all_classes:
                flag = "--all_classes" if s.all_classes else "--top_k"
                raise UserError(f"{flag} is refused: these weights predict a number.")
            self.header = ["path", "value"]
            self.header += (
                ["value_low", "value_high"] if limits and limits.error is not None else []
            )
            self.header += ["status"] if has_status else []
            return
        if spec.multi_label and s.top_k != 1:
            raise UserError(
                "--top_k is refused: multi-label weights list every class's probability, and "
                "--threshold chooses the labels."
            )
        if self.top_k < s.top_k:
            log.warning(f"--top_k {s.top_k} lists all the {self.top_k} classes that there are.")
        self.header = ["path", "label", "probability"]
        self.header += [f"{x}_{rank}" for rank in range(2, self.top_k + 1) for x in self.header[1:]]
        if self.all_classes:
            named = [f"probability_{name}" for name in spec.classes]
            if twice := min(set(self.header).intersection(named), default=None):
                raise UserError(
                    f"--top_k and --all_classes would both write a column {twice}, as the classes "
                    "are numbers. Leave one of them out."
                )
            self.header += named
        self.header += ["status"] if has_status else []
        _say_thresholds(spec, "with --threshold" if s.threshold else "stored with the weights")

    def rows(self, batch: Predictions | Values) -> list[Row]:
        rows = self._answers(batch)
        return [[*row, x] for row, x in zip(rows, batch.status)] if batch.status else rows

    def answer_in(self, row: Row) -> tuple[list[str], str]:
        """The classes and the status of one of `rows`. With no status, every answer is ok."""
        status = str(row[-1]) if self.header[-1] == "status" else "ok"
        if self.regression:
            return [], status
        if self.multi_label:
            return [self.names[x.strip()] for x in split_cell(str(row[1]))], status
        return [self.names[str(row[1])]], status

    def _answers(self, batch: Predictions | Values) -> list[Row]:
        if isinstance(batch, Values):
            columns = (x.tolist() for x in (batch.values, batch.low, batch.high) if x is not None)
            return [[path_cell(path), *values] for path, *values in zip(batch.paths, *columns)]
        cells = _label_sets(batch) if batch.multi_label else _rankings(batch, self.top_k)
        shares = batch.probabilities[:, : None if self.all_classes else 0].tolist()
        return [[path_cell(x), *middle, *end] for x, middle, end in zip(batch.paths, cells, shares)]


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
    if len(values) == 1 and not spec.multi_label:
        (first, second), least = spec.classes, values[0] or 0.0
        log.info(
            f"The label is {second!r} where its probability is at least {least:.6g}, and {first!r} "
            f"where its own is above {1 - least:.6g} ({source})."
        )
        return
    named = (f"{name!r} {x:.6g}" for name, x in zip(spec.classes, values) if x is not None)
    log.info(f"A class is given where its probability is at least: {some(named)} ({source}).")
