"""Which way up a file says that it is: 1 to 8 as in EXIF, or 0 where it does not say."""

from __future__ import annotations

import re
import struct

from .picture import Encoded

_TAG = 0x0112
_IN_XMP = re.compile(rb"tiff:Orientation(?:=[\"']|>)([1-8])")


def exif_orientation(exif: Encoded) -> int:
    """Viewers show a file with damaged EXIF as it is stored."""
    if exif[:6] == b"Exif\0\0":
        exif = exif[6:]
    order = "<" if exif[:2] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, entry + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 0


def xmp_orientation(xmp: Encoded) -> int:
    """It counts only where EXIF is silent, as in Pillow."""
    found = _IN_XMP.search(xmp)
    return int(found[1]) if found else 0
