"""TIFF through tifffile: any depth, band count, byte order, layout and compression."""

from __future__ import annotations

from typing import Any

import numpy as np

from .arrays import image_layout
from .picture import UINT8, BadImage, Encoded, Header, Picture, as_file, mode_of, pixel_dtype
from .pillow import open_with_pillow
from .pixels import no_data

# Values of the tags PhotometricInterpretation, ExtraSamples and Compression.
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PREMULTIPLIED, _STRAIGHT = 1, 2
_JPEG = (6, 7, 33007, 34892)
_COLOURS = {_MIN_IS_WHITE: 1, _MIN_IS_BLACK: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_ORIENTATION_TAG, _GDAL_NODATA_TAG = 274, 42113
_GEO_TAGS = (33550, 33922, 34264, 34735)


def open_tiff(data: Encoded) -> Picture:
    import tifffile

    # An OME header may name other files, which are not ours to open.
    file = tifffile.TiffFile(as_file(data), _multifile=False)
    if not file.pages:
        raise BadImage("the TIFF is cut short or holds no image")
    page = file.pages[0]
    if page.bitspersample == 1 and page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return open_with_pillow("Tiff", data)  # Older versions of imagecodecs lack the fax codecs.
    if page.dtype is None or page.photometric not in _COLOURS:
        kind = getattr(page.photometric, "name", page.photometric)
        raise BadImage(f"a {page.bitspersample}-bit {kind} TIFF is not supported; save it as RGB")
    picture = _open_stack(file, len(data))
    if picture is None:
        picture = _open_page(page, len(data))
        picture.pages = lambda: [_open_page(it, len(data)) for it in _equal_pages(file, page)]
    return picture


def _equal_pages(file: Any, first: Any) -> list[Any]:
    """The pages of the first's size and type, without overviews, thumbnails and masks."""
    pages = (page.aspage() for page in file.pages[first.index + 1 :])
    alike = (it for it in pages if (it.shape, it.dtype) == (first.shape, first.dtype))
    return [first, *(page for page in alike if not page.is_reduced and not page.is_mask)]


def _orientation(page: Any) -> int:
    orientation = page.tags.valueof(_ORIENTATION_TAG)
    return int(orientation) if orientation in range(1, 9) else 1


def _open_stack(file: Any, size: int) -> Picture | None:
    """Pages that the file's own description declares to be one many-band image."""
    described = file.is_shaped or file.is_imagej or file.is_ome
    page = file.pages[0]
    if not described or page.samplesperpixel > 1 or page.photometric != _MIN_IS_BLACK:
        return None
    series = file.series[0]
    if len(series.shape) != 3 or series.axes[0] in "ZTI":  # Slices and frames are not bands.
        return None
    sides, axes = image_layout(series.shape)
    if series.axes == "CYX":
        axes = (1, 2, 0)
    height, width, bands = (sides[axis] for axis in axes)

    def load(shrink: int, rows: int) -> np.ndarray:
        for part in series.pages:
            _check_whole(part, size)
        return series.asarray(maxworkers=1).reshape(sides).transpose(axes)

    header = Header(height, width, bands, pixel_dtype(page.dtype), "TIFF", mode_of(bands))
    return Picture(header, load, _orientation(page))


def _open_page(page: Any, size: int) -> Picture:
    kind, samples = page.photometric, page.samplesperpixel
    dtype = UINT8 if kind == _PALETTE else pixel_dtype(page.dtype)
    # GDAL and tifffile mark any fourth band as alpha unless told not to, so the mark is believed
    # only on an 8-bit picture that is not a map.
    alpha = (
        samples == _COLOURS[kind] + 1
        and tuple(page.extrasamples) in ((_PREMULTIPLIED,), (_STRAIGHT,))
        and dtype == UINT8
        and not any(tag in page.tags for tag in _GEO_TAGS)
    )
    stored_as = {_PALETTE: "palette", _CMYK: "CMYK"}.get(kind, "")
    bands = 3 if stored_as else samples - alpha

    def load(shrink: int, rows: int) -> np.ndarray:
        _check_whole(page, size)
        planes = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]  # [planes, H, W, samples]
        pixels = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
        if not alpha:
            return _shown(page, pixels)
        colour, opacity = _shown(page, pixels[:, :, :-1]), pixels[:, :, -1:]
        if page.extrasamples[0] == _PREMULTIPLIED:
            straight = colour * (np.float32(255) / np.maximum(opacity, 1))
            colour = np.minimum(straight + 0.5, 255).astype(np.uint8)
        return np.concatenate([colour, opacity], axis=2)

    mode = mode_of(bands, alpha, stored_as)
    header = Header(page.imagelength, page.imagewidth, bands, dtype, "TIFF", mode)
    return Picture(header, load, _orientation(page))


def _check_whole(page: Any, size: int) -> None:
    if page is None or any(a + n > size for a, n in zip(page.dataoffsets, page.databytecounts)):
        raise BadImage("the TIFF is cut short")


def _shown(page: Any, pixels: np.ndarray) -> np.ndarray:
    """Stored samples as grey, RGB or bands."""
    kind, bits = page.photometric, page.bitspersample
    if kind == _PALETTE:
        table = page.colormap.T  # 16-bit by the standard, though some writers store 8.
        table = table >> 8 if table.max() > 255 else table
        return table.astype(np.uint8).take(pixels[:, :, 0], axis=0)
    if pixels.dtype.kind == "f":
        return _with_nan(pixels, page.tags.valueof(_GDAL_NODATA_TAG), kind == _MIN_IS_WHITE)
    if bits in (1, 2, 4):
        pixels, bits = pixels.astype(np.uint8) * np.uint8(255 // (2**bits - 1)), 8
    if kind == _MIN_IS_WHITE:
        return 2**bits - 1 - pixels if pixels.dtype.kind == "u" else ~pixels
    if kind == _CMYK:
        paper = np.float32(2**bits - 1) - pixels[:, :, :4].astype(np.float32)
        return (paper[:, :, :3] * paper[:, :, 3:] / (2**bits - 1) + 0.5).astype(pixels.dtype)
    if kind == _YCBCR and page.compression not in _JPEG:  # The JPEG codec has converted already.
        from PIL import Image

        image = Image.frombytes("YCbCr", (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
        return np.asarray(image.convert("RGB"))
    return pixels


def _with_nan(pixels: np.ndarray, declared: str | None, inverted: bool) -> np.ndarray:
    """Floats, with the no-data value that a GeoTIFF declares turned into NaN."""
    if declared:
        pixels[no_data(pixels, float(declared.replace(",", ".")))] = np.nan
    return 1 - pixels if inverted else pixels
