"""Decoding any supported image as a viewer shows it. The format comes from the content."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Callable

import numpy as np

from ...config.settings import MAX_PIXELS
from ..images.pixels import compact
from .arrays import open_array, open_npy
from .dicom import open_dicom
from .fits import open_fits
from .formats import START_BYTES, format_of, missing_library
from .heif import open_avif, open_heif
from .jpeg import open_jpeg
from .kept_decodes import Identified, decoded_once
from .other_codecs import open_hdr, open_jpeg_2000, open_jpeg_xl, open_jpeg_xr, open_qoi
from .picture import BadImage, Encoded, Header, Payload, Picture, mode_of
from .pillow import open_by_trial, open_with_pillow
from .png import open_png
from .size_limit import check_bytes, out_of_memory_error
from .tiff import open_tiff

_OPENERS: dict[str, Callable[[Encoded], Picture]] = {
    "JPEG": open_jpeg,
    "PNG": open_png,
    "DICOM": open_dicom,
    "TIFF": open_tiff,
    "NPY": open_npy,
    "WEBP": partial(open_with_pillow, "WebP"),
    "PFM": partial(open_with_pillow, "Ppm"),
    "AVIF": open_avif,
    "HEIF": open_heif,
    "JPEG 2000": open_jpeg_2000,
    "JPEG XL": open_jpeg_xl,
    "JPEG XR": open_jpeg_xr,
    "HDR": open_hdr,
    "QOI": open_qoi,
    "FITS": open_fits,
    **{
        plugin.upper(): partial(open_with_pillow, plugin)
        for plugin in ("Gif", "Bmp", "Ppm", "Psd", "Sgi", "Sun", "Dds")
    },
}
_NEARLY_WHITE = 0.98
# The pixel limit alone would let a header ask for any amount of memory through its band count.
_BYTES_PER_PIXEL = 16


def read_header(
    payload: Payload, max_pixels: int = MAX_PIXELS, *, pages_as_bands: bool = False
) -> Header:
    """What `decode` would give, with no pixel decoded."""
    image = OpenImage(payload, max_pixels, pages_as_bands)
    pages = image.count_pages()
    return image.header if pages == 1 else dataclasses.replace(image.header, pages=pages)


def decode(
    payload: Payload, max_pixels: int = MAX_PIXELS, *, pages_as_bands: bool = False
) -> np.ndarray:
    """[H, W, bands] at the file's own depth: upright, and with alpha composited over white.

    The array may be a read-only view of the payload.
    """
    pixels = OpenImage(payload, max_pixels, pages_as_bands).pixels()
    return pixels if pixels.flags.c_contiguous else compact(pixels)


class OpenImage:
    """A file that has passed the limits, and whose pixels are still to be decoded."""

    def __init__(self, payload: Payload, max_pixels: int, pages_as_bands: bool = False) -> None:
        try:
            self._picture = _open(payload)
            if pages_as_bands and self._picture.pages:
                self._picture = _stacked(self._picture.pages())
            _check_size(self._picture.header, max_pixels)
            if not isinstance(payload, np.ndarray) and self._picture.header.format != "NPY":
                check_bytes(self._picture.header.nbytes, "its decoded pixels")
        except BadImage:
            raise
        except Exception as error:  # Codecs raise all kinds of errors on damaged files.
            raise BadImage(f"its header cannot be read: {_reason(error)}") from None
        header = self._picture.header
        if self._picture.orientation > 4:
            header = dataclasses.replace(header, height=header.width, width=header.height)
        self.header, self._pages_as_bands = header, pages_as_bands
        self._digest = payload.digest if isinstance(payload, Identified) else None

    def count_pages(self) -> int:
        try:
            return len(self._picture.pages()) if self._picture.pages else self.header.pages
        except Exception:  # Damage further on does no harm to the first page.
            return 1

    def pixels(self, shrink: int = 1, rows: int = 0, keep_alpha: bool = False) -> np.ndarray:
        """Upright [H, W, bands], with any strides.

        A JPEG's sides are divided by `shrink`, rounding up. If only the first `rows` full-size
        rows are asked for, later ones may be absent.
        """
        decode = partial(self._decoded, shrink, rows, keep_alpha)
        if self._digest is None:
            return decode()
        way = (shrink, rows, keep_alpha and self.header.alpha, self._pages_as_bands)
        return decoded_once(self._digest, way, decode)

    def _decoded(self, shrink: int, rows: int, keep_alpha: bool) -> np.ndarray:
        stored, orientation = self._picture.header, self._picture.orientation
        try:
            pixels = self._picture.load(shrink, rows if rows and orientation < 3 else stored.height)
            promised = (stored.height, stored.width, stored.bands + stored.alpha)
            if stored.format != "JPEG" and pixels.shape != promised:
                raise BadImage(f"its pixels have the shape {pixels.shape}, its header {promised}")
            if pixels.dtype.kind == "b":
                pixels = pixels * np.uint8(255)
            pixels = pixels.astype(stored.dtype, copy=False)
            if stored.alpha and not keep_alpha:
                pixels = _over_white(pixels)
        except BadImage:
            raise
        except MemoryError as error:
            raise out_of_memory_error(stored.nbytes, error) from None
        except Exception as error:
            raise BadImage(f"the {stored.format} cannot be decoded: {_reason(error)}") from None
        return pixels if orientation == 1 else _upright(pixels, orientation)


def _open(payload: Payload) -> Picture:
    if isinstance(payload, np.ndarray):
        return open_array(np.asarray(payload))  # Slicing an np.memmap itself is slow.
    if not len(payload):
        raise BadImage("the file is empty")
    format = format_of(bytes(payload[:START_BYTES]))
    if format is None:
        picture = open_by_trial(payload)
        if picture is None:
            raise BadImage("it is a file of an unknown kind, not an image in any known format")
        return picture
    remedy = missing_library(format)
    if remedy:
        raise BadImage(f"reading {format} needs a library that is not installed; {remedy}")
    return _OPENERS[format](payload)


def _stacked(pages: list[Picture]) -> Picture:
    """One picture with the bands of all the pages, in their order."""
    first = pages[0]
    if len(pages) == 1:
        return first

    def load(shrink: int, rows: int) -> np.ndarray:
        loaded = ((page.load(shrink, rows), page.header.alpha) for page in pages)
        return np.concatenate([_over_white(it) if alpha else it for it, alpha in loaded], axis=2)

    bands = sum(page.header.bands for page in pages)
    header = dataclasses.replace(first.header, bands=bands, mode=mode_of(bands), pages=len(pages))
    return Picture(header, load, first.orientation)


def _check_size(header: Header, max_pixels: int) -> None:
    height, width, bands = header.height, header.width, header.bands
    if min(height, width, bands) < 1:
        raise BadImage(f"it has no pixels: {height}x{width} with {bands} bands")
    if height * width > max_pixels:
        raise BadImage(
            f"it has {height}x{width} pixels, over the limit of {max_pixels:,}; "
            "cut it into tiles or raise --max_pixels"
        )
    size = height * width * bands * header.dtype.itemsize
    if size > _BYTES_PER_PIXEL * max(max_pixels, MAX_PIXELS):
        raise BadImage(
            f"its {bands} bands of {height}x{width} pixels need {size / 1e9:,.0f} GB; "
            "cut it into tiles or raise --max_pixels"
        )


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _over_white(pixels: np.ndarray) -> np.ndarray:
    """Composite over white; or over black if the visible pixels are white and would vanish."""
    colour, opacity = pixels[:, :, :-1], pixels[:, :, -1:]
    white = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    if opacity.min() == white:
        return colour
    shown = colour[opacity[:, :, 0] > white / 8]
    if shown.size and np.ptp(opacity) > white / 8 and shown.min() >= _NEARLY_WHITE * white:
        return (colour * (opacity / np.float32(white))).astype(pixels.dtype)
    if pixels.dtype.kind == "f":
        return colour * opacity + (1 - opacity)
    ink = (white - colour).astype(f"u{2 * pixels.itemsize}") * opacity
    return white - ((ink + white // 2) // white).astype(pixels.dtype)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.transpose(1, 0, 2)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across]
