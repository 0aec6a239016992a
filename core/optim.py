"""Which parameters train, in which groups, and with which optimizer options."""

from __future__ import annotations

import inspect
from fnmatch import fnmatchcase
from typing import Any, Mapping

import torch
from torch import Tensor

from ..util.config.rules import OPTIMIZERS
from ..util.config.settings import Settings
from ..util.errors import UserError, did_you_mean
from .models.encoder import Encoder

_EMBEDDING = ("cls_token", "pos_embed", "patch_embed")
_DEFAULT_MOMENTUM = 0.9
_TORCH_CLASSES = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adadelta": torch.optim.Adadelta,
}
_UNUSABLE = {
    "adahessian*": "it needs second derivatives",
    "*kron*": "it keeps random state that a checkpoint cannot restore",
    "fused*": "it needs NVIDIA's apex; adamw is fused already",
    "bnb*": "its 8-bit state cannot be saved in a checkpoint",
}


def freeze(network: Encoder, s: Settings) -> None:
    parameters = dict(network.named_parameters())
    patterns = list(s.freeze)
    if s.freeze_blocks:
        patterns += [*_EMBEDDING, *(f"blocks.{index}" for index in range(s.freeze_blocks))]
    if s.linear_probe:
        patterns = [name for name in parameters if not name.startswith("head.")]
    for pattern in patterns:
        names = [n for n in parameters if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            raise UserError(
                f"--freeze {pattern} matches no parameter.{did_you_mean(pattern, parameters)}"
            )
        for name in names:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("--freeze leaves nothing to train.")


def parameter_groups(
    parameters: Mapping[str, Tensor], depth: int, s: Settings
) -> list[dict[str, Any]]:
    """One group for each rate factor and decay. `lr_scale` multiplies the schedule's rate."""
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in parameters.items():
        decays = parameter.ndim > 1 and not name.endswith(("_token", "pos_embed"))
        scale = (s.layer_decay or 1.0) ** (depth + 1 - _layer(name, depth))
        label = f"{'matrices' if decays else 'vectors'} at {scale:.6g}"
        decay = s.weight_decay if decays else 0.0
        fresh = {"params": [], "label": label, "lr_scale": scale, "weight_decay": decay}
        groups.setdefault(label, {**fresh, "matrices": decays})["params"].append(parameter)
    return list(groups.values())


def _layer(name: str, depth: int) -> int:
    if name.startswith(_EMBEDDING):
        return 0
    return int(name.split(".")[1]) + 1 if name.startswith("blocks.") else depth + 1


def set_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


def optimizer_options(s: Settings) -> dict[str, Any]:
    """The constructor's arguments. What the user left unset stays the optimizer's own."""
    options = {"betas": s.betas, "eps": s.opt_eps, "momentum": s.momentum, "nesterov": s.nesterov}
    options = {name: value for name, value in options.items() if value is not None}
    if not s.nesterov:
        del options["nesterov"]
    if "momentum" in OPTIMIZERS.get(s.opt, ()):
        options["momentum"] = _DEFAULT_MOMENTUM if s.momentum is None else s.momentum
    # The real rate is set before every update, and some optimizers refuse to start at zero.
    return {**options, "lr": s.lr or 1e-3, "weight_decay": s.weight_decay}


def native_optimizer(groups: list[dict[str, Any]], s: Settings, fused: bool) -> Any:
    options = optimizer_options(s)
    if s.opt in _TORCH_CLASSES:
        if fused and s.opt in ("adamw", "adam"):
            options["fused"] = True
        return _TORCH_CLASSES[s.opt](groups, **options)

    factory = _timm_factory(s.opt)
    accepted = inspect.signature(factory).parameters
    for name in ("betas", "eps", "momentum", "nesterov"):
        if name in options and name not in accepted:
            hint = " Pass --betas none to drop the recipe's." if name == "betas" else ""
            raise UserError(f"--opt {s.opt} has no option {name}.{hint}")
    if s.opt in ("lamb", "lars"):
        for group in groups:  # timm would take "no weight decay" to mean "no trust ratio".
            group["always_adapt"] = group["matrices"]
    if s.opt == "lamb":
        options["max_grad_norm"] = None  # Only --clip_grad clips.
    try:
        return factory(groups, **options)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"--opt {s.opt} refuses these settings: {error}") from error


def _timm_factory(name: str) -> Any:
    from timm.optim import get_optimizer_class, list_optimizers

    known = list_optimizers()
    if name not in known:
        raise UserError(f"unknown --opt {name}.{did_you_mean(name, [*OPTIMIZERS, *known])}")
    for pattern, reason in _UNUSABLE.items():
        if fnmatchcase(name, pattern):
            raise UserError(f"--opt {name} is refused: {reason}.")
    return get_optimizer_class(name, bind_defaults=True)
