"""From pixels to patches, tokens and their positions."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....util.config.spec import ModelSpec
from ..kernels import Tunable


class Patches(Tunable):
    """Images to normalised float32 [rows, patches, values].

    An IPU pipeline cannot share a buffer between stages, so each segment that reads pixels has
    its own instance.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, fed = spec, spec.preprocessing
        for name in ("mean", "std"):
            values = torch.tensor(getattr(fed, name), dtype=torch.float32, device="cpu")
            self.register_buffer(name, values.repeat(spec.vit.patch_size**2), persistent=False)

    def forward(self, images: Tensor, chosen: Tensor | None) -> Tensor:
        """`chosen` [rows, count] picks patches; None takes them all."""
        spec, scale = self.spec, 1.0 if images.is_floating_point() else 255.0
        (down, across), side = spec.grid, spec.vit.patch_size
        if not self.kernels.integer_lookup:
            images = images.float()
        rows, channels = images.shape[0], spec.preprocessing.in_chans
        cells = images.reshape(rows, down, side, across, side * channels).transpose(2, 3)
        patches = cells.reshape(-1, spec.patch_values)
        if chosen is not None:  # A row-wise lookup is one gather on the IPU.
            starts = torch.arange(rows, device=images.device, dtype=chosen.dtype) * spec.patches
            patches = patches.index_select(0, (chosen + starts[:, None]).reshape(-1))
        patches = patches.view(rows, -1, spec.patch_values).float()
        return (patches - self.mean * scale) / (self.std * scale)


class Projection(nn.Conv2d):
    """Its weight has timm's convolution shape, and is applied to patches as a matmul."""

    def forward(self, patches: Tensor) -> Tensor:
        # Permuting one channel or one pixel would give the gradient other strides than the
        # weight's, which fused AdamW refuses on torch 2.0.1.
        moves = self.in_channels > 1 and self.kernel_size[0] > 1
        weight = self.weight.permute(0, 2, 3, 1) if moves else self.weight
        return F.linear(patches.to(weight.dtype), weight.flatten(1), self.bias)


class PatchEmbed(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.patches = Patches(spec)
        side = spec.vit.patch_size
        self.proj = Projection(spec.preprocessing.in_chans, spec.vit.embed_dim, side, side)

    def forward(self, images: Tensor, chosen: Tensor | None = None) -> Tensor:
        return self.proj(self.patches(images, chosen))


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """The fixed table [1, 1 + patches, width]: zeros for the class token, then column and row."""
    quarter = width // 4
    frequencies = 10000.0 ** -(torch.arange(quarter, dtype=torch.float64, device="cpu") / quarter)
    index = torch.arange(grid[0] * grid[1], device="cpu")
    angles = [place[:, None] * frequencies for place in (index % grid[1], index // grid[1])]
    table = torch.cat([wave for angle in angles for wave in (angle.sin(), angle.cos())], dim=1)
    return F.pad(table, (0, 0, 1, 0)).float()[None]


def resize_positions(
    table: Tensor, old: tuple[int, int], new: tuple[int, int], method: str = "bicubic"
) -> Tensor:
    if old == new:
        return table
    picture = table[:, 1:].transpose(1, 2).unflatten(2, old)  # [1, width, down, across]
    if method == "offset":  # Meta's DINOv2 without registers asks for a tenth of a patch more.
        factors = [(after + 0.1) / before for before, after in zip(old, new)]
        picture = F.interpolate(picture, scale_factor=factors, mode="bicubic")
    else:
        picture = F.interpolate(picture, new, mode="bicubic", antialias=method == "antialiased")
    return torch.cat([table[:, :1], picture.flatten(2).transpose(1, 2)], dim=1)
