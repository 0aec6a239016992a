"""Weights that describe themselves, and our own file of them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Mapping

import torch
from torch import Tensor

from ...util.config.spec import ModelSpec
from ...util.errors import UserError
from ...util.io.files import check_version
from ...util.io.tensorfile import read_tensors, write_tensors

FORMAT_VERSION = 1
STATE_PREFIX = "state/"


@dataclass(frozen=True)
class Weights:
    spec: ModelSpec
    #: Float32, on the CPU, under timm's names.
    tensors: dict[str, Tensor] = dataclasses.field(repr=False)
    #: Fields of `spec` that the source does not state, so that a flag may correct them.
    guessed: frozenset[str] = frozenset()


def save_weights(
    path: str | Path,
    weights: Weights,
    extra_header: dict[str, Any] | None = None,
    extra_tensors: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a weights file. With extra tensors named `state/...` it is a checkpoint."""
    header = {**describe(weights.spec), **(extra_header or {})}
    write_tensors(path, {**weights.tensors, **(extra_tensors or {})}, header)


def read(path: Path) -> Weights:
    tensors, header = read_tensors(path, skip=STATE_PREFIX)
    return Weights(described(header, path), tensors)


def describe(spec: ModelSpec) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "model": spec.to_dict()}


def described(header: Mapping[str, Any], source: object) -> ModelSpec:
    check_version(header.get("format_version"), FORMAT_VERSION, source)
    try:
        return ModelSpec.from_dict(header["model"])
    except (KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"{source} does not describe a model that this ipumae knows ({error}). Upgrade ipumae."
        ) from error


def shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The tensors of `build(spec)`, without the cost of building it."""
    width, patch = spec.embed_dim, spec.patch_size
    found: dict[str, tuple[int, ...]] = {
        "cls_token": (1, 1, width),
        "pos_embed": (1, 1 + spec.patches, width),
    }

    def layer(name: str, *shape: int) -> None:
        found.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def blocks(name: str, depth: int, size: int) -> None:
        hidden = round(size * spec.mlp_ratio)
        for index in range(depth):
            layer(f"{name}.{index}.norm1", size)
            layer(f"{name}.{index}.attn.qkv", 3 * size, size)
            layer(f"{name}.{index}.attn.proj", size, size)
            layer(f"{name}.{index}.norm2", size)
            layer(f"{name}.{index}.mlp.fc1", hidden, size)
            layer(f"{name}.{index}.mlp.fc2", size, hidden)

    layer("patch_embed.proj", width, spec.in_chans, patch, patch)
    blocks("blocks", spec.depth, width)
    layer(final_norm(spec), width)
    if spec.kind == "mae":
        narrow = spec.decoder_embed_dim
        found.update(mask_token=(1, 1, narrow), decoder_pos_embed=(1, 1 + spec.patches, narrow))
        layer("decoder_embed", narrow, width)
        blocks("decoder_blocks", spec.decoder_depth, narrow)
        layer("decoder_norm", narrow)
        layer("decoder_pred", spec.patch_values, narrow)
    elif spec.classes:
        layer("head", len(spec.classes), width)
    return found


def final_norm(spec: ModelSpec) -> str:
    return "fc_norm" if spec.kind != "mae" and spec.global_pool else "norm"


def checked(weights: Weights, source: object) -> Weights:
    """In float32, and known to be exactly the finite tensors that the spec calls for."""
    expected, tensors = shapes(weights.spec), weights.tensors
    if missing := [name for name in expected if name not in tensors]:
        raise UserError(f"{source} lacks {some(missing)}. Use a complete set of weights.")
    if extra := [name for name in tensors if name not in expected]:
        raise UserError(
            f"{source} holds {some(extra)}, which a plain ViT or MAE has no place for. "
            "Use weights of the plain architecture."
        )
    result = {}
    for name, shape in expected.items():
        if tuple(tensors[name].shape) != shape:
            raise UserError(
                f"{source}: {name} has shape {tuple(tensors[name].shape)} where the rest of the "
                f"model needs {shape}. Use weights of a plain ViT or MAE."
            )
        if not tensors[name].is_floating_point():
            raise UserError(f"{source}: {name} is {tensors[name].dtype}. Use unquantised weights.")
        result[name] = tensors[name].detach().float().contiguous()
        if not torch.isfinite(torch.stack(result[name].aminmax())).all():
            raise UserError(
                f"{source}: {name} holds NaN or infinity. Use weights from before the run diverged."
            )
    return dataclasses.replace(weights, tensors=result)


def encoder_of(weights: Weights) -> Weights:
    """An MAE without its decoder, or a classifier as it is."""
    if weights.spec.kind != "mae":
        return weights
    spec = dataclasses.replace(weights.spec, kind="classifier", global_pool=False, classes=())
    return Weights(spec, {name: weights.tensors[name] for name in shapes(spec)}, weights.guessed)


def some(names: Iterable[str], most: int = 4) -> str:
    """The first few names, for a message."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
