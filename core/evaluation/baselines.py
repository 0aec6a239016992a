"""The simplest predictors, which any model should beat."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from ...util.config.auto_defaults import FEW_LABELS
from ...util.config.spec import Preprocessing
from ...util.data.batches.batch_fields import are_known
from ...util.data.batches.collate import EvaluationCollater
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.data.splitting import take_labels
from ..label_kinds import kind_of
from ..label_kinds.scoring import Task
from .logistic import solve
from .scores import linear_batches, score_batches

_SIDE = 32


def baseline_scores(
    train: Samples,
    scored: Samples,
    classes: tuple[str, ...],
    fed: Preprocessing,
    seed: int,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """The "majority" class or the mean, and a linear model of the "pixels".

    `options` are `score`'s.
    """
    train = train.subset(are_known(np.asarray(train.labels)))
    known, train = pixel_features(train.subset(take_labels(train, FEW_LABELS, seed)), fed)
    unseen, scored = pixel_features(scored, fed)
    labels = np.asarray(train.labels)
    # Pixels share one scale, and standardising each would magnify the empty corners.
    found = solve(known, labels, train.groups, len(classes), seed, rescale=False)
    constant = kind_of(labels).constant_outputs(labels, len(classes))
    outputs = {
        "majority": linear_batches(unseen[:, :0], np.zeros((len(classes), 0)), constant),
        "pixels": linear_batches(unseen, found.weight, found.bias),
    }
    task = Task(np.asarray(scored.labels), classes, excluded=scored.excluded, **options)
    return {name: score_batches(batches, task).summary for name, batches in outputs.items()}


def pixel_features(samples: Samples, fed: Preprocessing) -> tuple[np.ndarray, Samples]:
    """The readable images, at most 32 pixels a side and flattened, and which those are.

    The unit is four standard deviations, which makes photos span about 0 to 1. Give them to
    `solve` with `rescale=False`.
    """
    size = (min(_SIDE, fed.input_size[0]), min(_SIDE, fed.input_size[1]))
    small = dataclasses.replace(fed, input_size=size, crop_pct=1.0, interpolation="bicubic")
    batch = EvaluationCollater(samples, Reader(small, "float32"), {})(range(len(samples)))
    read = batch["sample"].numpy() >= 0
    pixels = batch["images"].numpy()[read] / np.float32(4) / np.array(fed.std, np.float32)
    return pixels.reshape(len(pixels), math.prod(small.image_shape)), samples.subset(read)


def pixels_by_image(samples: Samples, fed: Preprocessing) -> np.ndarray:
    """`pixel_features`, with a row of NaN for an image that cannot be read."""
    numbered = samples.subset(np.arange(len(samples)))
    numbered.groups = np.arange(len(samples))
    found, read = pixel_features(numbered, fed)
    pixels = np.full((len(samples), found.shape[1]), np.nan, np.float32)
    pixels[read.groups] = found
    return pixels
