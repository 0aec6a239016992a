"""PNG through libpng, which keeps 16-bit colour where Pillow drops it to 8 bits."""

from __future__ import annotations

import logging
import struct
import zlib

import numpy as np

from .orientation import exif_orientation, xmp_orientation
from .picture import UINT8, BadImage, Encoded, Header, Picture, mode_of

_COLOUR, _PALETTE, _ALPHA = 2, 3, 4
_CHUNK = struct.Struct(">I4s")
_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_HEX_EXIF, _XMP = b"Raw profile type exif", b"XML:com.adobe.xmp"
_LONGEST_TEXT = 2**20

# libpng says this of every interlaced file, and then decodes it correctly.
logging.getLogger("imagecodecs").addFilter(lambda it: "Interlace handling" not in it.getMessage())


def open_png(data: Encoded) -> Picture:
    if data[12:16] != b"IHDR" or len(data) < 33:
        raise BadImage("the PNG's header is damaged")
    width, height, bits, kind = struct.unpack_from(">IIBB", data, 16)
    alpha, position = bool(kind & _ALPHA), 33
    # Only these reach libpng, which would warn of a faulty colour profile at every read.
    needed = [slice(0, position)]
    while True:
        if position + 8 > len(data):
            raise BadImage("the PNG is cut short")
        length, name = _CHUNK.unpack_from(data, position)
        if name == b"IDAT":
            break
        end = position + length + 12
        if name in (b"PLTE", b"tRNS"):
            needed.append(slice(position, end))
            alpha = alpha or name == b"tRNS"
        position = end
    needed.append(slice(position, None))
    bands = 3 if kind & _COLOUR else 1
    mode = mode_of(bands, alpha, "palette" if kind == _PALETTE else "")
    dtype = np.dtype(np.uint16) if bits == 16 else UINT8

    def load(shrink: int, rows: int) -> np.ndarray:
        import imagecodecs

        view = memoryview(data)
        return np.atleast_3d(imagecodecs.png_decode(b"".join([view[part] for part in needed])))

    return Picture(Header(height, width, bands, dtype, "PNG", mode), load, _orientation(data))


def _orientation(data: Encoded) -> int:
    """The orientation from EXIF, or else XMP. Their chunks may precede or follow the pixels."""
    in_exif, in_text, in_xmp, position, last = 0, 0, 0, 33, len(data) - 12
    while position <= last and not in_exif:
        length, name = _CHUNK.unpack_from(data, position)
        position += length + 12
        if name == b"IDAT":
            continue
        if name == b"IEND":
            break
        if name not in _METADATA_CHUNKS:
            continue
        body = bytes(data[position - length - 4 : position - 4])
        key, _, rest = body.partition(b"\0")
        try:
            if name == b"eXIf":
                in_exif = exif_orientation(body)
            elif key == b"exif":
                in_text = exif_orientation(_text(name, rest))
            elif key == _HEX_EXIF:  # ImageMagick's: a name, a length and the digits.
                digits = _text(name, rest).split(None, 2)[2]
                in_text = exif_orientation(bytes.fromhex(digits.decode()))
            elif key == _XMP:
                in_xmp = xmp_orientation(_text(name, rest))
        except (ValueError, IndexError, zlib.error):
            continue  # A damaged note does no harm to the picture.
    return in_exif or in_text or in_xmp or 1


def _text(name: bytes, stored: bytes) -> bytes:
    """A text chunk's value, from what follows its key."""
    if name == b"tEXt":
        return stored
    text = stored[1:] if name == b"zTXt" else stored[2:].split(b"\0", 2)[2]
    compressed = name == b"zTXt" or stored[0]
    return zlib.decompressobj().decompress(text, _LONGEST_TEXT) if compressed else text
