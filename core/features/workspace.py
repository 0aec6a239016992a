"""Labelled images and their pool as arrays: the heads that they give, and held-out outputs.

`fit`, `label`, `review` and the solved probe all work through this.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from ...util.data.batches.batch_fields import target_scale
from ..evaluation.ridge import Linear
from ..label_kinds import kind_of
from .folds import Fold
from .heads import MOST_TARGETS, RidgeHead, class_means
from .projection import PartWeights, Projection
from .propagation import neighbour_graph

#: A way to solve a head on some of the labelled rows, such as `Workspace.alone`.
Head = Callable[[np.ndarray], Linear]
#: The pool's images that others may have as neighbours. Cross-validation uses only these.
_ANCHORS = 4096
#: A fitted head holds a copy of its rows, so one of more labels than this is not kept.
_MOST_REMEMBERED = 1000


class Workspace:
    """Heads work on components: `components` leads there from features, and `on_features` back.

    `rows` are labelled images to learn from. The others are then no part of the pool either.
    """

    def __init__(
        self,
        x: np.ndarray,
        projection: Projection,
        labels: np.ndarray,
        groups: np.ndarray,
        outputs: int,
    ) -> None:
        """`x` has the labelled images' components, and then the pool's."""
        #: Heads work in float32, so numbers are standardised by this mean and deviation.
        self.kind, self.width, self.scale = kind_of(labels), outputs, (0.0, 1.0)
        if not self.kind.has_probabilities:
            self.scale = target_scale(labels) if np.ptp(labels) else (float(labels[0]), 1.0)  # type: ignore[assignment]
            labels = ((labels - self.scale[0]) / self.scale[1]).astype(np.float32)
        self.labels, self.groups, self.count = labels, groups, len(labels)
        self.x, self.pool, self.projection = x, x[self.count :], projection
        self.every_row = np.arange(self.count)
        self._fitted_heads: dict[bytes, RidgeHead] = {}

    @classmethod
    def of(
        cls,
        features: np.ndarray,
        pool: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        outputs: int,
        part_weights: PartWeights = ((1.0,),),
        rescale: bool = True,
    ) -> Workspace:
        """From the features of the labelled images and of the pool, as much of it as fits."""
        pool = pool[: max(0, MOST_TARGETS // outputs - len(labels))]
        projection = Projection(part_weights, rescale).fit(features, pool)
        return cls(projection.transform(features, pool), projection, labels, groups, outputs)

    def components(self, features: np.ndarray) -> np.ndarray:
        return self.projection.transform(features)

    def outputs(self, head: Linear, x: np.ndarray) -> np.ndarray:
        """Logits, or numbers in the labels' units."""
        return head(x).astype(np.float64) * self.scale[1] + self.scale[0]

    def on_features(self, head: Linear) -> Linear:
        """As a layer of the features, in the labels' units."""
        weight, bias = self.projection.on_features(head.weight, head.bias)
        mean, std = self.scale
        return Linear(std * weight.astype(np.float64), std * bias.astype(np.float64) + mean)

    def held_out(self, head: Head, folds: Sequence[Fold]) -> np.ndarray:
        """The labelled images' outputs, each from a head that has not learnt it.

        They are NaN for an image that no fold scores. The pool needs no folds, since no head learns
        it by heart.
        """
        outputs = np.full((self.count, self.width), np.nan)
        for learnt, scored in folds:
            outputs[scored] = self.outputs(head(learnt), self.x[scored])
        return outputs

    def alone(self, rows: np.ndarray) -> Linear:
        """The head of the labels alone."""
        if self.kind.is_exclusive and self.count * self.width > MOST_TARGETS:
            return class_means(self.x[rows], self.labels[rows], self.width)
        return self._fitted(rows).linear

    def with_pool(self, rows: np.ndarray, teacher: Workspace | None = None) -> Linear:
        """The head of the labels and the pool. `teacher` has other features of the same images."""
        pool = self.pool[: None if len(rows) == self.count else _ANCHORS]
        if not len(pool):
            return self.alone(rows)
        return self._fitted(rows).taught(pool, *(teacher or self)._soft_targets(rows, len(pool)))

    def taught(self, soft: np.ndarray) -> Linear:
        """The head of all the labels, and of another model's targets for the pool."""
        return self._fitted(self.every_row).taught(self.pool, soft, np.ones(len(soft), np.float32))

    @functools.cached_property
    def _graph(self) -> Any:
        anchors = min(len(self.x), self.count + _ANCHORS)
        return neighbour_graph(self.x, self.projection.widths, anchors)

    def _fitted(self, rows: np.ndarray) -> RidgeHead:
        """Each fold's is wanted several times: alone, with the pool, and to teach others."""
        key = rows.tobytes()
        head = self._fitted_heads.get(key)
        if head is None:
            head = RidgeHead(self.width, self.projection.widths)
            head.fit(self.x[rows], self.labels[rows], self.groups[rows], self.pool)
            if len(rows) <= _MOST_REMEMBERED:
                self._fitted_heads[key] = head
        return head

    def _soft_targets(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Soft targets and sample weights for the first `count` images of the pool."""
        nodes = np.r_[rows, self.count + np.arange(count)]
        return self._fitted(rows).soft_targets(self.pool[:count], self._graph[nodes][:, nodes])
