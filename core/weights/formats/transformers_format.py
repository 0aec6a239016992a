"""transformers' model folders, read and written without transformers.

Its ViT classifies only the class token. A global-pooling model goes out as a BEiT with layer
scale and relative positions off, which is the same network.
"""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from ....util.config.spec import LUMA, FlatSpec, ModelSpec
from ....util.errors import UserError
from ....util.io.files import write_json
from .. import classes
from ..weights_file import Weights, encoder_of, fed_at
from . import conversion, transformers_names

log = logging.getLogger("ipumae")

_GELUS = {"gelu": "erf", "gelu_python": "erf"}
_GELUS.update({f"gelu_{n}": "tanh" for n in ("pytorch_tanh", "python_tanh", "new", "fast")})
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_RELATIVES = {"deit": "a distillation token"}
_TIMM_COPIES = {
    "dinov3": "timm/vit_base_patch16_dinov3.lvd1689m",
    "clip": "timm/vit_base_patch16_clip_224.openai",
}
_DINOV2 = {
    "dinov2": "bicubic",
    "dinov2_with_registers": "antialiased",
}  # And its position resizing.
_SIGLIP = ("siglip", "siglip_vision_model")
_FILTERS = "patch_embed.proj.weight"
_MULTI_LABEL = "multi_label_classification"


def check(config: Mapping[str, Any], source: object) -> None:
    """Refuse what the configuration gives away, before any weights are downloaded."""
    kind = config.get("model_type")
    if copy := _TIMM_COPIES.get(str(kind).partition("_")[0]):
        raise UserError(
            f"{source} is a {kind} model in transformers' format, which ipumae does not read. Use "
            f"timm's copy of it, such as {copy}."
        )
    if kind not in ("vit", "vit_mae", "vit_msn", "beit", *_DINOV2, *_SIGLIP):
        conversion.refuse(source, _RELATIVES.get(str(kind), f"the model type {kind}"))
    if (activation := _of_vision(config).get("hidden_act", "gelu")) not in _GELUS:
        conversion.refuse(source, f"the activation {activation}")


