"""Cheap distortions that suit small images, grey ones, and any depth or number of bands."""

from __future__ import annotations

import math

import numpy as np

from ...config.settings import AugmentSettings
from ..images.pixels import in_pixel_units

_LEVELS = np.arange(256, dtype=np.float32) / 255


def distort(
    view: np.ndarray, s: AugmentSettings, mean: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Apply a random shift, a random gamma and gain, and cutout."""
    down, across, gamma, gain, top, left = rng.random(6).tolist()
    height, width, _ = view.shape
    if s.shift:  # The edge is repeated, which suits a plain ground and does little harm to others.
        for axis, (draw, side) in enumerate(((down, height), (across, width))):
            most = round(s.shift * side)
            view = view.take(np.arange(side) + int(draw * (2 * most + 1)) - most, axis, mode="clip")
    if s.tone:
        power, factor = math.exp(s.tone * (2 * gamma - 1)), math.exp(s.tone * (gain - 0.5))
        if view.dtype == np.uint8:
            view = (np.minimum(factor * _LEVELS**power, 1) * 255 + 0.5).astype(np.uint8).take(view)
        else:  # Deep values have no white, so the curve turns about the view's largest.
            peak = float(np.abs(view).max()) or 1.0
            view = np.sign(view) * np.abs(view / peak) ** power * (peak * factor)
    if s.cutout:
        rows, columns = round(s.cutout * height), round(s.cutout * width)
        y, x = int(top * height) - rows // 2, int(left * width) - columns // 2
        view[max(0, y) : y + rows, max(0, x) : x + columns] = in_pixel_units(mean, view.dtype)
    return view
