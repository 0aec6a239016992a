"""WebP, BMP, GIF, PNM and rarer formats through Pillow. An animation gives its first frame."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import numpy as np

from ..images.pixels import stretch
from .orientation import exif_orientation, xmp_orientation
from .picture import UINT8, UINT16, BadImage, Encoded, Header, Picture, as_file, mode_of

# Formats with a weak signature or none, the weakest last. Pillow's others are stubs, or start
# another program.
_TRIED = (
    *("BMP", "ICNS", "BLP", "DCX", "MSP", "PIXAR", "XPM", "XBM"),
    *("ICO", "CUR", "PCX", "DIB", "SPIDER", "TGA"),
)


def open_with_pillow(plugin: str, data: Encoded) -> Picture:
    # Image.open would apply Pillow's pixel limit, which is below ours and global to the process.
    module = importlib.import_module(f"PIL.{plugin}ImagePlugin")
    image = getattr(module, f"{plugin}ImageFile")(as_file(data))
    if plugin == "Ppm" and image.mode == "RGB" and _is_scaled_down(image.tile[0][3]):
        return _open_deep_ppm(image, data)
    if plugin == "Sgi" and data[3] > 1:
        raise BadImage("16-bit SGI is not supported; save it as PNG or TIFF")
    picture = _picture(image, image.format)
    xmp = image.info.get("xmp", b"") if plugin == "WebP" else b""
    picture.orientation = exif_orientation(image.info.get("exif", b"")) or xmp_orientation(xmp) or 1
    return picture


def open_by_trial(data: Encoded) -> Picture | None:
    """A file with no signature that we know, if one of Pillow's readers takes it."""
    from PIL import IcnsImagePlugin, IcoImagePlugin, Image

    Image.init()
    # An icon's own reader would decode it at once, before its true size has been checked.
    largest: dict[str, Any] = {
        "ICO": lambda file: IcoImagePlugin.IcoFile(file).frame(0),
        "ICNS": lambda file: IcnsImagePlugin.IcnsFile(file).getimage(),
    }
    for format in ("IM",) if data[:11] == b"Image type:" else _TRIED:
        with contextlib.suppress(Exception):  # Each has its own way of saying no.
            reader, accepts = Image.OPEN[format]
            if accepts is None or accepts(bytes(data[:16])):
                return _picture(largest.get(format, reader)(as_file(data)), format)
    return None


def _picture(image: Any, format: str) -> Picture:
    deep = image.mode[0] in "IF"
    bands = 1 if deep or image.mode in ("1", "L", "LA") else 3
    colours = image.palette.rawmode or image.palette.mode if image.palette else ""
    alpha = image.mode.endswith("A") or "A" in colours or "transparency" in image.info
    mode = mode_of(bands, alpha, {"P": "palette", "CMYK": "CMYK"}.get(image.mode, ""))
    shown = ("L" if bands == 1 else "RGB") + ("A" if alpha else "")

    def load(shrink: int, rows: int) -> np.ndarray:
        ready = deep or image.mode == shown
        return np.atleast_3d(np.asarray(image if ready else image.convert(shown)))

    dtype: np.dtype = UINT16 if deep else UINT8
    if image.mode in ("F", "I") and (image.mode, format) != ("I", "PPM"):
        dtype = np.dtype(np.float32 if image.mode == "F" else np.int32)
    return Picture(Header(image.height, image.width, bands, dtype, format, mode), load)


def _is_scaled_down(arguments: object) -> bool:
    """Whether Pillow's PPM decoder, whose last argument is the largest value, would drop bits."""
    return isinstance(arguments, tuple) and arguments[-1] > 255


def _open_deep_ppm(image: Any, data: Encoded) -> Picture:
    decoder, _, start, arguments = image.tile[0]
    shape = (image.height, image.width, 3)

    def load(shrink: int, rows: int) -> np.ndarray:
        count = shape[0] * shape[1] * 3
        if decoder == "ppm_plain":
            values = np.array(bytes(data[start:]).split()[:count]).astype(np.uint16)
        else:
            values = np.frombuffer(data, ">u2", count, start)
        return stretch(values.reshape(shape), arguments[-1], UINT16)

    return Picture(Header(*shape, UINT16, "PPM", "RGB"), load)
