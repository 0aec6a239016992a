"""The backend for Graphcore IPUs."""

from __future__ import annotations

import contextlib
import socket
from typing import ContextManager, Iterator, Sequence

from torch import Tensor

from ....util.data.batches import loader as host_loader
from ....util.data.batches.collate import Collater
from ....util.data.batches.sampler import Sampler
from ....util.errors import Failure, UserError
from ....util.process.ranks import Ranks
from ...models.program import Batch, Program
from ...planning.plan import Plan
from ...planning.pod import USUAL_POD
from ..protocol import Backend, Evaluator, Tensors, Trainable, Trainer
from .device_sharing import Turns
from .loader import check_shared_memory, load
from .options import evaluation_options
from .overflow import DoesNotFit
from .sdk import ipus_present, popdist_module, poptorch_module
from .staged import Staged
from .trainer import IpuTrainer

# A pipeline needs an iteration for each stage; more of them hide its filling and draining.
_EVALUATION_ROUNDS = 4
_OUT_OF_MEMORY = ("out of memory", "memory_allocation_error", "cannot fit", "not fit")


class IpuBackend(Backend):
    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        super().__init__(plan, ranks)
        s = plan.settings
        self.precision, self.turns = s.precision, Turns(plan)
        on_hardware = not (s.compile_only or s.ipu_model or popdist_module())
        if on_hardware and not poptorch_module().ipuHardwareIsAvailable(plan.reserved_ipus):
            raise UserError(self._too_few_ipus(busy=False))

    def describe(self) -> str:
        s = self.plan.settings
        kind = (
            "the IPU Model simulator, " if s.ipu_model else ("offline, " if s.compile_only else "")
        )
        return f"ipu ({kind}PopTorch {poptorch_module().__version__}), {self.precision}"

    def loader(self, collater: Collater, sampler: Sampler) -> ContextManager[Iterator[Batch]]:
        return load(self.plan, collater, sampler)

    def trainer(self, program: Trainable, collater: Collater, sampler: Sampler) -> Trainer:
        s, batch = self.plan.settings, self.plan.batch
        if not s.compile_only:
            hosts = self.ranks.gathered(socket.gethostname())
            check_shared_memory(self.plan, collater, hosts.count(hosts[self.ranks.rank]))

        def reload(firsts: Sequence[int]) -> ContextManager[Iterator[Batch]]:
            calls = (range(first, first + batch.iterations) for first in firsts)
            return host_loader.load(
                collater,
                ([key for step in steps for key in sampler.keys(step)] for steps in calls),
                batch.share * batch.iterations,
                workers=s.num_workers or 0,
                chunk=s.rebatched_worker_size,
                timeout=s.timeout,
            )

        return IpuTrainer(program, collater.layout, self.plan, self.ranks, self.turns, reload)

    def evaluator(self, program: Program) -> Evaluator:
        return _IpuEvaluator(program, self.plan, self.turns)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            with self.explaining():
                yield
        except BaseException:
            # Destroying reads weights back, which one instance of several must not try alone.
            if self.ranks.size == 1:
                with contextlib.suppress(poptorch_module().Error):
                    self.turns.destroy()
            raise
        self.turns.destroy()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except poptorch_module().Error as error:
            raise self._explained(str(error)) from error

    def _more_ipus(self) -> int:
        """Twice as many in a replica, if the Pod has them and the model has blocks for them."""
        plan, s = self.plan, self.plan.settings
        most = min(s.pod or USUAL_POD, plan.spec.vit.depth)
        is_dictated = self.ranks.size > 1 or popdist_module()
        return 2 * plan.devices if 2 * plan.devices <= most and not is_dictated else 0

    def _explained(self, text: str) -> Failure:
        """PopTorch's errors differ only in their words."""
        if "Failed to acquire" in text:
            absent = "No IPU detected" in text or "No device found" in text
            return UserError(f"{self._too_few_ipus(busy=not absent)} PopTorch says: {text}")
        if any(words in text.lower() for words in _OUT_OF_MEMORY):
            remedy = (
                "These keep the same global batch: a smaller --batch_size with "
                f"--global_batch_size {self.plan.batch.total}, more --ipus, --half, --rts, "
                "--offload_optimizer, a lower --memory_proportion."
            )
            if self.plan.settings.eval:
                remedy = "Try a smaller --batch_size, more --ipus or --precision fp16."
            error = DoesNotFit(f"the model does not fit the IPUs. {remedy} PopTorch says: {text}")
            error.more_ipus = self._more_ipus()
            return error
        return Failure(f"PopTorch failed: {text}")

    def _too_few_ipus(self, busy: bool) -> str:
        plan, batch = self.plan, self.plan.batch
        needs = (
            f"this process needs {plan.reserved_ipus} IPUs (--ipus {plan.devices} x "
            f"{batch.local_replicas} replicas; {plan.devices * batch.replicas} for the job)"
        )
        fewer = f"lower --replica or --ipus and keep --global_batch_size {batch.total}"
        if plan.settings.eval:
            fewer = "lower --replica or --ipus"
        if busy:
            return (
                f"{needs}, and too few are free: gc-monitor shows who has them. Wait "
                f"(POPTORCH_WAIT_FOR_IPU=1 does), or {fewer}."
            )
        if present := ipus_present():
            return f"{needs}, and sees {present}. Use a larger partition, or {fewer}."
        return (
            f"{needs}, and sees none. Check the partition with gc-monitor. Without hardware, "
            "pass --device cpu, or --ipu_model for the simulator."
        )


class _IpuEvaluator(Evaluator):
    def __init__(self, program: Program, plan: Plan, turns: Turns) -> None:
        self.model, self.turns = Staged(program, plan, training=False), turns
        iterations = _EVALUATION_ROUNDS * len(self.model.stages)
        self.rows = plan.batch.micro * plan.batch.local_replicas * iterations
        options = evaluation_options(plan, iterations, self.model.constants)
        self.executor = turns.add(poptorch_module().inferenceModel(self.model, options))

    def compile(self, batch: Batch) -> None:
        self.turns.compile(self.executor, self.model, batch)

    @contextlib.contextmanager
    def using(self, weights: Tensors) -> Iterator[None]:
        self.model.program.load(weights)
        self.turns.give(self.executor)
        self.executor.copyWeightsToDevice()
        yield

    def __call__(self, batch: Batch) -> Tensor:
        return self.executor(*self.model.arguments(batch)).clone()
