"""Even-batch mixup and cutmix: rows 2k and 2k+1 of a process's share are partners."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Mapping, NamedTuple, Sequence

import numpy as np
import torch

from ...config.settings import AugmentSettings
from .sampler import Key, Stream, generator


class Draw(NamedTuple):
    own: float  # The share of a row that stays its own.
    box: tuple[slice, slice] | None = None


@dataclass(frozen=True)
class Mixer:
    settings: AugmentSettings
    seed: int
    size: tuple[int, int]
    share: int
    #: The fields that are blended as the images are.
    fields: tuple[str, ...]

    def __call__(self, keys: Sequence[Key], batch: Mapping[str, np.ndarray]) -> None:
        """Mix in place. The last row of an odd share has no partner and stays as it is."""
        s = self.settings
        if not (s.mixup or s.cutmix or s.cutmix_minmax):
            return
        drawn: dict[tuple[int, int], Draw] = {}
        for first, key in enumerate(keys[:-1]):
            place = key.row % self.share
            if place % 2 or place == self.share - 1:
                continue
            rows = {"batch": (0, 0), "pair": (key.row,) * 2, "elem": (key.row, key.row + 1)}
            positions = [(key.step, row) for row in rows[s.mixup_mode]]
            for position in positions:
                if position not in drawn:
                    drawn[position] = self._draw(generator(self.seed, Stream.MIX, *position))
            pair = {name: batch[name][first : first + 2] for name in ("images", *self.fields)}
            _mix_pair(pair, [drawn[position] for position in positions])

    def _draw(self, rng: np.random.Generator) -> Draw:
        s = self.settings
        if rng.random() >= s.mixup_prob:
            return Draw(1.0)
        can_cut = bool(s.cutmix or s.cutmix_minmax)
        if not can_cut or (s.mixup and rng.random() >= s.mixup_switch_prob):
            return Draw(float(rng.beta(s.mixup, s.mixup)))
        spans = []
        if s.cutmix_minmax:
            for side in self.size:
                length = int(side * rng.uniform(s.cutmix_minmax[0], s.cutmix_minmax[1]))
                start = int(rng.integers(side - length + 1))
                spans.append(slice(start, start + length))
        else:
            ratio = math.sqrt(1 - rng.beta(s.cutmix, s.cutmix))
            for side in self.size:
                centre, half = int(rng.integers(side)), int(side * ratio) // 2
                spans.append(slice(max(0, centre - half), min(side, centre + half)))
        pasted = math.prod((span.stop - span.start) / side for span, side in zip(spans, self.size))
        return Draw(1 - pasted, (spans[0], spans[1]))


def _mix_pair(pair: Mapping[str, np.ndarray], draws: Sequence[Draw]) -> None:
    images = pair["images"]
    if any(draw.box is None and draw.own < 1 for draw in draws):
        wide = torch.from_numpy(images).to(torch.float32, copy=True)
    pasted = [draw.box and images[1 - row][draw.box].copy() for row, draw in enumerate(draws)]
    for row, draw in enumerate(draws):
        if draw.box:
            images[row][draw.box] = pasted[row]
        elif draw.own < 1:
            blend = torch.lerp(wide[1 - row], wide[row], draw.own)
            torch.from_numpy(images[row]).copy_(blend.round_() if images.itemsize == 1 else blend)
    own = np.array([[draw.own] for draw in draws], dtype=np.float32)
    for name in pair.keys() - {"images"}:
        pair[name][:] = own * pair[name] + (1 - own) * pair[name][::-1]
