"""Weights that describe themselves, and our own file of them."""

from __future__ import annotations

import base64
import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from ...util.config.spec import ModelSpec
from ...util.data.strings import some
from ...util.errors import UserError
from ...util.io.files import check_version
from ...util.io.tensorfile import read_tensors, write_tensors
from ..models import outline
from ..models.vit.patches import resize_positions
from .limits import Limits

FORMAT_VERSION = 4
STATE_PREFIX = "state/"
#: The file beside a student's.
TEACHER = "teacher.safetensors"


@dataclass(frozen=True)
class Weights:
    spec: ModelSpec
    #: The network's `state_dict()`, on the CPU.
    tensors: dict[str, Tensor] = dataclasses.field(repr=False)
    #: Fields of `spec` that the source does not state, so that a flag may correct them.
    guessed: frozenset[str] = frozenset()
    #: Whether they come from another tool's files, and not from a run of ours.
    published: bool = False
    #: A position table as its makers stored it, with its grid, if `tensors` has a resized one.
    positions: tuple[Tensor, tuple[int, int]] | None = dataclasses.field(default=None, repr=False)
    #: The digests of the files, and of the pixels, whose labels they have learnt; None if that is
    #: not recorded.
    trained_on: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)
    #: A fit's. They hold only for this very network.
    limits: Limits | None = dataclasses.field(default=None, repr=False, compare=False)

    def may_have_learnt(self, classes: Iterable[str]) -> bool:
        """Whether they were trained on some of these classes, with no record of the images."""
        is_unrecorded = self.trained_on is None and not self.published
        return is_unrecorded and not set(self.spec.classes).isdisjoint(classes)


def save_weights(
    path: str | Path,
    weights: Weights,
    extra_header: dict[str, Any] | None = None,
    extra_tensors: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a weights file. With extra tensors named `state/...` it is a checkpoint."""
    header = {**describe(weights.spec), **(extra_header or {})}
    if weights.trained_on is not None:
        header["trained_on"] = base64.b64encode(weights.trained_on.astype("<u8").tobytes()).decode()
    if weights.limits:
        header["limits"] = weights.limits.to_dict()
    write_tensors(path, {**weights.tensors, **(extra_tensors or {})}, header)


def read(path: Path) -> Weights:
    tensors, header = read_tensors(path, skip=STATE_PREFIX)
    return from_header(header, tensors, path)


def from_header(header: Mapping[str, Any], tensors: dict[str, Tensor], source: object) -> Weights:
    text = header.get("trained_on")
    digests = None if text is None else np.frombuffer(base64.b64decode(text), "<u8")
    limits = Limits.of(header["limits"]) if "limits" in header else None
    return Weights(described(header, source), tensors, trained_on=digests, limits=limits)


def describe(spec: ModelSpec) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "model": spec.flat.to_dict()}


def described(header: Mapping[str, Any], source: object) -> ModelSpec:
    check_version(header.get("format_version"), FORMAT_VERSION, source)
    try:
        return ModelSpec.of(**header["model"])
    except (KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"{source} does not describe a model that this ipumae knows ({error}). Upgrade ipumae."
        ) from error


@functools.lru_cache(maxsize=8)
def _expected(spec: ModelSpec) -> dict[str, Tensor]:
    return {name: tensor.to("meta") for name, tensor in outline(spec).state_dict().items()}


def shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in _expected(spec).items()}


def fed_at(weights: Weights, size: tuple[int, int]) -> Weights:
    """A ViT for another input size, which remembers its table for a further resize."""
    old, spec = weights.spec, weights.spec.changed(input_size=size)
    table = weights.tensors["pos_embed"].float()
    resized = resize_positions(table, old.grid, spec.grid, old.vit.position_resizing)
    tensors = {**weights.tensors, "pos_embed": resized}
    return dataclasses.replace(weights, spec=spec, tensors=tensors, positions=(table, old.grid))


def checked(weights: Weights, source: object) -> Weights:
    """Casts to the network's types, and refuses missing, extra, misshapen or NaN tensors."""
    expected, tensors = _expected(weights.spec), weights.tensors
    if missing := [name for name in expected if name not in tensors]:
        raise UserError(f"{source} lacks {some(missing)}. Use a complete set of weights.")
    if extra := [name for name in tensors if name not in expected]:
        raise UserError(
            f"{source} holds {some(extra)}, which its network has no place for. "
            "Use weights of the plain architecture."
        )
    result = {}
    for name, like in expected.items():
        if tuple(tensors[name].shape) != (shape := tuple(like.shape)):
            raise UserError(
                f"{source}: {name} has shape {tuple(tensors[name].shape)} where the rest of the "
                f"model needs {shape}. Use weights of that architecture."
            )
        if tensors[name].is_floating_point() != like.is_floating_point():
            raise UserError(f"{source}: {name} is {tensors[name].dtype}. Use unquantised weights.")
        result[name] = tensors[name].detach().to(like.dtype).contiguous()
        if result[name].numel() and not torch.isfinite(torch.stack(result[name].aminmax())).all():
            raise UserError(
                f"{source}: {name} holds NaN or infinity. Use weights from before the run diverged."
            )
    return dataclasses.replace(weights, tensors=result)


def encoder_of(weights: Weights) -> Weights:
    """An MAE without its decoder, or a classifier as it is."""
    if not weights.spec.has_decoder:
        return weights
    spec = weights.spec.changed(kind="classifier", global_pool=False, pool=None, classes=())
    return Weights(spec, {name: weights.tensors[name] for name in shapes(spec)}, weights.guessed)


def with_plain_head(weights: Weights) -> Weights:
    """A fit's model as other tools and further training take it; any other as it is."""
    if not weights.spec.has_summary:
        return weights
    dropped = ("head.", "banks.")
    kept = {name: x for name, x in weights.tensors.items() if not name.startswith(dropped)}
    tensors = {name.replace("plain_head.", "head."): x for name, x in kept.items()}
    return dataclasses.replace(weights, spec=weights.spec.plain, tensors=tensors, limits=None)
