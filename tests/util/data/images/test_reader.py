"""The evaluation transform, depth, bands, no-data and a data set's statistics."""

from __future__ import annotations

import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from support import ROOT
from support.images import gap, npy, opened, picture, pillow, reader, saved, tiff

from ipumae.util.data.codecs.picture import BadImage
from ipumae.util.data.images import resize
from ipumae.util.data.images.statistics import Survey, band_statistics, survey
from ipumae.util.errors import UserError

BANDS = np.random.default_rng(0).integers(0, 500, (32, 32, 13), np.uint16)
BANDS += np.arange(13, dtype=np.uint16) * 1000


class Files:
    def __init__(self, *payloads):
        self.payloads, self.reads = payloads, []

    def __len__(self):
        return len(self.payloads)

    def name(self, index):
        return f"file{index}"

    def read(self, index):
        self.reads.append(index)
        if self.payloads[index] is None:
            raise FileNotFoundError("gone")
        return self.payloads[index]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("route", [resize.resize, resize._by_rows, resize._by_matrices])
def test_resizing_equals_pillow(route, interpolation):
    rng = np.random.default_rng(0)
    method = Image.Resampling[interpolation.upper()]
    shapes = [
        (1, 1, 60, 60),
        (70, 1, 2, 60),
        (60, 60, 60, 9),
        *rng.integers(1, 110, (12, 4)).tolist(),
    ]
    for number, (height, width, rows, columns) in enumerate(shapes):
        pixels = rng.integers(0, 256, (height, width, (1, 3, 5, 2)[number % 4]), np.uint8)
        for source, tolerance in (pixels, 2), (pixels * np.float32(3) - 9, 1e-2):
            source.flags.writeable = False
            bands = [Image.fromarray(band) for band in source[:, ::-1].transpose(2, 0, 1)]
            # In two calls, since Pillow's versions differ in which pass they take first.
            bands = [band.resize((columns, height), method) for band in bands]
            expected = np.dstack([band.resize((columns, rows), method) for band in bands])
            ours = route(source[:, ::-1], (rows, columns), interpolation)
            assert ours.dtype == source.dtype and ours.flags.c_contiguous
            assert gap(ours, expected).max() <= tolerance
            assert abs(ours.mean() - expected.mean()) < 0.3 or pixels.size < 500


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [(64, 64), (32, 64), (64, 32)])
def test_evaluation_equals_timm(size, interpolation):
    from timm.data import create_transform
    from torchvision.transforms import InterpolationMode

    for shape in (150, 201), (203, 97), (30, 41), (73, 73):
        for crop_pct in 0.875, 0.95:
            pixels = picture(*shape)
            transform = create_transform(size, crop_pct=crop_pct, normalize=False)
            # Set here, since older timm ignores the argument for a non-square size.
            transform.transforms[0].interpolation = InterpolationMode(interpolation)
            theirs = transform(pillow(pixels))
            ours = reader(size, crop_pct=crop_pct, interpolation=interpolation).evaluation(pixels)
            assert gap(ours, theirs.permute(1, 2, 0).numpy()).max() <= 2


def test_a_large_scene_is_resized_in_strips_without_seams():
    pixels = np.random.default_rng(0).integers(0, 256, (500, 900, 3), np.uint8)
    ours = reader((400, 300), pixel_type="float32").evaluation(pixels)
    assert gap(ours * 255, pillow(pixels).resize((300, 400), Image.Resampling.BICUBIC)).max() < 1.5


def test_crop_pct_1_resizes_the_whole_image():
    pixels = picture(90, 200)
    expected = pillow(pixels).resize((64, 32), Image.Resampling.BICUBIC)
    assert gap(reader((32, 64)).evaluation(pixels), expected).max() <= 2
    assert np.array_equal(reader((90, 200)).evaluation(pixels), pixels)


