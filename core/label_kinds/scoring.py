"""What the scores of every kind of label share. docs/runs.md defines each score."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Sequence, Tuple

import numpy as np

from ...util.config.spec import Thresholds
from ...util.data.batches.batch_fields import are_known
from .ranking import Gather

MOST_MISTAKES = 24
_BLOCK_VALUES = 1 << 21  # The outputs are worked on in blocks of about this size.

#: Starts a pass over the outputs, which come as (indices of samples, their outputs).
Batches = Callable[[], Iterable[Tuple[np.ndarray, np.ndarray]]]
#: Arrays by name, with a value for each sample.
Columns = Dict[str, np.ndarray]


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


@dataclass(frozen=True)
class Task:
    """What outputs are scored against."""

    labels: np.ndarray
    classes: Sequence[str]
    top_k: Sequence[int] = (1, 5)
    parents: Mapping[str, str] | None = None
    excluded: np.ndarray | None = None
    thresholds: Thresholds = None


def bar_excluded(rows: np.ndarray, logits: np.ndarray, task: Task) -> np.ndarray:
    """Give excluded classes minus infinity. Returns which samples have another such logit."""
    barred = np.zeros((1, 1), bool) if task.excluded is None else task.excluded[rows]
    broken = ~(np.isfinite(logits) | barred).all(1)
    np.copyto(logits, -np.inf, where=barred)
    return broken


def labelled_blocks(batches: Batches, task: Task) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The labelled samples and copies of their outputs. There is always one block, if empty."""
    count = len(task.classes)
    empty = (np.zeros(0, np.int64), np.zeros((0, count), np.float32))
    held, values = [empty], 0
    for rows, outputs in batches():
        for part in slices(len(rows), count):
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


def slices(length: int, width: int) -> Iterator[slice]:
    size = max(1, _BLOCK_VALUES // max(1, width))
    return (slice(start, start + size) for start in range(0, length, size))


def joined(parts: list[Columns], gather: Gather) -> Columns:
    """All ranks' columns in the samples' order, so that no sum depends on the batching."""
    parts = [part for share in gather(parts) for part in share]
    facts = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(facts["row"], kind="stable")
    return {name: values[order] for name, values in facts.items()}


def percent(part: float, whole: float) -> float | None:
    return float(100 * part / whole) if whole else None


def finite_mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) and np.isfinite(values).all() else None


def macro_mean(values: Iterable[float | None]) -> float | None:
    return finite_mean(np.array([value for value in values if value is not None]))


def class_scores(
    classes: Sequence[str], support: np.ndarray, given: np.ndarray, hits: np.ndarray
) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "support": true,
            "precision": percent(hit, said),
            "recall": percent(hit, true),
            "f1": percent(2 * hit, true + said),
        }
        for name, true, said, hit in zip(classes, support.tolist(), given.tolist(), hits.tolist())
    ]


def wilson(right: float, n: int) -> tuple[Any, Any]:
    """The 95% interval of a percentage."""
    if not n:
        return None, None
    z = statistics.NormalDist().inv_cdf(0.975)
    centre = (right + z * z / 2) / (n + z * z)
    half = z * math.sqrt(right * (n - right) / n + z * z / 4) / (n + z * z)
    return 100 * (centre - half) if right else 0.0, 100 * (centre + half) if right < n else 100.0


def most_confident(confidence: np.ndarray, wrong: np.ndarray) -> list[int]:
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(-confidence[rows], kind="stable")[:MOST_MISTAKES]].tolist()


def mistake_record(
    row: Any, label: int | None, predicted: int | None, chance: float
) -> dict[str, Any]:
    return {"index": int(row), "label": label, "predicted": predicted, "probability": chance}
