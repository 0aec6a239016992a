"""Image size, band count, mean and standard deviation, from a fixed sample of the files."""

from __future__ import annotations

import logging
import math
import random
from collections import Counter
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence, TypeVar

import numpy as np

from ...config.settings import MAX_PIXELS
from ...errors import UserError
from ..codecs.decoding import OpenImage
from ..codecs.picture import UINT8, BadImage, Payload
from ..samples import Samples
from .pixels import keeps_alpha, match_bands, no_data, select, to_channels, to_float, usual_nodata

log = logging.getLogger("ipumae")

_FILES = 256
_PIXELS_OF_A_FILE = 128 * 128
# Large scenes end the sample early: after this many values, though never before so many files.
_VALUES, _LEAST_FILES = 2**29, 8

T = TypeVar("T")


@dataclass(frozen=True)
class Survey:
    size: tuple[int, int]  # The median height and width.
    file_bands: int  # The commonest band count.
    channels: int  # What a model of this data should take.
    deep: bool  # Whether any file is other than 8-bit.
    white_level: float | None = None  # The commonest of the deep DICOM files'.


def survey(
    samples: Samples,
    *,
    bands: Sequence[int] | None = None,
    max_pixels: int = MAX_PIXELS,
    pages_as_bands: bool = False,
) -> Survey:
    """Summarise the headers of a sample of the files."""
    headers = list(_sample(samples, lambda it: OpenImage(it, max_pixels, pages_as_bands).header))
    counts = Counter(header.bands + (header.alpha and bands is not None) for header in headers)
    channels = file_bands = max(counts, key=lambda count: (counts[count], count))
    if bands is not None:
        channels = len(bands)
        if max(bands) >= file_bands:
            raise UserError(
                f"--bands asks for band {max(bands)}, but the files have {file_bands}. "
                f"Bands are counted from 0, so the last is {file_bands - 1}."
            )
    elif file_bands == 1 and 3 in counts:
        channels = 3
    height, width = np.median([(header.height, header.width) for header in headers], axis=0)
    deep = any(header.dtype != UINT8 for header in headers)
    whites = Counter(x.white_level for x in headers if x.white_level and x.dtype != UINT8)
    white = max(whites, key=lambda level: (whites[level], level), default=None)
    return Survey((int(height), int(width)), file_bands, channels, deep, white)


def band_statistics(
    samples: Samples,
    *,
    in_chans: int,
    bands: Sequence[int] | None = None,
    nodata: float | None = None,
    max_pixels: int = MAX_PIXELS,
    pages_as_bands: bool = False,
    white_level: float | None = None,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and deviation of each of a model's channels, on its scale and without no-data."""
    file_bands = None
    if bands is not None:
        found = survey(samples, bands=bands, max_pixels=max_pixels, pages_as_bands=pages_as_bands)
        file_bands = found.file_bands

    def measure(payload: Payload) -> tuple[int, float, np.ndarray]:
        image = OpenImage(payload, max_pixels, pages_as_bands)
        whole = image.pixels(keep_alpha=keeps_alpha(in_chans, bands))
        whole = match_bands(whole, in_chans, bands, file_bands)
        # An odd step meets every phase of a colour mosaic or of JPEG's blocks.
        step = math.ceil(math.sqrt(whole.shape[0] * whole.shape[1] / _PIXELS_OF_A_FILE)) | 1
        stored = select(whole[::step, ::step], bands)
        missing = no_data(stored, nodata, image.header.nodata)
        if missing.all():
            raise BadImage("it holds nothing but no-data values")
        values = to_float(stored) * np.float32(image.header.gain(white_level))
        values = to_channels(np.where(missing, np.float32("nan"), values), in_chans)
        return whole.size, float(stored[~missing].min()), _moments(values)

    moments, values, lowest = [], 0, math.inf
    for size, least, of_file in _sample(samples, measure):
        moments.append(of_file)
        values, lowest = values + size, min(lowest, least)
        if values > _VALUES and len(moments) >= _LEAST_FILES:
            break
    if usual_nodata(np.array([lowest])) is not None:
        log.warning(
            f"The files hold the value {lowest:g}, which usually marks missing data. "
            f"If it does here, pass --nodata={lowest:g}."
        )
    counts, means, squares = np.stack(moments, axis=1)  # Each [files, channels].
    total = np.maximum(counts.sum(axis=0), 1)
    mean = (counts * means).sum(axis=0) / total
    std = np.sqrt((squares + counts * (means - mean) ** 2).sum(axis=0) / total)
    std[std <= 1e-7 * np.abs(mean)] = 1.0  # A constant band must not be divided by zero.
    return tuple(mean.tolist()), tuple(std.tolist())


def _moments(pixels: np.ndarray) -> np.ndarray:
    """[3, channels]: the count, mean and summed squared deviation of what is not NaN."""
    values = pixels.reshape(-1, pixels.shape[2]).T.astype(np.float64, order="C")
    count = (~np.isnan(values)).sum(axis=1)
    mean = np.nansum(values, axis=1) / np.maximum(count, 1)
    return np.stack([count, mean, np.nansum((values - mean[:, None]) ** 2, axis=1)])


def _sample(samples: Samples, read: Callable[[Payload], T]) -> Iterator[T]:
    """`read` of each usable file of the sample, in an order that spreads over the whole set."""
    if not len(samples):
        raise UserError("There are no images to read. Check --data_path.")
    indices = random.Random(0).sample(range(len(samples)), min(len(samples), _FILES))
    problems = []
    for index in indices:
        try:
            yield read(samples.read(index))
        except (BadImage, OSError) as error:
            problems.append(f"{samples.name(index)}: {error}")
    if len(problems) == len(indices):
        raise UserError(
            f"None of the {len(indices)} files tried can be used. Check --data_path, or audit it "
            "with `ipumae check`. For example:\n  " + "\n  ".join(sorted(problems)[:3])
        )
