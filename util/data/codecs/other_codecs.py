"""JPEG 2000, JPEG XL, JPEG XR, Radiance HDR and QOI through imagecodecs, at full depth."""

from __future__ import annotations

import re
import struct
from functools import partial
from typing import Callable

import numpy as np

from ..images.pixels import stretch
from .picture import UINT8, BadImage, Encoded, Header, Picture, mode_of
from .pillow import open_with_pillow
from .size_limit import most_image_bytes

_CODESTREAM = re.compile(rb"(?:\A|jp2c(?:.{8})??)\xff\x4f\xff\x51", re.DOTALL)
_PALETTE_OR_CMYK = re.compile(rb"pclr|colr\x01..\0\0\0\x0c", re.DOTALL)
_MAP = re.compile(rb"uuid\xb1\x4b\xf8\xbd|gml\.data")  # GeoJP2 and GMLJP2.
_XR_EXTENT = re.compile(rb"\xc0\xbc.{6}(....)\xc1\xbc.{6}(....)", re.DOTALL)  # Offset and length.


def open_jpeg_2000(data: Encoded) -> Picture:
    import imagecodecs

    found = _CODESTREAM.search(data)
    if found is None:
        raise BadImage("the JPEG 2000 ends inside its header")
    boxes = bytes(data[: found.start()])
    right, bottom, left, top, samples, depth = struct.unpack_from(">4x4I16xHB", data, found.end())
    if _PALETTE_OR_CMYK.search(boxes):
        return open_with_pillow("Jpeg2K", data)
    bits, signed = depth % 128 + 1, depth >= 128
    dtype = np.dtype(f"{'i' if signed else 'u'}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
    # As in a TIFF, the fourth band of a map or of a deep file is data.
    marked = not boxes or (b"cdef" in boxes and not _MAP.search(boxes))
    alpha = samples in (2, 4) and dtype == UINT8 and marked

    def load(shrink: int, rows: int) -> np.ndarray:
        pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(bytes(data), planar=False))
        return stretch(pixels, 2**bits - 1, UINT8) if bits < 8 and not signed else pixels

    bands = samples - alpha
    header = Header(bottom - top, right - left, bands, dtype, "JPEG 2000", mode_of(bands, alpha))
    return Picture(header, load)


def open_jpeg_xl(data: Encoded) -> Picture:
    import imagecodecs

    # The decoder applies the orientation itself.
    return _decoded_now("JPEG XL", partial(imagecodecs.jpegxl_decode, bytes(data), index=0))


def open_jpeg_xr(data: Encoded) -> Picture:
    import imagecodecs

    extent = _XR_EXTENT.search(data)  # The decoder would make up what is missing.
    if not extent or sum(int.from_bytes(it, "little") for it in extent.groups()) > len(data):
        raise BadImage("the JPEG XR is cut short")
    return _decoded_now("JPEG XR", partial(imagecodecs.jpegxr_decode, bytes(data)))


def open_hdr(data: Encoded) -> Picture:
    import imagecodecs

    return _decoded_now("HDR", partial(imagecodecs.rgbe_decode, bytes(data)))


def open_qoi(data: Encoded) -> Picture:
    import imagecodecs

    width, height, samples = struct.unpack_from(">IIB", data, 4)
    if data[-8:] != b"\0\0\0\0\0\0\0\1":  # The decoder would repeat the last pixel.
        raise BadImage("the QOI is cut short")
    header = Header(height, width, 3, UINT8, "QOI", mode_of(3, samples == 4))
    return Picture(header, lambda shrink, rows: imagecodecs.qoi_decode(bytes(data)))


def _decoded_now(format: str, decode: Callable[..., np.ndarray]) -> Picture:
    """imagecodecs has no call that reads only a header, so these are decoded as they are opened.

    A decoder refuses a buffer that is too small, and only the pages that it fills take memory.
    """
    room = np.empty(most_image_bytes(), np.uint8)
    pixels = np.atleast_3d(decode(out=room.data)).copy()
    planar = format == "JPEG XL" and pixels.shape[2] > 4  # Grey with extra channels.
    pixels = pixels.transpose(1, 2, 0) if planar else pixels
    height, width, samples = pixels.shape
    alpha = samples in (2, 4) and not planar
    bands, dtype = samples - alpha, UINT8 if pixels.dtype == bool else pixels.dtype
    header = Header(height, width, bands, dtype, format, mode_of(bands, alpha))
    return Picture(header, lambda shrink, rows: pixels)
