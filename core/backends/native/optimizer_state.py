"""A torch optimizer's state by parameter name, so that any split of parameters can load it."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from ..protocol import TrainerState

_PREFIX = "optimizer/"


def named_state(optimizer: Any, parameters: Mapping[str, Tensor]) -> TrainerState:
    names = {id(parameter): name for name, parameter in parameters.items()}
    values = {}
    for owner, state in optimizer.state.items():
        if id(owner) in names:
            values.update({f"{names[id(owner)]}/{key}": value for key, value in state.items()})
        else:  # A few optimizers keep a counter here.
            values[f"*/{owner}"] = state
    for group in optimizer.param_groups:
        if "step" in group:
            values[f"{group['label']}/step"] = group["step"]
    tensors = {
        _PREFIX + key: value.detach().to("cpu", copy=True)
        for key, value in values.items()
        if isinstance(value, Tensor)
    }
    return TrainerState(tensors, {k: v for k, v in values.items() if not isinstance(v, Tensor)})


def load_named_state(
    optimizer: Any,
    parameters: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    others: Mapping[str, Any],
) -> None:
    values = {k[len(_PREFIX) :]: v.clone() for k, v in tensors.items() if k.startswith(_PREFIX)}
    by_owner: dict[str, dict[str, Any]] = {}
    for key, value in {**values, **others}.items():
        owner, _, entry = key.partition("/")
        by_owner.setdefault(owner, {})[entry] = value

    names = {id(parameter): name for name, parameter in parameters.items()}
    whole = optimizer.state_dict()
    whole["state"] = dict(by_owner.get("*", {}))
    for group, packed in zip(optimizer.param_groups, whole["param_groups"]):
        packed.update(by_owner.get(group["label"], {}))
        for parameter, index in zip(group["params"], packed["params"]):
            if names[id(parameter)] in by_owner:
                whole["state"][index] = by_owner[names[id(parameter)]]
    optimizer.load_state_dict(whole)
    if optimizer.defaults.get("fused"):  # torch 2.0 leaves these counters on the CPU.
        for parameter, state in optimizer.state.items():
            state["step"] = state["step"].to(parameter.device, torch.float32)
