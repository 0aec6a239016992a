"""A model's scores, from its outputs. docs/scores.md defines each of them."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Sequence, Tuple

import numpy as np
from scipy.special import stdtrit

from ...util.data.fields import are_known, are_numbers
from .ranking import Gather, rank_scores
from .regression_scores import regression_scores

LOWER_IS_BETTER = frozenset({"loss", "ece", "rmse", "mae"})

_CALIBRATION_BINS = 15
_MOST_MISTAKES = 24
_BLOCK_VALUES = 1 << 21  # The outputs are worked on in blocks of about this size.

#: Starts a pass over the outputs, which come as (indices of samples, their outputs).
Batches = Callable[[], Iterable[Tuple[np.ndarray, np.ndarray]]]
_Facts = Dict[str, np.ndarray]


@dataclass(frozen=True)
class Scores:
    """Ready for JSON. A classifier's scores are percentages. An undefined score is None."""

    summary: dict[str, Any]
    #: {name, support, precision, recall, f1} of each class.
    per_class: list[dict[str, Any]]
    #: [true, predicted, count] of each cell that is not zero. Empty with several labels.
    confusion: list[list[int]]
    #: {index, label, predicted, probability}, most confident first. `index` is a given sample.
    #: `label` and `predicted` are class indices. With several labels a mistake is one class:
    #: `label` is None if it was wrongly given, and `predicted` is None if it was missed. In a
    #: regression these are the largest errors, and `label` and `predicted` are values.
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
    thresholds: Sequence[float] | None = None,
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
    if are_numbers(labels) and len(classes) != 1:  # Class indices that were read as floats.
        labels = np.nan_to_num(labels, nan=-1).astype(np.int64)
    task = Task(labels, classes, top_k, parents, excluded, thresholds)
    return score_batches(lambda: [(np.arange(len(labels)), logits)], task)


@dataclass(frozen=True)
class Task:
    """What outputs are scored against. The fields are `score`'s arguments."""

    labels: np.ndarray
    classes: Sequence[str]
    top_k: Sequence[int] = (1, 5)
    parents: Mapping[str, str] | None = None
    excluded: np.ndarray | None = None
    thresholds: Sequence[float] | None = None


def score_batches(batches: Batches, task: Task, gather: Gather = lambda own: [own]) -> Scores:
    """`score`, with a few numbers kept for each sample and none of the logits.

    A classifier's `batches` are gone through twice. Each rank gives its own; all get the result.
    """
    if are_numbers(task.labels):
        parts = [{"row": rows, "value": x[:, 0]} for rows, x in _blocks(batches, task)]
        facts = _joined(parts, gather)
        rows = facts["row"]
        summary, mistakes, points = regression_scores(facts["value"], task.labels[rows], rows)
        return Scores(summary, [], [], mistakes, points)
    return (_one_label if task.labels.ndim == 1 else _several_labels)(batches, task, gather)


def linear_batches(
    features: np.ndarray, weight: np.ndarray, bias: np.ndarray, indices: np.ndarray | None = None
) -> Batches:
    """A linear head's outputs. `indices` are the samples that the features belong to."""
    rows = np.arange(len(features)) if indices is None else indices
    parts = list(_slices(len(rows), len(bias)))
    return lambda: ((rows[part], features[part] @ weight.T + bias) for part in parts)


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
    return mean, float(
        stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / math.sqrt(len(sample))
    )


