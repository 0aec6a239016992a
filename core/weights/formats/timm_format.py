"""timm's model folders."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ....util.config.spec import MODELS, ModelSpec
from ....util.errors import UserError
from ....util.io.files import write_json
from .. import classes, weights_file
from ..weights_file import Weights
from . import foreign

log = logging.getLogger("ipumae")

_TIMM_EPS = 1e-6
_WRITE_THE_STREAM = ("cls_token", "pos_embed", "patch_embed.", ".attn.proj.", ".mlp.fc2.")


def is_config(config: Mapping[str, Any]) -> bool:
    return "architecture" in config


def create(config: Mapping[str, Any], source: object, **overrides: Any) -> Any:
    """The untrained network that a configuration describes."""
    import timm

    name = config["architecture"]
    if not timm.is_model(name):
        raise UserError(f"{source} is a {name}, which timm {timm.__version__} lacks. Upgrade timm.")
    stored = config.get("pretrained_cfg", config)
    tagged = f"{name}.{stored.get('tag')}"
    arguments = {"num_classes": config.get("num_classes", stored.get("num_classes"))}
    if "input_size" in stored:
        arguments["in_chans"] = stored["input_size"][0]
        if stored.get("fixed_input_size"):
            arguments["img_size"] = tuple(stored["input_size"][1:])
    arguments.update(config.get("model_args") or {}, **overrides)
    # A configuration describes a network. It has no say in which files are opened.
    for key in [key for key in arguments if key.startswith(("pretrained", "checkpoint", "cache"))]:
        del arguments[key]
    with torch.random.fork_rng(devices=[]):
        known = tagged in timm.list_pretrained(f"{name}.*")
        return timm.create_model(tagged if known else name, pretrained=False, **arguments)


def preprocessing(config: Mapping[str, Any], network: Any) -> dict[str, Any]:
    """As fields of a spec."""
    stored = {**network.pretrained_cfg, **config.get("pretrained_cfg", config)}
    channels, *size = stored["input_size"]
    channels = (config.get("model_args") or {}).get("in_chans", channels)
    crop = min(stored.get("crop_pct") or 0.875, 1.0)
    return {
        "input_size": foreign.pair(size),
        "in_chans": channels,
        "mean": foreign.per_channel(stored["mean"], channels),
        "std": foreign.per_channel(stored["std"], channels),
        "interpolation": foreign.interpolation(stored["interpolation"]),
        "crop_pct": crop if stored.get("crop_mode") == "squash" else min(crop, foreign.FULL_CROP),
    }


def class_names(config: Mapping[str, Any], count: int) -> tuple[str, ...]:
    names = config.get("label_names") or config.get("labels")
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(count)]
    if names and len(names) == count:
        return classes.distinct(names)
    return classes.imagenet_names(count) or classes.numbered(count)


def read(config: Mapping[str, Any], tensors: dict[str, Tensor], source: object) -> Weights:
    fields = foreign.measure(tensors, source)
    # Heads, epsilon and activation are in timm's code, so one block is built to be asked.
    network = create(config, source, depth=1)
    if type(network).__name__ != "VisionTransformer":
        foreign.refuse(source, f"timm's {type(network).__name__} architecture")
    block = network.blocks[0]
    activation, norm = type(block.mlp.act).__name__, type(block.norm1).__name__
    head = "head.weight" in tensors
    pool = config.get("global_pool") or network.global_pool or "token"
    mean_after_norm = pool == "avg" and not fields["global_pool"] and not head
    unsupported = {
        f"{type(block).__name__} blocks": type(block).__name__ != "Block",
        f"a {type(block.mlp).__name__}": type(block.mlp).__name__ != "Mlp",
        f"the activation {activation}": activation not in ("GELU", "GELUTanh"),
        f"the norm {norm}": not isinstance(block.norm1, nn.LayerNorm),
        f"{pool} pooling": pool not in ("token", "avg"),
        "its final norm on the other side of the pooling": (pool == "avg") != fields["global_pool"]
        and not mean_after_norm,
        "the class token in its mean": getattr(network, "pool_include_prefix", False),
    }
    for feature, present in unsupported.items():
        if present:
            foreign.refuse(source, feature)
    if network.no_embed_class:
        tensors["pos_embed"] = nn.functional.pad(tensors["pos_embed"], (0, 0, 1, 0))

    tanh = activation == "GELUTanh" or getattr(block.mlp.act, "approximate", "") == "tanh"
    fields = {**preprocessing(config, network), **fields}
    fields.update(input_size=tuple(network.patch_embed.img_size), num_heads=block.attn.num_heads)
    fields.update(gelu_type="tanh" if tanh else "erf", norm_eps=block.norm1.eps)
    if head:
        fields["classes"] = class_names(config, len(tensors["head.weight"]))
    noted = foreign.noted(config, source)
    noted.pop("crop_pct", None)
    eps = noted.pop("norm_eps", fields["norm_eps"])
    return _with_epsilon(Weights(ModelSpec.of(**fields, **noted), tensors), eps)


def write(weights: Weights, folder: Path) -> str:
    weights = weights_file.encoder_of(weights)
    spec = weights.spec.flat
    if spec.norm_eps != _TIMM_EPS:
        log.warning(
            "timm's ViT fixes the norm epsilon at 1e-6, and these weights have %g. To give the "
            "same outputs, the activations between blocks are scaled by %g. For fp16 or further "
            "training use --format mae or transformers, which leave the tensors as they are.",
            spec.norm_eps,
            math.sqrt(_TIMM_EPS / spec.norm_eps),
        )
    hidden = round(spec.embed_dim * spec.mlp_ratio)
    rounds_down = int(spec.embed_dim * spec.mlp_ratio) != hidden
    sizes = {key: getattr(spec, key) for key in ("patch_size", "embed_dim", "depth", "num_heads")}
    same = [name for name, model in MODELS.items() if sizes.items() <= model.items()]
    pool = "avg" if spec.global_pool else "token"
    config = {
        "architecture": f"{same[0] if same else 'vit_base_patch16'}_224",
        "num_classes": len(spec.classes),
        "num_features": spec.embed_dim,
        "global_pool": pool,
        "label_names": list(spec.classes),
        "model_args": {
            **sizes,
            "img_size": list(spec.input_size),
            "in_chans": spec.in_chans,
            "num_classes": len(spec.classes),
            "mlp_ratio": (hidden + 0.25) / spec.embed_dim if rounds_down else spec.mlp_ratio,
            "global_pool": pool,
            "act_layer": "gelu_tanh" if spec.gelu_type == "tanh" else "gelu",
        },
        "pretrained_cfg": {
            "custom_load": False,
            "input_size": [spec.in_chans, *spec.input_size],
            "fixed_input_size": True,
            "interpolation": spec.interpolation,
            "crop_pct": spec.crop_pct,
            "crop_mode": "squash" if spec.crop_pct == 1 else "center",
            "mean": spec.mean,
            "std": spec.std,
            "num_classes": len(spec.classes),
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
        "ipumae": foreign.notes(spec),
    }
    write_json(folder / "config.json", config)
    tensors = _with_epsilon(weights, _TIMM_EPS).tensors
    foreign.write_safetensors(folder / "model.safetensors", tensors)
    return "timm.create_model('local-dir:' + FOLDER, pretrained=True)"


def _with_epsilon(weights: Weights, eps: float) -> Weights:
    """The same function under another epsilon.

    Only norms read the residual stream, and a norm of x with epsilon e is that of sx with s²e.
    """
    if eps == weights.spec.flat.norm_eps:
        return weights
    scale = math.sqrt(eps / weights.spec.flat.norm_eps)
    tensors = {
        name: tensor.float() * scale if any(part in name for part in _WRITE_THE_STREAM) else tensor
        for name, tensor in weights.tensors.items()
    }
    return Weights(weights.spec.changed(norm_eps=eps), tensors)
