"""TIFF through tifffile: any depth, band count, byte order, layout and compression."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..images.pixels import no_data, unpremultiply
from .arrays import image_layout
from .orientation import xmp_orientation
from .picture import UINT8, BadImage, Encoded, Header, Picture, as_file, mode_of, pixel_dtype
from .pillow import open_with_pillow

# Values of the tags PhotometricInterpretation, ExtraSamples and Compression.
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_LAB = 8
_PREMULTIPLIED, _STRAIGHT = 1, 2
_JPEG = (6, 7, 33007, 34892)
_COLOURS = {_MIN_IS_WHITE: 1, _MIN_IS_BLACK: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_PHOTOMETRIC_TAG, _ORIENTATION_TAG, _XMP_TAG, _GDAL_NODATA_TAG = 262, 274, 700, 42113
_GEO_TAGS = (33550, 33922, 34264, 34735)


def open_tiff(data: Encoded) -> Picture:
    import tifffile

    # An OME header may name other files, which are not ours to open.
    file = tifffile.TiffFile(as_file(data), _multifile=False)
    if not file.pages:
        raise BadImage("the TIFF is cut short or holds no image")
    page = _main_page(file)
    if (page.photometric, page.bitspersample) == (_LAB, 8):
        return open_with_pillow("Tiff", data)
    if page.bitspersample == 1 and page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return open_with_pillow("Tiff", data)  # Older versions of imagecodecs lack the fax codecs.
    if page.dtype is None or page.photometric not in _COLOURS:
        kind = getattr(page.photometric, "name", page.photometric)
        raise BadImage(f"a {page.bitspersample}-bit {kind} TIFF is not supported; save it as RGB")
    picture = _open_stack(file, page, len(data))
    if picture is None:
        open_page = partial(_open_page, size=len(data), declared=_nodata_tag(page))
        picture = open_page(page)
        picture.pages = lambda: [open_page(each) for each in _equal_pages(file, page)]
    return picture


def _main_page(file: Any) -> Any:
    """The first page that is not marked as a thumbnail."""
    page = file.pages[0]
    if page.is_reduced:
        page = next((it for it in file.pages if not it.is_reduced and not it.is_mask), page)
    return _with_photometric(page)


def _with_photometric(page: Any) -> Any:
    """tifffile calls a page with no such tag min-is-white, which is right only for a fax."""
    untagged = page.photometric == _MIN_IS_WHITE and _PHOTOMETRIC_TAG not in page.tags
    if untagged and page.bitspersample > 1:
        colours = page.samplesperpixel - len(page.extrasamples)
        page.photometric = _RGB if colours == 3 else _MIN_IS_BLACK
    return page


def _nodata_tag(page: Any) -> float | None:
    """The value of the GDAL_NODATA tag, if there is one."""
    try:
        return float(str(page.tags.valueof(_GDAL_NODATA_TAG)).replace(",", "."))
    except ValueError:
        return None


def _equal_pages(file: Any, first: Any) -> list[Any]:
    """The pages of the first's size and type, without overviews, thumbnails and masks."""
    pages = (_with_photometric(page.aspage()) for page in file.pages[first.index + 1 :])
    alike = (it for it in pages if (it.shape, it.dtype) == (first.shape, first.dtype))
    return [first, *(page for page in alike if not page.is_reduced and not page.is_mask)]


def _orientation(page: Any) -> int:
    orientation = page.tags.valueof(_ORIENTATION_TAG)
    if orientation is None:
        xmp = page.tags.valueof(_XMP_TAG)
        xmp = xmp.encode() if isinstance(xmp, str) else xmp
        orientation = xmp_orientation(xmp) if isinstance(xmp, bytes) else 1
    return int(orientation) if orientation in range(1, 9) else 1


def _open_stack(file: Any, page: Any, size: int) -> Picture | None:
    """Pages that the file's own description declares to be one many-band image."""
    described = file.is_shaped or file.is_imagej or file.is_ome
    if not described or page.index or page.samplesperpixel > 1 or page.photometric != _MIN_IS_BLACK:
        return None
    series = file.series[0]
    if len(series.shape) != 3 or series.axes[0] in "ZTI":  # Slices and frames are not bands.
        return None
    sides, axes = image_layout(series.shape)
    if series.axes == "CYX":
        axes = (1, 2, 0)
    height, width, bands = (sides[axis] for axis in axes)
    dtype, declared = pixel_dtype(page.dtype), _nodata_tag(page)

    def load(shrink: int, rows: int) -> np.ndarray:
        for part in series.pages:
            _check_whole(part, size)
        pixels = series.asarray(maxworkers=1).reshape(sides).transpose(axes)
        return _with_nan(pixels, declared) if dtype.kind == "f" else pixels

    nodata = None if dtype.kind == "f" else declared
    header = Header(height, width, bands, dtype, "TIFF", mode_of(bands), nodata=nodata)
    return Picture(header, load, _orientation(page))


def _open_page(page: Any, size: int, declared: float | None) -> Picture:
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
            return _converted(page, pixels, declared)
        pixels = np.concatenate(
            [_converted(page, pixels[:, :, :-1], declared), pixels[:, :, -1:]], 2
        )
        return unpremultiply(pixels) if page.extrasamples[0] == _PREMULTIPLIED else pixels

    mode = mode_of(bands, alpha, stored_as)
    nodata = _converted_nodata(page, declared)
    header = Header(page.imagelength, page.imagewidth, bands, dtype, "TIFF", mode, nodata=nodata)
    return Picture(header, load, _orientation(page))


def _check_whole(page: Any, size: int) -> None:
    if page is None or any(a + n > size for a, n in zip(page.dataoffsets, page.databytecounts)):
        raise BadImage("the TIFF is cut short")


def _converted(page: Any, pixels: np.ndarray, declared: float | None) -> np.ndarray:
    """Convert stored samples to grey, RGB or bands, by the photometric interpretation."""
    kind, bits = page.photometric, page.bitspersample
    if kind == _PALETTE:
        return _palette(page, declared)[0].take(pixels[:, :, 0], axis=0)
    if pixels.dtype.kind == "f":
        pixels = _with_nan(pixels, declared)
        return 1 - pixels if kind == _MIN_IS_WHITE else pixels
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


def _with_nan(pixels: np.ndarray, declared: float | None) -> np.ndarray:
    if declared is not None:
        pixels[no_data(pixels, declared)] = np.nan
    return pixels


def _converted_nodata(page: Any, declared: float | None) -> float | None:
    """An integer file's no-data value, after the same conversion as its pixels."""
    if declared is None or page.dtype.kind == "f" or not declared.is_integer():
        return None
    if page.photometric == _PALETTE:
        return _palette(page, declared)[1]
    if page.photometric == _CMYK:
        return None
    if page.photometric != _MIN_IS_WHITE and page.bitspersample not in (1, 2, 4):
        return declared
    lowest = -(2 ** (page.bitspersample - 1)) if page.dtype.kind == "i" else 0
    if not lowest <= declared < lowest + 2**page.bitspersample:
        return None
    return float(_converted(page, np.full((1, 1, 1), declared, page.dtype), None).item())


def _palette(page: Any, declared: float | None) -> tuple[np.ndarray, float | None]:
    """The colour table, and an unused grey level that it gives the no-data index."""
    table = page.colormap.T  # 16-bit by the standard, though some writers store 8.
    table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
    if declared is None or declared not in range(len(table)):
        return table, None
    unused = np.setdiff1d(np.arange(256), np.delete(table, int(declared), axis=0))
    if not len(unused):
        return table, None
    table[int(declared)] = unused[-1]
    return table, float(unused[-1])
