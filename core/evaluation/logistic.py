"""Logistic or ridge regression on frozen features, with a penalty chosen by cross-validation."""

from __future__ import annotations

import functools
import warnings
from dataclasses import dataclass
from typing import Any, List, Sequence, Tuple

import numpy as np

from ..label_kinds import kind_of

#: The indices to fit on, and those to predict, of each fold.
Folds = List[Tuple[np.ndarray, np.ndarray]]

FOLDS = 5
#: scikit-learn's C, on standardised features: the inverse of the penalty.
STRENGTHS = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0)
_UNTRIED_STRENGTH = 0.1
#: For ridge regression, the inverse of scikit-learn's alpha.
RIDGE_STRENGTHS = tuple(np.logspace(-6, 2, 25).tolist())
_NEVER = -20.0  # The logit of a class that the labels lack.


@dataclass(frozen=True)
class Solution:
    weight: np.ndarray
    bias: np.ndarray
    strength: float
    #: Each image's logits or value from the fold that left it out; None if there are too few.
    held_out: np.ndarray | None


def solve(
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray | None,
    classes: int,
    seed: int,
    rescale: bool = True,
) -> Solution:
    """`labels` holds class indices, rows of 0, 1 and -1 for unknown, or a regression's floats.

    The lowest held-out log loss or squared error wins. A regression's solution is in the labels'
    own units, as float64. Features are centred, and with `rescale` standardised.
    """
    features, parts = features.astype(np.float64), folds(labels, groups, seed)
    kind = kind_of(labels)
    if not kind.has_probabilities:
        return _solve_ridge(features, labels, parts, rescale)
    strength, best, least = _UNTRIED_STRENGTH, None, np.inf
    fits = [_Fit(features[known], labels[known], classes, rescale) for known, _ in parts]
    for candidate in STRENGTHS if parts else ():
        logits = np.zeros((len(labels), classes))
        for fit, (_, unseen) in zip(fits, parts):
            weight, bias = fit.at(candidate)
            logits[unseen] = features[unseen] @ weight.T + bias
        if (loss := kind.losses(logits, labels).mean()) >= least:
            break  # Past its one minimum, a weaker penalty only takes longer to fit.
        strength, best, least = candidate, logits.astype(np.float32), loss
    return Solution(*_Fit(features, labels, classes, rescale).at(strength), strength, best)


def _scaler(features: np.ndarray, rescale: bool) -> Any:
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(features)
    # A feature that hardly varies here would get a weight that new images blow up.
    scale = scaler.scale_.clip(0.05 * np.median(scaler.scale_))
    scaler.scale_ = scale if rescale else np.ones(features.shape[1])
    return scaler


def _solve_ridge(features: np.ndarray, labels: np.ndarray, parts: Folds, rescale: bool) -> Solution:
    best, held_out = len(RIDGE_STRENGTHS) // 2, None
    if parts:
        predicted = np.zeros((len(labels), len(RIDGE_STRENGTHS)))
        for known, unseen in parts:
            weights, biases = _ridges(features[known], labels[known], RIDGE_STRENGTHS, rescale)
            predicted[unseen] = features[unseen] @ weights.T + biases
        errors = (predicted - labels[:, None]) / (np.ptp(labels) or 1)
        best = int(np.square(errors).mean(0).argmin())
        held_out = predicted[:, [best]]
    strength = RIDGE_STRENGTHS[best]
    return Solution(*_ridges(features, labels, [strength], rescale), strength, held_out)


def _ridges(
    features: np.ndarray, y: np.ndarray, strengths: Sequence[float], rescale: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A weight vector and a bias for each strength, from one decomposition of the smaller side.

    scikit-learn's Ridge would need an SVD for that, which takes several times as long.
    """
    scaler = _scaler(features, rescale)
    x, centred, is_wide = scaler.transform(features), y - y.mean(), len(y) < features.shape[1]
    values, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    along = (centred if is_wide else centred @ x) @ vectors
    solved = along / (values + 1 / np.array(strengths)[:, None]) @ vectors.T
    weights = (solved @ x if is_wide else solved) / scaler.scale_
    return weights, y.mean() - weights @ scaler.mean_


class _Fit:
    """Each fit starts from the last. The standardisation is folded into the result."""

    def __init__(
        self, features: np.ndarray, labels: np.ndarray, classes: int, rescale: bool
    ) -> None:
        from sklearn.linear_model import LogisticRegression

        self.scaler = _scaler(features, rescale)
        self.features, self.labels, self.classes = features, labels, classes
        self.is_exclusive = kind_of(labels).is_exclusive
        count = 1 if self.is_exclusive else classes
        self.models = [LogisticRegression(max_iter=1000, warm_start=True) for _ in range(count)]

    def at(self, strength: float) -> tuple[np.ndarray, np.ndarray]:
        x = self.scaler.transform(self.features)
        if self.is_exclusive:
            rows = _rows(self.models[0], strength, x, self.labels, self.classes)
        else:
            pairs = [
                _rows(m, strength, x[y >= 0], y[y >= 0], 2)
                for m, y in zip(self.models, self.labels.T)
            ]
            rows = np.stack([yes - no for no, yes in pairs])
        weight = rows[:, :-1] / self.scaler.scale_
        return weight, rows[:, -1] - weight @ self.scaler.mean_


@functools.lru_cache(maxsize=None)
def _thread_pools() -> Any:
    """NumPy's and SciPy's BLAS threads spin against each other in L-BFGS: one is faster."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _rows(model: Any, strength: float, x: np.ndarray, y: np.ndarray, classes: int) -> np.ndarray:
    """Each class's softmax weights, with its bias last."""
    rows, present = np.zeros((classes, x.shape[1] + 1)), np.unique(y)
    rows[:, -1], rows[present, -1] = _NEVER, 0
    if len(present) > 1:
        with warnings.catch_warnings(), _thread_pools().limit(limits=1):
            warnings.simplefilter("ignore")  # Of many classes, or a fit that is nearly there.
            model.set_params(C=strength).fit(x, y)
        found = np.column_stack([model.coef_, model.intercept_])
        rows[present] = found if len(present) > 2 else np.concatenate([-found, found]) / 2
    return rows


def folds(labels: np.ndarray, groups: np.ndarray | None, seed: int) -> Folds:
    """Shuffled. Groups stay whole, and classes, or ranges of a number, keep their shares."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    strata = kind_of(labels).strata(labels, FOLDS)
    count = min(FOLDS, np.bincount(strata).max(), FOLDS if groups is None else len(set(groups)))
    if count < 2:
        return []
    splitter = StratifiedKFold if groups is None else StratifiedGroupKFold
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a class with fewer images than there are folds.
        parts = splitter(count, shuffle=True, random_state=seed).split(strata, strata, groups)
        return [(known, unseen) for known, unseen in parts if len(known) and len(unseen)]
