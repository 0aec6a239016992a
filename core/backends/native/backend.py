"""The backend for the CPU and for CUDA."""

from __future__ import annotations

import contextlib
import logging
from typing import Callable, Iterator

import torch

from ....util.data.batches.collate import Collater, TrainingCollater
from ....util.data.batches.crops import CropCollater
from ....util.data.batches.loader import load
from ....util.data.batches.sampler import Sampler
from ....util.process.ranks import Ranks
from ...models.program import Batch, Program
from ...planning.plan import Plan
from ..protocol import Backend, Evaluator, Tensors, Trainable, Trainer
from . import apple
from .compiling import compiler_settings, compiler_works, is_worth_compiling
from .dali import DaliDecoder, check_dali
from .evaluator import NativeEvaluator
from .gpu_memory import ADVICE_FOR_STATE, advising
from .mesh import Mesh
from .runtime import Runtime, require_torch
from .trainer import NativeTrainer
from .transfers import Uploader

log = logging.getLogger("ipumae")
_LEAST_BUSY_SHARE = 32
_ADVICE_FOR_THE_REST = (
    "memory ran out outside the model's passes: in loading, scoring or saving. Fewer "
    "--num_workers hold fewer batches, and other programs may be using the memory."
)


class NativeBackend(Backend):
    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        super().__init__(plan, ranks)
        s = plan.settings
        self.runtime = Runtime.of(plan.request, ranks.local_rank).for_plan(plan)
        self.precision, self.torch_device = self.runtime.precision, self.runtime.device
        if self.precision != "fp16":
            plan.request.without("loss_scale", f"it needs fp16, and this run is {self.precision}")
        if s.pipeline_ranks > 1:
            require_torch("2.8", "--pipeline_ranks")
        if s.fsdp:
            require_torch("2.8", "--fsdp")
        if s.dali:
            check_dali(plan)
        if s.compile:
            require_torch("2.5", "--compile_only" if s.compile_only else "--compile")

    @property
    def will_compile(self) -> bool:
        return is_worth_compiling(self.plan, self.runtime)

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

    @contextlib.contextmanager
    def loader(self, collater: Collater, sampler: Sampler) -> Iterator[Iterator[Batch]]:
        s = self.plan.settings
        uploader = Uploader(self.runtime.device) if self.runtime.is_cuda else None
        finish: Callable[[Tensors], Tensors] = uploader.send if uploader else dict
        if s.dali:
            assert isinstance(collater, TrainingCollater)
            finish = DaliDecoder(collater, sampler.batches(), uploader)
            collater = CropCollater(collater)
        with load(
            collater,
            sampler.batches(),
            len(sampler.rows),
            workers=s.num_workers or 0,
            chunk=s.rebatched_worker_size,
            ahead=s.async_type != "normal",
            finish=finish,
            timeout=s.timeout,
        ) as batches:
            yield map(uploader.receive, batches) if uploader else batches

    def trainer(self, program: Trainable, collater: Collater, sampler: Sampler) -> Trainer:
        s = self.plan.settings
        mesh = Mesh(self.ranks, s.pipeline_ranks, self.runtime.device, s.timeout)
        if self.runtime.is_cuda and mesh.replicas > 1 and self.plan.batch.share < _LEAST_BUSY_SHARE:
            log.info(
                f"Each GPU gets only {self.plan.batch.share} images an update, so it will be "
                "partly idle. If the data allows it, raise --global_batch_size."
            )
        compiled = self.will_compile and compiler_works(self.runtime.device, bool(s.compile))
        with advising(ADVICE_FOR_STATE):
            return NativeTrainer(program, collater.layout, self.plan, self.runtime, mesh, compiled)

    def evaluator(self, program: Program) -> Evaluator:
        rows, is_frozen = self.plan.batch.micro, self.plan.settings.eval
        is_free = "device" not in self.plan.request.asked and self.precision == "fp32"
        if is_frozen and is_free and not self.runtime.is_cuda and (gpu := apple.apple_gpu()):
            return apple.AppleEvaluator(program, rows, self.runtime, gpu)
        return NativeEvaluator(program, rows, self.runtime)

    def peak_memory_mb(self) -> float:
        if self.runtime.is_cuda:
            return torch.cuda.max_memory_allocated(self.runtime.device) / 1e6
        return super().peak_memory_mb()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(advising(_ADVICE_FOR_THE_REST))
            stack.enter_context(self.runtime.true_float32())
            if self.runtime.is_cuda:
                stack.enter_context(torch.cuda.device(self.runtime.device))
            if self.will_compile:
                stack.enter_context(compiler_settings(self.plan))
            yield
