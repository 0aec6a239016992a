"""PNG through libpng, which keeps 16-bit colour where Pillow drops it to 8 bits."""

from __future__ import annotations

import logging
import struct

import numpy as np

from .picture import UINT8, BadImage, Encoded, Header, Picture, exif_orientation, mode_of

_COLOUR, _PALETTE, _ALPHA = 2, 3, 4

# libpng says this of every interlaced file, and then decodes it correctly.
logging.getLogger("imagecodecs").addFilter(lambda it: "Interlace handling" not in it.getMessage())


def open_png(data: Encoded) -> Picture:
    if data[12:16] != b"IHDR" or len(data) < 33:
        raise BadImage("the PNG's header is damaged")
    width, height, bits, kind = struct.unpack_from(">IIBB", data, 16)
    alpha, orientation, position = bool(kind & _ALPHA), 1, 33
    # Only these reach libpng, which would warn of a faulty colour profile at every read.
    needed = [slice(0, position)]
    while True:
        if position + 8 > len(data):
            raise BadImage("the PNG is cut short")
        length, name = struct.unpack_from(">I4s", data, position)
        if name == b"IDAT":
            break
        end = position + length + 12
        if name in (b"PLTE", b"tRNS"):
            needed.append(slice(position, end))
            alpha = alpha or name == b"tRNS"
        elif name == b"eXIf":
            orientation = exif_orientation(data[position + 8 : end - 4])
        position = end
    needed.append(slice(position, None))
    bands = 3 if kind & _COLOUR else 1
    mode = mode_of(bands, alpha, "palette" if kind == _PALETTE else "")
    dtype = np.dtype(np.uint16) if bits == 16 else UINT8

    def load(shrink: int, rows: int) -> np.ndarray:
        import imagecodecs

        view = memoryview(data)
        return np.atleast_3d(imagecodecs.png_decode(b"".join([view[part] for part in needed])))

    return Picture(Header(height, width, bands, dtype, "PNG", mode), load, orientation)
