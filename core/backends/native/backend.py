"""The backend for the CPU and for CUDA."""

from __future__ import annotations

import contextlib
import os
from typing import Any, ContextManager, Iterator

import torch
from torch import Tensor

from ....util.config.batch import divisors
from ....util.data.collate import Collater
from ....util.data.fields import HOST_ONLY
from ....util.data.loader import load
from ....util.data.sampler import Sampler
from ....util.errors import UserError
from ....util.process.ranks import Ranks
from ...models.program import Batch, Program
from ...planning.plan import Plan
from ..protocol import Backend, Evaluator, Tensors, Trainable, Trainer
from .mesh import Mesh
from .runtime import Runtime, require_torch
from .trainer import NativeTrainer

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


class NativeBackend(Backend):
    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        super().__init__(plan, ranks)
        s = plan.settings
        self.runtime = Runtime.of(plan.request, ranks.local_rank).for_plan(plan)
        self.precision = self.runtime.precision
        if self.precision != "fp16":
            plan.request.without("loss_scale", f"it needs fp16, and this run is {self.precision}")
        if s.pipeline_ranks > 1:
            require_torch("2.8", "--pipeline_ranks")
        if s.fsdp:
            require_torch("2.8", "--fsdp")
        if s.compile:
            require_torch("2.5", "--compile_only" if s.compile_only else "--compile")
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(plan.cache_dir)

    def describe(self) -> str:
        device = self.runtime.device
        detail = f"{torch.get_num_threads()} threads"
        if self.runtime.trains_with_zen:
            detail += ", Zen kernels"
        if self.runtime.is_cuda:
            detail = torch.cuda.get_device_name(device)
        text = f"{device.type} ({detail}), {self.precision}"
        if self.plan.settings.half and self.plan.settings.precision == "auto":
            text += ", which is how this device reads half"
        return text

    def loader(self, collater: Collater, sampler: Sampler) -> ContextManager[Iterator[Batch]]:
        s = self.plan.settings
        return load(
            collater,
            sampler.batches(),
            len(sampler.rows),
            workers=s.num_workers or 0,
            chunk=s.rebatched_worker_size,
            ahead=s.async_type != "normal",
            finish=_Uploader(self.runtime.device) if self.runtime.is_cuda else dict,
            timeout=s.timeout,
        )

    def trainer(self, program: Trainable, collater: Collater, sampler: Sampler) -> Trainer:
        s = self.plan.settings
        mesh = Mesh(self.ranks, s.pipeline_ranks, self.runtime.device, s.timeout)
        return NativeTrainer(program, collater.layout, self.plan, self.runtime, mesh)

    def evaluator(self, program: Program) -> Evaluator:
        return _NativeEvaluator(program, self.plan.batch.micro, self.runtime)

    def peak_memory_mb(self) -> float:
        if self.runtime.is_cuda:
            return torch.cuda.max_memory_allocated(self.runtime.device) / 1e6
        return super().peak_memory_mb()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            text = f"{error!r} {error.__cause__}"  # A pipeline stage wraps what it raises.
            if isinstance(error, MemoryError) or any(words in text for words in _OUT_OF_MEMORY):
                raise UserError(self._memory_advice()) from error
            if "InvalidCxxCompiler" in text:
                raise UserError("--compile needs a C++ compiler, such as g++.") from error
            raise

    def _memory_advice(self) -> str:
        batch = self.plan.batch
        if self.plan.settings.eval:
            return f"the device ran out of memory. Lower --batch_size from {batch.micro}."
        remedy = "--grad_checkpointing, or on several ranks --rts, --fsdp or --pipeline_ranks"
        if batch.micro > 1:
            micro = divisors(batch.micro)[-2]
            remedy = (
                f"--batch_size {micro} --global_batch_size {batch.total} (an accumulation of "
                f"{batch.share // micro}), {remedy}"
            )
        return f"the device ran out of memory. These keep the same global batch: {remedy}."


class _Uploader:
    """Copies a batch from pinned memory on a stream of its own, beside the running update."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def __call__(self, batch: Tensors) -> Tensors:
        compute: Any = torch.cuda.default_stream(self.device)
        moved = {name: batch[name].clone() for name in HOST_ONLY}
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            for name in batch.keys() - moved.keys():
                moved[name] = batch[name].pin_memory().to(self.device, non_blocking=True)
                moved[name].record_stream(compute)
        compute.wait_stream(self.stream)
        return moved


class _NativeEvaluator(Evaluator):
    def __init__(self, program: Program, rows: int, runtime: Runtime) -> None:
        self.program, self.rows, self.runtime = program.eval(), rows, runtime
        runtime.kernels().apply(program)

    def compile(self, batch: Batch) -> None:
        """Evaluation runs eagerly, so there is nothing to prepare."""

    @contextlib.contextmanager
    def using(self, weights: Tensors) -> Iterator[None]:
        self.program.load(weights)
        self.program.to(self.runtime.device)
        try:
            yield
        finally:
            self.program.to("cpu")

    def __call__(self, batch: Batch) -> Tensor:
        used = batch["sample"] >= 0  # Padding and unreadable files need no work here.
        used[0] = True
        inputs = {name: batch[name][used].to(self.runtime.device) for name in self.program.inputs}
        with torch.no_grad(), self.runtime.autocast():
            outputs = self.program(inputs).cpu()
        rows = outputs.new_zeros(len(used), *outputs.shape[1:])
        rows[used] = outputs
        return rows
