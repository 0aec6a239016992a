"""A classifier's scores, from its logits. docs/scores.md defines each of them."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...util.data.fields import are_known, are_numbers
from .regression_scores import regression_scores

LOWER_IS_BETTER = frozenset({"loss", "ece", "rmse", "mae"})

_CALIBRATION_BINS = 15
_MOST_MISTAKES = 24
_BLOCK_VALUES = 1 << 21  # Float64 work is done in blocks, so memory stays near the logits' size.


@dataclass(frozen=True)
class Scores:
    """Ready for JSON. Scores are percentages, and None where they are undefined."""

    summary: dict[str, Any]
    #: {name, support, precision, recall, f1} of each class.
    per_class: list[dict[str, Any]]
    #: [true, predicted, count] of each cell that is not zero. Empty with several labels.
    confusion: list[list[int]]
    #: {index, label, predicted, probability}, most confident first. `index` is a given row; `label`
    #: and `predicted` are class indices. With several labels a mistake is one class: `label` is
    #: None if it was wrongly given, and `predicted` is None if it was missed.
    #: In a regression they are the largest errors, and `label` and `predicted` are values.
    mistakes: list[dict[str, Any]]
    #: [label, predicted] of up to 500 samples of a regression.
    points: list[list[float]] = field(default_factory=list)


def score(
    logits: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    *,
    top_k: Sequence[int] = (1, 5),
    parents: Mapping[str, str] | None = None,
    excluded: np.ndarray | None = None,
) -> Scores:
    """Score logits [N, C] against class indices [N], or against 0/1 labels [N, C].

    Float labels [N] with one output are a regression, in which a label of NaN is ignored.
    A label of -1 is ignored. A class that `excluded` [N, C] marks cannot be predicted for that
    row. A row with any other logit that is not finite counts as wrong.
    """
    if logits.shape != (len(labels), len(classes)):
        raise ValueError(
            f"logits of shape {logits.shape} for {len(labels)} labels and {len(classes)} classes"
        )
    rows = np.flatnonzero(are_known(labels))
    if are_numbers(labels) and len(classes) == 1:
        summary, mistakes, points = regression_scores(logits[rows, 0], labels[rows], rows)
        return Scores(summary, [], [], mistakes, points)
    logits, labels = logits[rows], labels[rows]  # Copies, which are ours to change.
    barred = np.zeros((1, 1), bool) if excluded is None else excluded[rows]
    broken = ~(np.isfinite(logits) | barred).all(1)
    np.copyto(logits, -np.inf, where=barred)
    if labels.ndim == 2:
        return _several_labels(logits, labels, broken, rows, classes)
    broken |= barred.all(1)
    return _one_label(logits, labels.astype(np.int64), broken, rows, classes, top_k, parents)


def probabilities(logits: np.ndarray, multi_label: bool = False) -> np.ndarray:
    """The softmax of each row, or each logit's sigmoid. A logit of minus infinity gives 0."""
    with np.errstate(invalid="ignore", over="ignore"):
        if multi_label:
            return np.exp(-np.logaddexp(0, -logits))
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)


