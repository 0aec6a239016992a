"""An image's orientation tag: 1 to 8 as in EXIF, or 0 if it has none."""

from __future__ import annotations

import re

from .picture import Encoded

_TAG = 0x0112
_IN_XMP = re.compile(rb"tiff:Orientation(?:=[\"']|>)([1-8])")


def exif_orientation(exif: Encoded) -> int:
    """Damaged EXIF counts as none, since viewers show such a file as it is stored."""
    if not exif:
        return 0
    from PIL import Image

    tags = Image.Exif()
    try:
        tags.load(bytes(exif))
        value = tags.get(_TAG)
    except Exception:  # Pillow raises all kinds of errors on damaged data.
        return 0
    return 0 if value is None else int(value) if value in range(1, 9) else 1


def xmp_orientation(xmp: Encoded) -> int:
    """Callers use this only if EXIF has no orientation, as Pillow does."""
    found = _IN_XMP.search(xmp)
    return int(found[1]) if found else 0
