"""Dealing images into folds, so that no group lies on both sides of one."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np

from ..label_kinds import kind_of

_NUMBERED = 5


class Fold(NamedTuple):
    """The rows to learn from, and those to score."""

    learnt: np.ndarray
    scored: np.ndarray


def deal_folds(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each image's fold, from 0. Groups stay whole, and each stratum is spread over the folds."""
    _, first, member, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), -sizes, strata[first]))
    folds, total, own, stratum = np.zeros(len(first), int), np.zeros(count), np.zeros(count), None
    for group in order.tolist():
        if strata[first[group]] != stratum:
            own[:], stratum = 0, strata[first[group]]
        folds[group] = fold = np.lexsort((total, own))[0]
        own[fold] += sizes[group]
        total[fold] += sizes[group]
    return folds[member]


def folds_of(
    strata: np.ndarray,
    groups: np.ndarray,
    count: int,
    seed: int = 0,
    scored: np.ndarray | None = None,
    usable: np.ndarray | None = None,
) -> list[Fold]:
    """Each of the `scored` rows is in one fold, which learns from the other groups' `usable` rows.

    Both are all the rows by default. `usable` is a mask.
    """
    scored = np.arange(len(groups)) if scored is None else scored
    usable = np.ones(len(groups), bool) if usable is None else usable
    dealt = deal_folds(strata[scored], groups[scored], count, seed)
    parts = (scored[dealt == number] for number in np.unique(dealt))
    folds = (Fold(np.flatnonzero(usable & ~np.isin(groups, groups[x])), x) for x in parts)
    return [fold for fold in folds if len(fold.learnt)]


def numbered_folds(labels: np.ndarray, groups: np.ndarray | None, seed: int) -> list[Fold]:
    """Those of `--fold` and of a solved probe: scikit-learn's, which stored runs refer to."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    strata = kind_of(labels).strata(labels, _NUMBERED)
    count = min(
        _NUMBERED, np.bincount(strata).max(), len(labels if groups is None else set(groups))
    )
    if count < 2:
        return []
    splitter = StratifiedKFold if groups is None else StratifiedGroupKFold
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a class with fewer images than there are folds.
        parts = splitter(count, shuffle=True, random_state=seed).split(strata, strata, groups)
        return [Fold(learnt, scored) for learnt, scored in parts if len(learnt) and len(scored)]
