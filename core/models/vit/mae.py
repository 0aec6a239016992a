"""The masked autoencoder.

Attention does not care about token order, so tokens are never put back in place. A batch's
`order` [rows, patches] is a permutation, visible patches first; only pixels and the fixed
position tables are looked up with it, and no gradient passes through a gather.
"""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch
from torch import Tensor, nn

from ....util.config.spec import ModelSpec
from ....util.data.batches.batch_fields import Permutation
from ..program import Batch, Program, Segment, ending_in
from .encoder import Encoder
from .layers import Block
from .patches import Patches, sincos_positions

TARGET_EPS = 1e-6


class MaskedAutoencoder(Encoder):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        vit, decoder = spec.vit, spec.decoder
        width, heads = decoder.decoder_embed_dim, decoder.decoder_num_heads
        self.pos_embed.requires_grad_(False)
        self.norm = nn.LayerNorm(self.width, eps=vit.norm_eps)
        self.decoder_embed = nn.Linear(self.width, width)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, width))
        self.decoder_pos_embed = nn.Parameter(sincos_positions(spec.grid, width), False)
        self.decoder_blocks = nn.ModuleList(
            Block(width, heads, vit.as_decoder) for _ in range(decoder.decoder_depth)
        )
        self.decoder_norm = nn.LayerNorm(width, eps=vit.norm_eps)
        self.decoder_pred = nn.Linear(width, spec.patch_values)
        self.errors = PatchErrors(spec)

    def head_parts(self) -> Sequence[str]:
        parts = ("embed", "pos_embed", "blocks", "norm", "pred")
        return ["mask_token", *(f"decoder_{part}" for part in parts)]

    def predictions(self) -> Program:
        """[rows, masked patches, values], in the order of the masked part of `order`."""
        embed, *segments = self.trunk()
        segments.insert(0, Segment("embed", self._embed_visible, embed.owns, ["images", "order"]))
        bridge = ("norm", "decoder_embed", "mask_token", "decoder_pos_embed")
        segments.append(Segment("decoder_embed", self._bridge, bridge, ["order"]))
        for index in range(len(self.decoder_blocks)):
            name = f"decoder_blocks.{index}"
            segments.append(Segment(name, partial(self._decoder_block, index), [name]))
        segments.append(Segment("head", self._predict, ("decoder_norm", "decoder_pred")))
        return Program(self, segments, {"order": Permutation(self.spec.patches)})

    def row_losses(self) -> Program:
        """Each image's loss, as [rows, 1]."""
        program = self.predictions()
        segments = ending_in(program.chain, self.errors, reads=PatchErrors.reads)
        return Program(self, segments, program.fields)

    def _embed_visible(self, _: Tensor, batch: Batch) -> Tensor:
        visible = batch["order"][:, : self.spec.visible_patches]
        tokens = self.patch_embed(batch["images"], visible)
        return self.with_prefix(tokens + _positions(self.pos_embed, visible))

    def _bridge(self, x: Tensor, batch: Batch) -> Tensor:
        if self.prefix > 1:  # The decoder has no use for registers.
            x = torch.cat([x[:, :1], x[:, self.prefix :]], dim=1)
        x, spec, table = self.decoder_embed(self.norm(x)), self.spec, self.decoder_pos_embed
        rows, spread = x.shape[0], self.kernels.spread_mask_tokens
        copies = 1 if spread else spec.patches - spec.visible_patches
        tokens = torch.cat([x.to(table.dtype), self.mask_token.expand(rows, copies, -1)], dim=1)
        if spread:
            tokens = _last_repeated(tokens, 1 + spec.patches)
        places = [table[:, :1].expand(rows, -1, -1), _positions(table, batch["order"])]
        return tokens + torch.cat(places, dim=1)

    def _decoder_block(self, index: int, x: Tensor, batch: Batch) -> Tensor:
        last, visible = index == len(self.decoder_blocks) - 1, self.spec.visible_patches
        masked, ids = slice(1 + visible, None), None
        if index == 0 and self.kernels.shared_mask_tokens:
            # Until they have attended, mask tokens differ only by their position.
            own = -1 - torch.arange(len(x) * (1 + visible), device=x.device).view(len(x), -1)
            ids = torch.cat([own, batch["order"][:, visible:]], dim=1)
        return self.decoder_blocks[index](x, None, masked if last else None, False, ids)

    def _predict(self, x: Tensor, _: Batch) -> Tensor:
        return self.decoder_pred(self.decoder_norm(x)).float()


class PatchErrors(nn.Module):
    """Each image's mean squared error over its masked patches, as [rows, 1]."""

    reads = ("images", "order")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.patches = Patches(spec)

    def forward(self, predicted: Tensor, batch: Batch) -> Tensor:
        return (predicted - self.target(predicted.shape[1], batch)).square().mean(-1).mean(1, True)

    def target(self, masked: int, batch: Batch) -> Tensor:
        target = self.patches(batch["images"], batch["order"][:, -masked:])
        if not self.patches.spec.decoder.norm_pix_loss:
            return target
        centred = target - target.mean(-1, keepdim=True)
        variance = centred.square().sum(-1, keepdim=True) / max(1, target.shape[-1] - 1)
        return centred * torch.rsqrt(variance + TARGET_EPS)


def _last_repeated(tokens: Tensor, length: int) -> Tensor:
    """[rows, count, width] to [rows, length, width], as a product with a matrix of 0 and 1."""
    count, places = tokens.shape[1], torch.arange(length, device=tokens.device)
    choice = places[:count, None] == places.clamp(max=count - 1)
    return (tokens.transpose(1, 2) @ choice.to(tokens.dtype)).transpose(1, 2)


def _positions(table: Tensor, patches: Tensor) -> Tensor:
    return table[0, 1:].index_select(0, patches.reshape(-1)).view(*patches.shape, -1)
