"""Low-rank adapters (Hu et al., 2021): a frozen layer's weight W acts as W + BA."""

from __future__ import annotations

from typing import Any, Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...util.errors import UserError
from .backbone import Backbone


def add_adapters(network: Backbone, rank: int, weights: Collection[str]) -> None:
    """Adds `lora_a` and `lora_b` to each linear layer that has one of `weights`."""
    layers: list[Any] = [x for n, x in network.linear_layers().items() if f"{n}.weight" in weights]
    if not layers:
        raise UserError("--lora_rank finds no layer to adapt: all are frozen, or train in full.")
    for layer in layers:
        bound = layer.weight[0].numel() ** -0.5
        layer.lora_a = nn.Parameter(
            torch.empty(rank, *layer.weight.shape[1:]).uniform_(-bound, bound)
        )
        layer.lora_b = nn.Parameter(torch.zeros(len(layer.weight), rank))
        layer.register_forward_hook(_adapted)


def _adapted(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if layer.lora_a.ndim == 4:
        narrow = layer._conv_forward(inputs[0], layer.lora_a, None)
        return output + F.conv2d(narrow, layer.lora_b[..., None, None])
    return output + F.linear(F.linear(inputs[0], layer.lora_a), layer.lora_b)


def merged(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The plain network that computes the same."""
    result = dict(tensors)
    for layer in [name[: -len(".lora_a")] for name in tensors if name.endswith(".lora_a")]:
        a, b, weight = (result.pop(f"{layer}.{part}") for part in ("lora_a", "lora_b", "weight"))
        result[f"{layer}.weight"] = weight + (b @ a.flatten(1)).view_as(weight)
    return result
