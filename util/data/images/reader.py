"""Decoding, cropping and resizing a file to a model's input, and the evaluation transform."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Sequence

import numpy as np

from ...config.settings import MAX_PIXELS, Settings
from ...config.spec import Preprocessing
from ..codecs.decoding import OpenImage
from ..codecs.picture import UINT8, BadImage, Header, Payload
from ..codecs.size_limit import out_of_memory_error
from .pixels import (
    compact,
    in_pixel_units,
    keeps_alpha,
    match_bands,
    may_lack_data,
    no_data,
    select,
    to_channels,
    to_float,
)
from .resize import resize

# libjpeg offers every eighth, but the others have no vector code and gain nothing.
_SHRINKS = (8, 4, 2)
# A strip is cropped before it is resized once that would make it this many inputs long.
_LONGEST = 16
#: In standard deviations. Real pixels stay far below; 0-to-255 floats and -9999 do not.
IMPLAUSIBLE = 300
_OVERSHOOT, _FAINT, _MUCH = 1.5, 0.02, 0.05


class Box(NamedTuple):
    """A part of the upright, full-size image."""

    top: int
    left: int
    height: int
    width: int


class Region(NamedTuple):
    """A box, the size to give it, and the factor by which the decoder may shrink it first."""

    box: Box
    size: tuple[int, int]
    shrink: int


@dataclass(frozen=True)
class Reader:
    """Gives [H, W, in_chans] pixels of `pixel_type`, not yet normalised. Raises BadImage."""

    spec: Preprocessing
    pixel_type: str = "uint8"
    max_pixels: int = MAX_PIXELS
    fast_decode: bool = True
    #: Whether `evaluation` gives an 8-bit file the rounding of uint8 pixels, even as float32.
    own_depth: bool = False
    #: The fewest pixels that a JPEG is decoded with, so that other readers can share its decode.
    least_decoded: int = 0

    @classmethod
    def of(cls, spec: Preprocessing, s: Settings) -> Reader:
        return cls(spec, s.pixel_type or "uint8", s.max_pixels, s.fast_decode)

    def evaluation(self, payload: Payload) -> np.ndarray:
        """The shorter side resized and the centre cropped; at `crop_pct` 1, the whole resized."""
        image = self.open(payload)
        is_plain = image.header.dtype == UINT8 and image.header.gain(self.spec.white_level) == 1
        if self.own_depth and self.pixel_type != "uint8" and is_plain:
            return to_float(replace(self, pixel_type="uint8")._centre(image))
        pixels = self._centre(image)
        if self.own_depth and image.header.dtype != UINT8:
            self._check_scale(pixels, image.header.dtype)
        return pixels

    def _check_scale(self, pixels: np.ndarray, dtype: np.dtype) -> None:
        """Refuse an image whose values are far above or below the range that the weights expect."""
        mean, std = np.array(self.spec.mean), np.array(self.spec.std)
        if ((np.abs(pixels - mean) > IMPLAUSIBLE * std) & (np.abs(pixels) > 2)).mean() > _MUCH:
            raise BadImage(
                f"its values, from {pixels.min():g} to {pixels.max():g}, are on another scale than "
                f"the weights expect (about {mean.mean():.3g}). If one marks missing data, pass "
                "--nodata; else scale them as in training"
            )
        if dtype.kind == "f":
            return
        top, expected = np.iinfo(dtype).max, mean.mean() + std.mean()
        is_faint = pixels.min() + 1 / top < pixels.max() <= _OVERSHOOT * 255 / top
        if is_faint and 255 / top < _FAINT * expected:
            raise BadImage(
                f"its {dtype} values end at about {pixels.max() * top:.0f}, and that type has "
                f"a scale of 0 to {top:,}. If their scale is 0 to 255, give them as uint8"
            )

    def _centre(self, image: OpenImage) -> np.ndarray:
        height, width = image.header.height, image.header.width
        rows, columns = self.spec.input_size
        box, size = Box(0, 0, height, width), self._size_before_crop(height, width)
        if size[0] > _LONGEST * rows or size[1] > _LONGEST * columns:
            kept = max(1, round(height * rows / size[0])), max(1, round(width * columns / size[1]))
            box, size = Box((height - kept[0]) // 2, (width - kept[1]) // 2, *kept), (rows, columns)
        (pixels,) = self.regions(image, [Region(box, size, self.shrink(image, box, size))])
        if size == (rows, columns):
            return pixels
        top, left = round((size[0] - rows) / 2), round((size[1] - columns) / 2)
        return compact(pixels[top : top + rows, left : left + columns])

    def _size_before_crop(self, height: int, width: int) -> tuple[int, int]:
        if self.spec.crop_pct >= 1:
            return self.spec.input_size
        rows, columns = (int(side / self.spec.crop_pct) for side in self.spec.input_size)
        if rows == columns:  # torchvision rounds down here, and timm to the nearest below.
            shorter = min(height, width)
            return rows * height // shorter, columns * width // shorter
        ratio = min(height / rows, width / columns)
        return round(height / ratio), round(width / ratio)

    def open(self, payload: Payload) -> OpenImage:
        image = OpenImage(payload, self.max_pixels, self.spec.pages_as_bands)
        if self.pixel_type == "uint8" and image.header.dtype != UINT8:
            raise BadImage(
                f"its {image.header.dtype} values would lose their depth as 8-bit pixels; "
                "pass --pixel_type float32"
            )
        return image

    def shrink(self, image: OpenImage, box: Box, size: tuple[int, int]) -> int:
        """The most that the decoder may shrink the image by, with `box` still covering `size`."""
        # Averaging in the decoder would blend a no-data value into its neighbours.
        if self.fast_decode and image.header.format == "JPEG" and self.spec.nodata is None:
            for shrink in _SHRINKS:
                covers = box.height >= shrink * size[0] and box.width >= shrink * size[1]
                if covers and box.height * box.width >= shrink**2 * self.least_decoded:
                    return shrink
        return 1

    def regions(
        self, image: OpenImage, regions: Sequence[Region], stop_early: bool = False
    ) -> list[np.ndarray]:
        """Each region as a new array, from one decode for each distinct `shrink`."""
        try:
            return self._regions(image, regions, stop_early)
        except MemoryError as error:
            raise out_of_memory_error(image.header.nbytes, error) from None

    def _regions(
        self, image: OpenImage, regions: Sequence[Region], stop_early: bool
    ) -> list[np.ndarray]:
        spec = self.spec
        rows = 0
        if stop_early and spec.nodata is None:
            rows = max((box.top + box.height for box, _, _ in regions), default=0)
        decoded: dict[int, np.ndarray] = {}
        results = []
        for box, size, shrink in regions:
            if shrink not in decoded:
                whole = image.pixels(shrink, rows, keeps_alpha(spec.in_chans, spec.bands))
                decoded[shrink] = match_bands(whole, spec.in_chans, spec.bands, spec.file_bands)
            top, left, bottom, right = (
                (edge + shrink // 2) // shrink
                for edge in (box.top, box.left, box.top + box.height, box.left + box.width)
            )
            whole = decoded[shrink]
            part = self._convert(whole[top:bottom, left:right], whole, image.header)
            results.append(to_channels(resize(part, size, spec.interpolation), spec.in_chans))
        return results

    def _convert(self, part: np.ndarray, whole: np.ndarray, header: Header) -> np.ndarray:
        """The model's bands and type, with gaps filled. Grey stays one band if it has no gaps."""
        spec, declared = self.spec, header.nodata
        stored = select(part, spec.bands)
        part = stored if self.pixel_type == "uint8" else to_float(stored)
        if (gain := header.gain(spec.white_level)) != 1:
            part = to_float(stored) * np.float32(gain)
        if may_lack_data(stored, spec.nodata, declared):
            missing = no_data(stored, spec.nodata, declared)
            if missing.all() and no_data(select(whole, spec.bands), spec.nodata, declared).all():
                raise BadImage("it holds nothing but no-data values")
            if missing.any():
                part = np.where(missing, in_pixel_units(np.array(spec.mean), part.dtype), part)
        return to_channels(part, 1) if spec.in_chans == 1 else part
