"""transformers' tensor names. We write those of version 4, which version 5 also reads."""

from __future__ import annotations

import re
from typing import Mapping

import torch
from torch import Tensor

_TOP = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "norm": "layernorm",
    "fc_norm": "pooler.layernorm",
}
_OUTSIDE = {
    "head": "classifier",
    "decoder_blocks": "decoder.decoder_layers",
    "mask_token": "decoder.mask_token",
    **{f"decoder_{n}": f"decoder.decoder_{n}" for n in ("embed", "pos_embed", "norm", "pred")},
}
#: Ours, then version 4's, then those of a version 5 model in memory.
_BLOCK = {
    "norm1": ("layernorm_before",),
    "norm2": ("layernorm_after",),
    "attn.q": ("attention.attention.query", "attention.q_proj"),
    "attn.k": ("attention.attention.key", "attention.k_proj"),
    "attn.v": ("attention.attention.value", "attention.v_proj"),
    "attn.proj": ("attention.output.dense", "attention.o_proj"),
    "mlp.fc1": ("intermediate.dense", "mlp.fc1"),
    "mlp.fc2": ("output.dense", "mlp.fc2"),
}
_IN_BLOCK = re.compile(r"((?:decoder_)?blocks\.\d+)\.(.+)\.(weight|bias)")
_UNUSED = ("pooler.dense.", "embeddings.mask_token", "decoder.0.")


def to_ours(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tops = {theirs: ours for ours, theirs in {**_TOP, **_OUTSIDE}.items()}
    # Version 5's encoder in memory, and its decoder as it saves it.
    tops.update({"layers": "blocks", "decoder.decoder_encoder.layer": "decoder_blocks"})
    parts = {theirs: ours for ours, forms in _BLOCK.items() for theirs in forms}
    result = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(vit|beit)\.", "", name)
        if name.startswith(_UNUSED):
            continue
        name = _with_start(name, tops)
        if match := _IN_BLOCK.fullmatch(name):
            name = f"{match[1]}.{parts.get(match[2], match[2])}.{match[3]}"
        result[name] = tensor
    for block in [name[: -len(".q.weight")] for name in result if name.endswith(".q.weight")]:
        weights = [result.pop(f"{block}.{part}.weight") for part in "qkv"]
        none = weights[0].new_zeros(len(weights[0]))
        result[f"{block}.qkv.weight"] = torch.cat(weights)
        result[f"{block}.qkv.bias"] = torch.cat(
            [result.pop(f"{block}.{p}.bias", none) for p in "qkv"]
        )
    return result


def to_theirs(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """`prefix` goes before the encoder's names."""
    tops = {**{ours: prefix + theirs for ours, theirs in _TOP.items()}, **_OUTSIDE}
    result = {}
    for name, tensor in tensors.items():
        pieces = {name: tensor}
        if ".qkv." in name:
            pieces = {name.replace("qkv", p): third for p, third in zip("qkv", tensor.chunk(3))}
        for piece, values in pieces.items():
            if match := _IN_BLOCK.fullmatch(piece):
                piece = f"{match[1]}.{_BLOCK[match[2]][0]}.{match[3]}"
            result[_with_start(piece, tops)] = values
    return result


def _with_start(name: str, starts: Mapping[str, str]) -> str:
    for old, new in starts.items():
        if name == old or name.startswith(f"{old}."):
            return new + name[len(old) :]
    return name
