"""Checkpoints of facebookresearch/mae and Graphcore's MAE application, and bare state dicts.

They have our tensor names and say little else, so what is not stated is guessed, aloud.
"""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....util.config.spec import IMAGENET_MEAN, IMAGENET_STD, MODELS, FlatSpec, ModelSpec
from ....util.errors import UserError
from ....util.io.files import write_json
from .. import classes, weights_file
from ..weights_file import Weights
from . import conversion
from .pickles import Arguments

log = logging.getLogger("ipumae")

_PROBE_EPS = 1e-6  # Of the BatchNorm in MAE's linear probe.
_HEAD_WIDTH = 64


def read(content: Any, source: object) -> Weights:
    tensors = conversion.state_of(content, source)
    if isinstance(content.get("ipumae"), dict):
        return Weights(weights_file.described(content["ipumae"], source), tensors)
    stored = content.get("args")
    args = vars(stored) if isinstance(stored, Arguments) else stored
    args = {k: v for k, v in args.items() if v is not None} if isinstance(args, dict) else {}
    optimizer = content.get("optimizer")
    from_ipu = isinstance(optimizer, dict) and "ipu_state" in optimizer

    _fold_probe(tensors)
    _settle_ends(tensors, args)
    fields = conversion.measure(tensors, source)
    if variants := conversion.beyond_plain(FlatSpec(**fields)):  # Such as DeiT III: we would guess.
        conversion.refuse(source, f"{' and '.join(variants)}, with no configuration")
    fields["input_size"] = _input_size(tensors, fields["patch_size"], args, source)
    fields["mean"] = conversion.per_channel(IMAGENET_MEAN, fields["in_chans"])
    fields["std"] = conversion.per_channel(IMAGENET_STD, fields["in_chans"])
    if "head.weight" in tensors:
        fields["classes"] = classes.numbered(len(tensors["head.weight"]))

    # PopTorch computes torch's GELU in its tanh form, and Graphcore's recipes normalise targets.
    guesses: dict[str, Any] = {"gelu_type": "tanh" if from_ipu else "erf"}
    guesses["num_heads"] = _usual_heads("", fields["embed_dim"])
    if fields["kind"] == "mae":
        guesses["decoder_num_heads"] = _usual_heads("decoder_", fields["decoder_embed_dim"])
        guesses.update(norm_pix_loss=from_ipu, mask_ratio=0.75)
    named = MODELS.get(str(args.get("model")).replace("mae_", "", 1).partition("_dec")[0], {})
    for prefix in ("", "decoder_"):
        if named and named[f"{prefix}embed_dim"] == fields.get(f"{prefix}embed_dim"):
            args.setdefault(f"{prefix}num_heads", named[f"{prefix}num_heads"])
    fields.update({name: args[name] for name in guesses if name in args})
    guesses = {name: value for name, value in guesses.items() if name not in args}
    assumed = [f"{name} {value}" for name, value in guesses.items()]
    assumed += ["norm_eps 1e-6", "ImageNet's mean and std", "bicubic resizing"]
    assumed.append(f"a centre crop of {FlatSpec.crop_pct:.1%} (crop_pct {FlatSpec.crop_pct})")
    log.info("%s does not state these, so assuming: %s.", source, ", ".join(assumed))
    return Weights(ModelSpec.of(**fields, **guesses), tensors, frozenset(guesses), published=True)


def write(weights: Weights, folder: Path) -> str:
    spec, description = weights.spec.flat, weights_file.describe(weights.spec)
    if (
        other := conversion.beyond_plain(spec)
        if weights.spec.is_vit
        else [str(weights.spec.backbone)]
    ):
        raise conversion.inexpressible(
            "facebookresearch/mae", other[0], "--format timm, transformers or onnx"
        )
    with (folder / "model.pth").open("wb") as file:
        torch.save({"model": dict(weights.tensors), "ipumae": description}, file)
    write_json(folder / "model.json", description)
    usual = FlatSpec()
    fields = ("gelu_type", "norm_eps", "input_size", "in_chans", "mean", "std")
    if other := [f for f in fields if getattr(spec, f) != getattr(usual, f)]:
        log.warning(
            "A .pth cannot configure its reader. For the same numbers, build the model with %s, "
            "which are not facebookresearch/mae's defaults; model.json lists everything.",
            ", ".join(f"{name} {getattr(spec, name)}" for name in other),
        )
    return "model.load_state_dict(torch.load(FOLDER + '/model.pth')['model'])"


def _fold_probe(tensors: dict[str, Tensor]) -> None:
    """A linear probe's head is a BatchNorm with no affine part, then a linear layer."""
    if "head.0.running_mean" not in tensors:
        return
    names = ("0.running_mean", "0.running_var", "1.weight", "1.bias")
    mean, variance, weight, bias = (tensors.pop(f"head.{name}").double() for name in names)
    tensors.pop("head.0.num_batches_tracked", None)
    weight = weight * torch.rsqrt(variance + _PROBE_EPS)
    tensors.update({"head.weight": weight, "head.bias": bias - weight @ mean})


def _settle_ends(tensors: dict[str, Tensor], args: dict[str, Any]) -> None:
    """Drop what scripts leave behind unused, and give a bare encoder the final norm it may lack."""
    if not any(name.startswith("decoder_") for name in tensors):
        tensors.pop("mask_token", None)
    if "fc_norm.weight" in tensors and args.get("global_pool"):
        tensors.pop("norm.weight", None)
        tensors.pop("norm.bias", None)
    ends = ("norm.", "fc_norm.", "head.", "decoder_")
    if "cls_token" in tensors and not any(name.startswith(ends) for name in tensors):
        log.info("The encoder has no final norm: it gets a new one.")
        width = tensors["cls_token"].shape[-1]
        tensors.update({"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)})


def _input_size(
    tensors: dict[str, Tensor], patch: int, args: dict[str, Any], source: object
) -> tuple[int, int]:
    patches = tensors["pos_embed"].shape[1] - 1
    side = math.isqrt(patches) * patch
    for height, width in (conversion.pair(args.get("input_size", side)), (side, side)):
        if height * width == patches * patch**2:
            return height, width
    if math.isqrt(patches + 1) ** 2 == patches + 1:
        conversion.refuse(source, "no position for its class token")
    raise UserError(
        f"{source} has {patches} patch positions, which is no square, and does not state its "
        "input size. Save it with 'args': {'input_size': (height, width)} beside 'model'."
    )


def _usual_heads(prefix: str, width: int) -> int:
    for sizes in MODELS.values():
        if sizes[f"{prefix}embed_dim"] == width:
            return sizes[f"{prefix}num_heads"]
    return max(n for n in range(1, max(1, width // _HEAD_WIDTH) + 1) if width % n == 0)
