"""What a trained model says about images. Each array has an item for each image that was used."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, Sequence, TypeVar

import numpy as np
from PIL.Image import Image

from ...util.config.spec import Thresholds
from ...util.report.pictures import heatmap_picture
from ..label_kinds.kind import ClassKind
from ..label_kinds.one_class import OneClass

R = TypeVar("R", bound="Result")
ANOMALY_COLUMNS = ("anomaly_score", "anomaly_x", "anomaly_y")


@dataclass(frozen=True, eq=False)
class Result:
    #: An image that is no file is named by its place, as "images[3]".
    paths: list[str]
    #: Each image's place among the images that were given.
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

    #: The least probability at which a class is given: the second's alone of two classes, and else
    #: each class's.
    thresholds: Thresholds = None
    kind: ClassKind = dataclasses.field(default_factory=OneClass)
    #: With a fit's weights, "ok", "unsure" or "unfamiliar" for each image.
    status: list[str] | None = None
    #: With `labels`, "given" or "model". With `per`, each group's size; `paths` names it.
    source: list[str] | None = None
    images: list[int] | None = None
    #: From `fit --normal_only`: above 1 is an anomaly. The place is in the upright image's pixels.
    anomaly_score: np.ndarray | None = None
    anomaly_x: np.ndarray | None = None
    anomaly_y: np.ndarray | None = None

    @property
    def label_indices(self) -> np.ndarray:
        """Each image's place in `classes`: the likeliest, unless a threshold gives another."""
        return self._answers() if self.kind.is_exclusive else self.probabilities.argmax(1)

    def _answers(self) -> np.ndarray:
        return self.kind.at_thresholds(self.probabilities, self.thresholds)

    @property
    def labels(self) -> list[str]:
        """The names of `label_indices`."""
        return [self.classes[index] for index in self.label_indices]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each image's label; for multi-label weights, of that very set."""
        return self.kind.confidence(self.probabilities, self._answers())

    def answer_marks(self) -> np.ndarray:
        """bool [N, classes]: the classes of each answer."""
        return self.kind.targets(self._answers(), len(self.classes)) > 0

    def given(self, threshold: float | None = None) -> np.ndarray:
        """bool [N, classes]: `above`, as a mask."""
        if threshold is not None:
            return self.probabilities >= threshold
        if self.thresholds:
            return self.answer_marks()
        return self.probabilities >= 0.5

    def top(self, k: int = 5) -> list[list[tuple[str, float]]]:
        """Each image's `k` likeliest classes, with their probabilities."""
        ranked = np.argsort(-self.probabilities, axis=1, kind="stable")[:, : max(0, k)]
        return [
            [(self.classes[index], float(row[index])) for index in best]
            for row, best in zip(self.probabilities, ranked)
        ]

    def above(self, threshold: float | None = None) -> list[list[str]]:
        """Each image's classes of at least this probability, or else of `thresholds`, or of 0.5."""
        chosen = self.given(threshold)
        return [[self.classes[index] for index in np.flatnonzero(row)] for row in chosen]


@dataclass(frozen=True, eq=False)
class Values(Result):
    """What a model of a number predicts."""

    #: float64 [N], in the labels' units.
    values: np.ndarray
    #: With a fit's weights, "ok" or "unfamiliar" for each image.
    status: list[str] | None = None
    #: With a fit's weights, the ends of a range that holds 95% of the true values.
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    #: As in `Predictions`.
    source: list[str] | None = None
    images: list[int] | None = None


@dataclass(frozen=True, eq=False)
class Heatmaps(Result):
    #: float32 [N, H, W], from 0 for the least evidence in that image to 1 for the most.
    maps: np.ndarray
    #: [N, H, W, C]: the images as the model saw them, resized and cropped.
    pixels: np.ndarray
    #: What `predict` gives for them.
    predictions: Predictions | Values

    def picture(self, row: int) -> Image:
        """One image under its map."""
        return heatmap_picture(self.pixels[row], self.maps[row])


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


def joined(parts: Sequence[R]) -> R:
    """Lists and arrays have an item for each image. All else is the same in every batch."""
    whole: dict[str, Any] = {}
    for name, value in vars(parts[0]).items():
        values = [getattr(part, name) for part in parts]
        if isinstance(value, list):
            whole[name] = list(itertools.chain.from_iterable(values))
        elif isinstance(value, np.ndarray):
            whole[name] = np.concatenate(values)
        elif isinstance(value, Result):
            whole[name] = joined(values)
    return dataclasses.replace(parts[0], **whole)
