"""The simplest predictors, which any model should beat."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...util.config.auto_defaults import FEW_LABELS
from ...util.config.spec import Preprocessing
from ...util.data.batches.batch_fields import are_known
from ...util.data.samples import Samples
from ...util.data.splitting import take_labels
from ..evaluation.scores import linear_batches, score_batches
from ..label_kinds import kind_of
from ..label_kinds.scoring import Task
from .linear_probe import solve
from .thumbnails import pixel_features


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
    known, train = _readable(train.subset(take_labels(train, FEW_LABELS, seed)), fed)
    unseen, scored = _readable(scored, fed)
    labels = np.asarray(train.labels)
    head = solve(known, labels, train.groups, classes, seed, rescale=False).head
    constant = kind_of(labels).constant_outputs(labels, len(classes))
    outputs = {
        "majority": linear_batches(unseen[:, :0], np.zeros((len(classes), 0)), constant),
        "pixels": linear_batches(unseen, head.weight, head.bias),
    }
    task = Task(np.asarray(scored.labels), classes, excluded=scored.excluded, **options)
    return {name: score_batches(batches, task).summary for name, batches in outputs.items()}


def _readable(samples: Samples, fed: Preprocessing) -> tuple[np.ndarray, Samples]:
    pixels, is_read = pixel_features(samples, fed)
    return pixels[is_read], samples.subset(is_read)
