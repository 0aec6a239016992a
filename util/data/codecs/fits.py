"""FITS. Pillow finds the pixels, but knows nothing of their sign, scale or planes."""

from __future__ import annotations

import re

import numpy as np

from .picture import UINT8, BadImage, Encoded, Header, Picture, as_file, mode_of

_TYPES = {8: "u1", 16: ">i2", 32: ">i4", -32: ">f4", -64: ">f8"}
_CARD = re.compile(rb"(BITPIX|NAXIS3|BSCALE|BZERO|BLANK) *= +([-+.\dE]+)")


def open_fits(data: Encoded) -> Picture:
    from PIL.FitsImagePlugin import FitsImageFile

    image = FitsImageFile(as_file(data))
    decoder, _, start, _ = image.tile[0]
    above = bytes(data[:start])
    if decoder != "raw" or b"TABLE" in above.rpartition(b"XTENSION")[2][:20]:
        raise BadImage("the FITS is compressed or holds a table; unpack an image with `funpack`")
    found = (_CARD.match(above, at, at + 80) for at in range(0, start, 80))
    cards = {card[1].decode(): float(card[2]) for card in found if card}
    scale, zero = cards.get("BSCALE", 1), cards.get("BZERO", 0)
    stored, bands = np.dtype(_TYPES[int(cards["BITPIX"])]), int(cards.get("NAXIS3", 1))
    plain = stored == UINT8 and (scale, zero) == (1, 0)

    def load(shrink: int, rows: int) -> np.ndarray:
        planes = np.frombuffer(data, stored, bands * image.height * image.width, start)
        pixels = planes.reshape(bands, image.height, -1).transpose(1, 2, 0)[::-1]  # Bottom up.
        if plain:
            return pixels
        return np.where(pixels == cards.get("BLANK", np.nan), np.nan, pixels * float(scale) + zero)

    dtype = UINT8 if plain else np.dtype(np.float32)
    return Picture(Header(image.height, image.width, bands, dtype, "FITS", mode_of(bands)), load)
