"""Choosing the device and its backend. Importing this module imports no torch."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ...util.config.request import Request
from ...util.errors import UserError
from ...util.process.launch import Launch
from .gpus import unusable_gpu
from .installed import NO_POPTORCH, has_poptorch

if TYPE_CHECKING:
    from ...util.process.ranks import Ranks
    from ..planning.plan import Plan
    from .protocol import Backend


def asked_device(request: Request) -> str:
    """The device as far as the settings alone decide it; else "auto"."""
    s = request.settings
    return "ipu" if s.device == "auto" and s.ipu_model else s.device


def choose_device(request: Request) -> tuple[Request, Launch]:
    """Settle the device, and what its launcher dictates."""
    import torch

    device = asked_device(request)
    if device == "ipu" and not has_poptorch():
        raise UserError(NO_POPTORCH)
    if device in ("auto", "ipu") and has_poptorch():
        from .ipu import sdk

        if device == "ipu" or sdk.is_usable(request.settings.compile_only):
            return sdk.start(request.changed(device="ipu"))
    if device != "cpu" and (problem := unusable_gpu()):
        raise UserError(f"{problem} Or pass --device cpu.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        # Only a CPU that was not asked for may hand its frozen weights to an Apple GPU.
        request = dataclasses.replace(request, asked=request.asked - {"device"})
    elif device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"--device cuda: torch {torch.__version__} sees no GPU. Try --device cpu.")
    return request.changed(device=device), Launch.detect()


def make_backend(plan: Plan, ranks: Ranks) -> Backend:
    if plan.settings.device == "ipu":
        from .ipu.backend import IpuBackend

        return IpuBackend(plan, ranks)
    from .native.backend import NativeBackend

    return NativeBackend(plan, ranks)
