"""The images that the Python API takes: paths, Pillow images, arrays and encoded bytes."""

from __future__ import annotations

import io
import os
from typing import Any, Iterable, Union

import numpy as np
from PIL import Image, ImageOps

from ..errors import UserError
from .choices import Choices
from .codecs.arrays import image_layout
from .codecs.picture import BadImage, Payload
from .folders.storage import FileSamples, file_size, read_file
from .opening import open_images
from .pack.reader import check_nodata
from .samples import MISSING, Samples
from .strings import Names

One = Union[str, "os.PathLike[str]", bytes, Image.Image, np.ndarray]
Images = Union[One, Iterable[One], Samples]


def given_images(
    images: Images, nodata: float | None = None, choices: Choices | None = None, start: int = 0
) -> Samples:
    """A lone path names any data set. Each item of a list, or of a 4-axis array, is one image.

    One with no path is named by its place, counted from `start`.
    """
    if isinstance(images, Samples):
        check_nodata(images, nodata)
        return images
    if isinstance(images, (str, os.PathLike)):
        return open_images(os.fspath(images), nodata, choices)
    is_one = getattr(images, "ndim", None) in (2, 3) or isinstance(images, bytes)
    items = list(images) if isinstance(images, Iterable) and not is_one else [images]
    if not items:
        raise UserError("there are no images: the list is empty.")
    checked = [_checked(item) for item in items]
    if not all(isinstance(item, str) for item in checked):
        return _GivenSamples(checked, start)
    files = FileSamples("", Names.of(checked), np.array(list(map(file_size, checked)), np.int64))
    files.retry_seconds = (choices or Choices()).retry_seconds
    return files


def _checked(item: Any) -> Any:
    if isinstance(item, (str, os.PathLike)):
        return os.path.expanduser(item)
    if isinstance(item, (bytes, Image.Image)):
        return item
    if not hasattr(item, "__array__"):
        raise UserError(
            f"an object of type {type(item).__name__} is not an image. Give paths, Pillow images, "
            "arrays or files' bytes."
        )
    array = np.asarray(item)
    if array.dtype == np.int64:  # NumPy's default, and no camera's: scaled, it would be black.
        raise UserError(
            "an int64 array does not say which value is white. Convert it to uint8 or uint16, or "
            "to floats on a scale of 0 to 1."
        )
    return array


class _GivenSamples(Samples):
    _per_sample = (*Samples._per_sample, "items")

    def __init__(self, items: list[Any], start: int) -> None:
        names = (x if isinstance(x, str) else f"images[{n}]" for n, x in enumerate(items, start))
        super().__init__("", Names.of(names), np.full(len(items), MISSING, np.int64))
        self.items = np.fromiter(items, object, len(items))

    def read(self, index: int) -> Payload:
        item = self.items[index]
        if isinstance(item, str):
            return read_file(item)
        if isinstance(item, Image.Image):
            try:
                return _from_pillow(item)
            except (AssertionError, AttributeError, ValueError) as error:
                raise BadImage(f"Pillow cannot load it; is its file closed? {error}") from None
        if isinstance(item, np.ndarray):
            sides, axes = image_layout(item.shape)
            return item.reshape(sides).transpose(axes)
        return item


def _from_pillow(image: Image.Image) -> Payload:
    """Convert it as its file would be decoded: upright, at its own depth, and with its alpha."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image)
        # Pillow opens some 16-bit files as 32-bit integers.
        widened = image.mode == "I" and pixels.min() >= 0 and pixels.max() < 2**16
        return pixels.astype(np.uint16) if widened else pixels
    shown = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return np.asarray(image.convert(shown))
    file = io.BytesIO()  # An array could not say that its last band is alpha.
    image.convert(f"{shown}A").save(file, "PNG", compress_level=0)
    return file.getvalue()
