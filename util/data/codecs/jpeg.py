"""JPEG through libjpeg-turbo, at a reduced scale and only as far down as a crop reaches."""

from __future__ import annotations

import re
import struct

import numpy as np
import simplejpeg

from .orientation import exif_orientation, xmp_orientation
from .picture import UINT8, UINT16, BadImage, Encoded, Header, Picture, as_file, mode_of

_BASELINE = (0xC0, 0xC1)
_LOSSLESS, _JPEG_LS = 0xC3, 0xF7
_FRAMES = frozenset((*range(0xC0, 0xD0), _JPEG_LS)) - {0xC4, 0xC8, 0xCC}
_SCAN, _RESTART_INTERVAL, _METADATA = 0xDA, 0xDD, 0xE1
_END = b"\xff\xd9"
# A marker with a length. Searching for it passes over padding and junk, as libjpeg does.
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_CUT = "the JPEG is cut short or damaged: its data ends before its last row"


def open_jpeg(data: Encoded) -> Picture:
    frame, orientation, in_xmp, restarts, position = 0, 0, 0, False, 2
    while True:
        found = _SEGMENT.search(data, position)
        if found is None:
            raise BadImage("the JPEG ends inside its header")
        marker, body = found[1][0], found.end()
        position = body + max(0, int.from_bytes(found[2], "big") - 2)
        if marker == _SCAN:
            break
        if marker in _FRAMES:
            frame = frame or body
        elif marker == _RESTART_INTERVAL:
            restarts = True
        elif marker == _METADATA and not orientation:
            if data[body : body + 4] == b"Exif":
                orientation = exif_orientation(data[body:position])
            else:
                in_xmp = in_xmp or xmp_orientation(data[body:position])
    if not frame or position > len(data):
        raise BadImage("the JPEG's header is damaged")
    bits, height, width, components = struct.unpack_from(">BHHB", data, frame)
    orientation = orientation or in_xmp or 1
    if bits != 8 or data[frame - 3] in (_LOSSLESS, _JPEG_LS):
        return _open_unusual(data, frame, position, orientation)
    bands = 1 if components == 1 else 3
    mode = mode_of(bands, stored_as="CMYK" if components == 4 else "")
    header = Header(height, width, bands, UINT8, "JPEG", mode)
    one_pass = data[frame - 3] in _BASELINE and data[body] == components and not restarts

    def load(shrink: int, rows: int) -> np.ndarray:
        whole = bytes(data)
        # The search starts at the scan, since a thumbnail has an end marker of its own.
        if whole.rfind(_END, position) < 0:
            return _decode(whole + _END, header, shrink, height, forgiving=False)
        # Colour is interpolated from the row below, so a little more than the crop is decoded.
        rows = -(-(rows + 4 * shrink) // 8) * 8
        if not one_pass or rows >= height:
            return _decode(whole, header, shrink, height)
        # A decoder stops at the height in the header, and so skips the entropy coding of the rest.
        view = memoryview(whole)
        shorter = b"".join((view[: frame + 1], rows.to_bytes(2, "big"), view[frame + 3 :]))
        return _decode(shorter, header, shrink, rows, one_pass=True)

    return Picture(header, load, orientation)


def _open_unusual(data: Encoded, frame: int, scan: int, orientation: int) -> Picture:
    """12-bit JPEG, lossless JPEG and JPEG-LS, none of which has a reduced scale."""
    import imagecodecs

    kind = data[frame - 3]
    bits, height, width, bands = struct.unpack_from(">BHHB", data, frame)
    format = {_JPEG_LS: "JPEG-LS", _LOSSLESS: "lossless JPEG"}.get(kind, f"{bits}-bit JPEG")

    def load(shrink: int, rows: int) -> np.ndarray:
        whole = bytes(data)
        if whole.rfind(_END, scan) < 0:
            raise BadImage(_CUT)
        decode = imagecodecs.jpegls_decode if kind == _JPEG_LS else imagecodecs.jpeg_decode
        return np.atleast_3d(decode(whole))

    header = Header(height, width, bands, UINT16 if bits > 8 else UINT8, format, mode_of(bands))
    return Picture(header, load, orientation)


def _decode(
    data: bytes,
    header: Header,
    shrink: int,
    rows: int,
    forgiving: bool = True,
    one_pass: bool = False,
) -> np.ndarray:
    height, width = -(-rows // shrink), -(-header.width // shrink)
    if header.mode != "CMYK":
        pixels = np.empty((height, width, header.bands), np.uint8)
        try:
            decoded = simplejpeg.decode_jpeg(
                data,
                "GRAY" if header.bands == 1 else "RGB",
                min_height=height if shrink > 1 else 0,
                min_width=width if shrink > 1 else 0,
                buffer=pixels,
            )
            # On a few pixels, another of libjpeg's scales may give the same size or a smaller one.
            if decoded.shape == pixels.shape:
                return pixels
        except ValueError as error:
            warning = str(error).lower()
            if one_pass and "extraneous bytes before marker 0xd9" in warning:
                return pixels  # Those bytes are the rows that were not asked for.
            if "premature end" in warning or not forgiving:
                raise BadImage(_CUT) from None
    elif not forgiving:
        data = data[: -len(_END)]  # Pillow notices a cut only where no end marker follows it.
    return _decode_with_pillow(data, header, shrink)


def _decode_with_pillow(data: bytes, header: Header, shrink: int) -> np.ndarray:
    """For CMYK, unusual chroma layouts, and files whose faults libjpeg only warns about."""
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(as_file(data))
    size = (-(-image.width // shrink), -(-image.height // shrink))
    if shrink > 1:
        image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
    shown = image.convert("L" if header.bands == 1 else "RGB")
    return np.atleast_3d(np.asarray(shown if shown.size == size else shown.resize(size)))
