"""What the readers and writers of other tools' files share."""

from __future__ import annotations

import json
import logging
import re
from pathlib import Path
from typing import Any, Iterable, Mapping, NoReturn

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ....util.config.spec import FlatSpec
from ....util.errors import UserError
from ....util.io import tensorfile
from ....util.io.files import check_version
from ....util.io.tensorfile import DamagedFile
from .. import weights_file
from . import pickles

log = logging.getLogger("ipumae")

#: A centre crop that keeps the whole shorter side. At exactly 1 we would stretch the image.
FULL_CROP = 0.9999

_VARIANTS = {
    r"gamma_[12]|lambda_[12]": "BEiT's layer scale",
    r"dist_token|distillation_token|head_dist": "a distillation token",
    r"\.[qk]_norm\.": "qk-norm",
    r"rel_pos|relative_position": "relative positions",
    r"rope": "rotary positions",
    r"norm_pre\.": "a norm before the blocks",
    r"attn_pool\.(pos_embed|[qk]_norm)": "attention pooling of another kind than SigLIP's",
    r"patch_embed\.backbone": "a convolutional stem",
    r"mlp\.fc1_g": "a gated MLP in two layers",
    r"(mlp|attn)\.norm\.": "a norm inside its branches",
    r"pre_logits\.": "a hidden layer in its head",
}
_NOTES_VERSION = 2
_NOTED = (
    *("bands", "file_bands", "nodata", "multi_label", "crop_pct", "norm_eps"),
    *("regression", "thresholds"),
)


class NotOurVit(UserError):
    """Weights of a network that our ViT cannot compute exactly."""


def refuse(source: object, feature: str) -> NoReturn:
    raise NotOurVit(
        f"{source} has {feature}, which ipumae's ViT does not compute. Use timm's copy of the "
        "model, with its config.json; or a ViT, an MAE, a DINOv2 or a SigLIP, such as "
        "facebook/dinov2-small."
    )


def beyond_plain(spec: FlatSpec) -> list[str]:
    """What a ViT has that the original lacks."""
    features = {"layer scale": spec.layer_scale, "register tokens": spec.registers}
    features["attention pooling"] = spec.attention_pool
    features.update(
        {"a gated MLP": spec.gated_mlp, f"a head on --pool {spec.pool}": bool(spec.pool)}
    )
    return [feature for feature, present in features.items() if present]


def inexpressible(tool: str, what: object, remedy: str = "--format onnx") -> UserError:
    return UserError(f"{tool} cannot express {what}. Use {remedy}.")


def refuse_variants(names: Iterable[str], source: object) -> None:
    text = "\n".join(names)
    if found := [feature for pattern, feature in _VARIANTS.items() if re.search(pattern, text)]:
        refuse(source, " and ".join(found))


def is_safetensors(path: Path) -> bool:
    """Judges by content, since a download may have any name. Refuses what is no weights file."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` to get the weights.")
    if start[8:9] == b"{":
        return True
    if start.startswith((b"PK\x03\x04", b"\x80")) and b'{"' not in start[:16]:
        return False
    if path.suffix == ".safetensors":
        return True
    what = ": it is a web page" if start.lstrip().startswith(b"<") else ""
    raise UserError(
        f"{path} is not a weights file{what if start else ': it is empty'}. Give a "
        ".safetensors, .pth or .bin file, or the folder of a run or of a model."
    )


def read_file(path: Path) -> Any:
    """The content of another tool's safetensors or `torch.save` file."""
    if not is_safetensors(path):
        return pickles.read(path)
    if tensorfile.has_header(path):  # This also holds the header to its size limit.
        return tensorfile.read_tensors(path)[0]
    try:
        return {name: tensor.clone() for name, tensor in load_file(str(path)).items()}
    except SafetensorError as error:
        raise DamagedFile(path, f"safetensors cannot read it ({error})") from error


