"""Linear heads on arrays, in scikit-learn's manner. They know nothing of files, ranks or clocks."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..evaluation.ridge import MOST_ROWS, Linear, Ridge
from ..label_kinds import kind_of
from ..label_kinds.kind import Link
from .propagation import smoothed

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
#: The most targets, as images times classes, that are held at once.
MOST_TARGETS = 1 << 24
#: Of a label's evidence, the share that counts in weighing the views. Less would ignore the data,
#: and more would follow its noise.
_TRUST = 0.25
#: Small, so that the last solution gives each image of the pool its left-out values.
_COPYING_PENALTY = 0.01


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
            ridge, tried = Ridge(x * self._factors(mix), weights, self.intercept), []
            targets = self.targets - self._level
            for penalty, rows, values in ridge.groups_left_out(targets, groups, PENALTIES):
                loss, link = kind.link(values, labels[rows], weights[rows])
                tried.append((loss, penalty, link))
            return min(tried, key=lambda each: each[0])

        def solve(intercept: bool) -> None:
            self.intercept = intercept
            _, self.penalty, self.link = best(self.mix)
            solved = self._ridge(x.copy(), weights).solve(self.targets - self._level, self.penalty)
            self.linear = self._linked(solved, self.link)

        has_origin = kind.is_exclusive and len(pool) >= len(x)
        count, self.intercept = len(self.widths), not has_origin
        self.mix = np.full(count, 1 / count)
        if count > 1:
            mixes = np.vstack([np.eye(count), self.mix])
            losses = np.array([best(mix)[0] for mix in mixes])
            odds = np.exp(-_TRUST * min(len(x), MOST_ROWS) * (losses - losses.min()))
            self.mix = odds @ mixes / odds.sum()
        solve(intercept=True)
        # The mean of a large pool is a far steadier origin than an intercept from a few labels,
        # unless it lies inside one class.
        if has_origin:
            said = np.r_[labels, self.linear(pool[:MOST_ROWS]).argmax(1)]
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
        """Solved again, on the labels and on the pool's soft targets.

        With more features than images, that regression learns its own guesses by heart, and is
        sure of its mistakes. So a last one copies what it gives each image of the pool when that
        image is left out. The pool is then answered as new images are.
        """
        targets = np.concatenate([self.targets, soft.astype(self.targets.dtype)])
        weights = self.kind.balancing(targets, np.r_[np.ones(len(self.x)), worth])
        penalty, link = self.kind.with_pool(self.penalty, self.link)
        # An origin that held-out images had helped to make would tie their outputs to the others'.
        x = np.concatenate([self.x, pool])
        x -= (origin := x.mean(0))
        ridge = self._ridge(x, weights)
        values, left_out = ridge.fitted_and_left_out(targets - self._level, penalty)
        left_out += (values - left_out).mean(0)  # The origin stays where it is for new images too.
        values[len(self.x) :] = left_out[len(self.x) :]
        head = self._linked(ridge.solve(values, min(penalty, _COPYING_PENALTY)), link)
        return Linear(head.weight, head.bias - head.weight @ origin)

    def _factors(self, mix: np.ndarray) -> np.ndarray:
        return np.sqrt(mix).repeat(self.widths).astype(np.float32)

    def _ridge(self, x: np.ndarray, weights: np.ndarray) -> Ridge:
        """This overwrites `x`."""
        x *= self._factors(self.mix)
        return Ridge(x, weights, self.intercept)

    def _linked(self, solved: Linear, link: Link) -> Linear:
        weight = solved.weight * self._factors(self.mix) * np.float32(link.scale)
        return Linear(weight, link(solved.bias))


def class_means(x: np.ndarray, labels: np.ndarray, classes: int) -> Linear:
    """The nearest class mean by angle, for so many classes that their targets would not fit."""
    sums = np.zeros((classes, x.shape[1]), np.float32)
    np.add.at(sums, labels, x)
    sums *= 16 / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    return Linear(sums, np.zeros(classes, np.float32))
