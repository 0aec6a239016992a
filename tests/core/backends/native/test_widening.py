"""Muon's bfloat16 products, made in float32."""

import contextlib

import pytest
import torch
from support.small_runs import small, without_reports  # noqa: F401
from timm.optim.muon import zeropower_via_newtonschulz
from torch.utils._python_dispatch import TorchDispatchMode

from ipumae.core.backends.native import updater
from ipumae.core.backends.native.processor import Processor
from ipumae.core.backends.native.widening import WidenedProducts


class ProductTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm." in str(func):
            self.seen.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("shape", [(24, 144), (9, 24, 16)])
def test_muon_is_as_exact_as_in_timm_with_no_emulated_product(shape):
    gradient = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    arguments = (gradient, 5, [(3.4445, -4.775, 2.0315)])
    exact = zeropower_via_newtonschulz(*arguments, dtype=torch.float64)
    errors, types = [], []
    for mode in (contextlib.nullcontext, WidenedProducts):
        with ProductTypes() as products, mode():
            errors.append((zeropower_via_newtonschulz(*arguments) - exact).norm())
        types.append(products.seen)
    assert types == [{torch.bfloat16}, {torch.float32}]
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize(("flags", "widens"), [((), True), (("amx_bf16",), False)])
def test_a_run_widens_only_where_bfloat16_is_emulated(flags, widens, data, tmp_path, monkeypatch):
    entered = []
    monkeypatch.setattr(updater, "processor", lambda: Processor(flags=frozenset(flags)))
    monkeypatch.setattr(updater, "WidenedProducts", lambda: entered.append(1) or WidenedProducts())
    small("finetune", data, tmp_path, "--epochs 1 --opt muon --num_workers 0")
    assert bool(entered) == widens
