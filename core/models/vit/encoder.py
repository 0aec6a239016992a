"""The Vision Transformer encoder that the MAE and the classifier share."""

from __future__ import annotations

from functools import partial
from typing import Iterator

import torch
from torch import Tensor, nn

from ....util.config.spec import ModelSpec
from ..segments import Batch, Segment
from .layers import Block, Kernels, sincos_positions


class Patches(nn.Module):
    """Images [rows, height, width, channels] to normalised float32 [rows, patches, values].

    Images are uint8, or floats on a scale of 0 to 1. An IPU pipeline cannot share a buffer
    between stages, so each segment that reads pixels has its own instance.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        for name in ("mean", "std"):
            values = torch.tensor(getattr(spec, name), dtype=torch.float32, device="cpu")
            self.register_buffer(name, values.repeat(spec.patch_size**2), persistent=False)

    def forward(self, images: Tensor, chosen: Tensor | None, kernels: Kernels) -> Tensor:
        """`chosen` [rows, count] picks patches; None takes them all."""
        spec, scale = self.spec, 1.0 if images.is_floating_point() else 255.0
        (down, across), side = spec.grid, spec.patch_size
        if not kernels.integer_lookup:
            images = images.float()
        rows = images.shape[0]
        cells = images.reshape(rows, down, side, across, side * spec.in_chans).transpose(2, 3)
        patches = cells.reshape(-1, spec.patch_values)
        if chosen is not None:  # A row-wise lookup is one gather on the IPU.
            starts = torch.arange(rows, device=images.device, dtype=chosen.dtype) * spec.patches
            patches = patches.index_select(0, (chosen + starts[:, None]).reshape(-1))
        patches = patches.view(rows, -1, spec.patch_values).float()
        return (patches - self.mean * scale) / (self.std * scale)


class PatchEmbed(nn.Module):
    """Pixels to tokens. The weight has timm's convolution shape and is applied as a matmul."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.patches = Patches(spec)
        self.proj = nn.Conv2d(spec.in_chans, spec.embed_dim, spec.patch_size, spec.patch_size)

    def forward(self, images: Tensor, chosen: Tensor | None, kernels: Kernels) -> Tensor:
        weight = self.proj.weight.permute(0, 2, 3, 1).reshape(self.proj.out_channels, -1)
        assert self.proj.bias is not None
        patches = self.patches(images, chosen, kernels).to(weight.dtype)
        return kernels.linear(patches, weight, self.proj.bias)


class Encoder(nn.Module):
    """Parameter names are timm's. Images are [rows, height, width, channels]."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = Kernels()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, spec.embed_dim))
        self.pos_embed = nn.Parameter(sincos_positions(spec.grid, spec.embed_dim))
        self.patch_embed = PatchEmbed(spec)
        self.blocks = nn.ModuleList(
            Block(spec.embed_dim, spec.num_heads, spec) for _ in range(spec.depth)
        )

    def initialise(self) -> None:
        """The paper's start: Xavier for every matrix, the patch projection included."""
        for name, parameter in self.named_parameters():
            if name.endswith("_token"):
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith(".bias"):
                nn.init.zeros_(parameter)
            elif name.endswith(".weight") and parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter.detach().flatten(1))

    def all_blocks(self) -> Iterator[Block]:
        return (module for module in self.modules() if isinstance(module, Block))

    def use(self, kernels: Kernels) -> None:
        self.kernels = kernels
        for block in self.all_blocks():
            block.kernels = kernels

    def to_half(self) -> None:
        """Halve the parameters, and leave the pixel statistics in float32."""
        for parameter in self.parameters():
            parameter.data = parameter.data.half()

    def feature_segments(self, pool: str) -> list[Segment]:
        """Unmasked images to [rows, width]: the class token or the patches' mean, after the norm.

        A global-pooling classifier's norm comes after its mean, as it did in training.
        """
        norm = self.final_norm_name()
        queries = slice(0, 1) if pool == "cls" else slice(1, None)
        trunk = self.trunk(queries, pooled=pool != "cls" and norm == "fc_norm")
        return trunk + [Segment("head", self._normed_mean, (norm,))]

    def trunk(self, queries: slice | None = None, pooled: bool = False) -> list[Segment]:
        """The embedding and the blocks. `queries` and `pooled` go to the last block."""
        segments = [Segment("embed", self.embed, ("cls_token", "pos_embed", "patch_embed"))]
        for index in range(self.spec.depth):
            last = index == self.spec.depth - 1
            run = partial(self._block, index, queries if last else None, pooled and last)
            segments.append(Segment(f"blocks.{index}", run, (f"blocks.{index}",)))
        return segments

    def embed(self, _: Tensor, batch: Batch) -> Tensor:
        tokens = self.patch_embed(batch["images"], None, self.kernels)
        return self.with_class_token(tokens + self.pos_embed[:, 1:])

    def with_class_token(self, tokens: Tensor) -> Tensor:
        first = self.cls_token + self.pos_embed[:, :1]
        return torch.cat([first.expand(tokens.shape[0], -1, -1), tokens], dim=1)

    def final_norm_name(self) -> str:
        return "fc_norm" if hasattr(self, "fc_norm") else "norm"

    def _block(
        self, index: int, queries: slice | None, pooled: bool, x: Tensor, batch: Batch
    ) -> Tensor:
        keep = batch["drop_path"][:, index] if "drop_path" in batch else None
        return self.blocks[index](x, keep, queries, pooled)

    def _normed_mean(self, x: Tensor, _: Batch) -> Tensor:
        return self.get_submodule(self.final_norm_name())(x).float().mean(1)
