"""From whatever a user calls WEIGHTS to a spec and its tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
from pathlib import Path
from typing import Iterator

from torch import Tensor

from ...util.errors import UserError, did_you_mean
from ...util.io import tensorfile
from ...util.io.addresses import concealed, revealed
from ...util.io.tensorfile import DamagedFile
from . import remote, weights_file
from .formats import (
    conversion,
    dinov2_format,
    mae_format,
    onnx_format,
    timm_format,
    transformers_format,
)
from .remote import Files
from .weights_file import Weights

log = logging.getLogger("ipumae")

LOCAL_PREFIX = "local-dir:"
_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".onnx")


def load_weights(reference: str) -> Weights:
    """Our file or run folder, a Hugging Face name or folder, an https address, or a `.pth`."""
    if remote.is_address(str(reference)):
        return _downloaded(revealed(reference))
    name, reference = str(reference), _in_full(str(reference))
    with understanding(reference):
        files = model_files(reference)
        if files:
            weights = _published(files, reference, name if name != reference else "")
        else:
            weights = _local(local_path(reference))
        return weights_file.checked(weights, reference)


def _in_full(reference: str) -> str:
    """timm's short names, with or without a tag, stand for models on the hub."""
    if not re.fullmatch(r"[a-z]\w+(\.[\w-]+)?", reference) or local_path(reference).exists():
        return reference
    if reference.endswith(_SUFFIXES):
        return reference
    import timm

    if not timm.is_model(reference):
        return reference
    with understanding(reference):
        stored = timm.get_pretrained_cfg(reference)
    if stored is None or not stored.hf_hub_id:
        raise UserError(f"timm has no trained weights for {reference} on the hub. Choose another.")
    return remote.HUB_PREFIX + stored.hf_hub_id


def local_path(reference: str) -> Path:
    return Path(os.path.expanduser(re.sub(f"^{LOCAL_PREFIX}", "", reference)))


def model_files(reference: str) -> Files | None:
    """The files of a Hugging Face model, here or on the hub; None for any other WEIGHTS."""
    if not reference:
        raise UserError("the name of the weights is empty. Give a file, a folder or a hub name.")
    if remote.is_hub_name(reference):
        return remote.hub_files(reference)
    path = local_path(reference)
    folder = path.parent if path.name in _MODEL_FILES else path
    if not path.exists() or not (folder / "config.json").is_file():
        return None
    if not {"model_type", "architecture"} & set(conversion.read_json(folder / "config.json")):
        return None
    ours = folder / _MODEL_FILES[0]
    if ours.is_file() and conversion.is_safetensors(ours) and tensorfile.has_header(ours):
        return None

    def find(name: str) -> Path | None:
        passed_over = folder != path and name in _MODEL_FILES and name != path.name
        return folder / name if (folder / name).is_file() and not passed_over else None

    return find


def config_of(files: Files, name: str = "config.json") -> dict:
    path = files(name)
    return conversion.read_json(path) if path else {}


def tensors_of(files: Files, source: str) -> dict[str, Tensor]:
    """Any one form of the tensors will do, so the hub's silence about another is no error."""
    unanswered = []
    for name in (f"{name}{index}" for name in _MODEL_FILES for index in ("", ".index.json")):
        try:
            shards = (
                [name]
                if name in _MODEL_FILES
                else config_of(files, name).get("weight_map", {}).values()
            )
            paths = [files(Path(shard).name) for shard in sorted(set(shards))]
        except remote.Unanswered as error:
            unanswered.append(error)
            continue
        if paths and all(paths):
            states = [
                conversion.state_of(conversion.read_file(path), path) for path in paths if path
            ]
            return {key: tensor for state in states for key, tensor in state.items()}
    if unanswered:
        raise unanswered[0]
    raise UserError(
        f"{source} has a config.json but no whole {' or '.join(_MODEL_FILES)}. Copy or download "
        "the model again."
    )


