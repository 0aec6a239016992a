"""timm's model folders."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import math
import sys
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ....util.config.spec import MODELS, FlatSpec, ModelSpec
from ....util.errors import UserError
from ....util.io.files import write_json
from ...models.timm_network import timm_arguments
from .. import classes, weights_file
from ..weights_file import Weights
from . import conversion

log = logging.getLogger("ipumae")

_TIMM_EPS = 1e-6
_CLIP_WIDTHS = (512, 640, 768, 1024, 1152, 1280)
_PROJECTIONS = ("head.weight", "head.bias", "head.fc.")
_WRITE_THE_STREAM = (
    "cls_token",
    "reg_token",
    "pos_embed",
    "patch_embed.",
    ".attn.proj.",
    ".mlp.fc2.",
)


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
    """timm's preprocessing, as fields of a spec."""
    stored = {**network.pretrained_cfg, **config.get("pretrained_cfg", config)}
    channels, *size = stored["input_size"]
    channels = (config.get("model_args") or {}).get("in_chans", channels)
    crop = min(stored.get("crop_pct") or 0.875, 1.0)
    return {
        "input_size": conversion.pair(size),
        "in_chans": channels,
        "mean": conversion.per_channel(stored["mean"], channels),
        "std": conversion.per_channel(stored["std"], channels),
        "interpolation": conversion.interpolation(stored["interpolation"]),
        "crop_pct": crop
        if stored.get("crop_mode") == "squash"
        else min(crop, conversion.FULL_CROP),
    }


def class_names(config: Mapping[str, Any], count: int) -> tuple[str, ...]:
    names = config.get("label_names") or config.get("labels")
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(count)]
    if names and len(names) == count:
        return classes.distinct(names)
    return classes.imagenet_names(count) or classes.numbered(count)


def read(config: Mapping[str, Any], tensors: dict[str, Tensor], source: object) -> Weights:
    """Loads it as our ViT if that computes the same, for the IPU's sake. Else as timm's own."""
    if _ends_in_a_projection(config):
        arguments = {**(config.get("model_args") or {}), "num_classes": 0}
        config = {**config, "num_classes": 0, "model_args": arguments}
        tensors = {name: x for name, x in tensors.items() if not name.startswith(_PROJECTIONS)}
    with contextlib.suppress(conversion.NotOurVit):
        return _as_our_vit(config, dict(tensors), source)
    network = create(config, source)
    converter = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    if converter and tensors.keys() != network.state_dict().keys():  # As saved by an older timm.
        tensors = converter(dict(tensors), network)
    arguments = dict(config.get("model_args") or {})
    usual = getattr(network, "global_pool", None)
    if isinstance(usual, str) and config.get("global_pool") not in (None, usual):
        arguments["global_pool"] = config["global_pool"]
    fields = {**conversion.noted(config, source), **preprocessing(config, network)}
    if size := arguments.get("img_size"):
        fields["input_size"] = conversion.pair(size)
    fields["classes"] = class_names(config, network.num_classes) if network.num_classes else ()
    for name in ("num_classes", "in_chans"):
        arguments.pop(name, None)
    name, tag = config["architecture"], config.get("pretrained_cfg", config).get("tag")
    if tag and network.pretrained_cfg.get("tag") == tag:  # A few tags change the network.
        name = f"{name}.{tag}"
    fields.update(timm_model=name, timm_args=json.dumps(arguments, sort_keys=True))
    weights = Weights(ModelSpec.of("classifier", **fields), tensors)
    try:
        return weights_file.checked(weights, source)
    except UserError as error:
        raise UserError(
            f"{error} If its makers pass further arguments to timm.create_model, copy them into "
            '"model_args" in a local copy of config.json.'
        ) from error


def _ends_in_a_projection(config: Mapping[str, Any]) -> bool:
    """CLIP's image tower leads to the space of its texts, whose dimensions are no classes."""
    stored = config.get("pretrained_cfg", config)
    is_clip = "_clip_" in config["architecture"] or str(stored.get("tag")).startswith("clip_")
    is_named = config.keys() & {"label_names", "labels", "ipumae"}
    count = config.get("num_classes", stored.get("num_classes"))
    return is_clip and not is_named and count in _CLIP_WIDTHS