def _of_vision(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """SigLIP's configuration is nested, and leaves out what is usual for it."""
    if config["model_type"] not in _SIGLIP:
        return config
    usual = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    labels = {name: config.get(name) for name in ("id2label", "problem_type")}
    return {**usual, **config, **(config.get("vision_config") or {}), **labels}


def read(
    config: Mapping[str, Any],
    processor: Mapping[str, Any] | None,
    stored: Mapping[str, Tensor],
    source: object,
) -> Weights:
    conversion.refuse_variants(stored, source)
    config, is_siglip = _of_vision(config), config["model_type"] in _SIGLIP
    tensors = (transformers_names.from_siglip if is_siglip else transformers_names.to_ours)(stored)
    if (config.get("ipumae") or {}).get("grey_as_colour"):
        tensors[_FILTERS] = tensors[_FILTERS].sum(1, keepdim=True)
    fields = conversion.measure(tensors, source)
    # transformers leaves out the pixels beyond the last whole patch, as SigLIP's 384 has.
    sides, patch = conversion.pair(config.get("image_size", 224)), fields["patch_size"]
    fields["input_size"] = tuple(side - side % patch for side in sides)
    fields["num_heads"] = config.get("num_attention_heads", 12)
    fields["gelu_type"] = _GELUS[config.get("hidden_act", "gelu")]
    fields["norm_eps"] = config.get("layer_norm_eps", 1e-12)
    if is_dinov2 := config["model_type"] in _DINOV2:
        fields["norm_eps"] = config.get("layer_norm_eps", 1e-6)
        fields["position_resizing"] = _DINOV2[config["model_type"]]
        fields["pool"] = "both" if "head.weight" in tensors else None
    if is_siglip and "head.weight" in tensors:
        fields["pool"] = "mean"
    if fields["kind"] == "mae":
        fields["decoder_num_heads"] = config.get("decoder_num_attention_heads", 16)
        fields["mask_ratio"] = config.get("mask_ratio", 0.75)
        fields["norm_pix_loss"] = config.get("norm_pix_loss", False)
    if "head.weight" in tensors:
        labels, count = config.get("id2label") or {}, len(tensors["head.weight"])
        names = [labels.get(str(index), f"LABEL_{index}") for index in range(count)]
        unnamed = names == [f"LABEL_{index}" for index in range(count)]
        fields["classes"] = classes.numbered(count) if unnamed else classes.distinct(names)
        fields["multi_label"] = config.get("problem_type") == _MULTI_LABEL
        fields["regression"] = config.get("problem_type") == "regression" and count == 1

    if processor is None:
        assumed = "a mean and std of 0.5, bilinear resizing and no centre crop"
        log.warning("%s has no preprocessor_config.json: assuming %s.", source, assumed)
    noted = conversion.noted(config, source)
    fields.update(
        {n: noted[n] for n in ("bands", "file_bands", "nodata", "thresholds") if n in noted}
    )
    fed, preprocessing = _read_processor(processor or {}, fields["in_chans"], noted)
    weights = Weights(ModelSpec.of(**fields, **preprocessing), tensors)
    resizes = is_dinov2 or config["model_type"] == "beit"
    return fed_at(weights, fed) if resizes and fed else weights


def write(weights: Weights, folder: Path) -> str:
    if not weights.spec.is_vit:
        remedy = "--format timm or onnx" if weights.spec.is_timm else "--format onnx"
        raise conversion.inexpressible("transformers", weights.spec.backbone, remedy)
    is_siglip = weights.spec.vit.attention_pool
    is_dinov2 = bool(conversion.beyond_plain(weights.spec.flat)) and not is_siglip
    if is_dinov2 and weights.spec.has_decoder:
        log.info("transformers' ViTMAE has no such encoder, so this is saved as a DINOv2 encoder.")
        weights = encoder_of(weights)
    is_grey = weights.spec.preprocessing.in_chans == 1 and not weights.spec.preprocessing.bands
    notes = {"grey_as_colour": True} if is_grey and weights.spec.classes else {}
    weights = _taking_colour(weights) if notes else weights
    spec, tensors = weights.spec.flat, dict(weights.tensors)
    height, width = spec.input_size
    config: dict[str, Any] = {
        "model_type": "vit",
        "image_size": height if height == width else [height, width],
        "patch_size": spec.patch_size,
        "num_channels": spec.in_chans,
        "hidden_size": spec.embed_dim,
        "intermediate_size": round(spec.embed_dim * spec.mlp_ratio),
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.num_heads,
        "hidden_act": "gelu_pytorch_tanh" if spec.gelu_type == "tanh" else "gelu",
        "layer_norm_eps": spec.norm_eps,
        "torch_dtype": "float32",
        "ipumae": conversion.notes(spec, **notes),
    }
    family, task = "ViT", "ForImageClassification" if spec.classes else "Model"
    if is_siglip:
        family, config = "Siglip" if spec.classes else "SiglipVision", _as_siglip(spec, config)
    elif is_dinov2:
        family = "Dinov2WithRegisters" if spec.registers else "Dinov2"
        config.update(_as_dinov2(spec, tensors))
    elif spec.kind == "mae":
        family, task = "ViTMAE", "ForPreTraining"
        config.update(_mae_config(spec))
    elif spec.global_pool:
        family = "Beit"
        config.update(_as_beit(spec, tensors))
    if spec.classes:
        config["id2label"] = dict(enumerate(spec.classes))
        config["label2id"] = {name: index for index, name in enumerate(spec.classes)}
        config["problem_type"] = _MULTI_LABEL if spec.multi_label else None
    if spec.regression:
        config["problem_type"] = "regression"
        log.info("In a pipeline, pass function_to_apply='none', or it takes the value's sigmoid.")
    config["architectures"] = [family + task]

    prefix = "" if task == "Model" else f"{config['model_type'].replace('_mae', '')}."
    if is_siglip:
        theirs = transformers_names.to_siglip(tensors)
    elif is_dinov2:
        theirs = transformers_names.to_dinov2(tensors, prefix, spec.gated_mlp)
        theirs[f"{prefix}embeddings.mask_token"] = torch.zeros(1, spec.embed_dim)
    else:
        theirs = transformers_names.to_theirs(tensors, prefix)
    if family == "Beit":  # It has no key bias, which shifts all of a query's scores alike.
        theirs = {name: t for name, t in theirs.items() if not name.endswith(".key.bias")}
    elif family + task == "ViTModel":  # ViTModel insists on a pooler.
        theirs["pooler.dense.weight"] = torch.eye(spec.embed_dim)
        theirs["pooler.dense.bias"] = torch.zeros(spec.embed_dim)
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", _processor(spec))
    conversion.write_safetensors(folder / "model.safetensors", theirs)
    return f"transformers.{family}{task}.from_pretrained(FOLDER)"


def _taking_colour(weights: Weights) -> Weights:
    """transformers' pipelines open every file as RGB, so the first layer turns it grey again."""
    log.info(
        "The export takes RGB images, as transformers' pipelines give them, and sees them grey."
    )
    fed, luma = weights.spec.preprocessing, torch.tensor(LUMA)[:, None, None]
    spec = weights.spec.changed(in_chans=3, mean=fed.mean * 3, std=fed.std * 3)
    return Weights(spec, {**weights.tensors, _FILTERS: weights.tensors[_FILTERS] * luma})


def _mae_config(spec: FlatSpec) -> dict[str, Any]:
    if spec.grid[0] != spec.grid[1]:
        raise UserError(
            "transformers' ViTMAE takes only square images, and this model's are "
            f"{spec.input_size[0]}x{spec.input_size[1]}. Use --format timm or onnx for the "
            "encoder, or --format mae for the whole model."
        )
    return {
        "model_type": "vit_mae",
        "decoder_hidden_size": spec.decoder_embed_dim,
        "decoder_intermediate_size": round(spec.decoder_embed_dim * spec.mlp_ratio),
        "decoder_num_hidden_layers": spec.decoder_depth,
        "decoder_num_attention_heads": spec.decoder_num_heads,
        "mask_ratio": spec.mask_ratio,
        "norm_pix_loss": spec.norm_pix_loss,
    }


def _as_siglip(spec: FlatSpec, config: dict[str, Any]) -> dict[str, Any]:
    lacking = {
        "images that are not square": spec.grid[0] != spec.grid[1],
        "a head that is not on --pool mean": spec.classes and spec.pool != "mean",
    }
    if feature := next((feature for feature, present in lacking.items() if present), None):
        raise conversion.inexpressible("transformers' SigLIP", feature, "--format timm or onnx")
    vision = {**config, "model_type": "siglip_vision_model"}
    if not spec.classes:
        return vision
    return {"model_type": "siglip", "ipumae": vision.pop("ipumae"), "vision_config": vision}


def _as_dinov2(spec: FlatSpec, tensors: dict[str, Tensor]) -> dict[str, Any]:
    width, inner = spec.embed_dim, tensors["blocks.0.mlp.fc2.weight"].shape[1]
    sizes = {
        n: (n * width * 2 // 3 + 7) // 8 * 8 if spec.gated_mlp else n * width for n in range(17)
    }
    ratios = [ratio for ratio, size in sizes.items() if size == inner]
    lacking = {
        "a norm after the pooling": spec.global_pool,
        "a head on --pool grid": spec.pool == "grid",
        f"an MLP of {inner} at width {width}": not ratios,
    }
    if feature := next((feature for feature, present in lacking.items() if present), None):
        raise conversion.inexpressible("transformers' DINOv2", feature, "--format timm or onnx")
    if spec.classes and spec.pool != "both":  # Its head reads the class token and the mean.
        tensors["head.weight"] = F.pad(
            tensors["head.weight"], (width, 0) if spec.pool else (0, width)
        )
    if spec.grid[0] != spec.grid[1]:
        tensors["pos_embed"] = _square_positions(
            tensors["pos_embed"], spec.grid, spec.registers > 0
        )
    for name in (f"blocks.{index}.ls{n}.gamma" for index in range(spec.depth) for n in (1, 2)):
        tensors.setdefault(name, torch.ones(width))
    config = {"model_type": "dinov2", "mlp_ratio": ratios[0], "use_swiglu_ffn": spec.gated_mlp}
    config["image_size"] = max(spec.input_size)
    if spec.registers:
        config.update(model_type="dinov2_with_registers", num_register_tokens=spec.registers)
    return config


def _as_beit(spec: FlatSpec, tensors: dict[str, Tensor]) -> dict[str, Any]:
    log.info("transformers' ViT has no mean pooling, so this is saved as an equivalent BEiT.")
    if spec.grid[0] != spec.grid[1]:
        tensors["pos_embed"] = _square_positions(tensors["pos_embed"], spec.grid)
    return {
        "model_type": "beit",
        "image_size": max(spec.input_size),
        "use_mean_pooling": True,
        "use_absolute_position_embeddings": True,
        "use_relative_position_bias": False,
        "use_shared_relative_position_bias": False,
        "layer_scale_init_value": 0.0,
        "drop_path_rate": 0.0,
    }


def _square_positions(table: Tensor, grid: tuple[int, int], antialias: bool = False) -> Tensor:
    """BEiT and DINOv2 resize a square table to the image. This one they resize into ours."""
    side = max(grid)
    unit = torch.eye(side, dtype=torch.float64)[None, None]
    down, across = (
        F.interpolate(unit, (length, side), mode="bicubic", antialias=antialias)[0, 0].pinverse()
        for length in grid
    )
    square = torch.einsum("ah,bw,hwd->abd", down, across, table[0, 1:].double().unflatten(0, grid))
    return torch.cat([table[:, :1], square.flatten(0, 1)[None].float()], dim=1)


def _processor(spec: FlatSpec) -> dict[str, Any]:
    sides = dict(zip(("height", "width"), spec.input_size))
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "do_resize": True,
        "size": sides,
        "resample": 3 if spec.interpolation == "bicubic" else 2,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": spec.mean,
        "image_std": spec.std,
        "do_convert_rgb": spec.in_chans == 3,
    }
    if spec.crop_pct < 1:  # ViT's own processor cannot crop.
        size = {name: math.floor(side / spec.crop_pct) for name, side in sides.items()}
        if size["height"] == size["width"]:
            size = {"shortest_edge": size["height"]}
        else:
            log.warning(
                "transformers' processor will stretch images to this model's proportions, where "
                "ipumae crops them. Images of those proportions are treated alike."
            )
        processor.update(image_processor_type="BitImageProcessor", size=size)
        processor.update(do_center_crop=True, crop_size=sides)
    return processor


def _read_processor(
    processor: Mapping[str, Any], channels: int, noted: Mapping[str, Any]
) -> tuple[tuple[int, int] | None, dict[str, Any]]:
    """The size of the images that a processor makes, if it says, and fields of a spec."""
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    normalises = processor.get("do_normalize", True)
    fields: dict[str, Any] = {"crop_pct": 1.0}
    for name, neutral in (("mean", 0.0), ("std", 1.0)):
        values = processor.get(f"image_{name}", 0.5) if normalises else neutral
        fields[name] = tuple(v / (255 * scale) for v in conversion.per_channel(values, channels))
    resample = processor.get("resample", 2)
    fields["interpolation"] = conversion.interpolation(_RESAMPLING.get(resample, resample))
    size = _sides(processor.get("size"))
    crop = _sides(processor.get("crop_size")) if processor.get("do_center_crop") else None
    if size and crop:
        exact = noted and math.floor(crop[0] / noted["crop_pct"]) == size[0]
        fields["crop_pct"] = (
            noted["crop_pct"] if exact else min(crop[0] / size[0], conversion.FULL_CROP)
        )
    return crop or size, fields


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return conversion.pair(size) if size else None
