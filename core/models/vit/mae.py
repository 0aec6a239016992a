"""The masked autoencoder.

Attention does not care about token order, so tokens are never put back in place. A batch's
`order` [rows, patches] is a permutation, visible patches first; only pixels and the fixed
position tables are looked up with it, and no gradient passes through a gather.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from ....util.config.spec import ModelSpec
from ..segments import Batch, Link, Program, Segment
from .encoder import Encoder, Patches
from .layers import Block, sincos_positions

TARGET_EPS = 1e-6


class MaskedAutoencoder(Encoder):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        width = spec.decoder_embed_dim
        self.pos_embed.requires_grad_(False)
        self.norm = nn.LayerNorm(spec.embed_dim, eps=spec.norm_eps)
        self.decoder_embed = nn.Linear(spec.embed_dim, width)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, width))
        self.decoder_pos_embed = nn.Parameter(sincos_positions(spec.grid, width), False)
        self.decoder_blocks = nn.ModuleList(
            Block(width, spec.decoder_num_heads, spec) for _ in range(spec.decoder_depth)
        )
        self.decoder_norm = nn.LayerNorm(width, eps=spec.norm_eps)
        self.decoder_pred = nn.Linear(width, spec.patch_values)
        self.targets = Patches(spec)

    def training_program(self, inputs: tuple[str, ...] = ("images", "order")) -> Program:
        segments = self._ending_in(lambda x, batch: self._errors(x, batch).mean().reshape(1))
        return Program(self, segments, inputs)

    def row_losses(self) -> Program:
        """Each image's loss, as [rows, 1]."""
        segments = self._ending_in(lambda x, batch: self._errors(x, batch).mean(1, keepdim=True))
        return Program(self, segments, ("images", "order"))

    def predictions(self) -> Program:
        """[rows, masked patches, values], in the order of the masked part of `order`."""
        return Program(self, self._ending_in(lambda x, _: x), ("images", "order"))

    def embed(self, x: Tensor, batch: Batch) -> Tensor:
        if "order" not in batch:
            return super().embed(x, batch)
        visible = batch["order"][:, : self.spec.visible_patches]
        tokens = self.patch_embed(batch["images"], visible, self.kernels)
        return self.with_class_token(tokens + _positions(self.pos_embed, visible))

    def _ending_in(self, finish: Link) -> list[Segment]:
        bridge = ("norm", "decoder_embed", "mask_token", "decoder_pos_embed")
        segments = self.trunk() + [Segment("decoder_embed", self._bridge, bridge)]
        for index in range(self.spec.decoder_depth):
            name = f"decoder_blocks.{index}"
            segments.append(Segment(name, partial(self._decoder_block, index), (name,)))
        head = Segment("head", self._predict, ("decoder_norm", "decoder_pred"))
        return segments + [head.then(finish)]

    def _bridge(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.kernels.linear(self.norm(x), self.decoder_embed.weight, self.decoder_embed.bias)
        rows, masked = x.shape[0], self.spec.patches - self.spec.visible_patches
        table = self.decoder_pos_embed
        tokens = torch.cat([x.to(table.dtype), self.mask_token.expand(rows, masked, -1)], dim=1)
        places = [table[:, :1].expand(rows, -1, -1), _positions(table, batch["order"])]
        return tokens + torch.cat(places, dim=1)

    def _decoder_block(self, index: int, x: Tensor, batch: Batch) -> Tensor:
        last, visible = index == self.spec.decoder_depth - 1, self.spec.visible_patches
        masked, ids = slice(1 + visible, None), None
        if index == 0 and self.kernels.shared_mask_tokens:
            # Until they have attended, mask tokens differ only by their position.
            own = -1 - torch.arange(len(x) * (1 + visible), device=x.device).view(len(x), -1)
            ids = torch.cat([own, batch["order"][:, visible:]], dim=1)
        return self.decoder_blocks[index](x, None, masked if last else None, False, ids)

    def _predict(self, x: Tensor, _: Batch) -> Tensor:
        head = self.decoder_pred
        return self.kernels.linear(self.decoder_norm(x), head.weight, head.bias).float()

    def _errors(self, predicted: Tensor, batch: Batch) -> Tensor:
        """The mean squared error of each masked patch, [rows, masked]."""
        masked = batch["order"][:, self.spec.visible_patches :]
        target = self.targets(batch["images"], masked, self.kernels)
        if self.spec.norm_pix_loss:
            centred = target - target.mean(-1, keepdim=True)
            variance = centred.square().sum(-1, keepdim=True) / max(1, target.shape[-1] - 1)
            target = centred * torch.rsqrt(variance + TARGET_EPS)
        return (predicted - target).square().mean(-1)


def _positions(table: Tensor, patches: Tensor) -> Tensor:
    return table[0, 1:].index_select(0, patches.reshape(-1)).view(*patches.shape, -1)
