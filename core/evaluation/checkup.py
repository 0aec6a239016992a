"""Whether a model still works: its answers for new labelled images, beside its fit's claims."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec, Thresholds
from ...util.data.samples import Samples
from ..label_kinds import kind_for, kind_of
from ..label_kinds.kind import ClassKind
from ..weights import Weights
from ..weights.decision import decided
from ..weights.limits import STATUSES
from .calibration import Calibration
from .claims import class_rates, rate
from .held_out import Judge
from .intervals import grouped_interval
from .runner import Runner
from .scorer import Scored, Scorer

#: Beyond this many logits, a model with no limits is scored as they stream by, and no further.
MOST_CHECKED = 1 << 24


def check_up(
    runner: Runner, weights: Weights, samples: Samples, classes: tuple[str, ...], s: Settings
) -> tuple[Scored, dict[str, Any]]:
    """The scores, and more for summary.json. `classes` are the model's, and then those it lacks.

    With limits, the runner gives each image's descriptor after its logits.
    """
    spec, known = weights.spec, len(weights.spec.classes)
    rows = runner.collect(samples, weights.tensors)
    logits, descriptors = np.split(rows.outputs, [known], axis=1)
    logits = spec.in_label_units(logits)
    found = decided(spec, weights.limits, *map(torch.from_numpy, (logits, descriptors)))

    samples, lacking = _barring(samples, known, len(classes)), len(classes) - known
    outputs = np.pad(logits, ((0, 0), (0, lacking)))
    scorer = Scorer(runner, classes, s, _thresholds(spec, lacking))
    scored = scorer.of_logits(samples, dataclasses.replace(rows, outputs=outputs))
    read = samples.subset(rows.indices)
    labels = np.asarray(read.labels)
    groups = np.arange(len(read)) if read.groups is None else np.asarray(read.groups)
    status = found["status"].numpy() if "status" in found else None

    more: dict[str, Any] = {}
    if status is not None:
        more["status_counts"] = {name: int((status == n).sum()) for n, name in enumerate(STATUSES)}
    if isinstance(kind := kind_of(labels), ClassKind):
        said = found["label"].numpy()
        said = said if kind.is_exclusive else np.pad(said, ((0, 0), (0, lacking)))
        more.update(_of_classes(labels, said, status, groups, classes, known))
        if read.groups is not None and kind.is_exclusive and read.excluded is None:
            ends = grouped_interval(said == labels, groups)
            scored.summary.update(zip(("acc1_low", "acc1_high"), ends))
    elif "value_low" in found:
        low, high = (found[f"value_{end}"].numpy()[:, 0] for end in ("low", "high"))
        more.update(rate("in_range", (low <= labels) & (labels <= high), groups))
    claimed = weights.limits and weights.limits.claims
    if claimed and spec.classifier.normal_only:
        more["false_alarms"] = claimed["false_alarms"]
    elif claimed:
        counts = (kind.targets(labels, len(classes)) == 1).sum(0)
        judge = Judge(labels, classes, groups, counts, claimed["metric"], read.excluded)
        verdict = judge.verdict(outputs, given=Calibration(thresholds=scorer.thresholds))
        more["now"] = verdict and {"score": verdict.score, "interval": verdict.interval}
        if verdict and judge.metric == "acc1" and "acc1_low" in scored.summary:
            more["now"]["interval"] = [scored.summary[f"acc1_{end}"] for end in ("low", "high")]
        more["claimed"] = {name: x for name, x in claimed.items() if name != "pile"}
    return scored, more


def _of_classes(
    labels: np.ndarray,
    said: np.ndarray,
    status: np.ndarray | None,
    groups: np.ndarray,
    classes: tuple[str, ...],
    known: int,
) -> dict[str, Any]:
    kind, is_ok = kind_of(labels), None if status is None else status == STATUSES.index("ok")
    truth, marks = (kind.targets(x, len(classes)) == 1 for x in (labels, said))
    rates = class_rates(truth, marks, is_ok, groups)
    found: dict[str, Any] = {
        "classes": [{"name": name, **each} for name, each in zip(classes, rates)],
        "unknown_classes": {
            name: x["images"] for name, x in zip(classes[known:], rates[known:]) if x["images"]
        },
    }
    if status is not None and is_ok is not None:
        is_right, is_unknown = kind.agree(said, labels)[is_ok], truth[:, known:].any(1)
        found["ok_accuracy"] = 100 * float(is_right.mean()) if is_ok.any() else None
        found["ok_accuracy_interval"] = (
            grouped_interval(is_right, groups[is_ok]) if is_ok.any() else None
        )
        found["unknown_status_counts"] = {
            name: int((status[is_unknown] == n).sum()) for n, name in enumerate(STATUSES)
        }
    return found


def _barring(samples: Samples, known: int, classes: int) -> Samples:
    """With the classes that the model lacks excluded, so that it can never be right on those."""
    if classes == known:
        return samples
    samples = samples.subset(np.arange(len(samples)))
    is_lacking = np.tile(np.arange(classes) >= known, (len(samples), 1))
    samples.excluded = is_lacking if samples.excluded is None else samples.excluded | is_lacking
    return samples


def _thresholds(spec: ModelSpec, lacking: int) -> Thresholds:
    own = spec.classifier.thresholds
    if not (own and lacking):
        return own
    if kind_for(spec).is_exclusive:
        return (*[None] * (len(spec.classes) - len(own)), *own, *[None] * lacking)
    return (*own, *[0.5] * lacking)
