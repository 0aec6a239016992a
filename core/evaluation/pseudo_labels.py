"""Choosing, from a teacher's outputs, the labels that a student may learn. Plain NumPy."""

from __future__ import annotations

import numpy as np

from .scores import probabilities

#: An image is of no known class if its squared distance to the labelled images is this many times
#: that of all but a few of them to each other.
_FAR, _FEW = 2.0, 0.95


def class_shares(labels: np.ndarray, classes: int) -> np.ndarray:
    """Among the labelled images, each class's, counting half an image more."""
    if labels.ndim == 1:
        counts = np.bincount(labels[labels >= 0], minlength=classes) + 0.5
        return counts / counts.sum()
    return ((labels > 0).sum(0) + 0.5) / ((labels >= 0).sum(0) + 1)


def is_worth_following(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Whether its mean recall on labelled images is a third of the way from chance to all."""
    if labels.ndim == 1:
        right, kinds = logits.argmax(1) == labels, labels
    else:
        right, kinds = (logits > 0) == labels, labels + 2 * np.arange(labels.shape[1])
    recalls = [right[kinds == kind].mean() for kind in np.unique(kinds)]
    chance = 1 / len(recalls) if labels.ndim == 1 else 0.5
    return bool(np.mean(recalls) >= chance + (1 - chance) / 3)


def are_familiar(features: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """By each image's distance to the nearest labelled one."""
    own, centre = labelled - labelled.mean(0), labelled.mean(0)

    def squared_distances(x: np.ndarray) -> np.ndarray:
        return np.square(x).sum(1)[:, None] + np.square(own).sum(1) - 2 * x @ own.T

    apart = squared_distances(own) + np.diag(np.full(len(own), np.inf))
    usual = np.sort(apart.min(1))[int(_FEW * (len(own) - 1))]
    return squared_distances(features - centre).min(1) <= _FAR * usual


def choose(logits: np.ndarray, threshold: float | None, several: bool) -> np.ndarray:
    """Labels as a data set holds them, with -1 where the teacher is not sure.

    Nothing is assumed of the classes' shares in the pool, which seldom are those of the labels.
    """
    p = probabilities(logits, several)
    if several:  # Each class is a choice between two.
        p = np.stack([1 - p, p], axis=-1)
    least = threshold or (2 + 1 / p.shape[-1]) / 3
    return np.where(p.max(-1) >= least, p.argmax(-1), -1)
