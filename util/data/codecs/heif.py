"""HEIC and AVIF, which share a container. 10 and 12 bits are stretched to 16."""

from __future__ import annotations

import dataclasses
import re

import numpy as np

from ..images.pixels import stretch, unpremultiply
from .formats import pillow_reads_avif
from .picture import UINT8, UINT16, Encoded, Header, Picture, mode_of
from .pillow import open_with_pillow

_AV1_FLAGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_HIGH_DEPTH, _TWELVE_BITS = 0x40, 0x20


def open_heif(data: Encoded, format: str = "HEIF") -> Picture:
    """The primary image. libheif turns it as the container says, which overrules EXIF."""
    import pillow_heif

    file = pillow_heif.open_heif(bytes(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    (width, height), bits, alpha = file.size, file.info["bit_depth"], file.has_alpha
    bands = 3 if file.mode.startswith("RGB") else 1

    def load(shrink: int, rows: int) -> np.ndarray:
        pixels = np.atleast_3d(np.array(file))[:, :width]
        pixels = stretch(pixels, 2**bits - 1, UINT16) if bits > 8 else pixels
        return unpremultiply(pixels) if file.premultiplied_alpha else pixels

    dtype = UINT16 if bits > 8 else UINT8
    return Picture(Header(height, width, bands, dtype, format, mode_of(bands, alpha)), load)


def open_avif(data: Encoded) -> Picture:
    if not pillow_reads_avif():
        return open_heif(data, "AVIF")
    picture = open_with_pillow("Avif", data)
    found = _AV1_FLAGS.search(data)
    flags = found[1][0] if found else 0
    if not flags & _HIGH_DEPTH:
        return picture
    header = dataclasses.replace(picture.header, dtype=UINT16)

    def load(shrink: int, rows: int) -> np.ndarray:
        import imagecodecs  # Pillow would drop it to 8 bits.

        pixels = np.atleast_3d(imagecodecs.avif_decode(bytes(data), index=0))
        if pixels.shape[2] < header.bands:  # Grey, which Pillow may call colour.
            pixels = pixels[:, :, [0, 0, 0, 1][: 3 + header.alpha]]
        bits = 8 if pixels.dtype == UINT8 else 12 if flags & _TWELVE_BITS else 10
        return stretch(pixels, 2**bits - 1, UINT16)

    return Picture(header, load, picture.orientation)
