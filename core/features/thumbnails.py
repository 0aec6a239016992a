"""Small copies of images, through the store: for finding copies, and for the pixel baseline."""

from __future__ import annotations

import dataclasses
import math
import time

import numpy as np

from ...util.config.spec import Preprocessing
from ...util.data.samples import Samples
from ..evaluation.baselines import pixels_by_image
from .store import Features, Store

_SIDE, _IMAGES_AT_A_TIME, _IMAGES_A_FILE = 32, 64, 4096


def thumbnails(
    samples: Samples,
    keys: np.ndarray,
    fed: Preprocessing,
    seconds: float = math.inf,
    least: int = 0,
) -> Features:
    """Thumbnails of the first images: as many as the time allows, and at least `least`."""
    side, ends = min(_SIDE, *fed.input_size), time.monotonic() + seconds
    fed = dataclasses.replace(fed, input_size=(side, side))
    store = Store(f"thumbnails {fed}", math.prod(fed.image_shape))
    result, count = store.read(keys), len(keys)
    missing = np.flatnonzero(~result.found)
    for start in range(0, len(missing), _IMAGES_AT_A_TIME):
        rows = missing[start : start + _IMAGES_AT_A_TIME]
        if rows[0] >= least and time.monotonic() > ends:
            count = rows[0]
            break
        pixels = pixels_by_image(samples.subset(rows), fed).clip(-6e4, 6e4)
        result.values[rows], result.found[rows] = np.nan_to_num(pixels), ~np.isnan(pixels).any(1)
    new = missing[result.found[missing]]
    for rows in np.split(new, range(_IMAGES_A_FILE, len(new), _IMAGES_A_FILE)):
        store.write(keys[rows], result.values[rows], math.inf)
    return Features(result.values[:count], result.found[:count])
