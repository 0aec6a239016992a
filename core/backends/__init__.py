"""Where a program runs. Importing this module imports no torch."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING

from ...util.config.request import Request
from ...util.errors import UserError
from ...util.process.launch import Launch

if TYPE_CHECKING:
    from ...util.process.ranks import Ranks
    from ..planning.plan import Plan
    from .protocol import Backend

NO_POPTORCH = (
    "the IPU needs PopTorch, which comes with the Poplar SDK. Enable the SDK and use ./run (see "
    "docs/ipu.md), or pass --device cpu or --device cuda."
)


def is_installed(name: str) -> bool:
    """A plain folder of that name, such as a git clone, imports as an empty package."""
    if name in sys.modules:
        module = sys.modules[name]
        is_folder = hasattr(module, "__path__") and getattr(module, "__file__", "") is None
        return module is not None and not is_folder
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.loader is not None


def has_poptorch() -> bool:
    return is_installed("poptorch")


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
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"--device cuda: torch {torch.__version__} sees no GPU. Try --device cpu.")
    return request.changed(device=device), Launch.detect()


def make_backend(plan: Plan, ranks: Ranks) -> Backend:
    if plan.settings.device == "ipu":
        from .ipu.backend import IpuBackend

        return IpuBackend(plan, ranks)
    from .native.backend import NativeBackend

    return NativeBackend(plan, ranks)
