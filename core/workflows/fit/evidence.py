"""The images that score a fit's models, and what can be learnt from the pixels alone."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from ....util.config.spec import Preprocessing
from ....util.data.fields import are_known
from ....util.data.sources import DataSet, Samples, take_labels
from ....util.errors import UserError
from ...evaluation import neighbours
from ...evaluation.baselines import constant_outputs, pixel_features
from ...evaluation.held_out import Judge, Verdict
from ...evaluation.logistic import fitted, solve
from ...training.splits import fold_numbers

#: A smaller validation split tells less than cross-validation of the training images does.
_LEAST_OWN_VAL = 100
#: With this many scored images, more would hardly narrow an interval.
ENOUGH_SCORED = 1000
#: Labels that a linear head can be solved on: at most, and for each second of the time limit.
_MOST_LABELS, _LABELS_A_SECOND = 5000, 10
_PIXEL_COMPONENTS = 256
_CURVE_SHARES, _LEAST_CURVE_LABELS = (1 / 8, 1 / 4, 1 / 2), 8

Features = Callable[[Samples], np.ndarray]


def most_labels(limit: float) -> int:
    return int(min(_MOST_LABELS, max(500, _LABELS_A_SECOND * limit)))


def validation_flags(data: DataSet, labels: int, limit: float) -> dict[str, Any]:
    """The flags that give every stage the same validation images; none to cross-validate."""
    most = min(2 * ENOUGH_SCORED, most_labels(limit))
    if data.val and (len(data.val) >= _LEAST_OWN_VAL or labels > most_labels(limit)):
        return {"max_val": min(most, len(data.val))}
    if labels > most_labels(limit):
        return {"val_split": round(min(0.2, ENOUGH_SCORED / len(data.train)), 6)}
    return {}


@dataclass(frozen=True)
class Evidence:
    #: What the baselines and the probes learn from.
    train: Samples
    judge: Judge
    #: For each of the judge's images, its fold from 1; None if they are a validation split.
    folds: np.ndarray | None
    seed: int

    @classmethod
    def of(cls, data: DataSet, cross_validates: bool, metric: str | None, seed: int) -> Evidence:
        scored = data.train if cross_validates else data.val
        assert scored is not None
        folds = fold_numbers(scored, seed) if cross_validates else None
        if folds is not None and folds.max() < 2:
            raise UserError(
                "fit needs two labelled images of some class, in different groups, to score its "
                "models on. Label more."
            )
        return cls(data.train, Judge(scored, data.classes, metric), folds, seed)

    @property
    def parts(self) -> list[np.ndarray]:
        """The judge's images of each fold, as masks."""
        if self.folds is None:
            return [np.ones(len(self.judge.samples), bool)]
        return [self.folds == number for number in range(1, 1 + self.folds.max())]

    def basis(self, parts: int) -> str:
        """What a score from this many parts rests on."""
        if self.folds is None:
            return "the validation split"
        total = len(self.parts)
        return f"{total}-fold cross-validation" if parts == total else f"{parts} of {total} folds"

    def blank(self) -> np.ndarray:
        return np.full((len(self.judge.samples), len(self.judge.classes)), np.nan)

    def constant(self) -> np.ndarray:
        labels = np.asarray(self.train.labels)
        answer = constant_outputs(labels[are_known(labels)], len(self.judge.classes))
        return np.tile(answer, (len(self.judge.samples), 1))

    def features(self, extract: Features) -> tuple[np.ndarray, np.ndarray]:
        """Of the training images, and of the judge's."""
        known = extract(self.train)
        return known, known if self.folds is not None else extract(self.judge.samples)

    def linear(
        self,
        features: tuple[np.ndarray, np.ndarray],
        strength: float,
        rescale: bool = True,
        share: float = 1.0,
    ) -> np.ndarray:
        """The held-out outputs of a linear head that learns from this share of the labels."""
        (known, unseen), labels, outputs = features, np.asarray(self.train.labels), self.blank()
        usable = np.isfinite(known).all(1) & are_known(labels)
        for number, part in enumerate(self.parts):
            rows = np.flatnonzero(usable if self.folds is None else usable & ~part)
            if share < 1:
                count = round(share * len(rows))
                rows = rows[take_labels(self.train.subset(rows), count, self.seed + number)]
            weight, bias = fitted(known[rows], labels[rows], outputs.shape[1], strength, rescale)
            outputs[part] = unseen[part] @ weight.T + bias
        return outputs

    def curve(
        self, features: tuple[np.ndarray, np.ndarray], strength: float, whole: Verdict
    ) -> list[dict[str, Any]]:
        """A linear head's score against the number of labels; `whole` is that from all of them."""
        labels = len(self.train) * (1 if self.folds is None else 1 - 1 / len(self.parts))
        least = max(_LEAST_CURVE_LABELS, len(self.judge.classes))
        points = []
        for share in (*(x for x in _CURVE_SHARES if x * labels >= least), 1.0):
            outputs = self.linear(features, strength, share=share) if share < 1 else None
            verdict = whole if outputs is None else self.judge.verdict(outputs)
            points.append(
                {
                    "labels": round(share * labels),
                    "score": verdict.score,
                    "interval": verdict.interval,
                }
            )
        return points


class Pixels:
    """Small copies of the training images and of the judge's. An unreadable image has NaN."""

    def __init__(self, evidence: Evidence, fed: Preprocessing) -> None:
        self.evidence = evidence
        side = min(32, *fed.input_size)
        self.fed = dataclasses.replace(fed, input_size=(side, side))
        self.known, self.unseen = evidence.features(lambda x: pixels_by_image(x, self.fed))
        labels = np.asarray(evidence.train.labels)
        self.usable = np.isfinite(self.known).all(1) & are_known(labels)
        self.labels = labels[self.usable]

    def baseline(self) -> np.ndarray:
        """On the main components, which is many times faster and scores the same."""
        from sklearn.decomposition import PCA

        e, known = self.evidence, self.known[self.usable]
        pca = PCA(min(_PIXEL_COMPONENTS, *known.shape), random_state=e.seed)
        with np.errstate(invalid="ignore"):  # Images that are all alike have no variance to share.
            pca.fit(known)
        known, unseen = ((x - pca.mean_) @ pca.components_.T for x in (self.known, self.unseen))
        groups = None if e.train.groups is None else e.train.groups[self.usable]
        found = solve(known[self.usable], self.labels, groups, len(e.judge.classes), e.seed, False)
        return e.linear((known, unseen), found.strength, rescale=False)

    def leaking(self) -> list[int]:
        """The judge's images that have a near-duplicate among those that train for them."""
        pixels, parts, first = self.known, self.evidence.folds, 0
        if parts is None:
            pixels, first = np.concatenate([self.known, self.unseen]), len(self.known)
            parts = np.arange(len(pixels)) >= first
        copies = np.unique(neighbours.near_duplicates(np.nan_to_num(pixels), parts))
        return (copies[copies >= first] - first).tolist()

    def mirroring_misleads(self) -> bool:
        images = self.known[self.usable].reshape(-1, *self.fed.image_shape)
        return neighbours.mirroring_misleads(images, self.labels)


def pixels_by_image(samples: Samples, fed: Preprocessing) -> np.ndarray:
    """With a row of NaN for an image that cannot be read."""
    numbered = samples.subset(np.arange(len(samples)))
    numbered.groups = np.arange(len(samples))
    found, read = pixel_features(numbered, fed)
    pixels = np.full((len(samples), found.shape[1]), np.nan, np.float32)
    pixels[read.groups] = found
    return pixels
