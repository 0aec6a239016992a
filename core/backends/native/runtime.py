"""The device, the precision and the kernels that suit them."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, replace
from typing import Any, ContextManager, Iterator

import torch
from torch.torch_version import TorchVersion

from ....util.config.request import Request
from ....util.errors import UserError
from ...models.kernels import Kernels
from ...planning.costs import segment_costs
from ...planning.plan import Plan
from . import zen
from .processor import processor

log = logging.getLogger("ipumae")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# In a smaller first block, packing costs the Zen kernels more than they save.
_LEAST_ZEN_WIDTH, _LEAST_ZEN_FLOPS = 192, 400_000_000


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
    trains_with_zen: bool = False

    @classmethod
    def of(cls, request: Request, local_rank: int) -> Runtime:
        device = torch.device("cpu")
        if request.settings.device == "cuda":
            count = torch.cuda.device_count()
            if 1 < count <= local_rank:
                raise UserError(f"local rank {local_rank} has no GPU: this host has {count}.")
            device = torch.device("cuda", local_rank % count)  # srun may show each task one GPU.
            torch.cuda.set_device(device)
        return cls(device, _precision(request, device))

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_fused_adam(self) -> bool:
        return self.is_cuda or torch_is_at_least("2.4")

    def for_plan(self, plan: Plan) -> Runtime:
        return replace(self, trains_with_zen=_uses_zen(plan, self.device, self.precision))

    def kernels(self) -> Kernels:
        # On the CPU the fused kernel wins in float32, and its backward pass is slow in bfloat16.
        # fp16 needs it, since it keeps the logits in float32.
        fused = self.is_cuda or (self.precision != "bf16" and torch_is_at_least("2.3"))
        return Kernels(fused_attention=fused, integer_lookup=True)

    def training_kernels(self, static: bool) -> Kernels:
        dynamic = not (self.is_cuda or static)
        # In 16 bits, summing the mask tokens' gradients would lose precision.
        shared = dynamic and self.precision == "fp32"
        return replace(self.kernels(), skip_dropped=dynamic, shared_mask_tokens=shared)

    @contextlib.contextmanager
    def own_generator(self) -> Iterator[torch.Generator]:
        """The device's default one, whose state the rest of the process gets back."""
        with torch.random.fork_rng(devices=[self.device] * self.is_cuda):
            cuda: Any = torch.cuda.default_generators
            yield cuda[self.device.index] if self.is_cuda else torch.default_generator

    def autocast(self, enabled: bool = True, cache: bool = True) -> ContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled, cache)


def _precision(request: Request, device: torch.device) -> str:
    s = request.settings
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
        best, possible = ("bf16", set(_DTYPES)) if has_bf16 else ("fp16", {"fp32", "fp16"})
    else:
        best = "bf16" if torch_is_at_least("2.1") and processor().has_bf16 else "fp32"
        possible = set(_DTYPES) if torch_is_at_least("2.5") else {"fp32", "bf16"}
    if s.precision == "auto":
        return "fp32" if s.half is False else best
    if s.precision not in possible:
        reason = f"this {device.type} device cannot compute in it under torch {torch.__version__}"
        return request.reduced("precision", best, reason).settings.precision
    return s.precision


def _uses_zen(plan: Plan, device: torch.device, precision: str) -> bool:
    """The choice rests on no timing, so that a resume makes the same one."""
    s, unfit = plan.settings, None
    if device.type != "cpu" or precision != "fp32":
        unfit = f"they are for float32 on the CPU, and this run is {precision} on {device.type}"
    elif s.compile:
        unfit = "--compile makes kernels of its own"
    elif s.eval:
        unfit = "they are for training"
    elif not plan.spec.is_vit:
        unfit = "they are for our own ViT"
    flops = plan.batch.micro * sum(cost.flops for cost in segment_costs(plan.spec)[1:2])
    is_large = plan.spec.flat.embed_dim >= _LEAST_ZEN_WIDTH and flops >= _LEAST_ZEN_FLOPS
    would_win = not unfit and is_large and zen.suits_processor()
    if s.kernels == "torch" or (s.kernels == "auto" and not would_win):
        return False
    reason = unfit or zen.obstacle()
    if reason and s.kernels == "zen":
        plan.request.without("kernels", reason)
    if reason:
        log.info(f"Using torch's kernels, not the faster Zen ones: {reason}.")
    return not reason