def _one_label(batches: Batches, task: Task, gather: Gather) -> Scores:
    classes, count = task.classes, len(task.classes)
    facts = _joined([_one_label_facts(*block, task) for block in _blocks(batches, task)], gather)
    rows, broken, predicted, place = (facts[x] for x in ("row", "broken", "predicted", "place"))
    labels, n, right = task.labels[rows].astype(np.int64), len(rows), place == 0
    confidence = np.where(broken, 1.0, np.exp(facts["said"]))

    def negatives() -> Iterator[np.ndarray]:
        for part, logits in _blocks(batches, task):
            log_chances, is_broken = _log_chances(part, logits, task)
            log_chances[is_broken] = np.inf
            log_chances[np.arange(len(part)), task.labels[part]] = np.nan
            yield log_chances

    areas, _ = rank_scores(labels, facts["own"], negatives(), count, gather)
    per_class = _per_class(
        classes,
        support=np.bincount(labels, minlength=count),
        given=np.bincount(predicted[~broken], minlength=count),
        hits=np.bincount(labels[right], minlength=count),
    )
    summary: dict[str, Any] = {"n": n, "loss": _mean(-facts["own"])}
    for k in sorted({1, *(k for k in task.top_k if k < count)}):
        summary[f"acc{k}"] = _percent((place < k).sum(), n)
    summary["acc1_low"], summary["acc1_high"] = wilson(int(right.sum()), n)
    summary["balanced_acc"] = _macro(entry["recall"] for entry in per_class)
    summary["macro_f1"] = _macro(entry["f1"] for entry in per_class)
    summary["auroc"] = _macro(areas)
    summary["ece"] = _calibration_error(confidence, right)
    if (parents := task.parents) is not None:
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
        for row in _most_confident(facts["said"], ~right & ~broken)
    ]
    return Scores(summary, per_class, confusion, mistakes)


def _one_label_facts(rows: np.ndarray, logits: np.ndarray, task: Task) -> _Facts:
    """`own` and `said` are log probabilities, and `place` counts the classes above the label."""
    log_chances, broken = _log_chances(rows, logits, task)
    labels, each, count = task.labels[rows], np.arange(len(rows)), len(task.classes)
    own, mark = np.where(broken, -np.inf, log_chances[each, labels]), logits[each, labels, None]
    if task.thresholds and count == 2:
        predicted = (np.exp(log_chances[:, 1]) >= task.thresholds[0]).astype(np.int64)
        place = (predicted != labels).astype(np.int64)
    else:
        predicted = logits.argmax(1)
        earlier = np.arange(count) < labels[:, None]  # A tie goes to the first, as in argmax.
        place = np.count_nonzero((logits > mark) | ((logits == mark) & earlier), axis=1)
    place[np.isneginf(own)] = count
    said = log_chances[each, predicted]
    found = {"predicted": predicted, "place": place, "own": own, "said": said}
    return {"row": rows, "broken": broken, **found}


