"""Linear heads on arrays, in scikit-learn's manner. They know nothing of files, ranks or clocks."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import numpy as np
from sklearn.linear_model import Ridge

from ..label_kinds import kind_of
from ..label_kinds.kind import Link
from .propagation import smoothed

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
#: The most targets, as images times classes, that are held at once.
MOST_TARGETS = 1 << 24
#: Left-out values that are enough to choose a penalty by.
_ENOUGH_LEFT_OUT, _LEAST_ROWS, _MOST_ROWS = 1 << 17, 100, 1000
#: Of a label's evidence, the share that counts in weighing the views. Less would ignore the data,
#: and more would follow its noise.
_TRUST = 0.25


@dataclass(frozen=True)
class Linear:
    """[outputs, width] and [outputs]."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weight.T + self.bias


class RidgeHead:
    """Ridge regression. Left-out loss weighs the views, and chooses the penalty and the link.

    `widths` are those of the views that lie side by side in `x`.
    """

    def __init__(self, outputs: int, widths: Sequence[int]) -> None:
        self.outputs, self.widths = outputs, widths

    def fit(
        self, x: np.ndarray, labels: np.ndarray, groups: np.ndarray, pool: np.ndarray
    ) -> RidgeHead:
        """`x` is centred on all the images. `pool` only shows whether that will do as origin."""
        self.kind = kind = kind_of(labels)
        self.x, self.targets = x, kind.targets(labels, self.outputs)
        weights = kind.balancing(self.targets, np.ones(len(x), np.float32))

        def best(mix: np.ndarray) -> tuple[float, float, Link]:
            scaled, tried = x * self._factors(mix), []
            targets = self.targets - self._level
            for penalty, rows, values in left_out(scaled, targets, weights, groups, self.intercept):
                loss, link = kind.link(values, labels[rows], weights[rows])
                tried.append((loss, penalty, link))
            return min(tried, key=lambda each: each[0])

        def solve(intercept: bool) -> None:
            self.intercept = intercept
            _, self.penalty, self.link = best(self.mix)
            self.linear = self._solved(x.copy(), self.targets, weights, self.penalty, self.link)

        has_origin = kind.is_exclusive and len(pool) >= len(x)
        count, self.intercept = len(self.widths), not has_origin
        self.mix = np.full(count, 1 / count)
        if count > 1:
            mixes = np.vstack([np.eye(count), self.mix])
            losses = np.array([best(mix)[0] for mix in mixes])
            odds = np.exp(-_TRUST * min(len(x), _MOST_ROWS) * (losses - losses.min()))
            self.mix = odds @ mixes / odds.sum()
        solve(intercept=True)
        # The mean of a large pool is a far steadier origin than an intercept from a few labels,
        # unless it lies inside one class.
        if has_origin:
            said = np.r_[labels, self.linear(pool[:_MOST_ROWS]).argmax(1)]
            if 2 * np.bincount(said).max() < len(said):
                solve(intercept=False)
        return self

    @property
    def _level(self) -> float:
        """What the origin's targets are taken to be."""
        return 0.0 if self.intercept else 1 / self.outputs

    def soft_targets(self, pool: np.ndarray, graph: Any) -> tuple[np.ndarray, np.ndarray]:
        """The pool's soft targets and their sample weights. No class shares are assumed.

        `graph` joins the images of `fit`, and then the pool's.
        """
        beliefs = self.kind.beliefs(self.linear(pool))
        return self.kind.sharpened(smoothed(graph, self.targets, beliefs))

    def taught(self, pool: np.ndarray, soft: np.ndarray, worth: np.ndarray) -> Linear:
        """Solved again, on the labels and on the pool's soft targets."""
        targets = np.concatenate([self.targets, soft.astype(self.targets.dtype)])
        weights = self.kind.balancing(targets, np.r_[np.ones(len(self.x)), worth])
        penalty, link = self.kind.with_pool(self.penalty, self.link)
        return self._solved(np.concatenate([self.x, pool]), targets, weights, penalty, link)

    def _factors(self, mix: np.ndarray) -> np.ndarray:
        return np.sqrt(mix).repeat(self.widths).astype(np.float32)

    def _solved(
        self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float, link: Link
    ) -> Linear:
        """This overwrites `x`, which may take a gigabyte."""
        factors = self._factors(self.mix)
        x *= factors
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of float32's condition, which the penalty bounds.
            ridge = Ridge(penalty, fit_intercept=self.intercept, copy_X=False)
            ridge.fit(x, targets - self._level, weights)
        weight = ridge.coef_.reshape(targets.shape[1], -1) * factors * np.float32(link.scale)
        return Linear(weight, link(ridge.intercept_ + np.zeros(len(weight))))


def left_out(
    x: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray, intercept: bool
) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """For each penalty, some rows and what a ridge regression without their group gives for them.

    It is exact, from one decomposition. scikit-learn's RidgeCV leaves out only single images, whose
    copies would then vouch for them.
    """
    root = np.sqrt(weights.astype(np.float64))[:, None]
    centred = (root * (x - intercept * np.average(x, 0, weights))).astype(np.float32)
    is_wide = len(x) <= x.shape[1]
    gram = centred @ centred.T if is_wide else centred.T @ centred
    values, vectors = np.linalg.eigh(gram.astype(np.float64))
    real = values > 1e-6 * max(values[-1], 1e-6)
    values, vectors = values[real], vectors[:, real]
    basis = vectors if is_wide else centred @ (vectors / np.sqrt(values))
    basis = np.hstack([basis, intercept * root / np.linalg.norm(root)])  # It is not penalised.

    most = np.clip(_ENOUGH_LEFT_OUT // targets.shape[1], _LEAST_ROWS, _MOST_ROWS)
    rows = np.flatnonzero(np.isin(groups, groups[:: -(-len(x) // most)]))
    names, counts = np.unique(groups[rows], return_counts=True)
    blocks = [np.flatnonzero(groups[rows] == name) for name in names[counts > 1]]
    along, basis = basis.T @ (root * targets), basis[rows]
    for penalty in PENALTIES:
        shrunk = basis * np.append(values / (values + penalty), 1)
        residuals = root[rows] * targets[rows] - shrunk @ along
        errors = residuals / np.maximum(1 - (shrunk * basis).sum(1, keepdims=True), 1e-9)
        for block in blocks:
            rest = (1 + 1e-9) * np.eye(len(block)) - shrunk[block] @ basis[block].T
            errors[block] = np.linalg.solve(rest, residuals[block])
        yield penalty, rows, targets[rows] - errors / root[rows]


def class_means(x: np.ndarray, labels: np.ndarray, classes: int) -> Linear:
    """The nearest class mean by angle, for so many classes that their targets would not fit."""
    sums = np.zeros((classes, x.shape[1]), np.float32)
    np.add.at(sums, labels, x)
    sums *= 16 / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    return Linear(sums, np.zeros(classes, np.float32))
