"""Training views: their distribution, their depth, and that they depend on the generator alone."""

from __future__ import annotations

import logging
import pickle
import random

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image
from support.images import gap, opened, picture, pillow, reader, saved
from timm.data import auto_augment
from timm.data.random_erasing import RandomErasing
from torchvision import transforms

from ipumae.util.config.settings import AugmentSettings
from ipumae.util.data.augment.augmenter import Augmenter
from ipumae.util.data.augment.distort import distort
from ipumae.util.data.augment.rand_augment import Policy
from ipumae.util.data.augment.warp import WARPS
from ipumae.util.data.codecs import jpeg
from ipumae.util.data.codecs.decoding import decode
from ipumae.util.data.codecs.picture import BadImage
from ipumae.util.errors import UserError

RAND = "rand-m9-mstd0.5-inc1"
STILL = {"crop_scale": (1.0, 1.0), "crop_ratio": (1.0, 1.0), "hflip": 0.0}
EVERYTHING = {"aa": RAND, "color_jitter": 0.4, "reprob": 0.5, "vflip": 0.5, "rot90": True}


def augmenter(source, **settings):
    return Augmenter(source, AugmentSettings(**settings))


def views(augment, payload, count=20, erase=True):
    return augment(payload, [np.random.default_rng(i) for i in range(count)], [erase] * count)


def one_by_one(augment, payload, count=20):
    return [augment(payload, [np.random.default_rng(i)], [True])[0] for i in range(count)]


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.mark.parametrize("shape", [(90, 120), (20, 300)])
def test_crops_are_distributed_as_torchvisions(shape):
    # Each pixel holds its own position, so a view's ramps tell its box.
    positions = np.mgrid[: shape[0], : shape[1]].transpose(1, 2, 0).astype(np.float32)
    augment = augmenter(reader((16, 16), 2, "float32", interpolation="bilinear"), hflip=0.0)
    ours = [
        [*(view[7, 7] + view[8, 8]) / 2 + 0.5, *(view[12, 12] - view[4, 4]) * 2]
        for view in views(augment, positions, 1500)
    ]
    torch.manual_seed(0)
    draw = transforms.RandomResizedCrop.get_params
    boxes = [draw(torch.empty(1, *shape), (0.2, 1.0), (3 / 4, 4 / 3)) for _ in range(1500)]
    theirs = [(y + h / 2, x + w / 2, h, w) for y, x, h, w in boxes]
    assert gap(*(np.percentile(b, [10, 50, 90], axis=0) for b in (ours, theirs))).max() < 3


@pytest.mark.parametrize("side", [8, 96])
def test_flips_and_turns_are_exact(side):
    pixels, source = picture(side, side), reader((side, side))
    for flips, expected in [
        ({}, pixels),
        ({"hflip": 1.0}, pixels[:, ::-1]),
        ({"vflip": 1.0}, pixels[::-1]),
        ({"hflip": 1.0, "vflip": 1.0}, pixels[::-1, ::-1]),
    ]:
        assert np.array_equal(
            views(augmenter(source, **{**STILL, **flips}), pixels, 1)[0], expected
        )
    seen = views(augmenter(source, **{**STILL, "hflip": 0.5, "rot90": True}), pixels, 60)
    symmetries = [np.rot90(each, k) for each in (pixels, pixels[::-1]) for k in range(4)]
    assert {view.tobytes() for view in seen} == {each.tobytes() for each in symmetries}
    seen = views(augmenter(source, **{**STILL, "hflip": 0.25}), pixels, 200)
    assert 30 < sum(not np.array_equal(view, pixels) for view in seen) < 70


def test_a_non_square_view_turns_without_stretching():
    positions = np.mgrid[:100, :100].transpose(1, 2, 0).astype(np.float32)
    source = reader((16, 32), 2, "float32")
    directions = set()
    for view in views(augmenter(source, crop_ratio=(1.0, 1.0), hflip=0.0, rot90=True), positions):
        assert view.shape == (16, 32, 2)
        down, across = view[12, 4] - view[4, 4], view[4, 12] - view[4, 4]
        assert np.linalg.norm(down) == pytest.approx(np.linalg.norm(across), rel=0.05)
        directions.add(tuple(np.sign(across.round())))
    assert len(directions) == 4


@pytest.mark.parametrize("crops", [1, 4])
def test_a_view_depends_on_its_generator_alone(crops):
    data = saved(picture(170, 200), "JPEG")
    augment = augmenter(reader((32, 48)), crops_per_image=crops, **EVERYTHING)
    seed_globals(1)
    together = views(augment, data)
    after = random.random(), np.random.random(), torch.rand(1).item()
    seed_globals(1)
    assert after == (random.random(), np.random.random(), torch.rand(1).item())
    apart = one_by_one(pickle.loads(pickle.dumps(augment)), data)
    assert np.array_equal(together, apart)
    assert len({view.tobytes() for view in together}) == len(together)


