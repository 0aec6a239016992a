"""transformers' tensor names. We write those of version 4, which version 5 also reads."""

from __future__ import annotations

import re
from typing import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_TOP = {
    "cls_token": "embeddings.cls_token",
    "reg_token": "embeddings.register_tokens",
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
    "mlp.fc1": ("intermediate.dense", "mlp.fc1", "mlp.weights_in"),
    "mlp.fc2": ("output.dense", "mlp.fc2", "mlp.weights_out", "mlp.down_proj"),
}
_SIGLIP_TOP = {
    "pos_embed": "embeddings.position_embedding.weight",
    "patch_embed.proj": "embeddings.patch_embedding",
    "blocks": "encoder.layers",
    "norm": "post_layernorm",
    "attn_pool.latent": "head.probe",
    "attn_pool.qkv.weight": "head.attention.in_proj_weight",
    "attn_pool.qkv.bias": "head.attention.in_proj_bias",
    "attn_pool.proj": "head.attention.out_proj",
    "attn_pool.norm": "head.layernorm",
    "attn_pool.mlp": "head.mlp",
    "head": "classifier",
}
_SIGLIP_BLOCK = {
    **{f"norm{n}": (f"layer_norm{n}",) for n in (1, 2)},
    **{f"attn.{x}": (f"self_attn.{x}_proj",) for x in "qkv"},
    **{f"mlp.fc{n}": (f"mlp.fc{n}",) for n in (1, 2)},
    "attn.proj": ("self_attn.out_proj",),
}
_IN_BLOCK = re.compile(r"((?:decoder_)?blocks\.\d+)\.(.+)\.(weight|bias)")
_UNUSED = ("pooler.dense.", "embeddings.mask_token", "decoder.0.", "text_model.", "logit_")


def to_ours(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tops = {theirs: ours for ours, theirs in {**_TOP, **_OUTSIDE}.items()}
    # Version 5's encoder in memory, and its decoder as it saves it.
    tops.update({"layers": "blocks", "decoder.decoder_encoder.layer": "decoder_blocks"})
    return _renamed(tensors, tops, _BLOCK)


def from_siglip(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The vision tower alone."""
    result = _renamed(tensors, {b: a for a, b in _SIGLIP_TOP.items()}, _SIGLIP_BLOCK)
    result["pos_embed"] = F.pad(result["pos_embed"], (0, 0, 1, 0))[None]
    for name in [name for name in result if name.startswith("attn_pool.qkv.")]:
        whole = result.pop(name)
        width = len(whole) // 3
        result[name.replace("qkv", "q")] = whole[:width].clone()
        result[name.replace("qkv", "kv")] = whole[width:].clone()
    return result


def to_siglip(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    pool = {name: x for name, x in tensors.items() if name.startswith("attn_pool.")}
    rest = {name: x for name, x in tensors.items() if name not in pool}
    rest["pos_embed"] = rest["pos_embed"][0, 1:]
    for kind in ("weight", "bias"):
        halves = [pool.pop(f"attn_pool.{part}.{kind}") for part in ("q", "kv")]
        pool[f"attn_pool.qkv.{kind}"] = torch.cat(halves)
    tops = {a: b if a == "head" else f"vision_model.{b}" for a, b in _SIGLIP_TOP.items()}
    theirs = {_with_start(name, tops): x for name, x in pool.items()}
    return {**theirs, **_split(rest, tops, _SIGLIP_BLOCK)}


def _renamed(
    tensors: Mapping[str, Tensor], tops: Mapping[str, str], block: Mapping[str, Sequence[str]]
) -> dict[str, Tensor]:
    parts = {theirs: ours for ours, forms in block.items() for theirs in forms}
    result = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(vit|beit|dinov2|dinov2_with_registers|vision_model)\.", "", name)
        if name.startswith(_UNUSED):
            continue
        name = re.sub(r"layer_scale(\d)\.lambda1", r"ls\1.gamma", _with_start(name, tops))
        if match := _IN_BLOCK.fullmatch(name):
            name = f"{match[1]}.{parts.get(match[2], match[2])}.{match[3]}"
        result[name] = tensor
    for layer in [name[: -len(".q.weight")] for name in result if name.endswith(".q.weight")]:
        weights = [result.pop(f"{layer}.{part}.weight") for part in "qkv"]
        none = weights[0].new_zeros(len(weights[0]))
        result[f"{layer}.qkv.weight"] = torch.cat(weights)
        result[f"{layer}.qkv.bias"] = torch.cat(
            [result.pop(f"{layer}.{p}.bias", none) for p in "qkv"]
        )
    for gate in [name for name in result if ".gate_proj." in name]:
        halves = [result.pop(gate), result.pop(gate.replace("gate_", "up_"))]
        result[gate.replace("gate_proj", "fc1")] = torch.cat(halves)
    return result


def to_dinov2(tensors: Mapping[str, Tensor], prefix: str, gated: bool) -> dict[str, Tensor]:
    inner = ("weights_in", "weights_out") if gated else ("fc1", "fc2")
    parts = {name: (name,) for name in ("norm1", "norm2")}
    parts.update({f"mlp.fc{n}": (f"mlp.{name}",) for n, name in enumerate(inner, 1)})
    theirs = to_theirs(tensors, prefix, {**_BLOCK, **parts})
    return {re.sub(r"ls(\d)\.gamma", r"layer_scale\1.lambda1", n): x for n, x in theirs.items()}


def to_theirs(
    tensors: Mapping[str, Tensor], prefix: str, parts: Mapping[str, Sequence[str]] = _BLOCK
) -> dict[str, Tensor]:
    """`prefix` goes before the encoder's names."""
    tops = {**{ours: prefix + theirs for ours, theirs in _TOP.items()}, **_OUTSIDE}
    return _split(tensors, tops, parts)


def _split(
    tensors: Mapping[str, Tensor], tops: Mapping[str, str], parts: Mapping[str, Sequence[str]]
) -> dict[str, Tensor]:
    """Under their names, with q, k and v apart."""
    result = {}
    for name, tensor in tensors.items():
        pieces = {name: tensor}
        if ".qkv." in name:
            pieces = {name.replace("qkv", p): third for p, third in zip("qkv", tensor.chunk(3))}
        for piece, values in pieces.items():
            if match := _IN_BLOCK.fullmatch(piece):
                piece = f"{match[1]}.{parts[match[2]][0]}.{match[3]}"
            result[_with_start(piece, tops)] = values
    return result


def _with_start(name: str, starts: Mapping[str, str]) -> str:
    for old, new in starts.items():
        if name == old or name.startswith(f"{old}."):
            return new + name[len(old) :]
    return name