def _log_chances(rows: np.ndarray, logits: np.ndarray, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The log softmax in float64, and which samples are broken. It changes `logits`."""
    broken = _bar(rows, logits, task) | np.isneginf(logits).all(1)
    logits[broken] = 0
    shifted = logits - logits.max(1, keepdims=True).astype(np.float64)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted, broken


def _several_labels(batches: Batches, task: Task, gather: Gather) -> Scores:
    count, parts, positives = len(task.classes), [], []
    tallies = np.zeros((4, count), np.int64)
    with np.errstate(divide="ignore"):
        least = np.array(task.thresholds or 0.5, np.float64)
        cut = np.log(least) - np.log1p(-least)

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        for rows, logits in _blocks(batches, task):
            labels, broken = task.labels[rows], _bar(rows, logits, task)
            logits[broken] = np.where(labels[broken] == 1, -np.inf, np.inf)
            yield rows, logits, labels, broken

    for rows, logits, labels, broken in blocks():
        known, truth, each = labels >= 0, labels == 1, np.arange(len(rows))
        given = (logits >= cut if task.thresholds else logits > 0) & known
        against, wrong = np.where(truth, -logits, logits).astype(np.float64), given != truth
        worst = np.where(wrong, against, -np.inf).argmax(1)
        tallies += np.stack([x.sum(0) for x in (truth, given, given & truth, known)])
        positives.append((np.nonzero(truth)[1], logits[truth]))
        loss = np.where(known, np.logaddexp(0, against), 0).sum(1)
        parts.append({"row": rows, "broken": broken, "wrong": wrong.any(1), "loss": loss})
        parts[-1].update(worst=worst, margin=against[each, worst])

    facts, (support, said, hits, labelled) = _joined(parts, gather), np.sum(gather(tallies), axis=0)
    columns, values = map(np.concatenate, zip(*(x for share in gather(positives) for x in share)))
    negatives = (np.where(labels == 0, logits, np.nan) for _, logits, labels, _ in blocks())
    areas, precisions = rank_scores(columns, values, negatives, count, gather)
    others, total_loss, n = labelled - support, float(facts["loss"].sum()), len(facts["row"])
    both = (support > 0) & (others > 0)
    per_class = _per_class(task.classes, support, said, hits)
    summary = {
        "n": n,
        "loss": total_loss / int(labelled.sum()) if n and math.isfinite(total_loss) else None,
        "acc1": _percent((~facts["wrong"]).sum(), n),
        "map": _macro(precisions),
        "balanced_acc": _mean(
            50 * (hits[both] / support[both] + 1 - (said - hits)[both] / others[both])
        ),
        "macro_f1": _macro(entry["f1"] for entry in per_class),
        "auroc": _macro(areas),
    }
    mistakes, chances = [], probabilities(facts["margin"], multi_label=True)
    for at in _most_confident(facts["margin"], facts["wrong"] & ~facts["broken"]):
        row, column = facts["row"][at], int(facts["worst"][at])
        label, predicted = (column, None) if task.labels[row, column] == 1 else (None, column)
        mistakes.append(_mistake(row, label, predicted, float(chances[at])))
    return Scores(summary, per_class, [], mistakes)


def _bar(rows: np.ndarray, logits: np.ndarray, task: Task) -> np.ndarray:
    """Give excluded classes minus infinity. Returns which samples have another such logit."""
    barred = np.zeros((1, 1), bool) if task.excluded is None else task.excluded[rows]
    broken = ~(np.isfinite(logits) | barred).all(1)
    np.copyto(logits, -np.inf, where=barred)
    return broken


def _blocks(batches: Batches, task: Task) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The labelled samples and copies of their outputs. There is always one block, if empty."""
    count = len(task.classes)
    empty = (np.zeros(0, np.int64), np.zeros((0, count), np.float32))
    held, values = [empty], 0
    for rows, outputs in batches():
        for part in _slices(len(rows), count):
            known = are_known(task.labels[rows[part]])
            held.append((rows[part][known], outputs[part][known]))
            values += held[-1][1].size
            if 2 * values >= _BLOCK_VALUES:
                yield _stacked(held)
                held, values = [empty], 0
    yield _stacked(held)


def _stacked(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    rows, outputs = zip(*parts)
    return np.concatenate(rows), np.concatenate(outputs)


def _slices(length: int, width: int) -> Iterator[slice]:
    size = max(1, _BLOCK_VALUES // max(1, width))
    return (slice(start, start + size) for start in range(0, length, size))


def _joined(parts: list[_Facts], gather: Gather) -> _Facts:
    """Of all ranks, in the samples' order, so that no sum depends on the batches or the ranks."""
    parts = [part for share in gather(parts) for part in share]
    facts = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(facts["row"], kind="stable")
    return {name: values[order] for name, values in facts.items()}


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


def _calibration_error(confidence: np.ndarray, right: np.ndarray) -> float | None:
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(np.int64)
    return _percent(np.abs(np.bincount(bins, right - confidence, 1)).sum(), len(right))


def wilson(right: float, n: int) -> tuple[Any, Any]:
    """The 95% interval of a percentage."""
    if not n:
        return None, None
    z = statistics.NormalDist().inv_cdf(0.975)
    centre = (right + z * z / 2) / (n + z * z)
    half = z * math.sqrt(right * (n - right) / n + z * z / 4) / (n + z * z)
    return 100 * (centre - half) if right else 0.0, 100 * (centre + half) if right < n else 100.0


def _most_confident(confidence: np.ndarray, wrong: np.ndarray) -> list[int]:
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(-confidence[rows], kind="stable")[:_MOST_MISTAKES]].tolist()


def _mistake(row: Any, label: int | None, predicted: int | None, chance: float) -> dict[str, Any]:
    return {"index": int(row), "label": label, "predicted": predicted, "probability": chance}
