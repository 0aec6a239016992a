"""The geometric operations of timm's policies, for any depth and band count.

They follow Pillow's conventions, and take a fraction of its time. Each maps [H, W, C] to a new
array of that shape and type, with `fill` where the picture has moved away.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..images.pixels import compact, overshoot_limit
from ..images.resize import filter_weights

_PILLOW_CUBIC = -1.0  # Its affine transform uses a sharper cubic than its resize.


def _slide(
    view: np.ndarray, shifts: np.ndarray, fill: np.ndarray, interpolation: str
) -> np.ndarray:
    """Row y of the result is row y of `view`, read from `shifts[y]` pixels to the right."""
    height, width, channels = view.shape
    whole = np.floor(shifts)
    distances = np.abs(np.arange(-1, 3) - (shifts - whole)[:, None])
    weights = filter_weights(distances, interpolation, _PILLOW_CUBIC).astype(np.float32)
    # Rows are laid end to end, each between two copies of its edge pixels. A window that runs
    # into a neighbouring row does so only where the result is filled.
    padded = np.concatenate([view[:, :1]] * 2 + [view] + [view[:, -1:]] * 2, axis=1).reshape(-1)
    margin = np.zeros((width + 4) * channels, view.dtype)
    starts = (np.arange(1, height + 1) * (width + 4) + 1 + whole.clip(-width - 1, width)) * channels
    flat = np.concatenate([margin, padded, margin])
    windows = sliding_window_view(flat, (width + 3) * channels)[starts.astype(np.intp)]
    windows = windows.astype(np.float32, copy=False)
    taps = sliding_window_view(windows, width * channels, axis=1)[:, ::channels]
    result = _like(view, np.einsum("ytx,yt->yx", taps, weights)).reshape(view.shape)
    centres = np.arange(width, dtype=np.float32) + (shifts[:, None] + 0.5).astype(np.float32)
    return _fill(result, (centres < 0) | (centres >= width), fill)


def _move(
    down: bool, unit: str, view: np.ndarray, amount: float, fill: np.ndarray, interpolation: str
) -> np.ndarray:
    if down:
        across = _move(False, unit, compact(view.transpose(1, 0, 2)), amount, fill, interpolation)
        return compact(across.transpose(1, 0, 2))
    height, width, _ = view.shape
    if unit == "slope":
        shifts = (np.arange(height) + 0.5) * amount
    else:
        shifts = np.full(height, amount * width if unit == "share" else amount)
    return _slide(view, shifts, fill, interpolation)


def _rotate(view: np.ndarray, degrees: float, fill: np.ndarray, interpolation: str) -> np.ndarray:
    """Anticlockwise about the centre."""
    import torch

    height, width, _ = view.shape
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x = np.arange(width, dtype=np.float32) - (width - 1) / 2
    y = np.arange(height, dtype=np.float32)[:, None] - (height - 1) / 2
    across, down = (cos * x - sin * y) * (2 / width), (sin * x + cos * y) * (2 / height)
    planes = torch.nn.functional.grid_sample(
        torch.from_numpy(view.transpose(2, 0, 1).astype(np.float32, order="C"))[None],
        torch.from_numpy(np.stack([across, down], axis=2))[None],
        mode=interpolation,
        padding_mode="border",
        align_corners=False,
    )
    result = compact(_like(view, planes[0].numpy()).transpose(1, 2, 0))
    return _fill(result, (np.abs(across) > 1) | (np.abs(down) > 1), fill)


def _like(view: np.ndarray, values: np.ndarray) -> np.ndarray:
    limit = overshoot_limit(view)
    if limit is not None:
        values.clip(0, limit, out=values)
    if view.dtype == np.uint8:
        values += 0.5
    return values.astype(view.dtype, copy=False)


def _fill(view: np.ndarray, outside: np.ndarray, fill: np.ndarray) -> np.ndarray:
    for channel, value in enumerate(fill):
        np.copyto(view[:, :, channel], value, where=outside)
    return view


#: By timm's names: (view, amount, fill, interpolation) -> view.
WARPS: dict[str, Callable[..., np.ndarray]] = {
    "Rotate": _rotate,
    "ShearX": partial(_move, False, "slope"),
    "ShearY": partial(_move, True, "slope"),
    "TranslateX": partial(_move, False, "pixels"),
    "TranslateY": partial(_move, True, "pixels"),
    "TranslateXRel": partial(_move, False, "share"),
    "TranslateYRel": partial(_move, True, "share"),
}