def _as_our_vit(config: Mapping[str, Any], tensors: dict[str, Tensor], source: object) -> Weights:
    fields = conversion.measure(tensors, source)
    # Heads, epsilon and activation are in timm's code, so one block is built to be asked.
    network = create(config, source, depth=1)
    if type(network).__name__ != "VisionTransformer":
        conversion.refuse(source, f"timm's {type(network).__name__} architecture")
    if network.embed_dim != fields["embed_dim"]:
        raise UserError(
            f"{source} has a width of {fields['embed_dim']}, but its config.json describes a "
            f"{config['architecture']} of width {network.embed_dim}. Copy the arguments that its "
            'makers pass to timm.create_model, such as embed_dim and num_heads, into "model_args" '
            "in a local copy of config.json."
        )
    block = network.blocks[0]
    activation, norm = type(block.mlp.act).__name__, type(block.norm1).__name__
    mlp, activations = (
        ("GluMlp", ("SiLU",)) if fields["gated_mlp"] else ("Mlp", ("GELU", "GELUTanh"))
    )
    head = "head.weight" in tensors
    pool = config.get("global_pool") or network.global_pool or "token"
    if pool == "avg" and not fields["global_pool"] and head:
        fields["pool"] = "mean"
    unsupported = {
        f"{type(block).__name__} blocks": type(block).__name__ != "Block",
        f"a {type(block.mlp).__name__}": type(block.mlp).__name__ != mlp
        or getattr(block.mlp, "gate_last", False),
        f"the activation {activation}": activation not in activations,
        f"the norm {norm}": not isinstance(block.norm1, nn.LayerNorm),
        f"{pool} pooling": pool not in (("map",) if fields["attention_pool"] else ("token", "avg")),
        "its final norm on the other side of the pooling": pool != "avg" and fields["global_pool"],
        "the class token in its mean": getattr(network, "pool_include_prefix", False),
    }
    for feature, present in unsupported.items():
        if present:
            conversion.refuse(source, feature)
    table, prefix = tensors["pos_embed"], 1 + fields["registers"]
    if network.no_embed_class or fields["attention_pool"]:
        tensors["pos_embed"] = nn.functional.pad(table, (0, 0, 1, 0))
    elif prefix > 1:  # Our registers have no place in the table.
        tensors["reg_token"] = tensors["reg_token"] + table[:, 1:prefix]
        tensors["pos_embed"] = torch.cat([table[:, :1], table[:, prefix:]], dim=1)
    if conversion.beyond_plain(dataclasses.replace(FlatSpec(**fields), pool=None)):
        fields["position_resizing"] = "antialiased"

    tanh = activation == "GELUTanh" or getattr(block.mlp.act, "approximate", "") == "tanh"
    fields = {**preprocessing(config, network), **fields}
    fields.update(input_size=tuple(network.patch_embed.img_size), num_heads=block.attn.num_heads)
    fields.update(gelu_type="tanh" if tanh else "erf", norm_eps=block.norm1.eps)
    if head:
        fields["classes"] = class_names(config, len(tensors["head.weight"]))
    noted = conversion.noted(config, source)
    noted.pop("crop_pct", None)
    eps = noted.pop("norm_eps", fields["norm_eps"])
    spec = ModelSpec.of(**fields, **noted)
    if tensors.keys() != weights_file.shapes(spec).keys() or not _pools_as_ours(network):
        conversion.refuse(source, "other tensors")
    return _with_epsilon(Weights(spec, tensors), eps)


def _pools_as_ours(network: Any) -> bool:
    """timm can give the attention pool other heads, another MLP or more queries than a block's."""
    pool, block = getattr(network, "attn_pool", None), network.blocks[0]
    return pool is None or (pool.latent_len, pool.num_heads, repr(pool.mlp)) == (
        (1, block.attn.num_heads, repr(block.mlp))
    )


