"""WebP, BMP and GIF through Pillow. An animation gives its first frame."""

from __future__ import annotations

import importlib

import numpy as np

from .picture import UINT8, Encoded, Header, Picture, as_file, exif_orientation, mode_of


def open_with_pillow(plugin: str, data: Encoded) -> Picture:
    # Image.open would apply Pillow's pixel limit, which is below ours and global to the process.
    module = importlib.import_module(f"PIL.{plugin}ImagePlugin")
    image = getattr(module, f"{plugin}ImageFile")(as_file(data))
    bands = 1 if image.mode in ("1", "L", "LA") else 3
    alpha = image.mode.endswith("A") or "transparency" in image.info
    mode = mode_of(bands, alpha, "palette" if image.mode == "P" else "")
    shown = ("L" if bands == 1 else "RGB") + ("A" if alpha else "")

    def load(shrink: int, rows: int) -> np.ndarray:
        return np.atleast_3d(np.asarray(image if image.mode == shown else image.convert(shown)))

    header = Header(image.height, image.width, bands, UINT8, plugin.upper(), mode)
    return Picture(header, load, exif_orientation(image.info.get("exif", b"")))