@contextlib.contextmanager
def understanding(source: str) -> Iterator[None]:
    """Files can be wrong in more ways than can be listed. None of them deserves a traceback."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {source}: {error.strerror or error}.") from error
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(
            f"{source} is incomplete or inconsistent ({type(error).__name__}: {str(error)[:300]}). "
            "Copy or save the model again."
        ) from error


def _downloaded(address: str) -> Weights:
    path, source = remote.download(address), concealed(address)
    try:
        with understanding(source):
            return weights_file.checked(_file(path), source)
    except UserError:
        path.unlink(missing_ok=True)  # Or an error page would be served from the cache for ever.
        raise


def _published(files: Files, source: str, timm_name: str = "") -> Weights:
    """Several of timm's names share a repository, as a QuickGELU model does with its plain twin."""
    config = config_of(files)
    if timm_name:
        config["architecture"] = timm_name.partition(".")[0]
    if timm_format.is_config(config):
        weights = timm_format.read(config, tensors_of(files, source), source)
    else:
        transformers_format.check(config, source)
        processor = config_of(files, "preprocessor_config.json") or None
        weights = transformers_format.read(config, processor, tensors_of(files, source), source)
    return dataclasses.replace(weights, published="ipumae" not in config)


def _local(path: Path) -> Weights:
    if path.is_dir():
        return _folder(path)
    if path.is_file():
        return _file(path)
    beside = os.listdir(path.parent) if path.parent.is_dir() else []
    folder = "" if path.parent == Path() else os.path.join(path.parent, "")
    raise UserError(
        f"there is no file or folder {path}.{did_you_mean(path.name, beside, folder)} For a model "
        f"on the Hugging Face hub, write {remote.HUB_PREFIX}OWNER/NAME."
    )


def _file(path: Path) -> Weights:
    if path.suffix == ".onnx":
        return onnx_format.read(path)
    if conversion.is_safetensors(path) and tensorfile.has_header(path):
        return weights_file.read(path)
    content = conversion.read_file(path)
    if dinov2_format.is_content(content, path):
        return dinov2_format.read(content, path)
    return mae_format.read(content, path)


def _folder(folder: Path) -> Weights:
    best = folder / "best.safetensors"
    paths = [best] if best.is_file() else _latest_first(folder) or [_only_file(folder)]
    for path in paths[:-1]:
        try:
            return _announced(path)
        except DamagedFile as error:
            log.warning("Passing over %s: %s.", *error.args)
    return _announced(paths[-1])


def _announced(path: Path) -> Weights:
    weights = _file(path)
    log.info("Using %s.", path)
    return weights


def _latest_first(folder: Path) -> list[Path]:
    """A run that was killed has checkpoints newer than its model.safetensors."""
    found = [*folder.glob("checkpoints/step-*.safetensors"), *folder.glob("step-*.safetensors")]
    steps = {path: int(path.stem[5:]) for path in found if path.stem[5:].isdigit()}
    checkpoints = sorted(steps, key=steps.__getitem__, reverse=True)
    model = folder / "model.safetensors"
    if not model.is_file():
        return checkpoints
    try:
        step = tensorfile.read_header(model).get("step")
    except DamagedFile:
        return [model, *checkpoints]
    if isinstance(step, int):
        newer = [path for path in checkpoints if steps[path] > step]
    else:
        newer = [path for path in checkpoints if path.stat().st_mtime > model.stat().st_mtime]
    return [*newer, model, *(path for path in checkpoints if path not in newer)]


def _only_file(folder: Path) -> Path:
    if (folder / "checkpoint.pth").is_file():  # The latest of a run of Graphcore's application.
        return folder / "checkpoint.pth"
    names = sorted(n for n in os.listdir(folder) if n.endswith(_SUFFIXES) and n[0] != ".")
    if len(names) == 1:
        return folder / names[0]
    if names:
        raise UserError(
            f"{folder} holds several weights files: {weights_file.some(names)}. Name one."
        )
    raise UserError(
        f"{folder} holds no weights: no best.safetensors, model.safetensors, checkpoint or "
        "config.json. Give the folder of a run that has saved, or of a Hugging Face model."
    )
