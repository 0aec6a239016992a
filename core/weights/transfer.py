"""Starting one model from the weights of another."""

from __future__ import annotations

import logging
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from ...util.config.spec import ClassifierSpec, ModelSpec, Preprocessing
from ...util.errors import UserError
from ..label_kinds import kind_for
from ..models import build, outline
from ..models.program import is_under
from ..models.timm_network import create
from ..models.vit.patches import resize_positions
from . import classes
from .weights_file import Weights, checked, shapes

log = logging.getLogger("ipumae")

_ENCODER_FIELDS = ("embed_dim", "depth", "num_heads", "patch_size", "mlp_ratio")
_DECODER_FIELDS = ("decoder_embed_dim", "decoder_depth", "decoder_num_heads")


def adapt(source: Weights, model: ModelSpec, seed: int) -> dict[str, Tensor]:
    """A full state dict for `build(model)`: the source's tensors, and new ones where it has none.

    Only the head, the final norm and a decoder can be new or dropped.
    """
    old, wanted = source.spec, shapes(model)
    was_fed, fed = old.preprocessing, model.preprocessing
    _check_architecture(source, model)
    stored = checked(source, "the starting weights").tensors
    tensors = {name: stored[name].clone() for name in wanted if name in stored}
    changes = []

    first: Sequence[str] = ["patch_embed.proj" if model.is_vit else "blocks.0.conv"]
    heads = ["head", "plain_head"]
    if model.is_timm:
        network: Any = outline(model)
        first, heads = _listed(network.model.pretrained_cfg.get("first_conv")), network.heads
        if was_fed.input_size != fed.input_size:
            resized = _resized_by_timm(source, fed.input_size)
            tensors = {name: resized[name] for name in wanted if name in resized}
    elif model.is_vit and old.grid != model.grid:
        for name in {"pos_embed", "decoder_pos_embed"} & set(tensors):
            table, grid = (name == "pos_embed" and source.positions) or (tensors[name], old.grid)
            tensors[name] = resize_positions(table, grid, model.grid, old.vit.position_resizing)
        changes.append("resized positions from {}x{} to {}x{}".format(*old.grid, *model.grid))
    if was_fed.in_chans != fed.in_chans:
        _adapt_channels(tensors, _channel_links(was_fed, fed), first)
        changes.append(f"adapted {was_fed.in_chans} channels to {fed.in_chans}")
    if old_head := [name for name in tensors if is_under(name, heads)]:
        rows = _head_rows(old.classifier, model.classifier)
        for name in old_head:
            head = tensors.pop(name)
            if rows is not None:  # Some heads start with a norm, which has no row for a class.
                tensors[name] = head[rows] if head.shape[:1] == (len(rows),) else head
        if rows is not None and rows != sorted(rows):
            changes.append("reordered the head by class name")

    report = [f"loaded {len(tensors)} tensors ({_parts(tensors)})", *changes]
    if dropped := [name for name in stored if name not in tensors]:
        report.append(f"dropped: {_parts(dropped)}")
    if new := [name for name in wanted if name not in tensors]:
        report.append(f"new: {_parts(new)}")
        tensors = {**build(model, seed=seed).state_dict(), **tensors}
    log.info("Starting weights: %s.", "; ".join(report))
    return checked(Weights(model, tensors), "the adapted starting weights").tensors


