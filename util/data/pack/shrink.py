"""Shrinking pixels for a pack, at their own depth, without smearing no-data into its neighbours."""

from __future__ import annotations

import numpy as np
from PIL import Image


def shrunk_shape(height: int, width: int, size: int | None) -> tuple[int, int]:
    """The shape whose shorter side is `size`, unless that would enlarge."""
    shorter = min(height, width)
    if size is None or shorter <= size:
        return height, width
    return round(height * size / shorter), round(width * size / shorter)


def shrink(pixels: np.ndarray, size: int | None, nodata: float | None) -> np.ndarray:
    """[H, W, bands] pixels with a shorter side of at most `size`, in the same type."""
    height, width = shrunk_shape(pixels.shape[0], pixels.shape[1], size)
    if (height, width) == pixels.shape[:2]:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3 and nodata is None:
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
    bands = [_shrink_band(pixels[..., b], height, width, nodata) for b in range(pixels.shape[2])]
    return np.stack(bands, axis=-1)


def _shrink_band(band: np.ndarray, height: int, width: int, nodata: float | None) -> np.ndarray:
    def resize(plane: np.ndarray, method: Image.Resampling) -> np.ndarray:
        image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
        return np.asarray(image.resize((width, height), method), np.float64)

    empty = ~np.isfinite(band)
    marker = np.nan
    if nodata is not None:
        with np.errstate(over="ignore"):
            marked = band == (band.dtype.type(nodata) if band.dtype.kind == "f" else nodata)
        if marked.any():
            empty, marker = empty | marked, nodata
    if empty.any():
        # An average of the valid pixels alone. Bicubic's negative weights could sum to zero.
        cover = resize(~empty, Image.Resampling.BILINEAR)
        total = resize(np.where(empty, 0, band), Image.Resampling.BILINEAR)
        result = np.where(cover >= 0.5, total / np.maximum(cover, 0.5), marker)
    else:
        # Overshoot could leave the type's range, or land on the no-data value.
        result = resize(band, Image.Resampling.BICUBIC).clip(float(band.min()), float(band.max()))
    if band.dtype.kind != "f":
        result = result.round().clip(float(band.min()), float(band.max()))
    return result.astype(band.dtype)