def test_a_long_strip_is_cropped_before_it_is_enlarged():
    strip = np.zeros((2, 2_000_000, 1), np.uint8)
    strip[:, 999_990:1_000_010] = 200
    assert (reader((224, 224), 1, crop_pct=0.875).evaluation(strip) == 200).all()


@pytest.mark.parametrize(("side", "shrink"), [(127, 1), (128, 2), (255, 2), (259, 4), (520, 8)])
def test_reduced_scale_never_falls_below_the_need(side, shrink):
    data = saved(picture(side, 600), "JPEG", quality=90)
    draft = opened(data)
    draft.draft(None, (600 // shrink, side // shrink))
    expected = draft.resize((64, 64), Image.Resampling.BICUBIC)
    fast, exact = (reader((64, 64), fast_decode=on).evaluation(data) for on in (True, False))
    assert gap(fast, expected).max() <= 2
    assert gap(exact, opened(data).resize((64, 64), Image.Resampling.BICUBIC)).max() <= 2
    assert np.array_equal(fast, exact) == (shrink == 1)
    assert gap(fast, exact).mean() < 3


def test_a_twelve_bit_ramp_keeps_its_levels():
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    colour = imagecodecs.png_encode(np.dstack([ramp] * 3))
    for data in imagecodecs.png_encode(ramp), tiff(ramp, byteorder=">"), colour:
        pixels = reader((64, 64), 1, "float32").evaluation(data)
        assert pixels.dtype == np.float32
        np.testing.assert_allclose(pixels.ravel(), np.arange(4096) / 65535, rtol=1e-6)
        with pytest.raises(BadImage, match="--pixel_type float32"):
            reader((64, 64), 1).evaluation(data)


def test_signed_integers_are_scaled_and_floats_are_not():
    values = np.linspace(-1000, 3000, 32 * 32).reshape(32, 32, 1).astype(np.int16)
    deep = reader(channels=1, pixel_type="float32")
    assert gap(deep.evaluation(npy(values)), values / 32767).max() < 1e-7
    assert gap(deep.evaluation(npy(values.astype(float))), values).max() == 0


def test_grey_and_colour_convert():
    pixels = picture(32, 32)
    assert gap(reader(channels=1).evaluation(pixels), pillow(pixels).convert("L")).max() <= 1
    assert np.array_equal(reader().evaluation(pixels[:, :, :1]), pixels[:, :, [0, 0, 0]])


def test_bands_are_selected_and_a_wrong_count_is_refused():
    selecting = reader(pixel_type="float32", bands=(3, 2, 1), file_bands=13)
    assert gap(selecting.evaluation(tiff(BANDS)), BANDS[:, :, [3, 2, 1]] / 65535).max() < 1e-7
    four = tiff(BANDS[:, :, :4], photometric="rgb")
    for wrong, reason in [
        (selecting, "expected 13 bands, found 4"),
        (reader(pixel_type="float32"), "expected 3 bands, found 4"),
        (reader(channels=13, pixel_type="float32"), "expected 13 bands, found 4"),
        (reader(pixel_type="float32", bands=(0, 1, 4)), "at least 5 bands.*found 4"),
    ]:
        with pytest.raises(BadImage, match=reason):
            wrong.evaluation(four)


def test_alpha_is_a_band_for_those_who_ask():
    pixels = picture(32, 32, 4)
    data = saved(pixels, "PNG")
    assert np.array_equal(reader(channels=4).evaluation(data), pixels)
    selected = reader(bands=(3, 0, 1), file_bands=4).evaluation(data)
    assert np.array_equal(selected, pixels[:, :, [3, 0, 1]])
    assert survey(Files(data)).channels == 3
    assert survey(Files(data), bands=(3, 0, 1)).file_bands == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("marker", "nodata", "tag"),
    [
        (np.nan, None, None),
        (-np.inf, None, None),
        (-9999, -9999.0, None),
        (-9999, None, "-9999"),
        (np.finfo(np.float32).min, -3.4e38, None),
    ],
)
def test_no_data_is_filled_before_resizing_and_left_out_of_statistics(marker, nodata, tag):
    tile = picture().astype(np.float32) + 100
    filled, gaps = tile.copy(), tile.copy()
    filled[:4, :4], gaps[:4, :4], tile[:4, :4] = (110, 220, 330), np.nan, marker
    options = {"photometric": "rgb", "extratags": [(42113, "s", 0, tag, True)] if tag else []}
    data = tiff(tile, **options)
    deep = reader(pixel_type="float32", mean=(110, 220, 330), nodata=nodata)
    assert np.array_equal(deep.evaluation(data), deep.evaluation(filled))
    mean, std = band_statistics(Files(data), in_chans=3, nodata=nodata)
    np.testing.assert_allclose(mean, np.nanmean(gaps, axis=(0, 1), dtype=float))
    np.testing.assert_allclose(std, np.nanstd(gaps.astype(float), axis=(0, 1)))
    with pytest.raises(BadImage, match="nothing but no-data"):
        deep.evaluation(tiff(np.full_like(tile, marker), **options))


def test_no_data_in_integers():
    grey = np.full((32, 32, 1), 9, np.uint8)
    grey[0, 0] = 0
    pixels = reader(mean=(0.2, 0.4, 0.6), nodata=0.0).evaluation(grey)
    assert pixels[0, 0].tolist() == [51, 102, 153] and (pixels[1:] == 9).all()
    assert np.array_equal(reader(channels=1, nodata=-247.0).evaluation(grey), grey)  # 9 - 256


def test_an_undeclared_no_data_value_is_pointed_out(caplog):
    tile = np.ones((8, 8, 1), np.float32)
    band_statistics(Files(tile), in_chans=1)
    assert not caplog.records
    tile[0, 0] = -9999
    band_statistics(Files(tile), in_chans=1)
    assert "--nodata=-9999" in caplog.text


def test_statistics_follow_the_selection_and_pool_files():
    stray = BANDS[:, :, :4]
    files = Files(tiff(BANDS), npy(BANDS[:20] * 2), b"", None, stray)
    mean, std = band_statistics(files, in_chans=3, bands=(3, 2, 1))
    pooled = np.concatenate([BANDS, BANDS[:20] * 2])[:, :, [3, 2, 1]] / 65535
    np.testing.assert_allclose(mean, pooled.mean(axis=(0, 1)), rtol=1e-6)
    np.testing.assert_allclose(std, pooled.std(axis=(0, 1)), rtol=1e-6)
    assert band_statistics(Files(np.full((4, 4, 1), 255, np.uint8)), in_chans=1) == ((1.0,), (1.0,))


def test_survey():
    grey, colour = saved(picture(20, 30, 1), "PNG"), saved(picture(40, 90), "JPEG")
    assert survey(Files(grey, b"", None)) == Survey((20, 30), 1, 1, False)
    assert survey(Files(grey, grey, colour)) == Survey((20, 30), 1, 3, False)
    assert survey(Files(tiff(BANDS))) == Survey((32, 32), 13, 13, True)
    assert survey(Files(tiff(BANDS)), bands=(3, 2)) == Survey((32, 32), 13, 2, True)
    with pytest.raises(UserError, match=r"band 13.*have 13"):
        survey(Files(BANDS), bands=(13,))


@pytest.mark.parametrize("look", [survey, lambda files: band_statistics(files, in_chans=1)])
def test_the_sample_is_fixed_bounded_and_spread(look):
    first, second = (Files(*[picture(4, 4, 1)] * 100_000) for _ in range(2))
    assert look(first) == look(second) and first.reads == second.reads
    assert len(first.reads) <= 256 and np.ptp(first.reads) > 90_000
    with pytest.raises(UserError, match=r"file0: the file is empty\s+file1: gone"):
        look(Files(b"", None))
    with pytest.raises(UserError, match="no images"):
        look(Files())


def test_importing_loads_no_torch():
    code = "import sys, ipumae.util.data.images.reader; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