def write(weights: Weights, folder: Path) -> str:
    weights = weights_file.encoder_of(weights)
    spec = weights.spec.flat
    if spec.timm_model:
        arguments, tensors = timm_arguments(weights.spec), weights.tensors
        name, _, tag = spec.timm_model.partition(".")
        made_for = create(
            {"architecture": name, "tag": tag, "model_args": arguments}, name
        ).pretrained_cfg
        kept = ("tag", "fixed_input_size", "first_conv", "classifier")
        config: dict[str, Any] = {"architecture": name, "model_args": arguments}
        layout = {key: made_for[key] for key in kept if key in made_for}
    elif weights.spec.is_vit and spec.pool in (None, "mean"):
        config, tensors = _vit(weights)
        layout = {"fixed_input_size": True, "first_conv": "patch_embed.proj", "classifier": "head"}
    elif spec.pool:
        remedy = "--format transformers or onnx" if spec.pool == "both" else "--format onnx"
        remedy += "; or fine-tune with --cls_token"
        raise conversion.inexpressible("timm", f"a head on --pool {spec.pool}", remedy)
    else:
        raise conversion.inexpressible("timm", weights.spec.backbone)
    config.update(num_classes=len(spec.classes), label_names=list(spec.classes))
    config["pretrained_cfg"] = {
        "custom_load": False,
        "input_size": [spec.in_chans, *spec.input_size],
        "interpolation": spec.interpolation,
        "crop_pct": spec.crop_pct,
        "crop_mode": "squash" if spec.crop_pct == 1 else "center",
        "mean": spec.mean,
        "std": spec.std,
        "num_classes": len(spec.classes),
        **layout,
    }
    if spec.in_chans != 3:  # Or timm would take the first layer to be one for colour, and adapt it.
        config["pretrained_cfg"]["first_conv"] = None
    write_json(folder / "config.json", {**config, "ipumae": conversion.notes(spec)})
    conversion.write_safetensors(folder / "model.safetensors", tensors)
    return "timm.create_model('local-dir:' + FOLDER, pretrained=True)"


def _vit(weights: Weights) -> tuple[dict[str, Any], dict[str, Tensor]]:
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
    pool = "avg" if spec.global_pool or spec.pool else "map" if spec.attention_pool else "token"
    name = f"{same[0] if same else 'vit_base_patch16'}_224"
    arguments = {**sizes, "img_size": list(spec.input_size), "in_chans": spec.in_chans}
    arguments.update(num_classes=len(spec.classes), global_pool=pool)
    arguments["mlp_ratio"] = (hidden + 0.25) / spec.embed_dim if rounds_down else spec.mlp_ratio
    tensors = dict(_with_epsilon(weights, _TIMM_EPS).tensors)
    if spec.gated_mlp:  # A configuration cannot name an MLP, so this takes a model that has it.
        name = "vit_giant_patch14_dinov2"
    else:
        arguments["act_layer"] = "gelu_tanh" if spec.gelu_type == "tanh" else "gelu"
    if spec.layer_scale or spec.gated_mlp:
        arguments["init_values"] = float(spec.layer_scale)
    if spec.pool:
        arguments["fc_norm"] = False
    if spec.attention_pool:
        arguments["class_token"], tensors["pos_embed"] = False, tensors["pos_embed"][:, 1:]
        if pool != "map":
            tensors = {n: x for n, x in tensors.items() if not n.startswith("attn_pool.")}
    if spec.registers:
        arguments.update(reg_tokens=spec.registers, no_embed_class=True)
        table = tensors["pos_embed"]
        tensors.update(cls_token=tensors["cls_token"] + table[:, :1], pos_embed=table[:, 1:])
    config = {"architecture": name, "num_features": spec.embed_dim, "global_pool": pool}
    return {**config, "model_args": arguments}, tensors


def _with_epsilon(weights: Weights, eps: float) -> Weights:
    """The same function under another epsilon.

    Only norms read the residual stream, and a norm of x with epsilon e is that of sx with s²e.
    """
    if eps == weights.spec.vit.norm_eps:
        return weights
    if weights.spec.vit.attention_pool:  # Its pool's output is not normalised.
        raise conversion.inexpressible("timm", "attention pooling with this norm epsilon")
    scale = math.sqrt(eps / weights.spec.vit.norm_eps)
    tensors = {
        name: tensor.float() * scale if any(part in name for part in _WRITE_THE_STREAM) else tensor
        for name, tensor in weights.tensors.items()
    }
    return Weights(weights.spec.changed(norm_eps=eps), tensors)
