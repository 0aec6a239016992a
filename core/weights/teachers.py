"""Finding a teacher, and fitting it to a student's pixels and classes."""

from __future__ import annotations

import logging
import re
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ...util.config.spec import ModelSpec, Preprocessing
from ...util.errors import UserError
from ..models import build
from ..models.teacher import OurNetwork, Teacher, TimmNetwork
from . import classes, load, remote, weights_file
from .formats import foreign, timm_format

log = logging.getLogger("ipumae")

_LUMA = (0.299, 0.587, 0.114)


def load_teacher(reference: str, student: ModelSpec) -> Teacher:
    """A frozen classifier from any WEIGHTS, or from a timm model's name or folder."""
    with load.understanding(reference):
        reference = _in_full(reference)
        files = None if remote.is_address(reference) else load.model_files(reference)
        config = load.config_of(files) if files else {}
        if files and timm_format.is_config(config):
            network, facts = _timm(config, load.tensors_of(files, reference), reference)
        else:
            network, facts = _ours(reference)
    names = facts["classes"]
    columns = classes.match_classes(names, student.classes, f"the teacher {reference}")
    channels = _channels(facts, student.preprocessing, reference)
    size = facts["input_size"]
    log.info(
        "Teacher: %s at %dx%d, for %d of its %d classes.",
        reference,
        *size,
        len(columns),
        len(names),
    )
    given = student.preprocessing.input_size
    return Teacher(network, given, size, facts["interpolation"], channels, columns)


def _in_full(reference: str) -> str:
    """timm's short names, with or without a tag, stand for models on the hub."""
    if not re.fullmatch(r"\w+(\.[\w-]+)?", reference) or load.local_path(reference).exists():
        return reference
    import timm

    if not timm.is_model(reference):
        return reference
    stored = timm.get_pretrained_cfg(reference)
    if stored is None or not stored.hf_hub_id:
        raise UserError(f"timm has no trained weights for {reference} on the hub. Choose another.")
    return remote.HUB_PREFIX + stored.hf_hub_id


def _ours(reference: str) -> tuple[nn.Module, dict[str, Any]]:
    weights = load.load_weights(reference)
    _require_head(len(weights.spec.classes), reference)
    return OurNetwork(build(weights.spec, weights.tensors)), vars(weights.spec.flat)


def _timm(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], source: str
) -> tuple[nn.Module, dict[str, Any]]:
    model = timm_format.create(config, source)
    _require_head(model.num_classes, source)
    if bad := [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()]:
        raise UserError(
            f"{source}: {weights_file.some(bad)} holds NaN or infinity. Use other weights."
        )
    model.load_state_dict(tensors)
    facts = {**foreign.noted(config, source), **timm_format.preprocessing(config, model)}
    if size := (config.get("model_args") or {}).get("img_size"):
        facts["input_size"] = foreign.pair(size)
    facts["classes"] = timm_format.class_names(config, model.num_classes)
    return TimmNetwork(model, facts["mean"], facts["std"]), facts


def _require_head(count: int, source: str) -> None:
    if not count:
        raise UserError(f"the teacher {source} has no classes. Fine-tune it first.")


def _channels(teacher: Mapping[str, Any], student: Preprocessing, source: str) -> Tensor | None:
    """The matrix from the student's channels to the teacher's, if they differ."""
    wanted, bands = teacher["in_chans"], teacher.get("bands")
    if bands and (student.bands or student.in_chans == teacher["file_bands"]):
        given = student.bands or tuple(range(student.in_chans))
        if not set(bands) <= set(given):
            raise UserError(
                f"the teacher {source} reads bands {bands}, and the student only {given}. Pass "
                "--bands that include the teacher's."
            )
        return torch.eye(len(given))[:, [given.index(band) for band in bands]]
    if wanted == student.in_chans:
        return None
    if (student.in_chans, wanted) == (1, 3):
        return torch.ones(1, 3)
    if (student.in_chans, wanted) == (3, 1):
        return torch.tensor(_LUMA)[:, None]
    raise UserError(
        f"the teacher {source} takes {wanted} channels and the student {student.in_chans}. Only "
        "grey and colour convert into each other: use a teacher of the student's bands."
    )
