"""What evaluation, heads and labelling may ask of a kind of label.

Outputs are [images, outputs]: logits, or one number. So are targets and beliefs.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ...util.config.spec import Thresholds
from .ranking import Gather
from .scoring import Batches, Scores, Task

#: The slopes that a link may have.
LINK_SCALES = np.geomspace(2, 26, 8)
#: Added to a probability, so that one wrong label cannot decide a loss.
LEAST_CHANCE = 1e-3


@dataclass(frozen=True)
class Link:
    """From a ridge regression's values to logits, or to a number."""

    scale: float = 1.0
    offset: np.ndarray | float = 0.0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.scale * values + self.offset


class LabelKind(abc.ABC):
    #: For messages: what it is, and how a user asks for it.
    description: str
    asked_by: str
    #: The setting, and the field of a spec, that says so. One class an image needs none.
    flag: str | None = None
    #: The default criterion.
    loss: str
    #: The scores that may choose a model. The first is the default.
    metrics: tuple[str, ...]
    #: Those that may choose only among a run's epochs.
    further_metrics: tuple[str, ...] = ("loss",)
    #: The titles of the constant answer, and of a linear model of the pixels.
    baselines = ("majority class", "ridge regression on pixels")
    #: Whether its outputs are logits.
    has_probabilities = True
    #: Whether an image has exactly one class. A head then takes them to be equally common.
    is_exclusive = False

    @property
    def flags(self) -> dict[str, Any]:
        """This kind as a spec, the settings and a data reader take it."""
        return {name: name == self.flag for name in ("regression", "multi_label")}

    @staticmethod
    @abc.abstractmethod
    def matches(labels: np.ndarray) -> bool:
        """Whether a data set's label array is of this kind."""

    @abc.abstractmethod
    def scores(self, batches: Batches, task: Task, gather: Gather) -> Scores: ...

    @abc.abstractmethod
    def beside_constant(self, scores: Scores, metric: str | None) -> dict[str, Any]:
        """`beats_majority`: whether they beat the best answer that ignores the image.

        It is None unless `labels_vary`.
        """

    @abc.abstractmethod
    def targets(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        """The beliefs of a model that is always right."""

    @abc.abstractmethod
    def beliefs(self, outputs: np.ndarray) -> np.ndarray:
        """Probabilities, or the number itself."""

    @abc.abstractmethod
    def answers(self, outputs: np.ndarray, thresholds: Thresholds = None) -> np.ndarray:
        """Labels as a data set holds them: the likeliest, or those that the thresholds give."""

    @abc.abstractmethod
    def losses(self, outputs: np.ndarray, labels: np.ndarray, noise: float = 0.0) -> np.ndarray:
        """Each image's log loss or squared error. `noise` is the chance that a label is wrong."""

    @abc.abstractmethod
    def constant_outputs(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        """[outputs]: the best answer that ignores the image."""

    @abc.abstractmethod
    def suspicion(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """How wrong each label looks to a model that has not learnt it."""

    def agree(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """bool [images]."""
        return (answers == labels).reshape(len(labels), -1).all(1)

    def dissenters(self, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For each group, how many of its images have another label than most of it."""
        pairs, counts = np.unique(np.c_[groups, labels], axis=0, return_counts=True)
        most = np.zeros(groups.max() + 1, int)
        np.maximum.at(most, pairs[:, 0], counts)
        return np.bincount(groups) - most

    def strata(self, labels: np.ndarray, folds: int) -> np.ndarray:
        """Whole numbers, whose shares each fold should keep."""
        return np.zeros(len(labels), int)

    def can_be_judged(self, labels: np.ndarray, groups: np.ndarray) -> bool:
        """Whether cross-validation over these groups has anything to score."""
        return len(np.unique(groups)) > 1

    # The rest serves the ridge heads of `core/features/heads.py`.

    def balancing(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each image's weight in the regression."""
        return weights

    @abc.abstractmethod
    def link(
        self, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[float, Link]:
        """The link that suits these left-out values, after its negative log likelihood."""

    @abc.abstractmethod
    def sharpened(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Soft targets, and what each is worth beside a label."""

    def with_pool(self, penalty: float, link: Link) -> tuple[float, Link]:
        """The penalty and the link of the second solution, from those of the first."""
        return penalty / 2, link


class ClassKind(LabelKind):
    """Labels that name classes. Only these have pseudo-labels, and answers that can be unsure."""

    # The decision is torch, so that an ONNX file is traced from this very code.

    @abc.abstractmethod
    def chances(self, logits: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def decide(self, chances: Tensor, thresholds: Thresholds) -> Tensor:
        """int64 labels. A class with a threshold is given where it reaches that, and only there."""

    @abc.abstractmethod
    def marks(self, answers: Tensor, classes: int) -> Tensor:
        """bool [images, classes]: the classes of each answer."""

    @abc.abstractmethod
    def chance_of(self, answers: Tensor, chances: Tensor) -> Tensor:
        """The probability that each image's whole answer is right."""

    @abc.abstractmethod
    def leads(self, logits: Tensor) -> Tensor:
        """Each class's logit less its best rival's."""

    @abc.abstractmethod
    def threshold_shifts(self, thresholds: Sequence[float | None]) -> np.ndarray | None:
        """What to add to the logits, so that the usual decision is the one at these thresholds."""

    @abc.abstractmethod
    def names(self, label: np.ndarray, classes: Sequence[str]) -> tuple[str, ...]:
        """The classes of one image's label."""

    def at_thresholds(self, chances: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """`decide` on arrays."""
        return self.decide(torch.tensor(chances), thresholds).numpy()

    def confidence(self, chances: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """`chance_of` on arrays."""
        return self.chance_of(torch.tensor(answers).long(), torch.tensor(chances)).numpy()

    @abc.abstractmethod
    def counts(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        """The images of each class."""

    @abc.abstractmethod
    def by_own_standard(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Calibrated logits, less what the labels' classes lose by being rare."""

    @abc.abstractmethod
    def margins(self, chances: np.ndarray, rarity: np.ndarray) -> np.ndarray:
        """One minus the margin between the likeliest answers, times their classes' `rarity`."""

    @abc.abstractmethod
    def recall_over_chance(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """The mean recall, on a scale from 0 for guessing to 1."""

    @abc.abstractmethod
    def choices(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities that add up to 1 along the last axis, whose argmax is the label."""

    def pseudo_labels(self, logits: np.ndarray, threshold: float | None) -> np.ndarray:
        """The model's labels, with -1 where it is not sure.

        Nothing is assumed of the classes' shares in the pool, which seldom are those of the labels.
        """
        chances = self.choices(logits)
        least = threshold or (2 + 1 / chances.shape[-1]) / 3
        return np.where(chances.max(-1) >= least, chances.argmax(-1), -1)


def log_odds_against(chances: Sequence[float | None]) -> np.ndarray:
    clipped = np.clip(np.array(chances, np.float64), 1e-12, 1 - 1e-12)
    return np.log1p(-clipped) - np.log(clipped)