def state_of(content: Any, source: object) -> dict[str, Tensor]:
    """The model's tensors in a checkpoint, without the prefixes that wrappers add."""
    for key in ("model", "state_dict", "model_state_dict", "model_state", "teacher", "backbone"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    items = content.items() if isinstance(content, dict) else ()
    state = {
        re.sub(r"^((module|model)\.)+", "", str(name).replace("_orig_mod.", "")): value
        for name, value in items
        if isinstance(value, Tensor)
    }
    inner = {re.sub(r"^(teacher\.)?backbone\.", "", name): name for name in state}
    if "cls_token" in inner and "cls_token" not in state:  # Beside a student, or DINO's heads.
        state = {name: state[whole] for name, whole in inner.items() if name != whole}
    if not state:
        raise UserError(f"{source} holds no model: no tensors, at the top or under 'model'.")
    return state


def read_json(path: Path) -> dict[str, Any]:
    limit = tensorfile.MAX_HEADER_BYTES
    try:
        if path.stat().st_size > limit:
            raise ValueError(f"it is over the limit of {limit >> 20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}. Copy or save the model again.") from error
    return content


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({name: t.clone() for name, t in tensors.items()}, str(path), {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def notes(spec: FlatSpec, **more: Any) -> dict[str, Any]:
    """What another tool's configuration has no place for. It goes under the key `ipumae`."""
    return {"format_version": _NOTES_VERSION, **{x: getattr(spec, x) for x in _NOTED}, **more}


def noted(config: Mapping[str, Any], source: object) -> dict[str, Any]:
    found = config.get("ipumae")
    if found is None:
        return {}
    check_version(found.get("format_version"), _NOTES_VERSION, source)
    names = [name for name in _NOTED if name in found]
    return {name: tuple(v) if isinstance(v := found[name], list) else v for name in names}


def per_channel(values: Any, channels: int) -> tuple[float, ...]:
    """Tools leave three means in the configuration of a model with another channel count."""
    listed = [float(v) for v in (values if isinstance(values, (list, tuple)) else [values])]
    if len(listed) == channels:
        return tuple(listed)
    if len(set(listed)) == 1:
        return (listed[0],) * channels
    log.warning("Averaging the statistics %s for a model of %d channels.", listed, channels)
    return (sum(listed) / len(listed),) * channels


def interpolation(name: object) -> str:
    if name in ("bilinear", "bicubic"):
        return str(name)
    log.warning("The weights ask for %s resizing; using bicubic.", name)
    return "bicubic"


def pair(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, (list, tuple)) else [size]
    return int(sides[0]), int(sides[-1])


def measure(tensors: dict[str, Tensor], source: object) -> dict[str, Any]:
    """The fields of a spec that shapes tell. Absent biases are added to `tensors`, as zeros."""
    refuse_variants(tensors, source)
    if not {"patch_embed.proj.weight", "blocks.0.mlp.fc1.weight"} <= set(tensors):
        raise NotOurVit(
            f"{source} is not a ViT or an MAE: its tensors are {weights_file.some(tensors)}. A "
            "transformers or timm model needs its config.json beside it."
        )
    pools = "attn_pool.latent" in tensors
    if pools and ("cls_token" in tensors or "reg_token" in tensors):
        refuse(source, "attention pooling beside a class token or registers")
    if not pools and "cls_token" not in tensors:
        refuse(source, "no class token")
    if "pos_embed" not in tensors:
        refuse(source, "no position table")
    if tensors["patch_embed.proj.weight"].ndim != 4:
        refuse(source, "a linear patch embedding")
    width, channels, patch, other = tensors["patch_embed.proj.weight"].shape
    if patch != other:
        refuse(source, "patches that are not square")
    for name in [name for name in tensors if name.endswith("attn.qkv.weight")]:
        bias = name.replace("weight", "bias")
        if name.replace("qkv.weight", "q_bias") not in tensors:
            tensors.setdefault(bias, tensors[name].new_zeros(len(tensors[name])))

    def depth(prefix: str) -> int:
        return 1 + max(int(name.split(".")[1]) for name in tensors if name.startswith(prefix))

    fields = {"kind": "classifier", "embed_dim": width, "in_chans": channels, "patch_size": patch}
    fields.update(depth=depth("blocks."), attention_pool=pools)
    fields["mlp_ratio"] = len(tensors["blocks.0.mlp.fc1.weight"]) / width
    fields["layer_scale"] = "blocks.0.ls1.gamma" in tensors
    fields["registers"] = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
    fc1, fc2 = (tensors[f"blocks.0.mlp.{name}.weight"] for name in ("fc1", "fc2"))
    fields["gated_mlp"] = len(fc1) == 2 * fc2.shape[1]
    fields["global_pool"] = "fc_norm.weight" in tensors
    if "decoder_embed.weight" in tensors:
        fields.update(kind="mae", global_pool=True, decoder_depth=depth("decoder_blocks."))
        fields["decoder_embed_dim"] = len(tensors["decoder_embed.weight"])
    return fields
