"""A number for each image: labels are floats [images], with NaN for an unknown one."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...util.config.spec import Thresholds
from ...util.data.batches.batch_fields import are_numbers
from .kind import LabelKind, Link
from .ranking import Gather
from .scoring import (
    MOST_MISTAKES,
    Batches,
    Scores,
    Task,
    joined,
    labelled_blocks,
)

_MOST_POINTS, _MOST_STRATA = 500, 10


class Number(LabelKind):
    description, asked_by = "numbers", "--regression"
    flag, loss = "regression", "mse"
    has_probabilities = False
    metrics = ("rmse", "mae", "r2", "spearman")
    baselines = ("mean of the labels", "ridge regression on pixels")

    @staticmethod
    def matches(labels: np.ndarray) -> bool:
        return are_numbers(labels)

    def targets(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        return labels[:, None]

    def beliefs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def answers(self, outputs: np.ndarray, thresholds: Thresholds = None) -> np.ndarray:
        return outputs[:, 0]

    def losses(self, outputs: np.ndarray, labels: np.ndarray, noise: float = 0.0) -> np.ndarray:
        return np.square(outputs[:, 0] - labels)

    def constant_outputs(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        return np.nanmean(labels, keepdims=True)

    def suspicion(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The error, in units of the typical error."""
        losses = self.losses(outputs, labels)
        return np.sqrt(losses / (losses.mean() or 1.0))

    def agree(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.abs(answers - labels) < labels.std() / 2

    def dissenters(self, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
        values = np.nan_to_num((labels - np.nanmean(labels)) / (np.nanstd(labels) or 1))
        means = np.bincount(groups, values) / np.bincount(groups)
        return np.bincount(groups, np.abs(values - means[groups]) > 0.5)

    def strata(self, labels: np.ndarray, folds: int) -> np.ndarray:
        count = min(_MOST_STRATA, max(1, len(labels) // folds))
        return labels.argsort(kind="stable").argsort() * count // len(labels)

    def link(
        self, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[float, Link]:
        return float(np.log(self.losses(values, labels).mean() + 1e-300)) / 2, Link()

    def sharpened(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return beliefs, np.full(len(beliefs), 1 / 3)

    def scores(self, batches: Batches, task: Task, gather: Gather) -> Scores:
        """The errors are in the labels' own units."""
        from scipy.stats import spearmanr  # It would add a second to every command's start.

        parts = [{"row": rows, "value": x[:, 0]} for rows, x in labelled_blocks(batches, task)]
        rows = (found := joined(parts, gather))["row"]
        predicted, labels = (x.astype(np.float64) for x in (found["value"], task.labels[rows]))
        errors, n = np.abs(predicted - labels), len(labels)
        names = ("loss", "rmse", "rmse_low", "rmse_high", *self.metrics[1:])
        summary: dict[str, Any] = {"n": n, **dict.fromkeys(names)}
        finite = np.flatnonzero(np.isfinite(errors))
        if n and len(finite) == n:
            rmse, spread = _root_mean_square(errors), _root_mean_square(labels - labels.mean())
            summary.update(rmse=rmse, mae=float(errors.mean()), **_interval(errors))
            if np.ptp(labels):
                unexplained = (rmse / spread) * (rmse / spread)
                summary.update(loss=unexplained, r2=1 - unexplained)
            if np.ptp(labels) and np.ptp(predicted):
                summary["spearman"] = float(spearmanr(predicted, labels)[0])
        worst = finite[np.argsort(-errors[finite], kind="stable")[:MOST_MISTAKES]]
        mistakes = [
            {"index": int(rows[i]), "label": float(labels[i]), "predicted": float(predicted[i])}
            for i in worst
            if errors[i]
        ]
        shown = np.sort(np.random.default_rng(0).permutation(finite)[:_MOST_POINTS])
        points = np.stack([labels[shown], predicted[shown]], 1).tolist()
        return Scores(summary, [], [], mistakes, points)

    def beside_constant(self, scores: Scores, metric: str | None) -> dict[str, Any]:
        s = scores.summary
        varied = s["r2"] is not None or s["rmse"] is None
        return {"labels_vary": varied, "beats_majority": (s["r2"] or 0) > 0 if varied else None}


def _root_mean_square(values: np.ndarray) -> float:
    unit = np.abs(values).max() or 1.0
    return float(np.sqrt(np.square(values / unit).mean()) * unit)


def _interval(errors: np.ndarray) -> dict[str, float]:
    """The RMSE's 95% interval: normal in the logarithm of the mean square, which is less skewed."""
    n, rmse = len(errors), _root_mean_square(errors)
    if n < 2 or not rmse:
        return {}
    factor = float(np.exp(1.96 * np.square(errors / rmse).std(ddof=1) / np.sqrt(n) / 2))
    return {"rmse_low": rmse / factor, "rmse_high": rmse * factor}
