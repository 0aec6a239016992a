"""How much a model doubts a label."""

from __future__ import annotations

import numpy as np

from ...util.data.fields import are_numbers
from .scores import probabilities


def suspicion(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From held-out outputs: each label's score, and the label that the model would give.

    The score is the probability that the label is wrong, or that of the worst of several. For a
    number it is the error, in units of the typical error.
    """
    if are_numbers(labels):
        errors = np.abs(outputs[:, 0] - labels)
        return errors / (np.sqrt(np.square(errors).mean()) or 1.0), outputs[:, 0]
    chances = probabilities(outputs, labels.ndim == 2)
    if labels.ndim == 2:
        return (np.abs(chances - labels) * (labels >= 0)).max(1), (chances >= 0.5).astype(np.int8)
    return 1 - chances[np.arange(len(labels)), labels], chances.argmax(1)
