"""A head on labelled features alone, cross-validated and calibrated: for probes and baselines."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..evaluation.held_out import Judge
from ..evaluation.ridge import Linear
from ..label_kinds.kind import ClassKind
from .folds import numbered_folds
from .workspace import Workspace


@dataclass(frozen=True)
class Solution:
    #: From features to logits, or to a number in the labels' units.
    head: Linear
    #: Each image's outputs from the fold that left it out; None if there are too few.
    held_out: np.ndarray | None


def solve(
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray | None,
    classes: tuple[str, ...],
    seed: int,
    rescale: bool = True,
) -> Solution:
    """Its probabilities take the classes to be as common as they are among the labels."""
    own = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    space = Workspace.of(features, features[:0], labels, own, len(classes), rescale=rescale)
    head, folds = (
        space.on_features(space.alone(space.every_row)),
        numbered_folds(labels, groups, seed),
    )
    if not folds:
        return Solution(head, None)
    held_out = space.held_out(space.alone, folds)
    if not isinstance(space.kind, ClassKind):
        return Solution(head, held_out)
    judge = Judge(labels, classes, own, space.kind.counts(labels, len(classes)), "acc1")
    is_held_out = np.isfinite(held_out).all(1)
    fitted = judge.calibration(held_out[is_held_out], labels[is_held_out], is_balanced=True)
    return Solution(Linear(head.weight / fitted.temperature, fitted(head.bias)), fitted(held_out))
