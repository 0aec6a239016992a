"""Fused AdamW on torch 2.0.1 refuses a gradient whose strides are not its parameter's."""

import pytest
import torch
from support.weights import GREY, images_for, noise_for, small_spec

from ipumae.core.models import build
from ipumae.core.models.freezing import freeze
from ipumae.util.config.settings import Settings


@pytest.mark.parametrize(
    ("kind", "fields", "rank"),
    [
        ("classifier", {}, None),
        ("classifier", GREY, None),
        ("classifier", {"patch_size": 1, "input_size": (4, 4)}, None),
        ("classifier", {"classes": ("value",), "regression": True, "registers": 4}, None),
        ("classifier", {}, 1),
        ("mae", GREY, None),
    ],
)
def test_each_gradient_has_its_parameters_strides(kind, fields, rank):
    spec = small_spec(kind, **fields)
    network, batch = build(spec), {"images": images_for(spec)}
    freeze(network, Settings(lora_rank=rank))
    if kind == "mae":
        batch["order"] = torch.as_tensor(noise_for(spec)).argsort(1)
    (network.row_losses() if kind == "mae" else network.logits())(batch).sum().backward()
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    assert [name for name, p in trained.items() if p.grad.stride() != p.stride()] == []
