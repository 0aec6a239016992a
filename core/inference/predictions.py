"""What a trained model says about images. Each array has a row for each image that it could use."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Result:
    #: An image that is no file is named by its place, as "images[3]".
    paths: list[str]
    #: Each row's place among the images that were given.
    indices: np.ndarray
    #: The images that were left out, each with its name and the reason.
    unreadable: list[str]

    def __len__(self) -> int:
        return len(self.paths)


@dataclass(frozen=True, eq=False)
class Predictions(Result):
    classes: tuple[str, ...]
    #: float32 [N, classes]: a softmax, or for multi-label weights a sigmoid for each class.
    probabilities: np.ndarray

    @property
    def labels(self) -> list[str]:
        """Each image's likeliest class."""
        return [self.classes[index] for index in self.probabilities.argmax(1)]

    def top(self, k: int = 5) -> list[list[tuple[str, float]]]:
        """Each image's `k` likeliest classes, with their probabilities."""
        ranked = np.argsort(-self.probabilities, axis=1, kind="stable")[:, : max(0, k)]
        return [
            [(self.classes[index], float(row[index])) for index in best]
            for row, best in zip(self.probabilities, ranked)
        ]

    def above(self, threshold: float = 0.5) -> list[list[str]]:
        """Each image's classes of at least this probability: the labels of multi-label weights."""
        chosen = self.probabilities >= threshold
        return [[self.classes[index] for index in np.flatnonzero(row)] for row in chosen]


@dataclass(frozen=True, eq=False)
class Embeddings(Result):
    #: float32 [N, width]
    features: np.ndarray


@dataclass(frozen=True, eq=False)
class Reconstructions(Result):
    #: float32 [N, H, W, C], with integers scaled to 0 to 1.
    original: np.ndarray
    #: The same, with the model's patches in place of the masked ones. Not clipped.
    rebuilt: np.ndarray
    #: bool [N, H, W]: what the model did not see.
    masked: np.ndarray
    #: The three views of each image, with a caption.
    picture: Image
