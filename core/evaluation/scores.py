"""A model's scores, from its outputs. docs/runs.md defines each of them."""

from __future__ import annotations

import math
import statistics
from typing import Iterable, Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from ...util.config.spec import Thresholds
from ..label_kinds import kind_of
from ..label_kinds.ranking import Gather
from ..label_kinds.scoring import Batches, Scores, Task, slices

LOWER_IS_BETTER = frozenset({"loss", "ece", "rmse", "mae"})


def score(
    logits: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    *,
    top_k: Sequence[int] = (1, 5),
    parents: Mapping[str, str] | None = None,
    excluded: np.ndarray | None = None,
    thresholds: Thresholds = None,
) -> Scores:
    """Score logits [N, C] against class indices [N], or against 0/1 labels [N, C].

    A label of -1 is ignored. A class that `excluded` [N, C] marks cannot be predicted for that
    sample. A sample with any other logit that is not finite counts as wrong. `thresholds` are the
    least probabilities at which labels are given: each class's, or the second of two classes'.

    Float labels [N] with outputs [N, 1] are a regression, in which a label of NaN is ignored.
    """
    if logits.shape != (len(labels), len(classes)):
        raise ValueError(
            f"logits of shape {logits.shape} for {len(labels)} labels and {len(classes)} classes"
        )
    if len(classes) != 1 and not kind_of(labels).has_probabilities:  # Indices, read as floats.
        labels = np.nan_to_num(labels, nan=-1).astype(np.int64)
    task = Task(labels, classes, top_k, parents, excluded, thresholds)
    return score_batches(lambda: [(np.arange(len(labels)), logits)], task)


def score_batches(batches: Batches, task: Task, gather: Gather = lambda own: [own]) -> Scores:
    """`score`, with a few numbers kept for each sample and none of the logits.

    A classifier's `batches` are gone through twice. Each rank gives its own; all get the result.
    """
    return kind_of(task.labels).scores(batches, task, gather)


def linear_batches(
    features: np.ndarray, weight: np.ndarray, bias: np.ndarray, indices: np.ndarray | None = None
) -> Batches:
    """A linear head's outputs. `indices` are the samples that the features belong to."""
    rows = np.arange(len(features)) if indices is None else indices
    parts = list(slices(len(rows), len(bias)))
    return lambda: ((rows[part], features[part] @ weight.T + bias) for part in parts)


def mean_interval(values: Iterable[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% Student t interval; None for a single value."""
    sample = np.array(list(values), np.float64)
    mean = statistics.fmean(sample)
    if len(sample) < 2:
        return mean, None
    return mean, float(
        stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / math.sqrt(len(sample))
    )
