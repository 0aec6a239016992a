"""Defaults that follow the starting weights and the data. Their values are in configs.yml."""

from __future__ import annotations

from typing import Any

from .fields import fields_of
from .recipes import layers_of
from .request import Request
from .settings import AugmentSettings, LossSettings, OptimizerSettings
from .spec import CnnSpec, ModelSpec

#: Up to this many labelled images, a head is solved and a published start is adapted gently.
FEW_LABELS = 10_000
#: Of fewer, a held-out tenth is too small to score or to choose weights, so all are trained on.
_TOO_FEW_TO_HOLD_OUT = 500
_RECIPES = tuple(f"default_{x}" for x in ("few_labels", "published", "lora", "cnn", "regression"))
_WHOLE_IMAGE = {"crop_pct": 1.0, "crop_shape": "image"}
# Asking for any of these asks for a probe that is trained by updates.
_UPDATING = {
    *(
        name
        for cls in (AugmentSettings, LossSettings, OptimizerSettings)
        for name in fields_of(cls)
    ),
    *("max_steps", "drop_path", "dropout", "early_stopping"),
    *("global_batch_size", "gradient_accumulation_count"),
}
_UPDATING -= {"loss"}  # --multi_label speaks for it.


def auto_default_names(task: str) -> set[str]:
    """The settings that may follow the start. A resume keeps those that it is not given."""
    if task != "finetune":
        return set(_WHOLE_IMAGE)
    layers = (layer for recipe in _RECIPES for layer in layers_of(recipe, "finetune").values())
    return {"solve_head", "val_split", "hflip", *_WHOLE_IMAGE, *(x for y in layers for x in y)}


def solves_probe(request: Request) -> bool:
    """Whether `--linear_probe` is to be solved, if the data turns out to be small enough."""
    s, updating = request.settings, request.asked & _UPDATING
    if s.solve_head is None:
        return s.linear_probe and s.auto_defaults and not updating and s.loss is None
    if s.linear_probe and s.solve_head:
        request.without(
            " ".join(sorted(updating & request.typed)), "a solved probe makes no updates"
        )
    return s.linear_probe and s.solve_head


def with_auto_defaults(
    request: Request, start: ModelSpec | None, published: bool, labels: int
) -> Request:
    """`request` with the defaults of this start and this many labelled images."""
    s = request.settings
    is_cnn = s.model == "cnn" or bool(start and isinstance(start.backbone, CnnSpec))
    is_whole = s.auto_defaults and not s.eval and s.crop_pct in (None, 1)
    values: dict[str, Any] = dict(_WHOLE_IMAGE) if is_whole else {}
    if s.linear_probe:
        solved = solves_probe(request) and (bool(s.solve_head) or labels <= FEW_LABELS)
        request = request.changed(solve_head=solved or s.solve_head)
        if solved:
            values.pop("crop_shape", None)
        elif s.auto_defaults:
            values.update(
                *layers_of(_RECIPES[0], "finetune").values() if labels <= FEW_LABELS else ()
            )
            request = request.changed(auto_defaults=False)
    elif request.task == "finetune" and s.auto_defaults:
        adapting = published and not s.reinitialise and labels <= FEW_LABELS
        cases = (labels <= FEW_LABELS, adapting, s.lora_rank, is_cnn, s.regression)
        for recipe, applies in zip(_RECIPES, cases):
            values.update(*layers_of(recipe, "finetune").values() if applies else ())
        if s.rts or s.fsdp:  # Muon's state cannot be split.
            values.pop("opt", None)
        if "opt" in request.asked:  # A rate suits only its own optimizer.
            values.pop("lr", None)
    request = request.changed(**{n: v for n, v in values.items() if n not in request.asked})

    s = request.settings
    wants_scores = s.best_metric or s.early_stopping or s.class_parents or "top_k" in request.asked
    uses_all = s.solve_head and (s.linear_probe or labels < _TOO_FEW_TO_HOLD_OUT)
    if uses_all and s.val_split is None and s.split_seed is None and not wants_scores:
        return request.changed(val_split=0.0)
    return request
