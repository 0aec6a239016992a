"""Optimizers, as an objective declares them and as torch builds them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from ...util.config.optimizers import options_of
from ...util.config.settings import Settings
from ...util.errors import UserError
from ..models.program import is_under

_DEFAULT_MOMENTUM = 0.9
_TORCH_CLASSES = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adadelta": torch.optim.Adadelta,
}


@dataclass(frozen=True)
class OptimizerSpec:
    """Parameters are named, since a backend may replace them with shards."""

    settings: Settings
    parameters: Sequence[str]
    #: For layer decay, as a backbone gives them.
    layers: Sequence[Sequence[str]] = ()
    undecayed: Sequence[str] = ()
    #: The rate at a step, if it is not the run's.
    schedule: Callable[[int], float] | None = None

    def groups(self, held: Mapping[str, Tensor]) -> list[dict[str, Any]]:
        """One group for each rate factor and decay. `lr_scale` multiplies the schedule's rate."""
        s = self.settings
        groups: dict[str, dict[str, Any]] = {}
        for name in (name for name in self.parameters if name in held):
            decays = held[name].ndim > 1 and not name.endswith(("_token", "pos_embed"))
            decays = decays and not is_under(name, self.undecayed)
            own = re.sub(r"lora_[ab]$", "weight", name)  # An adapter lies where its layer does.
            below = (n for n, layer in enumerate(self.layers) if is_under(own, layer))
            scale = (s.layer_decay or 1.0) ** (len(self.layers) - next(below, len(self.layers)))
            label = f"{'matrices' if decays else 'vectors'} at {scale:.6g}"
            group: dict[str, Any] = {"label": label, "lr_scale": scale, "matrices": decays}
            group.update(params=[], weight_decay=s.weight_decay if decays else 0.0)
            groups.setdefault(label, group)["params"].append(held[name])
        return list(groups.values())

    def set_rate(self, groups: Sequence[dict[str, Any]], run_rate: float, step: int) -> None:
        rate = self.schedule(step) if self.schedule else run_rate
        for group in groups:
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
