import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from ipumae.core.models.vit.mae import PatchErrors
from ipumae.util.config.spec import ModelSpec
from ipumae.util.report.pictures import caption, rebuild, reconstruction_picture, thumbnail

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def case(size=(32, 32), bands=3, normalised=True, deep=False, rows=3):
    """A model's description, images, masks, and the targets that a perfect decoder returns."""
    rng = np.random.default_rng(0)
    spec = ModelSpec.of(
        kind="mae",
        input_size=size,
        patch_size=8,
        in_chans=bands,
        embed_dim=8,
        depth=1,
        num_heads=1,
        decoder_embed_dim=8,
        decoder_depth=1,
        decoder_num_heads=1,
        norm_pix_loss=normalised,
        mean=tuple(rng.uniform(0.3, 0.6, bands)),
        std=tuple(rng.uniform(0.1, 0.3, bands)),
    )
    images = rng.integers(0, 256, (rows, *size, bands), np.uint8)
    images[0, :16] = 255  # Flat patches have no deviation.
    if deep:
        images = images.astype(np.float32) / 4096
    order = np.stack([rng.permutation(spec.patches) for _ in range(rows)])
    pixels = (images / (1 if deep else 255) - spec.preprocessing.mean) / spec.preprocessing.std
    masked = order[:, spec.visible_patches :]
    targets = np.array([[patch(spec, x, i).ravel() for i in row] for x, row in zip(pixels, masked)])
    if normalised:
        targets -= targets.mean(-1, keepdims=True)
        targets /= np.sqrt(targets.var(-1, ddof=1, keepdims=True) + 1e-6)
    return spec, images, order, targets.astype(np.float32)


def patch(spec, image, index):
    row, column = divmod(index, spec.grid[1])
    return image[8 * row : 8 * row + 8, 8 * column : 8 * column + 8]


def places(picture, image, zoom):
    """Where an enlarged image appears in a picture, to within one level."""
    sheet = np.asarray(picture).astype(int)
    tile = image.repeat(zoom, 0).repeat(zoom, 1)
    height, width = tile.shape[:2]
    starts = np.argwhere((abs(sheet - tile[0, 0]) <= 1).all(-1)[:-height, :-width])
    return [
        (y, x) for y, x in starts if abs(sheet[y : y + height, x : x + width] - tile).max() <= 1
    ]


@pytest.fixture
def drawn(monkeypatch):
    """The text that is drawn into pictures, with its box and the picture's size."""
    found, draw = [], ImageDraw.ImageDraw.text

    def text(self, place, words, fill, font, anchor=None):
        found.append((words, self.textbbox(place, words, font, anchor), self.im.size))
        draw(self, place, words, fill, font, anchor)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", text)
    return found


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(
    ("size", "bands", "deep"), [((32, 32), 3, False), ((32, 64), 1, False), ((48, 16), 13, True)]
)
def test_a_decoder_that_returns_the_target_rebuilds_the_input(size, bands, deep, normalised):
    spec, images, order, targets = case(size, bands, normalised, deep)
    batch = {"images": torch.from_numpy(images), "order": torch.from_numpy(order)}
    assert PatchErrors(spec)(torch.from_numpy(targets), batch).max() < 1e-6
    before = images.copy()
    rebuilt = rebuild(spec, images, order, targets)
    np.testing.assert_allclose(rebuilt, images / (1 if deep else 255), atol=1e-5)
    np.testing.assert_array_equal(images, before)


def test_visible_patches_are_pasted_back_and_masked_ones_are_the_models():
    spec, images, order, targets = case((32, 64), normalised=False)
    rebuilt = rebuild(spec, images, order, np.zeros_like(targets))
    for place, index in enumerate(order[1]):
        visible = place < spec.visible_patches
        expected = (
            patch(spec, images[1], index) / 255 if visible else np.array(spec.preprocessing.mean)
        )
        assert abs(patch(spec, rebuilt[1], index) - expected).max() < 1e-6


@pytest.mark.parametrize(("size", "zoom"), [((32, 32), 4), ((32, 64), 2)])
def test_the_picture_shows_masked_rebuilt_and_original_in_a_row(size, zoom):
    spec, images, order, targets = case(size)
    picture = reconstruction_picture(spec, images, order, targets)
    rebuilt, original = places(picture, images[1], zoom)
    assert rebuilt[0] == original[0]
    left = 2 * rebuilt[1] - original[1]
    masked = np.asarray(picture)[rebuilt[0] :: zoom, left::zoom]
    for place, index in enumerate(order[1]):
        expected = patch(spec, images[1], index) if place < spec.visible_patches else 128
        assert (patch(spec, masked, index) == expected).all()
    assert places(reconstruction_picture(spec, images, order, -targets), images[1], zoom) == [
        original
    ]


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(("size", "rows"), [((32, 32), 1), ((64, 16), 7)])
def test_the_caption_is_honest_and_drawn_whole(normalised, size, rows, drawn):
    spec, *arrays = case(size, normalised=normalised, rows=rows)
    assert ("true patch statistics" in caption(spec)) == normalised
    assert "12 of 16 patches" in caption(spec)
    reconstruction_picture(spec, *arrays)
    text = " ".join(words for words, _, _ in drawn)
    assert text.startswith("Masked Rebuilt Original") and text.endswith(caption(spec))
    for _, (left, top, right, bottom), (width, height) in drawn:
        assert 0 <= left < right <= width and 0 <= top < bottom <= height


@pytest.mark.parametrize("bands", [2, 13])
def test_deep_images_and_a_diverged_model_are_drawn(bands, drawn):
    spec, images, order, targets = case(bands=bands, deep=True)
    targets[0], targets[1] = np.nan, np.inf
    reconstruction_picture(spec, images, order, targets)
    text = " ".join(words for words, _, _ in drawn)
    assert f"Of {bands} bands" in text and "Contrast is stretched" in text


def opened(pixels):
    picture = Image.open(io.BytesIO(base64.b64decode(thumbnail(pixels))))
    assert picture.format == "PNG"
    return np.asarray(picture)


def test_a_thumbnail_is_small_and_keeps_8_bit_pixels():
    image = case()[1][1] // 2
    np.testing.assert_array_equal(opened(image), image)
    assert opened(np.zeros((224, 448, 1), np.uint8)).shape == (56, 112, 3)


def test_a_deep_thumbnail_is_stretched():
    ramp = np.linspace(0, 4095 / 65535, 1024, dtype=np.float32).reshape(32, 32, 1)
    ramp[5, 5] = np.nan
    assert len(np.unique(opened(ramp))) == 256
    spot = np.zeros((32, 32, 1), np.float32)
    spot[3, 3] = 0.01
    assert opened(spot)[3, 3, 0] == 255
    assert (opened(np.full((8, 8, 4), 0.2, np.float32)) == 51).all()
    assert not opened(np.full((8, 8, 4), np.nan, np.float32)).any()
