"""Pixels as convolutional networks take them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ...util.config.spec import Preprocessing


class Pixels(nn.Module):
    """Images to normalised float32 [rows, channels, height, width], channels last in memory."""

    mean: Tensor
    std: Tensor

    def __init__(self, fed: Preprocessing) -> None:
        super().__init__()
        for name in ("mean", "std"):
            values = torch.tensor(getattr(fed, name), dtype=torch.float32, device="cpu")
            self.register_buffer(name, values, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        scale = 1.0 if images.is_floating_point() else 255.0
        return ((images.float() - self.mean * scale) / (self.std * scale)).permute(0, 3, 1, 2)


def region_means(planes: Tensor, grid: tuple[int, int], side: int) -> Tensor:
    """[rows, width, *grid] to [rows, side x side x width]. Regions overlap where they must."""
    spans = [[(n * size // side, -(-(n + 1) * size // side)) for n in range(side)] for size in grid]
    regions = [planes[..., a:b, c:d].mean((2, 3)) for a, b in spans[0] for c, d in spans[1]]
    return torch.cat(regions, dim=1)


def as_tokens(planes: Tensor) -> Tensor:
    """[rows, width, *grid] to [rows, 1 + places, width], with the mean first."""
    places = planes.flatten(2).transpose(1, 2).float()
    return torch.cat([places.mean(1, keepdim=True), places], dim=1)
