"""A quick measure of features during pre-training: a ridge classifier, solved in closed form."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...util.data.choices import Choices
from ...util.data.dataset import DataSet
from ...util.data.opening import open_data
from ...util.data.samples import Samples
from ...util.data.splitting import hold_out, take_labels
from ...util.errors import UserError
from ...util.process.ranks import Ranks
from ..backends.protocol import Tensors
from .ridge import Ridge
from .runner import Runner
from .scores import score

_MOST_IMAGES = 2000  # To fit on, and as many to score.
_HELD_OUT = 0.25
_PENALTY = 0.01  # For each image, on standardised features.


class RidgeProbe:
    def __init__(
        self, path: str, choices: Choices, seed: int, features: Runner, ranks: Ranks
    ) -> None:
        self.features = features
        self.data = ranks.on_rank_0(lambda: _probe_data(path, choices, seed))

    def score(self, weights: Tensors) -> dict[str, Any]:
        assert self.data.val is not None
        known, labels = self._rows(self.data.train, weights)
        unseen, truth = self._rows(self.data.val, weights)
        logits = ridge_logits(known, labels, unseen, len(self.data.classes))
        summary = score(logits, truth, self.data.classes).summary
        return {name: summary[name] for name in ("n", "acc1", "balanced_acc")}

    def _rows(self, samples: Samples, weights: Tensors) -> tuple[np.ndarray, np.ndarray]:
        assert samples.labels is not None
        rows = self.features.collect(samples, weights)
        return rows.outputs.astype(np.float64), samples.labels[rows.indices]


def ridge_logits(
    known: np.ndarray, labels: np.ndarray, unseen: np.ndarray, classes: int
) -> np.ndarray:
    mean, std = known.mean(0), known.std(0) + 1e-6
    ridge = Ridge((known - mean) / std, np.ones(len(known)), intercept=True)
    head = ridge.solve(np.eye(classes)[labels], _PENALTY * len(known))
    return head((unseen - mean) / std).astype(np.float32)


def _probe_data(path: str, choices: Choices, seed: int) -> DataSet:
    data = open_data(path, labelled=True, multi_label=False, choices=choices)
    train, val = data.train, data.val or data.test
    if val is None:
        kept, held = hold_out(train, _HELD_OUT, seed)
        train, val = train.subset(kept), train.subset(held)
    if not len(train) or not len(val) or len(data.classes) < 2:
        raise UserError(
            f"--probe_data {path} needs two classes, and images to fit on and to score."
        )
    train, val = (x.subset(take_labels(x, min(len(x), _MOST_IMAGES), seed)) for x in (train, val))
    return DataSet(train, val, None, data.classes)