def test_several_crops_take_one_decode_at_a_scale_that_covers_each(monkeypatch):
    shapes, real = [], simplejpeg.decode_jpeg

    def watched(*args, **options):
        shapes.append(options["buffer"].shape[:2])
        return real(*args, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    views(augmenter(reader(), crops_per_image=20), saved(picture(300, 300), "JPEG"))
    assert shapes == [(150, 150)]  # The smallest crop has a side of 116 pixels.


@pytest.mark.parametrize(
    "options",
    [{"subsampling": kind} for kind in (0, 1, 2)]
    + [{"progressive": True}, {"restart_marker_rows": 1}],
)
def test_stopping_at_the_crops_last_row_changes_nothing(options, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (203, 131, 3), np.uint8)
    data = saved(noise, "JPEG", **options)
    augment = augmenter(reader(fast_decode=False), crop_scale=(0.02, 0.5))
    expected = views(augment, np.asarray(opened(data)))
    monkeypatch.setattr("PIL.JpegImagePlugin.JpegImageFile", None)  # The fallback is not needed.
    assert np.array_equal(one_by_one(augment, data), expected)
    load = jpeg.open_jpeg(data).load
    for shrink in 1, 2, 4, 8:
        whole = load(shrink, 203)
        for rows in range(1, 203, 7):
            needed = -(-rows // shrink)
            assert np.array_equal(load(shrink, rows)[:needed], whole[:needed])
    assert (len(load(1, 50)) < 70) == ("subsampling" in options)


@pytest.mark.parametrize("orientation", [1, 2, 3, 6])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_reduced_scale_shows_the_same_crop(mode, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(pillow(picture(301, 403)).convert(mode), "JPEG", exif=exif)
    augment = augmenter(reader())
    for fast, exact in zip(one_by_one(augment, data, 5), views(augment, decode(data), 5)):
        assert 0 < gap(fast, exact).mean() < 5


def test_a_cut_jpeg_is_bad_even_if_the_crop_ends_above_the_cut():
    data = saved(picture(200, 200), "JPEG")[:-100]
    for seed in range(10):
        with pytest.raises(BadImage, match="cut short"):
            augmenter(reader())(data, [np.random.default_rng(seed)], [True])


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("name", WARPS)
def test_geometry_equals_timms(name, interpolation):
    pixels, fill = picture(), (10, 120, 240)
    unit = 30 if name in ("Rotate", "TranslateX", "TranslateY") else 0.45
    for amount in unit * np.array([-0.93, 0, 0.317, 1.01, 4.1]):
        theirs = auto_augment.NAME_TO_OP[name](
            pillow(pixels), amount, fillcolor=fill, resample=Image.Resampling[interpolation.upper()]
        )
        ours = WARPS[name](pixels, float(amount), np.uint8(fill), interpolation)
        assert np.percentile(gap(ours, theirs), 99.9) <= (3 if name == "Rotate" else 1)
        deep = WARPS[name](
            pixels / np.float32(255), float(amount), np.float32(fill) / 255, interpolation
        )
        assert gap(deep * 255, ours).max() < 0.51


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", [RAND, "rand-m7-n3-tweights", "original", "3a", "augmix-m5-w2"])
def test_policies_equal_timms(name, channels):
    pixels = picture(32, 32, channels)
    policy = Policy(reader(channels=channels), AugmentSettings(aa=name))
    options = {"translate_const": 14, "img_mean": (128,) * channels, "interpolation": 3}
    if name.startswith("augmix"):
        theirs = auto_augment.augment_and_mix_transform(name, {**options, "translate_pct": 0.3})
    elif name.startswith("rand"):
        theirs = auto_augment.rand_augment_transform(name, options)
    else:
        theirs = auto_augment.auto_augment_transform(name, options)
    gaps = []
    for seed in range(40):
        random.seed(seed)
        np.random.seed(seed)
        gaps.append(gap(policy.distort(pixels.copy(), seed), theirs(pillow(pixels))).mean())
    # Pillow truncates where we round, and a threshold or an equalisation magnifies that.
    assert np.median(gaps) < 0.6 and max(gaps) < 5


def test_jitter_applies_beside_a_policy():
    pixels = picture(32, 32)
    plain, both = (Policy(reader(), AugmentSettings(aa=RAND, color_jitter=j)) for j in (0, 0.4))
    for seed in range(5):
        torch.manual_seed(seed)
        expected = transforms.ColorJitter(0.4, 0.4, 0.4)(pillow(plain.distort(pixels, seed)))
        assert np.array_equal(both.distort(pixels, seed), expected)


@pytest.mark.parametrize("mode", ["pixel", "rand", "const"])
def test_erasing_equals_timms_in_normalised_space(mode):
    mean, std = np.float32([0.2, 0.5, 0.7]), np.float32([0.1, 0.2, 0.3])
    source = reader(mean=tuple(mean), std=tuple(std))
    policy = Policy(source, AugmentSettings(reprob=1.0, remode=mode, recount=3))
    for seed in range(5):
        eight = picture(32, 48)
        deep = eight / np.float32(255)
        seed_globals(seed)
        normalised = torch.from_numpy((deep - mean) / std).permute(2, 0, 1)
        erased = RandomErasing(1.0, mode=mode, max_count=3, device="cpu")(normalised)
        expected = erased.permute(1, 2, 0).numpy() * std + mean
        policy.erase(deep, seed)
        policy.erase(eight, seed)
        assert gap(deep, expected).max() < 1e-6
        assert gap(eight, expected.clip(0, 1) * 255).max() < 0.51


def test_erasing_heeds_its_chance_and_flag_and_spares_the_payload():
    pixels = picture(32, 32)
    augment = augmenter(reader(), reprob=0.25, **STILL)
    assert 30 < sum(not np.array_equal(view, pixels) for view in views(augment, pixels, 200)) < 70
    assert all(np.array_equal(view, pixels) for view in views(augment, pixels, erase=False))
    assert np.array_equal(pixels, picture(32, 32))


def test_deep_pixels_keep_their_depth_and_the_log_says_what_is_left_out(caplog):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64, 1)
    source = reader((64, 64), 1, "float32", mean=(0.03,))
    with caplog.at_level(logging.INFO, "ipumae"):
        augment = augmenter(source, aa=RAND, color_jitter=0.4, **STILL)
        seen = views(augment, ramp, 40)
    (record,) = caplog.records
    assert "Solarize" in record.message and "--color_jitter" in record.message
    assert "Rotate" not in record.message
    assert all(len(np.unique(view)) > 1000 and view.max() < 0.07 for view in seen)
    assert 5 < sum(np.array_equal(view, source.evaluation(ramp)) for view in seen) < 35


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pixel_type", ["uint8", "float32"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 13])
def test_any_size_and_band_count_gives_the_models_input(channels, pixel_type):
    augment = augmenter(reader((16, 56), channels, pixel_type), **EVERYTHING)
    for shape in (1, 1), (1, 90), (70, 3), (16, 56), (60, 80):
        pixels = picture(*shape, channels)
        pixels.flags.writeable = False
        payloads = [pixels, saved(pixels, "JPEG")] if channels in (1, 3) else [pixels]
        for view in (view for payload in payloads for view in views(augment, payload, 8)):
            assert (view.shape, view.dtype) == ((16, 56, channels), pixel_type)
            assert view.flags.c_contiguous and view.flags.writeable and np.isfinite(view).all()


def test_a_crop_that_lands_on_no_data_is_the_mean():
    tile = np.full((64, 64, 1), np.nan, np.float32)
    tile[0, 0] = 0.5
    seen = views(augmenter(reader(channels=1, pixel_type="float32")), tile)
    np.testing.assert_allclose(seen, 0.5, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"aa": name} for name in ("rand-mm9", "rand-m", "rand-tall", "v9", "rand-n99-tweights")]
    + [{"aa": "augmix-m3"}, {"crop_scale": (0.9, 0.1)}, {"crop_ratio": (2.0, 1.0)}],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(UserError, match=f"--{next(iter(settings))}"):
        augmenter(reader(pixel_type="float32"), **settings)


@pytest.mark.parametrize(("bands", "dtype"), [(1, np.uint8), (5, np.float32)])
def test_shift_tone_and_cutout_at_any_depth(bands, dtype):
    view, mean = picture(20, 30, bands).astype(dtype), np.full(bands, 0.4)

    def distorted(seed, **options):
        return distort(view.copy(), AugmentSettings(**options), mean, np.random.default_rng(seed))

    padded, moves = np.pad(view, ((2, 2), (3, 3), (0, 0)), "edge"), set()
    for seed in range(200):
        moved = distorted(seed, shift=0.1)
        (move,) = [x for x in np.ndindex(5, 7) if (padded[x[0] :, x[1] :][:20, :30] == moved).all()]
        moves.add(move)
    assert len(moves) > 30
    toned = distorted(1, tone=0.5)
    assert toned.dtype == dtype and (toned != view).any()
    assert (np.diff(toned.ravel()[view.ravel().argsort()].astype(float)) >= 0).all()
    boxes = [(distorted(seed, cutout=0.5) != view).any(-1).sum() for seed in range(40)]
    assert 30 < min(boxes) < 140 < max(boxes) <= 10 * 15
