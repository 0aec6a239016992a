"""What is kept of each labelled image's pixels: a small copy, and a digest. Both use the store."""

from __future__ import annotations

import dataclasses
import math
import time

import numpy as np

from ...util.config.spec import Preprocessing
from ...util.data.codecs.picture import BadImage
from ...util.data.digests import UNREADABLE, Unchanged, pixel_digests
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.data.threads import for_each_image
from .store import Features, Store

_SIDE, _IMAGES_AT_A_TIME, _IMAGES_A_FILE = 32, 64, 4096
#: A network's input has about so many, and its features then need no decode of their own.
_USUAL_INPUT_PIXELS = 224 * 224
#: A training run knows more images than this by their files alone: decoding all would delay it.
MOST_DECODED = 5000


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
    store = Store(f"thumbnails {fed} {_USUAL_INPUT_PIXELS}", math.prod(fed.image_shape))
    result, count, samples = store.read(keys), len(keys), Unchanged(samples, keys)
    missing = np.flatnonzero(~result.found)
    for start in range(0, len(missing), _IMAGES_AT_A_TIME):
        rows = missing[start : start + _IMAGES_AT_A_TIME]
        if rows[0] >= least and time.monotonic() > ends:
            count = rows[0]
            break
        pixels, result.found[rows] = pixel_features(samples.subset(rows), fed)
        result.values[rows] = pixels.clip(-6e4, 6e4)
    new = missing[result.found[missing]]
    for rows in np.split(new, range(_IMAGES_A_FILE, len(new), _IMAGES_A_FILE)):
        store.write(keys[rows], result.values[rows], math.inf)
    return Features(result.values[:count], result.found[:count])


def pixel_features(samples: Samples, fed: Preprocessing) -> tuple[np.ndarray, np.ndarray]:
    """The images, at most 32 pixels a side and flattened, and a mask of those that can be read.

    The unit is four standard deviations, which makes photos span about 0 to 1. The pixels share
    that scale, and standardising each would magnify the empty corners.
    """
    size = (min(_SIDE, fed.input_size[0]), min(_SIDE, fed.input_size[1]))
    small = dataclasses.replace(fed, input_size=size, crop_pct=1.0, interpolation="bicubic")
    reader = Reader(small, "float32", least_decoded=_USUAL_INPUT_PIXELS)
    pixels = np.zeros((len(samples), *small.image_shape), np.float32)

    def read(index: int) -> bool:
        try:
            pixels[index] = reader.evaluation(samples.read(index))
        except (BadImage, OSError):
            return False
        return True

    is_read = np.array(for_each_image(samples, read), bool)
    pixels /= np.float32(4) * np.array(fed.std, np.float32)
    return pixels.reshape(len(samples), math.prod(small.image_shape)), is_read


def stored_pixel_digests(samples: Samples, keys: np.ndarray) -> np.ndarray:
    """`pixel_digests`, with each file decoded only once. `keys` are the files' digests."""
    store = Store("pixel digests", 4)  # Four float16 have room for the 64 bits.
    stored = store.read(keys)
    found, missing = stored.values.view(np.uint64)[:, 0], np.flatnonzero(~stored.found)
    found[missing] = pixel_digests(Unchanged(samples, keys).subset(missing))
    new = missing[found[missing] != UNREADABLE]
    store.write(keys[new], stored.values[new], math.inf)
    return found
