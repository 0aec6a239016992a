"""What each segment of a model costs, worked out from its spec. Imports no torch."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ...util.config.spec import ModelSpec


@dataclass(frozen=True)
class Cost:
    """For one image. Activations are counted in values, not bytes."""

    name: str
    parameters: int
    #: Floating-point operations of the forward pass's matmuls.
    flops: int
    inputs: int
    #: What the backward pass needs, and a recomputation brings back.
    internals: int

    @property
    def is_block(self) -> bool:
        return "blocks." in self.name


@functools.lru_cache(maxsize=8)
def segment_costs(spec: ModelSpec) -> list[Cost]:
    """One entry for each segment of the training program, in order."""
    width, values, everything = spec.embed_dim, spec.patch_values, spec.patches + 1
    is_mae = spec.kind == "mae"
    tokens = spec.visible_patches + 1 if is_mae else everything
    embedding = (values + 2 + everything) * width
    costs = [Cost("embed", embedding, 2 * (tokens - 1) * values * width, 0, tokens * values)]
    for index in range(spec.depth):
        queries = outputs = tokens
        if index == spec.depth - 1 and not is_mae:
            queries, outputs = spec.patches if spec.global_pool else 1, 1
        name = f"blocks.{index}"
        costs.append(_block(name, spec, width, spec.num_heads, tokens, queries, outputs))
    if not is_mae:
        count = len(spec.classes)
        return [
            *costs,
            Cost("head", (width + 1) * count + 2 * width, 2 * width * count, width, count),
        ]

    narrow, masked = spec.decoder_embed_dim, spec.patches - spec.visible_patches
    bridge = 2 * width + (width + 2 + everything) * narrow
    costs.append(
        Cost("decoder_embed", bridge, 2 * tokens * width * narrow, tokens * width, tokens * width)
    )
    for index in range(spec.decoder_depth):
        queries = masked if index == spec.decoder_depth - 1 else everything
        name, heads = f"decoder_blocks.{index}", spec.decoder_num_heads
        costs.append(_block(name, spec, narrow, heads, everything, queries, queries))
    head = 2 * narrow + (narrow + 1) * values
    flops = 2 * masked * narrow * values
    return [*costs, Cost("head", head, flops, masked * narrow, 6 * masked * values)]


def training_flops(spec: ModelSpec) -> int:
    """Forward and backward for one image, with nothing frozen or dropped."""
    return 3 * sum(cost.flops for cost in segment_costs(spec))


def _block(
    name: str, spec: ModelSpec, width: int, heads: int, tokens: int, queries: int, outputs: int
) -> Cost:
    hidden = round(width * spec.mlp_ratio)
    parameters = 4 * width * width + 2 * width * hidden + hidden + 9 * width
    attention = 2 * (tokens + queries) * width * width + 2 * queries * tokens * width
    flops = 2 * (attention + (queries + outputs) * width * hidden)
    internals = tokens * (8 * width + 2 * hidden) + 2 * heads * queries * tokens
    return Cost(name, parameters, flops, tokens * width, internals)
