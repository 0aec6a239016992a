"""The types that every format's reader returns, and helpers that the readers share."""

from __future__ import annotations

import io
import mmap
from dataclasses import dataclass
from typing import Any, Callable, Union

import numpy as np

Encoded = Union[bytes, mmap.mmap, memoryview]
#: A file's bytes, or decoded [H, W, bands] pixels.
Payload = Union[bytes, mmap.mmap, memoryview, np.ndarray]

UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)


class BadImage(Exception):
    """A file that cannot be used. The text is the reason, without the file's name."""


@dataclass(frozen=True)
class Header:
    """The shape and type of what `decode` returns, and how the file holds it."""

    height: int
    width: int
    bands: int  # Not counting alpha.
    dtype: np.dtype
    format: str  # Such as JPEG, PNG, TIFF, DICOM or NPY, or ARRAY for decoded pixels.
    mode: str  # grey, RGB, palette, CMYK or multiband, and "+alpha" where there is one.
    #: A TIFF's equal pages, of which only the first is read without `pages_as_bands`. Pages that
    #: the file itself declares to be bands count as one. Only `read_header` counts them.
    pages: int = 1
    frames: int = 1  # Of a DICOM file. Only the first is read.
    #: The value that a file of integers declares to be missing. In floats it has become NaN.
    nodata: float | None = None
    #: The brightest value that a DICOM file with no real units can hold, as a float.
    white_level: float | None = None

    def gain(self, white_level: float | None) -> float:
        """The factor that rescales this file's values to files with that `white_level`."""
        return white_level / self.white_level if white_level and self.white_level else 1.0

    @property
    def alpha(self) -> bool:
        return self.mode.endswith("+alpha")

    @property
    def nbytes(self) -> int:
        return self.height * self.width * (self.bands + self.alpha) * self.dtype.itemsize


@dataclass
class Picture:
    """A file whose header has been read. Its size and pixels are as stored, not yet upright."""

    header: Header
    #: (shrink, rows) -> [H, W, bands and alpha]. Only a JPEG heeds the arguments: it divides each
    #: side by `shrink`, and may stop after the first `rows` of its full-size rows.
    load: Callable[[int, int], np.ndarray]
    orientation: int = 1  # As in EXIF.
    #: Opens each of a TIFF's equal pages, this one included. Finding them walks the whole file.
    pages: Callable[[], list[Picture]] | None = None


def mode_of(bands: int, alpha: bool = False, stored_as: str = "") -> str:
    name = stored_as or {1: "grey", 3: "RGB"}.get(bands, "multiband")
    return f"{name}+alpha" if alpha else name


def pixel_dtype(stored: np.dtype) -> np.dtype:
    """The dtype of decoded pixels: native byte order, and uint8 for bool."""
    if stored.kind == "b":
        return UINT8
    if stored.kind not in "uif":
        raise BadImage(f"its values are of type {stored}, not real numbers")
    return stored if stored.isnative else stored.newbyteorder("=")


def as_file(data: Encoded) -> Any:
    """A file object over the bytes. BytesIO would copy the whole of a mapped file."""
    return io.BytesIO(data) if isinstance(data, bytes) else io.BufferedReader(_MappedFile(data))


class _MappedFile(io.RawIOBase):
    def __init__(self, data: Encoded) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, (0, self._position, len(self._data))[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(self._data)[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
