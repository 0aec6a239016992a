"""The device, the precision and the kernels that suit them."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass, replace
from typing import Any, ContextManager, Iterator

import torch
from torch.torch_version import TorchVersion

from ....util.config.request import Request
from ....util.config.spec import ModelSpec
from ....util.errors import UserError
from ....util.process.launch import Launch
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
            device = _own_gpu(local_rank)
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

    @contextlib.contextmanager
    def true_float32(self) -> Iterator[None]:
        """Turns off TF32, which cuDNN uses by default and which keeps only 10 bits."""
        with contextlib.ExitStack() as stack:
            # torch refuses to read these if the caller has chosen through its newer switches.
            with contextlib.suppress(RuntimeError):
                cudnn = torch.backends.cudnn
                if self.is_cuda and self.precision == "fp32":
                    stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                    cudnn.allow_tf32 = False
                    if (matmuls := torch.get_float32_matmul_precision()) != "highest":
                        stack.callback(torch.set_float32_matmul_precision, matmuls)
                        torch.set_float32_matmul_precision("highest")
            yield

    def autocast(self, enabled: bool = True, cache: bool = True) -> ContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled, cache)


def _own_gpu(local_rank: int) -> torch.device:
    count, launch = torch.cuda.device_count(), Launch.detect()
    if launch.size == 1 and local_rank == 0:
        return torch.device("cuda", torch.cuda.current_device())
    wanted = max(local_rank + 1, launch.local_size)
    # srun may show each task only its own GPU. torchrun shows all its processes the same ones.
    if wanted > count and (count > 1 or "LOCAL_WORLD_SIZE" in os.environ):
        raise UserError(
            f"there are {wanted} processes on this host and {count} GPU{'s' * (count > 1)}. Start "
            "one process for each GPU."
        )
    torch.cuda.set_device(local_rank % count)
    return torch.device("cuda", local_rank % count)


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


def zen_would_win(spec: ModelSpec, flops: int, precision: str) -> bool:
    """`flops` are those of one pass through the first block."""
    is_large = spec.is_vit and spec.vit.embed_dim >= _LEAST_ZEN_WIDTH and flops >= _LEAST_ZEN_FLOPS
    return is_large and zen.suits_processor(precision)


def _uses_zen(plan: Plan, device: torch.device, precision: str) -> bool:
    """The choice rests on no timing, so that a resume makes the same one."""
    s, unfit = plan.settings, None
    if device.type != "cpu" or precision == "fp16":
        unfit = (
            f"they are for fp32 and bf16 on the CPU, and this run is {precision} on {device.type}"
        )
    elif s.compile:
        unfit = "--compile makes kernels of its own"
    elif s.eval:
        unfit = "they are for training"
    elif not plan.spec.is_vit:
        unfit = "they are for our own ViT"
    flops = plan.batch.micro * sum(cost.flops for cost in segment_costs(plan.spec)[1:2])
    would_win = not unfit and zen_would_win(plan.spec, flops, precision)
    if s.kernels == "torch" or (s.kernels == "auto" and not would_win):
        return False
    reason = unfit or zen.obstacle(precision)
    if reason and s.kernels == "zen":
        plan.request.without("kernels", reason)
    if reason:
        log.info(f"Using torch's kernels, not the faster Zen ones: {reason}.")
    return not reason
