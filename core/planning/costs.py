"""What each segment of our ViT costs, worked out from its spec. Imports no torch."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from ...util.config.needs import needs_of
from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec, VitSpec


@dataclass(frozen=True)
class Cost:
    """What a segment costs for one image. Activations are counted in values, not bytes."""

    name: str
    parameters: int
    #: Floating-point operations of the forward pass's matmuls.
    flops: int
    inputs: int
    #: What the backward pass needs, and a recomputation brings back.
    internals: int
    #: The fields of a batch that it reads.
    reads: tuple[str, ...] = ()
    #: What each rank of LoRA adds to its parameters.
    adapters: int = 0


@functools.lru_cache(maxsize=8)
def segment_costs(spec: ModelSpec) -> list[Cost]:
    """One entry for each segment from the images to the head's loss; none unless it is our ViT."""
    if not spec.is_vit:
        return []
    vit, pooling, is_mae = spec.vit, spec.classifier, spec.has_decoder
    width, values, everything = vit.embed_dim, spec.patch_values, spec.patches + 1
    seen = spec.visible_patches if is_mae else spec.patches
    tokens = seen + vit.prefix_tokens
    embedding = (values + 1 + vit.prefix_tokens + everything) * width
    reads = ("images", "order") if is_mae else ("images",)
    costs = [Cost("embed", embedding, 2 * seen * values * width, 0, tokens * values, reads)]
    for index in range(vit.depth):
        queries = outputs = tokens
        if index == vit.depth - 1 and not is_mae and not pooling.pool:
            if pooling.global_pool:
                queries, outputs = spec.patches, 1
            elif vit.prefix_tokens:
                queries = outputs = 1
        name = f"blocks.{index}"
        block = _block(name, vit, width, vit.num_heads, tokens, queries, outputs)
        costs.append(replace(block, reads=("drop_path",)))
    if not is_mae:
        count = len(spec.classes)
        head, labels = (spec.pooled_width + 1) * count + 2 * width, ("target", "allowed")
        flops, internals = 2 * spec.pooled_width * count, count
        if vit.attention_pool:  # It is a block with one query, whose first norm is the final one.
            pool = _block("head", vit, width, vit.num_heads, tokens, 1, 1)
            head, flops = head + pool.parameters - width, flops + pool.flops
            internals += 3 * tokens * width
        return [*costs, Cost("head", head, flops, width, internals, labels)]

    decoder = spec.decoder
    narrow, masked = decoder.decoder_embed_dim, spec.patches - spec.visible_patches
    bridge = 2 * width + (width + 2 + everything) * narrow
    encoded = tokens * width
    costs.append(Cost("decoder_embed", bridge, 2 * encoded * narrow, encoded, encoded, ("order",)))
    for index in range(decoder.decoder_depth):
        queries = masked if index == decoder.decoder_depth - 1 else everything
        name, heads = f"decoder_blocks.{index}", decoder.decoder_num_heads
        costs.append(_block(name, vit.as_decoder, narrow, heads, everything, queries, queries))
    head = 2 * narrow + (narrow + 1) * values
    flops = 2 * masked * narrow * values
    return [*costs, Cost("head", head, flops, masked * narrow, 6 * masked * values, reads)]


def input_bytes(spec: ModelSpec, s: Settings) -> dict[str, int]:
    """The size of one image's row in each field that the segments read."""
    values = math.prod(spec.preprocessing.image_shape)
    sizes = {"images": values * (4 if s.pixel_type == "float32" else 1)}
    sizes["target"] = 4 * len(spec.classes)
    sizes["allowed"] = sizes["target"] * (s.loss == "bce")
    if spec.is_vit:
        sizes["order"] = 4 * spec.patches
        sizes["drop_path"] = 8 * spec.vit.depth * bool(s.drop_path and spec.vit.depth > 1)
    return {name: size * needs_of(s).views for name, size in sizes.items()}


def distilled_values(spec: ModelSpec, teacher: ModelSpec) -> int:
    """The teacher's features that one image's loss compares."""
    return spec.patches * teacher.vit.embed_dim


def rebuilt_values(model: ModelSpec) -> int:
    """How many pixel values an MAE predicts for one image."""
    return (model.patches - model.visible_patches) * model.patch_values


def training_flops(spec: ModelSpec) -> int | None:
    """Forward and backward for one image, with nothing frozen or dropped."""
    return 3 * sum(cost.flops for cost in segment_costs(spec)) or None


def _block(
    name: str, spec: VitSpec, width: int, heads: int, tokens: int, queries: int, outputs: int
) -> Cost:
    hidden = round(width * spec.mlp_ratio)
    inner = hidden // 2 if spec.gated_mlp else hidden
    parameters = (4 * width + hidden + inner + 9 + 2 * spec.layer_scale) * width + hidden
    attention = 2 * (tokens + queries) * width * width + 2 * queries * tokens * width
    flops = 2 * (attention + (queries * hidden + outputs * inner) * width)
    # As torch keeps them. The GELU is composed of several operators, and each keeps an input.
    internals = (
        tokens * ((9 + 2 * spec.layer_scale) * width + 3 * hidden) + 2 * heads * queries * tokens
    )
    return Cost(name, parameters, flops, tokens * width, internals, (), 8 * width + hidden + inner)