def _listed(names: str | Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def _resized_by_timm(source: Weights, size: tuple[int, int]) -> dict[str, Tensor]:
    """Each of timm's models knows how to fit its own position tables to another size."""
    spec = source.spec.changed(input_size=size)
    if shapes(spec) == shapes(source.spec):
        return source.tensors
    given = {"state_dict": dict(source.tensors), "num_classes": len(spec.classes)}
    overlay = {**given, "first_conv": None, "classifier": None, "custom_load": False}
    with torch.random.fork_rng(devices=[]):
        return dict(create(spec, pretrained=True, pretrained_cfg_overlay=overlay).state_dict())


def _check_architecture(source: Weights, model: ModelSpec) -> None:
    """Field by field, so that the error can name the flags."""
    old, spec = source.spec.flat, model.flat
    kinds = [(x.timm_model.partition(".")[0], x.cnn_widths) for x in (old, spec)]
    if kinds[0] != kinds[1]:
        raise UserError(
            f"the starting weights are of another network ({source.spec.backbone}) than the model "
            f"({model.backbone}). Leave out --model and --config to take theirs."
        )
    fields = _ENCODER_FIELDS + (_DECODER_FIELDS if old.kind == spec.kind == "mae" else ())
    differences = [
        f"{name} is {getattr(old, name)} in the weights and {getattr(spec, name)} in the model"
        for name in fields
        if getattr(old, name) != getattr(spec, name) and name not in source.guessed
    ]
    if differences:
        raise UserError(
            f"the starting weights do not fit: {'; '.join(differences)}. Leave out --model, "
            "--config and the size flags to take the architecture from the weights, or start "
            "from weights of this size."
        )
    for name in ("gelu_type", "norm_eps"):
        if getattr(old, name) != getattr(spec, name) and name not in source.guessed:
            was, now = getattr(old, name), getattr(spec, name)
            log.warning("The weights were trained with %s %s; this run uses %s.", name, was, now)


def _channel_links(old: Preprocessing, new: Preprocessing) -> Tensor:
    """[old channels, new channels], 1 where a new channel takes over an old one."""
    had = old.bands or tuple(range(old.in_chans))
    same_sensor = old.in_chans > 3 and (old.file_bands or old.in_chans) == new.file_bands
    if same_sensor and new.bands and set(new.bands) <= set(had):
        return (torch.tensor(had)[:, None] == torch.tensor(new.bands)).float()
    cycle = min(old.in_chans, new.in_chans)
    before, after = torch.arange(old.in_chans) % cycle, torch.arange(new.in_chans) % cycle
    return (before[:, None] == after).float()


def _adapt_channels(tensors: dict[str, Tensor], links: Tensor, layers: Sequence[str]) -> None:
    # A filter is shared out among its heirs, so an image of equal channels keeps its tokens.
    shares = links / links.sum(1, keepdim=True).clamp(min=1)
    for name in (f"{layer}.weight" for layer in layers):
        if tensors[name].ndim != 4 or tensors[name].shape[1] != len(links):
            raise UserError(
                f"{name} cannot be adapted to other channels. Choose them with --bands."
            )
        tensors[name] = torch.einsum("dohw,on->dnhw", tensors[name], shares).contiguous()
    for name in {"decoder_pred.weight", "decoder_pred.bias"} & set(tensors):
        pixels = tensors[name].unflatten(0, (-1, len(links)))  # [pixels, channels, ...]
        tensors[name] = torch.einsum("po...,on->pn...", pixels, links / links.sum(0)).flatten(0, 1)


def _head_rows(old: ClassifierSpec, new: ClassifierSpec) -> list[int] | None:
    """The old head's row for each class, or None if that head means something else."""
    count = len(new.classes)
    had_classes, has_classes = (kind_for(x).has_probabilities for x in (old, new))
    if had_classes != has_classes:
        reason = f"it predicts {'classes' if had_classes else 'a number'}"
    elif old.target_scale != new.target_scale:
        reason = "it predicts numbers of another size than the data's"
    elif len(old.classes) != count:
        reason = f"it has {len(old.classes)} classes and the data has {count}"
    elif (old.global_pool, old.pool) != (new.global_pool, new.pool):
        reason = "it was trained with the other pooling"
    elif not has_classes:
        if old.classes == new.classes:
            return [0]
        reason = f"it predicts {old.classes[0]}, and the data has {new.classes[0]}"
    else:
        rows = [row for row in classes.find(old.classes, new.classes) if row is not None]
        if len(set(rows)) == count:
            return rows
        if not classes.are_named(old.classes):
            log.info("The head's classes have no names: taking them in the data's order.")
            return list(range(count))
        reason = "its classes have other names than the data's"
    log.info("Replacing the head: %s.", reason)
    return None


def _parts(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
