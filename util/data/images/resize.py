"""Antialiased resizing with Pillow's filters, by the fastest route for the size, type and torch."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from .pixels import compact, overshoot_limit

if TYPE_CHECKING:
    import torch

# Up to this side, two small matrix products cost less than one call into torch.
_TINY = 48
# Values converted at a time, so that a large scene is not copied whole.
_STRIP = 2**19


def resize(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    """[H, W, C] of uint8 or float32, with any strides, as a new C-contiguous array of `size`."""
    height, width, channels = pixels.shape
    if (height, width) == size:
        return compact(pixels)
    if max(height, width, *size) <= _TINY:
        return _by_matrices(pixels, size, interpolation)
    if pixels.dtype == np.uint8 and channels <= 4 and _has_kernel():
        return _by_kernel(pixels, size, interpolation)
    return _by_rows(pixels, size, interpolation)


@functools.lru_cache(maxsize=None)
def _has_kernel() -> bool:
    """Whether torch has vector code for 8-bit pixels, which takes AVX2 and version 2.1."""
    import torch

    capability = getattr(getattr(torch.backends, "cpu", None), "get_cpu_capability", None)
    return capability is not None and capability().startswith("AVX")


def _by_kernel(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    import torch

    # The kernel is at its fastest only if every stride, the batch's too, says channels-last.
    batch = torch.from_numpy(compact(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(batch, size, mode=interpolation, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def _by_matrices(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    height, width, _ = pixels.shape
    limit = overshoot_limit(pixels)
    planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    planes = _clip(planes @ _matrix(width, size[1], interpolation).T, limit)
    planes = _clip(_matrix(height, size[0], interpolation) @ planes, limit)
    if pixels.dtype == np.uint8:
        planes = (planes + 0.5).astype(np.uint8)
    return compact(planes.transpose(1, 2, 0))


def _clip(values: np.ndarray, limit: float | None) -> np.ndarray:
    if limit is not None:  # np.clip's own overhead is several times this work.
        np.minimum(np.maximum(values, 0.0, out=values), limit, out=values)
    return values


def _by_rows(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    """Each pass is a weighted sum of rows, which `embedding_bag` does in vector code."""
    import torch

    height, width, channels = pixels.shape
    limit = overshoot_limit(pixels)

    def blend(rows: torch.Tensor, side: int, target: int) -> torch.Tensor:
        index, offsets, weights = _bags(side, target, interpolation)
        rows = rows.view(side, -1)
        sums = torch.embedding_bag(rows, index, offsets, per_sample_weights=weights)[0]
        return sums if limit is None else sums.clamp_(0, limit)

    def transposed(values: torch.Tensor, rows: int) -> torch.Tensor:
        # A channels-last shuffle is the one transposition that every torch has vector code for.
        return torch.channel_shuffle(values.view(1, 1, 1, -1).permute(0, 3, 1, 2), rows)

    def narrowed(strip: np.ndarray) -> torch.Tensor:
        if strip.strides[1] != channels * strip.itemsize:
            strip = compact(strip)
        columns = transposed(torch.from_numpy(strip.astype(np.float32, order="C")), len(strip))
        columns = blend(columns, width, size[1])
        if pixels.dtype == np.uint8:  # Pillow and torch's kernel round between the passes too.
            columns.add_(0.5).floor_()
        return transposed(columns, size[1] * channels).view(len(strip), -1)

    # Across first, as in Pillow: the order shows where overshoot is clipped between the passes.
    step = max(16, _STRIP // (width * channels))
    strips = [narrowed(pixels[top : top + step]) for top in range(0, height, step)]
    result = blend(strips[0] if len(strips) == 1 else torch.cat(strips), height, size[0])
    if pixels.dtype == np.uint8:
        return result.add_(0.5).numpy().astype(np.uint8).reshape(*size, channels)
    return result.numpy().reshape(*size, channels)


@functools.lru_cache(maxsize=1024)
def _bags(side: int, target: int, interpolation: str) -> tuple[torch.Tensor, ...]:
    """The taps as `embedding_bag` takes them: positions, where each result's begin, and weights."""
    import torch

    index, weights = _taps(side, target, interpolation)
    used = weights != 0
    counts = used.sum(axis=1)
    offsets = (counts.cumsum() - counts).astype(np.int32)
    return tuple(torch.from_numpy(part) for part in (index[used], offsets, weights[used]))


def _taps(side: int, target: int, interpolation: str) -> tuple[np.ndarray, np.ndarray]:
    """The source positions of each result and their weights, both [target, taps]."""
    stretch = max(side / target, 1.0)
    reach = stretch * (2 if interpolation == "bicubic" else 1)
    centres = (np.arange(target)[:, None] + 0.5) * (side / target) - 0.5
    first = np.floor(centres - reach).astype(np.int32) + 1
    index = first + np.arange(int(np.ceil(2 * reach)), dtype=np.int32)
    weights = filter_weights(np.abs(index - centres) / stretch, interpolation)
    weights *= (index >= 0) & (index < side)
    weights /= weights.sum(axis=1, keepdims=True)
    return index.clip(0, side - 1), weights.astype(np.float32)


@functools.lru_cache(maxsize=256)
def _matrix(side: int, target: int, interpolation: str) -> np.ndarray:
    index, weights = _taps(side, target, interpolation)
    matrix = np.zeros((target, side), np.float32)
    np.add.at(matrix, (np.arange(target)[:, None], index), weights)
    return matrix


def filter_weights(distance: np.ndarray, interpolation: str, a: float = -0.5) -> np.ndarray:
    """The triangle filter, or Keys' cubic with the parameter `a`."""
    if interpolation != "bicubic":
        return np.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, far * (distance < 2))
