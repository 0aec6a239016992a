"""Weighted ridge regression, with what it gives for images that it has not learnt.

Every linear head in the project is solved here. scikit-learn's RidgeCV leaves out only single
images, whose copies would then vouch for them, and takes an SVD where a Cholesky factor will do.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

#: Left-out values that are enough to choose a penalty by.
_ENOUGH_LEFT_OUT, _LEAST_ROWS, MOST_ROWS = 1 << 17, 100, 1000
_ROWS_AT_A_TIME = 4096


@dataclass(frozen=True)
class Linear:
    """[outputs, width] and [outputs]."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weight.T + self.bias

    def as_matrix(self) -> np.ndarray:
        """With the bias as the last column, as a `Selection` stores it."""
        return np.c_[self.weight, self.bias]

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> Linear:
        return cls(matrix[:, :-1], matrix[:, -1])


class Ridge:
    """Some images and their weights, for any targets and penalty. The intercept is not penalised.

    It overwrites `x`, which may take a gigabyte.
    """

    def __init__(self, x: np.ndarray, weights: np.ndarray, intercept: bool) -> None:
        self.intercept, self.root = intercept, np.sqrt(weights.astype(np.float64))[:, None]
        self.shares = weights / weights.sum() * intercept
        self.mean = self.shares.astype(x.dtype) @ x
        x -= self.mean
        x *= self.root.astype(x.dtype)
        self.x, self.is_wide = x, len(x) <= x.shape[1]
        self.gram = (x @ x.T if self.is_wide else x.T @ x).astype(np.float64)
        self._factors: dict[float, np.ndarray] = {}

    def solve(self, targets: np.ndarray, penalty: float) -> Linear:
        level, factor = self.shares @ targets, (self._factor(penalty), True)
        centred = (self.root * (targets - level)).astype(self.x.dtype)
        if self.is_wide:
            weight = cho_solve(factor, centred, check_finite=False).T.astype(self.x.dtype) @ self.x
        else:
            weight = cho_solve(factor, self.x.T @ centred, check_finite=False).T
        return Linear(weight.astype(self.x.dtype), level - weight @ self.mean)

    def fitted_and_left_out(
        self, targets: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each image's values from the regression, and from the regression without that image."""
        fitted = self.x @ self.solve(targets, penalty).weight.T / self.root + self.shares @ targets
        kept = 1 - self._leverages(penalty) - self.shares
        return fitted, targets - (targets - fitted) / np.maximum(kept, 1e-6)[:, None]

    def groups_left_out(
        self, targets: np.ndarray, groups: np.ndarray, penalties: Sequence[float]
    ) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
        """For each penalty, some rows and their values from the regression without their group.

        It is exact, from one decomposition.
        """
        values, vectors = np.linalg.eigh(self.gram)
        real = values > 1e-6 * max(values[-1], 1e-6)
        values, vectors, root = values[real], vectors[:, real], self.root
        basis = vectors if self.is_wide else self.x @ (vectors / np.sqrt(values))
        basis = np.hstack([basis, np.sqrt(self.shares)[:, None]])

        most = np.clip(_ENOUGH_LEFT_OUT // targets.shape[1], _LEAST_ROWS, MOST_ROWS)
        rows = np.flatnonzero(np.isin(groups, groups[:: -(-len(groups) // most)]))
        names, counts = np.unique(groups[rows], return_counts=True)
        blocks = [np.flatnonzero(groups[rows] == name) for name in names[counts > 1]]
        along, basis = basis.T @ (root * targets), basis[rows]
        for penalty in penalties:
            shrunk = basis * np.append(values / (values + penalty), 1)
            residuals = root[rows] * targets[rows] - shrunk @ along
            errors = residuals / np.maximum(1 - (shrunk * basis).sum(1, keepdims=True), 1e-9)
            for block in blocks:
                rest = (1 + 1e-9) * np.eye(len(block)) - shrunk[block] @ basis[block].T
                errors[block] = np.linalg.solve(rest, residuals[block])
            yield penalty, rows, targets[rows] - errors / root[rows]

    def _factor(self, penalty: float) -> np.ndarray:
        if penalty not in self._factors:
            # The products are float32, whose rounding must not outweigh a small penalty.
            least = 1e-7 * np.trace(self.gram)
            ridged = self.gram + max(penalty, least) * np.eye(len(self.gram))
            self._factors[penalty] = cholesky(ridged, lower=True, check_finite=False)
        return self._factors[penalty]

    def _leverages(self, penalty: float) -> np.ndarray:
        """How much each image's own target moves its value, the intercept aside."""
        factor = self._factor(penalty).astype(self.x.dtype)
        identity = np.eye(len(factor), dtype=factor.dtype)
        inverse = solve_triangular(factor, identity, lower=True, check_finite=False)
        if self.is_wide:
            return 1 - penalty * np.square(inverse).sum(0)
        parts = np.split(self.x, range(_ROWS_AT_A_TIME, len(self.x), _ROWS_AT_A_TIME))
        return np.concatenate([np.square(part @ inverse.T).sum(1) for part in parts])
