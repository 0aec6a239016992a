"""The columns that `predict` writes."""

from __future__ import annotations

import logging

import numpy as np

from ...util.config.inference import Predicting
from ...util.config.spec import FlatSpec
from ...util.data.sources.cells import exactly, path_cell, several
from ...util.errors import UserError
from ...util.io.journal import Row
from .predictions import Predictions, Values

log = logging.getLogger("ipumae")


class Table:
    def __init__(self, spec: FlatSpec, s: Predicting) -> None:
        self.top_k = min(s.top_k, len(spec.classes))
        self.all_classes = s.all_classes or spec.multi_label
        if spec.regression:
            if s.top_k != 1 or s.all_classes:
                flag = "--all_classes" if s.all_classes else "--top_k"
                raise UserError(f"{flag} is refused: these weights predict a number.")
            self.header = ["path", "value"]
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
            for twice in sorted(set(self.header).intersection(named)):
                raise UserError(
                    f"--top_k and --all_classes would both write a column {twice}, as the classes "
                    "are numbers. Leave one of them out."
                )
            self.header += named
        _say_thresholds(spec, s.threshold)

    def rows(self, batch: Predictions | Values) -> list[Row]:
        if isinstance(batch, Values):
            return [
                [path_cell(path), value] for path, value in zip(batch.paths, batch.values.tolist())
            ]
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
    """As with one label, `probability` is the model's for the cell beside it: that very set."""
    exact = np.where(batch.given(), batch.probabilities, 1 - batch.probabilities).prod(1)
    return [[several(labels), share] for labels, share in zip(batch.above(), exact.tolist())]


def _say_thresholds(spec: FlatSpec, asked: float | None) -> None:
    values = spec.thresholds if asked is None else (asked,)
    if not values:
        return
    source = "stored with the weights" if asked is None else "--threshold"
    low, high = f"{min(values):.6g}", f"{max(values):.6g}"
    if not spec.multi_label:
        first, second = spec.classes
        log.info(
            f"The label is {second!r} where its probability is at least {low} ({source}), and "
            f"{first!r} elsewhere."
        )
    else:
        least = low if low == high else f"its own threshold, from {low} to {high}"
        log.info(f"A label is given where its probability is at least {least} ({source}).")
