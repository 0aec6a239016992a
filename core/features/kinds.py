"""What a head does differently for each kind of label: one class, several labels, or a number."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...util.data.fields import are_numbers
from ..evaluation.pseudo_labels import class_shares
from ..evaluation.scores import probabilities

_SCALES = np.geomspace(2, 26, 8)
#: Added to a probability, so that one wrong label cannot decide a loss.
_DOUBT = 1e-3


@dataclass(frozen=True)
class Link:
    """From a ridge regression's values to logits, or to a number."""

    scale: float = 1.0
    offset: np.ndarray | float = 0.0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.scale * values + self.offset


class Kind:
    """A number. Targets and beliefs are [images, outputs]."""

    #: Whether the outputs take all classes to be equally common.
    is_balanced = False

    def __init__(self, outputs: int) -> None:
        self.outputs = outputs

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None]

    def balancing(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights

    def link(
        self, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[float, Link]:
        """The link that suits these left-out values, after its negative log likelihood."""
        return float(np.log(np.square(values[:, 0] - labels).mean() + 1e-300)) / 2, Link()

    def beliefs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def sharpened(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Soft targets, and what each is worth beside a label."""
        return beliefs, np.full(len(beliefs), 1 / 3)

    def with_pool(self, penalty: float, link: Link) -> tuple[float, Link]:
        """The penalty and the link of the second solution, from those of the first."""
        return penalty / 2, link


class OneClass(Kind):
    is_balanced = True

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(self.outputs)).astype(np.float32)

    def balancing(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each class weighs the same in the fit. No image's class is changed to that end."""
        mass = weights @ targets
        return weights * (targets @ (mass[mass > 0].mean() / np.maximum(mass, 1e-9)))

    def link(
        self, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[float, Link]:
        """With far more features than images, weights do not stop ridge from favouring the common
        classes. So the values are first centred on the mean of the classes' means.
        """
        centre = np.average(values, 0, weights)
        links = [Link(scale, -scale * centre) for scale in _SCALES]
        own = (probabilities(link(values))[np.arange(len(labels)), labels] for link in links)
        losses = [np.average(-np.log(chance + _DOUBT), weights=weights) for chance in own]
        return min(losses), links[np.argmin(losses)]

    def beliefs(self, outputs: np.ndarray) -> np.ndarray:
        return probabilities(outputs)

    def sharpened(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squares = np.square(beliefs)
        squares /= squares.sum(1, keepdims=True)
        return squares, np.square(squares.max(1))

    def with_pool(self, penalty: float, link: Link) -> tuple[float, Link]:
        """Sharp targets for many images need the same small penalty, however hard the task."""
        return 0.2, Link(8.0)


class SeveralLabels(Kind):
    def targets(self, labels: np.ndarray) -> np.ndarray:
        """An unknown label is taken to be as likely as that label is."""
        return np.where(labels < 0, class_shares(labels, self.outputs), labels).astype(np.float32)

    def link(
        self, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[float, Link]:
        """As in Fisher's discriminant, the odds are the label's own half-way between the means."""
        shares, known = class_shares(labels, self.outputs), labels >= 0
        yes, no = (((labels == x) * values).sum(0) + shares for x in (1, 0))
        middle = (yes / ((labels == 1).sum(0) + 1) + no / ((labels == 0).sum(0) + 1)) / 2
        links = [Link(x, np.log(shares / (1 - shares)) - x * middle) for x in _SCALES]
        wrong = (np.abs(self.beliefs(link(values)) - labels)[known] for link in links)
        losses = [float(-np.log(1 + _DOUBT - chance).mean()) for chance in wrong]
        return min(losses), links[np.argmin(losses)]

    def beliefs(self, outputs: np.ndarray) -> np.ndarray:
        return probabilities(outputs, multi_label=True)

    def sharpened(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        soft = np.square(beliefs) / (np.square(beliefs) + np.square(1 - beliefs))
        return soft, np.square(np.maximum(soft, 1 - soft).mean(1)) / 2


def kind_of(labels: np.ndarray, outputs: int) -> Kind:
    return (Kind if are_numbers(labels) else OneClass if labels.ndim == 1 else SeveralLabels)(
        outputs
    )
