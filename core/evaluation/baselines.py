"""The simplest classifiers, which any model should beat."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...util.config.auto_defaults import FEW_LABELS
from ...util.config.spec import Preprocessing
from ...util.data.collate import EvaluationCollater
from ...util.data.images import Reader
from ...util.data.sources import Samples, take_labels
from .logistic import solve
from .pseudo_labels import class_shares
from .scores import score

_SIDE = 32


def baseline_scores(
    train: Samples,
    scored: Samples,
    classes: tuple[str, ...],
    fed: Preprocessing,
    seed: int,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """The "majority" class, and logistic regression on "pixels". `options` are `score`'s."""
    size = (min(_SIDE, fed.input_size[0]), min(_SIDE, fed.input_size[1]))
    small = Preprocessing(
        size,
        fed.in_chans,
        fed.mean,
        fed.std,
        fed.bands,
        fed.file_bands,
        fed.nodata,
        1.0,
        pages_as_bands=fed.pages_as_bands,
    )
    reader = Reader(small, "float32")
    known, train = _pixels(train.subset(take_labels(train, FEW_LABELS, seed)), reader)
    unseen, scored = _pixels(scored, reader)
    labels = np.asarray(train.labels)
    shares = class_shares(labels, len(classes))
    prior = np.log(shares) - (np.log1p(-shares) if labels.ndim == 2 else 0)
    # Pixels share one scale, and standardising each would magnify the empty corners.
    found = solve(known, labels, train.groups, len(classes), seed, rescale=False)
    logits = {
        "majority": np.tile(prior, (len(unseen), 1)),
        "pixels": unseen @ found.weight.T + found.bias,
    }
    truth, options["excluded"] = np.asarray(scored.labels), scored.excluded
    return {
        n: score(x.astype(np.float32), truth, classes, **options).summary for n, x in logits.items()
    }


def _pixels(samples: Samples, reader: Reader) -> tuple[np.ndarray, Samples]:
    """Of the readable images, in units of four standard deviations: about 0 to 1 for photos."""
    batch = EvaluationCollater(samples, reader, {})(range(len(samples)))
    read = batch["sample"].numpy() >= 0
    pixels = batch["images"].numpy()[read] / np.float32(4) / np.array(reader.spec.std, np.float32)
    return pixels.reshape(len(pixels), -1), samples.subset(read)