def mean_interval(values: Iterable[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% Student t interval; None for a single value."""
    sample = np.array(list(values), np.float64)
    mean = statistics.fmean(sample)
    if len(sample) < 2:
        return mean, None
    return mean, _student_t(len(sample) - 1) * float(sample.std(ddof=1)) / math.sqrt(len(sample))


def _one_label(
    logits: np.ndarray,
    labels: np.ndarray,
    broken: np.ndarray,
    rows: np.ndarray,
    classes: Sequence[str],
    top_k: Sequence[int],
    parents: Mapping[str, str] | None,
) -> Scores:
    n, count = logits.shape
    logits[broken] = 0
    predicted = logits.argmax(1)
    peak = logits.max(1).astype(np.float64)
    own = logits[np.arange(n), labels]
    log_sum, place = np.empty(n), np.empty(n)  # `place` counts the classes ranked above the label.
    for part in _blocks(n, count):
        block, mark = logits[part], own[part, None]
        log_sum[part] = np.log(np.exp(block - peak[part, None]).sum(1))
        earlier = np.arange(count) < labels[part, None]  # A tie goes to the first, as in argmax.
        place[part] = np.count_nonzero((block > mark) | ((block == mark) & earlier), axis=1)
    place[broken | np.isneginf(own)] = count
    right = place == 0
    confidence = np.where(broken, 1.0, np.exp(-log_sum))

    areas = []
    for part in _blocks(count, n):
        log_chances = np.ascontiguousarray(logits[:, part].T) - peak - log_sum
        for index, column in enumerate(log_chances, part.start):
            positive = labels == index
            column[broken] = np.where(positive[broken], -np.inf, np.inf)
            areas.append(_auroc(column, positive))

    per_class = _per_class(
        classes,
        support=np.bincount(labels, minlength=count),
        given=np.bincount(predicted[~broken], minlength=count),
        hits=np.bincount(labels[right], minlength=count),
    )
    summary: dict[str, Any] = {
        "n": n,
        "loss": None if broken.any() else _mean(log_sum - (own - peak)),
    }
    for k in sorted({1, *(k for k in top_k if k < count)}):
        summary[f"acc{k}"] = _percent((place < k).sum(), n)
    summary["acc1_low"], summary["acc1_high"] = _wilson(int(right.sum()), n)
    summary["balanced_acc"] = _macro(entry["recall"] for entry in per_class)
    summary["macro_f1"] = _macro(entry["f1"] for entry in per_class)
    summary["auroc"] = _macro(areas)
    summary["ece"] = _calibration_error(confidence, right)
    if parents is not None:
        # A class with no parent stands alone, even where a parent has the same name.
        families = [
            f"parent {parents[name]}" if name in parents else f"class {name}" for name in classes
        ]
        family = np.unique(families, return_inverse=True)[1]
        summary["parent_acc"] = _percent(((family[predicted] == family[labels]) & ~broken).sum(), n)

    cells, counts = np.unique((labels * count + predicted)[~broken], return_counts=True)
    confusion = np.stack([cells // count, cells % count, counts], axis=1).tolist()
    mistakes = [
        _mistake(rows[row], int(labels[row]), int(predicted[row]), float(confidence[row]))
        for row in _most_confident(-log_sum, ~right & ~broken)
    ]
    return Scores(summary, per_class, confusion, mistakes)


def _several_labels(
    logits: np.ndarray,
    labels: np.ndarray,
    broken: np.ndarray,
    rows: np.ndarray,
    classes: Sequence[str],
) -> Scores:
    n, count = logits.shape
    known, truth = labels >= 0, labels == 1
    logits[broken] = np.where(truth[broken], -np.inf, np.inf)
    given = (logits > 0) & known
    wrong = given != truth

    total_loss, areas, precisions, balances = 0.0, [], [], []
    for part in _blocks(count, n):
        for column, label in zip(logits[:, part].T.copy(), labels[:, part].T.copy()):
            values, positive = column[label >= 0], label[label >= 0] == 1
            against = np.where(positive, -values, values).astype(np.float64)
            total_loss += float(np.logaddexp(0, against).sum())
            areas.append(_auroc(values, positive))
            precisions.append(_average_precision(values, positive))
            if positive.any() and not positive.all():
                balances.append(
                    50 * ((values[positive] > 0).mean() + (values[~positive] <= 0).mean())
                )

    per_class = _per_class(classes, truth.sum(0), given.sum(0), (given & truth).sum(0))
    summary = {
        "n": n,
        "loss": total_loss / int(known.sum()) if n and math.isfinite(total_loss) else None,
        "acc1": _percent((~wrong.any(1)).sum(), n),
        "map": _macro(precisions),
        "balanced_acc": _macro(balances),
        "macro_f1": _macro(entry["f1"] for entry in per_class),
        "auroc": _macro(areas),
    }
    margins = np.abs(logits, out=logits)
    margins[~wrong] = -1
    mistakes = []
    for row in _most_confident(margins.max(1), wrong.any(1) & ~broken):
        worst = int(margins[row].argmax())
        label, predicted = (worst, None) if truth[row, worst] else (None, worst)
        confidence = 1 / (1 + math.exp(-margins[row, worst]))
        mistakes.append(_mistake(rows[row], label, predicted, confidence))
    return Scores(summary, per_class, [], mistakes)


def _blocks(length: int, width: int) -> Iterator[slice]:
    size = max(1, _BLOCK_VALUES // max(1, width))
    return (slice(start, start + size) for start in range(0, length, size))


def _percent(part: float, whole: float) -> float | None:
    return float(100 * part / whole) if whole else None


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) and np.isfinite(values).all() else None


def _macro(values: Iterable[float | None]) -> float | None:
    return _mean(np.array([value for value in values if value is not None]))


def _per_class(
    classes: Sequence[str], support: np.ndarray, given: np.ndarray, hits: np.ndarray
) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "support": true,
            "precision": _percent(hit, said),
            "recall": _percent(hit, true),
            "f1": _percent(2 * hit, true + said),
        }
        for name, true, said, hit in zip(classes, support.tolist(), given.tolist(), hits.tolist())
    ]


def _auroc(values: np.ndarray, positive: np.ndarray) -> float | None:
    """The chance that a positive outranks a negative, with a tie as half."""
    ours = np.sort(values[positive])
    if len(ours) in (0, len(values)):
        return None
    others = np.sort(values[~positive])
    below = others.searchsorted(ours, "left").sum() + others.searchsorted(ours, "right").sum()
    return _percent(below / 2, len(ours) * len(others))


def _average_precision(values: np.ndarray, positive: np.ndarray) -> float | None:
    """The mean, over the positives, of the precision at a threshold that just admits each."""
    ours = np.sort(values[positive])
    admitted = len(values) - np.sort(values).searchsorted(ours)
    return _percent(((len(ours) - ours.searchsorted(ours)) / admitted).sum(), len(ours))


def _calibration_error(confidence: np.ndarray, right: np.ndarray) -> float | None:
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(np.int64)
    return _percent(np.abs(np.bincount(bins, right - confidence, 1)).sum(), len(right))


def _wilson(right: int, n: int) -> tuple[float | None, float | None]:
    if not n:
        return None, None
    z = statistics.NormalDist().inv_cdf(0.975)
    centre = (right + z * z / 2) / (n + z * z)
    half = z * math.sqrt(right * (n - right) / n + z * z / 4) / (n + z * z)
    return 100 * (centre - half) if right else 0.0, 100 * (centre + half) if right < n else 100.0


def _most_confident(confidence: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(-confidence[rows], kind="stable")[:_MOST_MISTAKES]]


def _mistake(row: int, label: int | None, predicted: int | None, chance: float) -> dict[str, Any]:
    return {"index": int(row), "label": label, "predicted": predicted, "probability": chance}


def _student_t(freedom: int) -> float:
    """The 97.5th percentile. With t = sqrt(freedom) tan(a), the density is cos(a)^(freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    density = np.cos(angles) ** (freedom - 1)
    area = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * area[-1], area, angles))
