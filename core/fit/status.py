"""The limits of a fit's model, and what the report says of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..evaluation import calibration
from ..evaluation.abstention import least_probability
from ..evaluation.held_out import Judge, Verdict
from ..features.novelty import familiar_region
from ..label_kinds.kind import ClassKind
from ..label_kinds.scoring import wilson
from ..weights.limits import NEVER, Limits


def limits_of(
    verdict: Verdict, judge: Judge, seen: tuple[np.ndarray, np.ndarray], target: float
) -> tuple[Limits, dict[str, Any] | None]:
    """`seen` are a model's `descriptors`, and `target` is in percent. A number is never unsure."""
    region = familiar_region(*seen)
    labels, kind = judge.labels[verdict.rows], judge.kind
    if not isinstance(kind, ClassKind):
        return Limits(0.0, *region), None
    decided, thresholds = verdict.decided, verdict.calibration.thresholds
    shift = calibration.decided(np.zeros(decided.shape[1]), thresholds, kind.multi_label)
    answers = kind.answers(decided)
    sure = kind.confidence(kind.beliefs(decided - shift), answers)
    is_right = kind.agree(answers, labels)
    least = least_probability(sure, is_right, target / 100)
    taken = is_right[sure >= (NEVER if least is None else least)]
    # With no mistake at all, it takes this many answers to show the target (the rule of three).
    needed = math.ceil(3 / (1 - target / 100) - 1e-6)
    return Limits(NEVER if least is None else least, *region), {
        "target": target,
        "least_probability": least,
        "share": 100 * len(taken) / len(labels),
        "accuracy": 100 * float(taken.mean()) if len(taken) else None,
        "interval": wilson(int(taken.sum()), len(taken)) if len(taken) else None,
        "images": len(labels),
        "needed": needed,
        "too_few": (len(taken) or len(labels)) < needed,
    }
