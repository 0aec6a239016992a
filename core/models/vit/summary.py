"""Statistics of several blocks' tokens, which tell more than the last block's token alone.

Early blocks hold texture and colour, and the extremes hold a small defect that a mean would drown.
Only the activation passes between pipeline stages, so the statistics so far ride behind the tokens.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ....util.config.spec import ModelSpec
from ..program import Batch, Segment

_LEAST_VARIANCE = 1e-6


def segments(trunk: Sequence[Segment], head: Segment, spec: ModelSpec) -> list[Segment]:
    """To float32 [rows, pooled_width], in the order of `VitSpec.summary_parts`.

    `head` turns the last block's output into the whole image's token and the patches'.
    """
    vit = spec.vit
    count, prefix = vit.prefix_tokens + spec.patches, vit.prefix_tokens
    read = {block for block, _ in vit.summary_parts} - {vit.depth}

    def carrying(block: Segment, number: int) -> Segment:
        def run(x: Tensor, batch: Batch) -> Tensor:
            tokens = block(x[:, :count], batch)
            parts = [tokens, x[:, count:]] if number > min(read, default=number) else [tokens]
            if number in read:  # The final norm's parameters live on another IPU, and add nothing.
                # torch 2.0's ONNX exporter needs a scale and a bias.
                ones = torch.ones(vit.embed_dim, device=x.device)
                normed = F.layer_norm(tokens.float(), ones.shape, ones, 0 * ones, vit.norm_eps)
                found = ([normed[:, :1]] if prefix else []) + _statistics(normed[:, prefix:])
                parts += [part.to(tokens.dtype) for part in found]
            return torch.cat(parts, dim=1)

        return Segment(block.name, run, block.owns, block.reads)

    def last(x: Tensor, batch: Batch) -> Tensor:
        tokens, earlier = head(x[:, :count], batch), [x[:, count:].float()] if read else []
        return torch.cat([*earlier, tokens[:, :1], *_statistics(tokens[:, 1:])], dim=1).flatten(1)

    blocks = [carrying(block, number) for number, block in enumerate(trunk[1:], 1)]
    return [trunk[0], *blocks, Segment(head.name, last, head.owns)]


def _statistics(patches: Tensor) -> list[Tensor]:
    mean = patches.mean(1, keepdim=True)
    std = ((patches - mean).square().mean(1, keepdim=True) + _LEAST_VARIANCE).sqrt()
    return [mean, std, patches.amax(1, keepdim=True), patches.amin(1, keepdim=True)]
