"""Statistics of several blocks' tokens, which tell more than the last block's token alone.

Early blocks hold texture and colour, and the extremes hold a small defect that a mean would drown.
With a patch bank, the oddest patches follow. Only the activation passes between pipeline stages,
so what has been found so far rides behind the tokens.
"""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....util.config.spec import ODDEST_POOLINGS, ModelSpec
from ..program import Batch, Segment
from .patch_bank import oddest_place, oddest_tokens, unit_length

_LEAST_VARIANCE = 1e-6


def segments(
    trunk: Sequence[Segment], head: Segment, spec: ModelSpec, banks: Mapping[int, nn.Module]
) -> list[Segment]:
    """To float32 [rows, pooled_width]: `VitSpec.summary_parts`, and then what the banks find.

    `head` turns the last block's output into the whole image's token and the patches'.
    """
    vit = spec.vit
    count, prefix = vit.prefix_tokens + spec.patches, vit.prefix_tokens
    read = {block for block, _ in vit.summary_parts} - {vit.depth}
    map_rows = math.ceil(spec.patches / vit.embed_dim)

    def owned(segment: Segment, number: int) -> tuple[str, ...]:
        return (*segment.owns, f"banks.{number}") if number in banks else segment.owns

    def carrying(block: Segment, number: int) -> Segment:
        def run(x: Tensor, batch: Batch) -> Tensor:
            tokens = block(x[:, :count], batch)
            carried = [x[:, count:]] if number > min(read, default=number) else []
            if number in read:
                normed = plainly_normed(tokens, vit.norm_eps)
                carried += ([normed[:, :1]] if prefix else []) + _statistics(normed[:, prefix:])
                if number in banks:
                    oddest, oddness = _searched(banks[number], normed[:, prefix:])
                    padded = F.pad(oddness, (0, map_rows * vit.embed_dim - spec.patches))
                    carried = [oddest, padded.reshape(-1, map_rows, vit.embed_dim), *carried]
            return torch.cat([tokens, *(part.to(tokens.dtype) for part in carried)], dim=1)

        owns = owned(block, number) if number in read else block.owns
        return Segment(block.name, run, owns, block.reads)

    def last(x: Tensor, batch: Batch) -> Tensor:
        tokens, earlier = head(x[:, :count], batch), x[:, count:].float()
        own = [tokens[:, :1], *_statistics(tokens[:, 1:])]
        if not banks:
            return torch.cat([earlier, *own] if read else own, dim=1).flatten(1)
        oddest, oddness = _searched(banks[vit.depth], tokens[:, 1:])
        if len(banks) > 1:
            poolings = len(ODDEST_POOLINGS)
            oddest = torch.cat([earlier[:, :poolings], oddest], dim=1)
            before = earlier[:, poolings : poolings + map_rows].flatten(1)[:, : spec.patches]
            oddness, own = (before + oddness) / 2, [earlier[:, poolings + map_rows :], *own]
        parts = torch.cat([*own, oddest], dim=1).flatten(1)
        return torch.cat([parts, oddest_place(oddness, spec.grid)], dim=1)

    blocks = [carrying(block, number) for number, block in enumerate(trunk[1:], 1)]
    return [trunk[0], *blocks, Segment(head.name, last, owned(head, vit.depth))]


def plainly_normed(tokens: Tensor, eps: float) -> Tensor:
    """In float32. The final norm's parameters live on another IPU, and would add nothing."""
    ones = torch.ones(int(tokens.shape[2]), device=tokens.device)  # torch 2.0's exporter needs it.
    return F.layer_norm(tokens.float(), ones.shape, ones, 0 * ones, eps)


def _searched(bank: nn.Module, patches: Tensor) -> tuple[Tensor, Tensor]:
    """The oddest tokens, and each patch's oddness."""
    unit = unit_length(patches)
    oddness = bank(unit)
    return oddest_tokens(unit, oddness), oddness


def _statistics(patches: Tensor) -> list[Tensor]:
    mean = patches.mean(1, keepdim=True)
    std = ((patches - mean).square().mean(1, keepdim=True) + _LEAST_VARIANCE).sqrt()
    return [mean, std, patches.amax(1, keepdim=True), patches.amin(1, keepdim=True)]
