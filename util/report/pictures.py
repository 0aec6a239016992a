"""Pictures of a model's input: thumbnails, heat maps, and what an MAE rebuilds."""

from __future__ import annotations

import base64
import io
import math
import textwrap
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..config.spec import ModelSpec
from ..data.codecs.picture import Payload
from ..data.images.reader import Box, Reader, Region

_TARGET_EPS = 1e-6  # The model's own, in the deviation that normalises a target patch.
_TITLES = ("Masked", "Rebuilt", "Original")
_LEAST_TILE = 128
_THUMBNAIL_SIDE = 112
_STRETCH_PERCENTILES = (0.5, 99.5)
_MASK_GREY = 128
_LEAST_HEATMAP_SIDE = 640
# From no evidence to the most. Brightness rises throughout, so the order survives colour blindness.
_HEAT = np.array([(0, 0, 30), (90, 15, 110), (200, 50, 70), (250, 140, 10), (255, 250, 160)])
_HEAT_OPACITY = 0.65


def rebuild(
    spec: ModelSpec, images: np.ndarray, order: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Float32 [N, H, W, C] on a scale of 0 to 1, not clipped: predictions among visible patches.

    `images` is [N, H, W, C], uint8 or float on that scale. `order` is [N, patches], visible
    first, and `predicted` is the model's output for the rest, [N, masked, values].
    """
    patches = _cut(spec, images.astype(np.float32) / (255 if images.dtype == np.uint8 else 1))
    fed = spec.preprocessing
    mean, std = (np.tile(values, spec.vit.patch_size**2) for values in (fed.mean, fed.std))
    masked = np.arange(len(images))[:, None], order[:, spec.visible_patches :]
    if spec.decoder.norm_pix_loss:
        true = (patches[masked] - mean) / std
        variance = true.var(-1, ddof=min(1, spec.patch_values - 1), keepdims=True)
        predicted = predicted * np.sqrt(variance + _TARGET_EPS) + true.mean(-1, keepdims=True)
    patches[masked] = predicted * std + mean
    return _join(spec, patches)


def masked_pixels(spec: ModelSpec, order: np.ndarray) -> np.ndarray:
    """bool [N, H, W]: what the model did not see."""
    hidden = np.zeros((len(order), spec.patches), bool)
    np.put_along_axis(hidden, order[:, spec.visible_patches :], True, axis=1)
    side = spec.vit.patch_size
    return hidden.reshape(-1, *spec.grid).repeat(side, 1).repeat(side, 2)


def caption(spec: ModelSpec) -> str:
    """What in a reconstruction comes from the model, and what does not."""
    hidden = spec.patches - spec.visible_patches
    source = provenance(spec.decoder.norm_pix_loss)
    return f"{hidden} of {spec.patches} patches were masked. {source}"


def provenance(norm_pix_loss: bool) -> str:
    """The part of the caption that needs no model."""
    text = "Visible patches are pasted back from the original."
    if not norm_pix_loss:
        return f"{text} The masked ones are the model's prediction alone."
    return (
        f"{text} The model predicts normalised patches, so true patch statistics (each masked "
        "patch's mean and standard deviation) were used to draw them: brightness and contrast come "
        "from the original, not from the model."
    )


def reconstruction_picture(
    spec: ModelSpec, images: np.ndarray, order: np.ndarray, predicted: np.ndarray
) -> Image.Image:
    """Masked, rebuilt and original side by side, with a caption. Arguments are `rebuild`'s."""
    hidden = masked_pixels(spec, order)
    triplets = []
    for image, rebuilt, mask in zip(images, rebuild(spec, images, order, predicted), hidden):
        low, high = _display_range(image)
        original = _shown(image, low, high)
        masked = np.where(mask[..., None], np.uint8(_MASK_GREY), original)
        scale = 255 if image.dtype == np.uint8 else 1
        triplets.append((masked, _shown(rebuilt * scale, low, high), original))

    notes, fed = [caption(spec)], spec.preprocessing
    if fed.in_chans not in (1, 3):
        shown = "the first is" if fed.in_chans == 2 else "the first three are"
        notes.append(f"Of {fed.in_chans} bands, {shown} shown.")
    if images.dtype != np.uint8:
        notes.append("Contrast is stretched for display, alike in an image's three views.")
    return _sheet(triplets, fed.input_size, " ".join(notes))


def heatmap_picture(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """One [H, W, C] image under its [H, W] map, enlarged if it is small."""
    drawn = _under(_shown(pixels, *_display_range(pixels)), heat)
    zoom = math.ceil(_LEAST_HEATMAP_SIDE / max(heat.shape))
    return Image.fromarray(drawn.repeat(zoom, 0).repeat(zoom, 1))


def heatmap_thumbnail(pixels: np.ndarray, heat: np.ndarray) -> str:
    """A JPEG in base64: the image, and beside it the same under its map."""
    shown = _shown(pixels, *_display_range(pixels))
    picture = Image.fromarray(np.hstack([shown, _under(shown, heat)]))
    picture.thumbnail((_LEAST_HEATMAP_SIDE, _LEAST_HEATMAP_SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode("ascii")


def thumbnail(pixels: np.ndarray, heat: np.ndarray | None = None) -> str:
    """A small PNG of one [H, W, C] image, in base64; with `heat`, under that [H, W] map."""
    shown = _shown(pixels, *_display_range(pixels))
    picture = Image.fromarray(shown if heat is None else _under(shown, heat))
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode("ascii")


def preview(reader: Reader, payload: Payload, side: int, format: str = "JPEG") -> bytes:
    """A whole image in its own proportions, with at most `side` as its longer one."""
    header = (image := replace(reader, pixel_type="float32").open(payload)).header
    reader = replace(reader, pixel_type="uint8" if header.dtype == np.uint8 else "float32")
    box, zoom = Box(0, 0, header.height, header.width), side / max(header.height, header.width)
    size = max(1, round(min(1, zoom) * box.height)), max(1, round(min(1, zoom) * box.width))
    (pixels,) = reader.regions(image, [Region(box, size, reader.shrink(image, box, size))])
    file = io.BytesIO()
    picture = Image.fromarray(_shown(pixels, *_display_range(pixels)))
    picture.save(file, format, quality=90 if zoom < 2 else 100, subsampling=0, compress_level=1)
    return file.getvalue()


def _under(shown: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The image turns grey, so that all colour is the map's."""
    stops = np.linspace(0, 1, len(_HEAT))
    colour = np.stack([np.interp(heat, stops, band) for band in _HEAT.T], axis=-1)
    grey = shown.mean(-1, keepdims=True)
    return np.rint(_HEAT_OPACITY * colour + (1 - _HEAT_OPACITY) * grey).astype(np.uint8)


def _cut(spec: ModelSpec, images: np.ndarray) -> np.ndarray:
    (down, across), side = spec.grid, spec.vit.patch_size
    cells = images.reshape(-1, down, side, across, side * spec.preprocessing.in_chans)
    return cells.swapaxes(2, 3).reshape(-1, spec.patches, spec.patch_values)


def _join(spec: ModelSpec, patches: np.ndarray) -> np.ndarray:
    side, fed = spec.vit.patch_size, spec.preprocessing
    cells = patches.reshape(-1, *spec.grid, side, side * fed.in_chans)
    return cells.swapaxes(2, 3).reshape(-1, *fed.image_shape)


def _three_bands(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., [0, 1, 2] if pixels.shape[-1] >= 3 else [0, 0, 0]]


def _display_range(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values of each shown band that become black and white."""
    low, high = np.zeros(3), np.full(3, 255.0 if pixels.dtype == np.uint8 else 1.0)
    if pixels.dtype == np.uint8:
        return low, high
    for index, band in enumerate(_three_bands(pixels).reshape(-1, 3).T):
        values = band[np.isfinite(band)]
        # A small bright object on a flat ground falls outside the percentiles.
        for percentiles in (_STRETCH_PERCENTILES, (0, 100)) if len(values) else ():
            ends = np.percentile(values, percentiles)
            if ends[0] < ends[1]:
                low[index], high[index] = ends
                break
    return low, high


def _shown(pixels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    shares = np.nan_to_num((_three_bands(pixels) - low) / (high - low))
    return np.rint(shares.clip(0, 1) * 255).astype(np.uint8)


def _columns(count: int, height: int, width: int) -> int:
    """Triplets in a row, for a sheet near 3:2 with few empty places."""

    def cost(columns: int) -> float:
        rows = -(-count // columns)
        shape = 3 * columns * width / (rows * height)
        return abs(math.log(shape / 1.5)) + 4 * (rows * columns - count) / count

    return min(range(1, count + 1), key=cost)


def _sheet(
    triplets: list[tuple[np.ndarray, np.ndarray, np.ndarray]], size: tuple[int, int], note: str
) -> Image.Image:
    zoom = math.ceil(max(_LEAST_TILE / max(size), 0.75 * _LEAST_TILE / size[1]))
    height, width = size[0] * zoom, size[1] * zoom
    columns = _columns(len(triplets), height, width)
    rows = -(-len(triplets) // columns)
    letter = max(13, min(width // 6, columns * width // 25))
    gap, margin, line = max(2, letter // 4), letter + 4, round(letter * 1.4)
    across, down = 3 * width + 2 * gap + margin, height + 2 * gap
    top, full_width = margin + line + gap, margin + columns * across

    font = ImageFont.load_default(letter)
    fitting = int(len(note) * (full_width - 2 * margin) / font.getlength(note))
    for letters in range(max(1, fitting), 0, -2):
        lines = textwrap.wrap(note, letters)
        if max(map(font.getlength, lines)) <= full_width - 2 * margin:
            break
    bottom = top + rows * down + gap
    sheet = Image.new("RGB", (full_width, bottom + len(lines) * line + margin), "white")
    draw = ImageDraw.Draw(sheet)
    for index, triplet in enumerate(triplets):
        row, column = divmod(index, columns)
        for place, (title, tile) in enumerate(zip(_TITLES, triplet)):
            left = margin + column * across + place * (width + gap)
            enlarged = Image.fromarray(tile.repeat(zoom, 0).repeat(zoom, 1))
            sheet.paste(enlarged, (left, top + row * down))
            if row == 0:
                draw.text((left + width / 2, margin), title, "#1b2230", font, anchor="ma")
    for index, text in enumerate(lines):
        draw.text((margin, bottom + index * line), text, "#4a5466", font)
    return sheet
