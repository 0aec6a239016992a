"""WebP, BMP, GIF and PNM through Pillow. An animation gives its first frame."""

from __future__ import annotations

import importlib

import numpy as np

from .picture import UINT8, BadImage, Encoded, Header, Picture, as_file, exif_orientation, mode_of


def open_with_pillow(plugin: str, data: Encoded) -> Picture:
    # Image.open would apply Pillow's pixel limit, which is below ours and global to the process.
    module = importlib.import_module(f"PIL.{plugin}ImagePlugin")
    image = getattr(module, f"{plugin}ImageFile")(as_file(data))
    if plugin == "Ppm" and image.mode == "RGB" and _is_scaled_down(image.tile[0][3]):
        raise BadImage("16-bit PPM is not supported; save it as PNG or TIFF")
    deep = image.mode.startswith("I")
    bands = 1 if deep or image.mode in ("1", "L", "LA") else 3
    alpha = image.mode.endswith("A") or "transparency" in image.info
    mode = mode_of(bands, alpha, "palette" if image.mode == "P" else "")
    shown = ("L" if bands == 1 else "RGB") + ("A" if alpha else "")

    def load(shrink: int, rows: int) -> np.ndarray:
        ready = deep or image.mode == shown
        return np.atleast_3d(np.asarray(image if ready else image.convert(shown)))

    dtype = np.dtype(np.uint16) if deep else UINT8
    header = Header(image.height, image.width, bands, dtype, plugin.upper(), mode)
    return Picture(header, load, exif_orientation(image.info.get("exif", b"")))


def _is_scaled_down(arguments: object) -> bool:
    """Whether Pillow's PPM decoder, whose last argument is the largest value, would drop bits."""
    return isinstance(arguments, tuple) and arguments[-1] > 255
