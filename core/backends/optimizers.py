"""Which parameters train, in which groups, and with which optimizer options."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, Collection, Mapping

import torch
from torch import Tensor

from ...util.config.optimizers import options_of
from ...util.config.settings import Settings
from ...util.errors import UserError, did_you_mean
from ..models.vit.encoder import Encoder

_EMBEDDING = ("cls_token", "pos_embed", "patch_embed")
_DEFAULT_MOMENTUM = 0.9
_TORCH_CLASSES = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adadelta": torch.optim.Adadelta,
}


def frozen_names(parameters: Collection[str], s: Settings) -> set[str]:
    if s.linear_probe:
        return {name for name in parameters if not name.startswith("head.")}
    patterns, frozen = list(s.freeze), set()
    if s.freeze_blocks:
        patterns += [*_EMBEDDING, *(f"blocks.{index}" for index in range(s.freeze_blocks))]
    for pattern in patterns:
        names = [n for n in parameters if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            raise UserError(
                f"--freeze {pattern} matches no parameter.{did_you_mean(pattern, parameters)}"
            )
        frozen.update(names)
    return frozen


def freeze(network: Encoder, s: Settings) -> None:
    parameters = dict(network.named_parameters())
    for name in frozen_names(parameters, s):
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
    if "momentum" in options_of(s.opt):
        options["momentum"] = _DEFAULT_MOMENTUM if s.momentum is None else s.momentum
    # The real rate is set before every update, and some optimizers refuse to start at zero.
    return {**options, "lr": s.lr or 1e-3, "weight_decay": s.weight_decay}


def native_optimizer(groups: list[dict[str, Any]], s: Settings, fused: bool) -> Any:
    options = optimizer_options(s)
    if s.opt in _TORCH_CLASSES:
        if fused and s.opt in ("adamw", "adam"):
            options["fused"] = True
        return _TORCH_CLASSES[s.opt](groups, **options)

    from timm.optim import get_optimizer_class, list_optimizers

    if s.opt not in list_optimizers():
        raise UserError(
            f"the installed timm has no --opt {s.opt}. Upgrade timm, or choose another."
        )
    if s.opt in ("lamb", "lars"):
        for group in groups:  # timm would take "no weight decay" to mean "no trust ratio".
            group["always_adapt"] = group["matrices"]
    if s.opt == "lamb":
        options["max_grad_norm"] = None  # Only --clip_grad clips.
    try:
        return get_optimizer_class(s.opt, bind_defaults=True)(groups, **options)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"--opt {s.opt} cannot be built on torch {torch.__version__} with these settings: "
            f"{error}"
        ) from error
