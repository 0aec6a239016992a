"""The `.pth` files of facebookresearch/dinov2: published backbones, and training checkpoints."""

from __future__ import annotations

import logging
import math
import re
from typing import Any

from ....util.config.spec import IMAGENET_MEAN, IMAGENET_STD, ModelSpec
from ..weights_file import Weights, fed_at
from . import conversion

log = logging.getLogger("ipumae")

_HEAD_WIDTH, _USUAL_SIDE = 64, 224
_RENAMED = {
    r"^blocks\.\d+\.(?=\d+\.)": "blocks.",  # Training groups the blocks into chunks.
    r"\.w12\.": ".fc1.",
    r"\.w3\.": ".fc2.",
    "^register_tokens": "reg_token",
}


def is_content(content: Any, source: object) -> bool:
    if isinstance(content, dict) and "ipumae" in content:
        return False
    names = conversion.state_of(content, source)
    return "mask_token" in names and any(name.endswith(".ls1.gamma") for name in names)


def read(content: Any, source: object) -> Weights:
    tensors = conversion.state_of(content, source)
    del tensors["mask_token"]
    for pattern, ours in _RENAMED.items():
        tensors = {re.sub(pattern, ours, name): tensor for name, tensor in tensors.items()}
    fields = conversion.measure(tensors, source)
    patch, channels = fields["patch_size"], fields["in_chans"]
    side = math.isqrt(tensors["pos_embed"].shape[1] - 1) * patch
    fields.update(input_size=(side, side), num_heads=max(1, fields["embed_dim"] // _HEAD_WIDTH))
    fields["position_resizing"] = "antialiased" if fields["registers"] else "offset"
    fields["mean"] = conversion.per_channel(IMAGENET_MEAN, channels)
    fields["std"] = conversion.per_channel(IMAGENET_STD, channels)
    fed = min(side, _USUAL_SIDE // patch * patch)
    log.info(
        f"{source} is a DINOv2, so assuming: num_heads {fields['num_heads']}, ImageNet's mean and "
        f"std, and a centre crop of 0.875 at {fed} pixels."
    )
    weights = Weights(ModelSpec.of(**fields), tensors, frozenset({"num_heads"}), published=True)
    return fed_at(weights, (fed, fed))
