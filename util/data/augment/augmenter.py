"""Training views: a random resized crop, turns and flips, then timm's operations."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ...config.settings import AugmentSettings
from ...errors import UserError
from ..codecs.decoding import OpenImage
from ..codecs.picture import Payload
from ..images.pixels import compact
from ..images.reader import Box, Reader, Region
from .distort import distort
from .rand_augment import Policy

_ATTEMPTS = 10
# A view takes this many numbers from its generator, whatever the settings and the image.
_DRAWS = 8 + 2 * _ATTEMPTS
_TOP, _LEFT, _TURN, _HFLIP, _VFLIP, _POLICY, _ERASE, _ERASE_SEED, _SHAPES = range(9)
# From this many values, torch's vector flip repays the cost of calling it.
_LARGE = 20_000


class Augmenter:
    """Each view is a pure function of the payload and that view's generator."""

    def __init__(self, reader: Reader, settings: AugmentSettings) -> None:
        for name in ("crop_scale", "crop_ratio"):
            least, most = getattr(settings, name)
            if least > most:
                raise UserError(f"--{name} {least:g} {most:g} must give the smaller value first.")
        self.reader = reader
        self.settings = settings
        self._mean = np.array(reader.spec.mean)
        self._policy = Policy(reader, settings)

    def __call__(
        self, payload: Payload, rngs: Sequence[np.random.Generator], erase: Sequence[bool]
    ) -> list[np.ndarray]:
        """A new C-contiguous view for each generator. `erase` says which may be erased."""
        settings = self.settings
        image = self.reader.open(payload)
        draws = [rng.random(_DRAWS).tolist() for rng in rngs]
        turns = [int(4 * draw[_TURN]) if settings.rot90 else 0 for draw in draws]
        regions = [self._region(image, draw, turn) for draw, turn in zip(draws, turns)]
        views = self.reader.regions(image, regions, stop_early=settings.crops_per_image == 1)
        for i, draw in enumerate(draws):
            view = _orient(
                views[i], turns[i], draw[_HFLIP] < settings.hflip, draw[_VFLIP] < settings.vflip
            )
            views[i] = self._policy.distort(view, _seed(draw[_POLICY]))
            if settings.shift or settings.tone or settings.cutout:
                views[i] = distort(views[i], settings, self._mean, rngs[i])
            if erase[i] and draw[_ERASE] < settings.reprob:
                self._policy.erase(views[i], _seed(draw[_ERASE_SEED]))
        return views

    def geometry(self, image: OpenImage, rng: np.random.Generator) -> tuple[Box, bool, bool]:
        """The box of an unturned view, and whether it is flipped across and down."""
        draw, s = rng.random(_DRAWS).tolist(), self.settings
        return self._region(image, draw, 0).box, draw[_HFLIP] < s.hflip, draw[_VFLIP] < s.vflip

    def _region(self, image: OpenImage, draw: list[float], turns: int) -> Region:
        rows, columns = self.reader.spec.input_size
        size = (columns, rows) if turns % 2 else (rows, columns)
        height, width = image.header.height, image.header.width
        shape = (height, width) if self.settings.crop_shape == "image" else size
        box = self._box(height, width, shape[1] / shape[0], draw)
        shrink = self.reader.shrink(image, box, size)
        if shrink > 1 and self.settings.crops_per_image > 1:
            # Crops share a decode, yet none may depend on another: all take the scale that the
            # smallest possible crop needs.
            least, most = self.settings.crop_ratio
            area = height * width * self.settings.crop_scale[0] * min(least, 1 / most)
            spare = math.sqrt(area / math.prod(shape))
            smallest = Box(0, 0, int(spare * shape[0]), int(spare * shape[1]))
            shrink = min(shrink, self.reader.shrink(image, smallest, size))
        return Region(box, size, shrink)

    def _box(self, height: int, width: int, shape: float, draw: list[float]) -> Box:
        """The Inception crop, with its ratio taken relative to `shape`: width over height."""
        smallest, largest = self.settings.crop_scale
        narrowest, widest = self.settings.crop_ratio
        for i in range(_SHAPES, _DRAWS, 2):
            area = height * width * (smallest + (largest - smallest) * draw[i])
            ratio = shape * narrowest * (widest / narrowest) ** draw[i + 1]
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top = int(draw[_TOP] * (height - rows + 1))
                return Box(top, int(draw[_LEFT] * (width - columns + 1)), rows, columns)
        rows = max(1, min(height, round(width / (shape * narrowest))))
        columns = max(1, min(width, round(height * shape * widest)))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def _seed(draw: float) -> int:
    return int(draw * 2**32)


def _orient(view: np.ndarray, turns: int, hflip: bool, vflip: bool) -> np.ndarray:
    if turns:
        view = np.rot90(view, turns)
    elif not (hflip or vflip):
        return view
    elif hflip and view.size >= _LARGE:
        import torch

        return torch.from_numpy(view).flip((0, 1) if vflip else (1,)).numpy()
    return compact(view[:: -1 if vflip else 1, :: -1 if hflip else 1])
