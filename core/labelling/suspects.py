"""How wrong each label looks to a head that has not learnt it. `label` and `review` share it."""

from __future__ import annotations

import numpy as np

from ..evaluation.held_out import Judge
from ..label_kinds import kind_of
from ..label_kinds.kind import ClassKind


def suspicions(
    outputs: np.ndarray, labels: np.ndarray, classes: tuple[str, ...], groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each label's suspicion, or NaN if it has no outputs; and the label that the head would give.

    A head favours the common classes, and would doubt every image of a rare one. So each class is
    held to its own standard: no class counts against a label for being commoner than that one.
    """
    kind, is_judged = kind_of(labels), np.isfinite(outputs).all(1)
    scores, outputs = np.full(len(labels), np.nan), np.nan_to_num(outputs)
    if not is_judged.any():
        return scores, kind.answers(outputs)
    if isinstance(kind, ClassKind):
        judge = Judge(labels, classes, groups, kind.counts(labels, len(classes)), "acc1")
        fitted = judge.calibration(outputs[is_judged], labels[is_judged], is_balanced=True)
        outputs = kind.by_own_standard(fitted(outputs), labels)
    scores[is_judged] = kind.suspicion(outputs[is_judged], labels[is_judged])
    return scores, kind.answers(outputs)
