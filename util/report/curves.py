"""Which records become which chart."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np

from . import formats
from .charts import Chart, Series, draw
from .runs import RunRecord

COLOURS = 8


class _Source(NamedTuple):
    event: str
    key: str
    label: str
    #: The title of its own chart where runs overlay. Without one it is left out there.
    overlay: str = ""


def charts_of(runs: Sequence[RunRecord]) -> list[Chart]:
    """One run's related curves share a chart. Several runs share a chart for each curve."""
    last_step = max((curve[-1, 0] for run in runs for curve in run.curves.values()), default=0)
    charts = []
    for title, unit, sources in _layout(sorted({name for run in runs for name in run.curves})):
        if len(runs) == 1:
            charts.append(draw(title, unit, _related(runs[0], sources), last_step))
            continue
        for source in sources:
            series = [
                Series(run.name, index % COLOURS, _curve(run, source), index // COLOURS % 2 == 1)
                for index, run in enumerate(runs)
                if source.overlay and _has(run, source)
            ]
            charts.append(draw(source.overlay, unit, series, last_step))
    return [chart for chart in charts if chart]


def _related(run: RunRecord, sources: Sequence[_Source]) -> list[Series]:
    present = [source for source in sources if _has(run, source)]
    series = [Series(s.label, i % COLOURS, _curve(run, s)) for i, s in enumerate(present)]
    if present and present[0].event == "probe" and series[0].curve[0, 0] == 0:
        level, end = series[0].curve[0, 1], series[0].curve[-1, 0]
        series.append(Series("At step 0", 0, np.array([[0, level], [end, level]]), dashed=True))
    return series


def _has(run: RunRecord, source: _Source) -> bool:
    """A loss that was never finite is news; a score that was never defined is not."""
    curve = run.curves.get((source.event, source.key))
    return curve is not None and (source.key == "loss" or bool(np.isfinite(curve[:, 1]).any()))


def _curve(run: RunRecord, source: _Source) -> np.ndarray:
    curve = run.curves[source.event, source.key]
    if source.key == "loss":
        return curve
    curve = curve[~np.isnan(curve[:, 1])]
    if source.key == "data_wait" or source.event == "pool":
        curve[:, 1] = 100 * curve[:, 1].clip(0, 1)
    return curve


def _layout(names: Sequence[tuple[str, str]]) -> Iterator[tuple[str, str, list[_Source]]]:
    def scores(*keys: str) -> list[_Source]:
        titles = [formats.score_title(key) or "" for key in keys]
        return [_Source("eval", key, title, title) for key, title in zip(keys, titles) if title]

    top_k = [key for event, key in names if event == "eval" and key.startswith("acc")]
    terms = [key for event, key in names if event == "train" and key.startswith("loss_")]
    losses = [
        _Source("train", "loss", "Training", "Training loss"),
        _Source("eval", "loss", "Validation", "Validation loss"),
        _Source("eval_ema", "loss", "Validation, EMA"),
    ]
    averaged = [_Source("eval_ema", "acc1", "Accuracy, EMA", "Accuracy, EMA")]
    probes = [
        _Source("probe", "acc1", "Accuracy", "Probe accuracy"),
        _Source("probe", "balanced_acc", "Balanced accuracy"),
    ]
    norms = [
        _Source("train", "grad_norm", "Logged steps", "Gradient norm"),
        _Source("epoch", "grad_norm_p50", "Epoch's median"),
        _Source("epoch", "grad_norm_max", "Epoch's largest"),
    ]
    pool = [
        _Source("pool", "used", "In use", "Share of the pool in use"),
        _Source("pool", "unfamiliar", "Like no labelled image"),
    ]
    waiting = _Source("train", "data_wait", "Share of the time", "Waiting for data")

    yield "Loss", "magnitude", losses
    yield "Validation accuracy", "%", scores(*top_k, "parent_acc") + averaged
    yield "Mean over classes", "%", scores("map", "balanced_acc", "macro_f1", "auroc")
    yield "Validation error", "amount", scores("rmse", "mae")
    yield "Agreement with the labels", "", scores("r2", "spearman")
    yield "Calibration error", "%", [_Source("eval", "ece", "Validation")]
    yield "Probe of the features", "%", probes
    yield "Unlabelled pool", "share", pool
    yield "Learning rate", "amount", [_Source("train", "lr", "Learning rate", "Learning rate")]
    yield "Throughput", "amount", [_Source("train", "images_per_s", "Images/s", "Images a second")]
    yield "Waiting for data", "share", [waiting]
    yield "Gradient norm", "magnitude", norms
    if len(terms) > 1:
        yield (
            "Terms of the loss",
            "magnitude",
            [_Source("train", k, k[5:]) for k in terms[:COLOURS]],
        )
