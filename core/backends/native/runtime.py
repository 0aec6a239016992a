"""The device, the precision and the kernels that suit them."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ContextManager

import torch
from torch.torch_version import TorchVersion

from ....util.config.request import Request
from ....util.errors import UserError
from ...models.layers import Kernels

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def torch_is_at_least(version: str) -> bool:
    return TorchVersion(torch.__version__) >= version


def require_torch(version: str, flag: str) -> None:
    if not torch_is_at_least(version):
        raise UserError(
            f"{flag} needs torch {version} or newer, and this is {torch.__version__}. Leave it "
            "out, or use an environment without the Poplar SDK's torch."
        )


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str

    @classmethod
    def of(cls, request: Request, local_rank: int) -> Runtime:
        device = torch.device("cpu")
        if request.settings.device == "cuda":
            count = torch.cuda.device_count()
            if 1 < count <= local_rank:
                raise UserError(f"local rank {local_rank} has no GPU: this host has {count}.")
            device = torch.device("cuda", local_rank % count)  # srun may show each task one GPU.
            torch.cuda.set_device(device)
        else:
            keep_freed_memory()
        return cls(device, _precision(request, device))

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_fused_adam(self) -> bool:
        return self.is_cuda or torch_is_at_least("2.4")

    def kernels(self, static: bool = False) -> Kernels:
        # On the CPU the fused kernel wins in float32, and its backward pass is slow in bfloat16.
        # fp16 needs it, since it keeps the logits in float32.
        fused = self.is_cuda or (self.precision != "bf16" and torch_is_at_least("2.3"))
        return Kernels(
            fused_attention=fused, skip_dropped=not (self.is_cuda or static), integer_lookup=True
        )

    def autocast(self, enabled: bool = True) -> ContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled)


def _precision(request: Request, device: torch.device) -> str:
    s = request.settings
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
        best, possible = ("bf16", set(_DTYPES)) if has_bf16 else ("fp16", {"fp32", "fp16"})
    else:
        best = "bf16" if torch_is_at_least("2.1") and _processor_has_bf16() else "fp32"
        possible = set(_DTYPES) if torch_is_at_least("2.5") else {"fp32", "bf16"}
    if s.precision == "auto":
        return "fp32" if s.half is False else best
    if s.precision not in possible:
        reason = f"this {device.type} device cannot compute in it under torch {torch.__version__}"
        return request.reduced("precision", best, reason).settings.precision
    return s.precision


def _processor_has_bf16() -> bool:
    """Without these instructions bfloat16 is emulated, and slower than float32."""
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return "avx512_bf16" in flags or "amx_bf16" in flags


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            libc = ctypes.CDLL("libc.so.6")
            libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
            libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
