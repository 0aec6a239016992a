"""A regression's scores, in the labels' own units. docs/scores.md defines each of them."""

from __future__ import annotations

from typing import Any

import numpy as np

METRICS = ("rmse", "mae", "r2", "spearman")
_MOST_MISTAKES, _MOST_POINTS = 24, 500


def regression_scores(
    predicted: np.ndarray, labels: np.ndarray, rows: np.ndarray
) -> tuple[dict[str, Any], list[dict[str, Any]], list[list[float]]]:
    """The summary, the largest errors and some points, as in `Scores`. `rows` index the samples."""
    predicted, labels = predicted.astype(np.float64), labels.astype(np.float64)
    errors, n = np.abs(predicted - labels), len(labels)
    names = ("loss", "rmse", "rmse_low", "rmse_high", *METRICS[1:])
    summary: dict[str, Any] = {"n": n, **dict.fromkeys(names)}
    finite = np.flatnonzero(np.isfinite(errors))
    if n and len(finite) == n:
        rmse, spread = _root_mean_square(errors), _root_mean_square(labels - labels.mean())
        summary.update(rmse=rmse, mae=float(errors.mean()), **_interval(errors))
        if np.ptp(labels):
            unexplained = (rmse / spread) * (rmse / spread)
            summary.update(loss=unexplained, r2=1 - unexplained)
        if np.ptp(labels) and np.ptp(predicted):
            summary["spearman"] = float(np.corrcoef(_ranks(predicted), _ranks(labels))[0, 1])
    worst = finite[np.argsort(-errors[finite], kind="stable")[:_MOST_MISTAKES]]
    mistakes = [
        {"index": int(rows[i]), "label": float(labels[i]), "predicted": float(predicted[i])}
        for i in worst
        if errors[i]
    ]
    shown = np.sort(np.random.default_rng(0).permutation(finite)[:_MOST_POINTS])
    return summary, mistakes, np.stack([labels[shown], predicted[shown]], 1).tolist()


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


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[which]
