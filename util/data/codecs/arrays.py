"""Arrays: `.npy` files, and pixels that are already decoded."""

from __future__ import annotations

import math
from typing import IO, Sequence

import numpy as np

from .picture import BadImage, Encoded, Header, Picture, as_file, mode_of, pixel_dtype


def open_array(pixels: np.ndarray) -> Picture:
    """`pixels` is [H, W, bands] or [H, W]."""
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    if pixels.ndim != 3:
        raise BadImage(f"an array of shape {pixels.shape} is not one image")
    height, width, bands = pixels.shape
    header = Header(height, width, bands, pixel_dtype(pixels.dtype), "ARRAY", mode_of(bands))
    return Picture(header, lambda shrink, rows: pixels)


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the dtype. `file` is left at the values."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def open_npy(data: Encoded) -> Picture:
    file = as_file(data)
    shape, fortran, dtype = read_npy_header(file)
    shown = pixel_dtype(dtype)  # Refuses objects, so nothing is unpickled.
    sides, axes = image_layout(shape)
    height, width, bands = (sides[axis] for axis in axes)
    start, count = file.tell(), math.prod(shape)

    def load(shrink: int, rows: int) -> np.ndarray:
        if start + count * dtype.itemsize > len(data):
            raise BadImage("the .npy file is cut short")
        values = np.frombuffer(data, dtype, count, start)
        return values.reshape(sides, order="F" if fortran else "C").transpose(axes)

    return Picture(Header(height, width, bands, shown, "NPY", mode_of(bands)), load)


def image_layout(shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, int, int]]:
    """An unlabelled shape as three sides, and the order of axes that makes them [H, W, bands]."""
    sides = tuple(shape)
    while len(sides) > 3 and sides[0] == 1:
        sides = sides[1:]
    if len(sides) == 2:
        return (*sides, 1), (0, 1, 2)
    if len(sides) != 3:
        raise BadImage(f"an array of shape {tuple(shape)} is not one image")
    first, middle, last = sides
    # A hyperspectral tile has more bands than rows, but it is nearly always square.
    if min(first, last) > 4 and (first == middle) != (middle == last):
        bands_first = middle == last
    else:
        bands_first = first < last
    return sides, (1, 2, 0) if bands_first else (0, 1, 2)
