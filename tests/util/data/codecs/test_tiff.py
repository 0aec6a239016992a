"""What a TIFF declares, or fails to: no-data, pages and the meaning of its values."""

from __future__ import annotations

import io
import struct

import numpy as np
import pytest
import tifffile
from support.images import GREY, RGB, Files, decoded, picture, reader, tiff

from ipumae.util.config.spec import ModelSpec
from ipumae.util.data.codecs.decoding import decode, read_header
from ipumae.util.data.codecs.picture import BadImage
from ipumae.util.data.images.statistics import band_statistics, survey

STAINS = picture(bands=5)


def declaring(marker):
    return {"extratags": [(42113, "s", 0, str(marker), True)]}


def paged(*pages):
    """Each page is its pixels and its options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for pixels, options in pages:
            writer.write(pixels, metadata=None, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("dtype", "marker"), [("u2", 65535), ("u1", 0), ("i2", -32768), ("i4", -9999), ("f4", -9999)]
)
@pytest.mark.parametrize("layout", ["samples", "described pages", "plain pages"])
def test_declared_no_data_is_filled_and_left_out(dtype, marker, layout):
    tile = (STAINS // 2 + 1).astype(dtype)
    scale = 1 if dtype == "f4" else np.iinfo(dtype).max
    valid = tile[20:] / np.float64(scale)
    tile[:20] = marker
    planes, options = tile.transpose(2, 0, 1), {"photometric": "minisblack", **declaring(marker)}
    data = {
        "samples": tiff(tile, planarconfig="contig", **options),
        "described pages": tiff(planes, **options),
        "plain pages": tiff(planes, metadata=None, **options),
    }[layout]
    mean, std = band_statistics(Files([data]), in_chans=5, pages_as_bands=True)
    np.testing.assert_allclose([mean, std], [valid.mean((0, 1)), valid.std((0, 1))], rtol=1e-5)
    pixels = reader((40, 56), 5, "float32", pages_as_bands=True).evaluation(data)
    np.testing.assert_allclose(pixels[20:], valid, rtol=1e-5)
    assert (pixels[:20] == 0.5).all()


def test_the_marker_is_a_stored_value_and_adds_to_the_flag():
    stored = np.tile(np.uint8([1, 2, 3, 4]), (4, 1))
    colours = np.zeros((3, 256), np.uint16)
    colours[:, 1:5] = np.array([10, 10, 30, 40]) * 257
    for options, nodata, expected in [
        ({}, 3.0, [128, 2, 128, 4]),
        ({"photometric": "miniswhite"}, None, [128, 253, 252, 251]),
        ({"colormap": colours}, None, [128, 10, 30, 40]),
    ]:
        data = tiff(stored, **options, **declaring(1))
        assert reader((4, 4), nodata=nodata).evaluation(data)[0, :, 0].tolist() == expected
    for marker in "nan", "none", -9999, 1.5:
        data = tiff(stored, **declaring(marker))
        assert np.array_equal(reader((4, 4), 1).evaluation(data)[:, :, 0], stored)


@pytest.mark.parametrize(
    "pixels", [GREY / np.float32(255), GREY, RGB.astype(np.uint16)], ids=range(3)
)
def test_with_no_photometric_tag_values_are_as_stored(pixels):
    data = tiff(pixels.squeeze(), metadata=None)
    untagged = data.replace(struct.pack("<HHI", 262, 3, 1), struct.pack("<HHI", 263, 3, 1), 1)
    assert untagged != data and np.array_equal(decoded(untagged), pixels)


def test_equal_pages_are_bands_on_request():
    pages = [(STAINS[:, :, band], {}) for band in range(5)]
    small, mask = GREY[::2, ::2, 0], (GREY[:, :, 0] > 9, {"subfiletype": 4, "photometric": 4})
    data = paged((small, {"subfiletype": 1}), *pages[:2], (small, {}), mask, *pages[2:])
    assert read_header(data).pages == read_header(data, pages_as_bands=True).pages == 5
    assert np.array_equal(decoded(data), STAINS[:, :, :1])
    assert np.array_equal(decoded(data, pages_as_bands=True), STAINS)
    assert survey(Files([data]), pages_as_bands=True).channels == 5
    chosen = reader((40, 56), 2, bands=(4, 1), pages_as_bands=True).evaluation(data)
    assert np.array_equal(chosen, STAINS[:, :, [4, 1]])
    colour = decoded(paged((RGB, {}), (255 - RGB, {})), pages_as_bands=True)
    assert np.array_equal(colour, np.dstack([RGB, 255 - RGB]))
    slices = tiff(STAINS.transpose(2, 0, 1), imagej=True, metadata={"axes": "ZYX"})
    assert np.array_equal(decoded(slices, pages_as_bands=True), STAINS)
    with pytest.raises(BadImage, match="cut short"):
        decode(data[:-100], pages_as_bands=True)


def test_overviews_and_described_bands_are_one_page():
    pyramid = paged((RGB, {}), (RGB[::2, ::2], {"subfiletype": 1}))
    for data, pixels in (pyramid, RGB), (tiff(STAINS.transpose(2, 0, 1)), STAINS):
        assert read_header(data).pages == 1
        assert np.array_equal(decoded(data, pages_as_bands=True), pixels)


def test_only_a_model_that_uses_pages_stores_the_field():
    assert "pages_as_bands" not in ModelSpec.of("mae").flat.to_dict()
    stored = ModelSpec.of("mae", pages_as_bands=True).flat.to_dict()
    assert ModelSpec.of(**stored).preprocessing.pages_as_bands
