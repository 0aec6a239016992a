"""The backend for Graphcore IPUs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import ContextManager, Iterator, Sequence

from torch import Tensor

from ....util.data.collate import Collater
from ....util.data.sampler import Sampler
from ....util.errors import Failure, UserError
from ....util.ranks import Ranks
from ...models.segments import Batch, Program
from ...plan import Plan
from ..base import Backend, Evaluator, Tensors, Trainer
from .loader import check_shared_memory, load
from .options import evaluation_iterations, evaluation_options
from .sdk import popdist_module, poptorch_module
from .staged import Staged
from .trainer import IpuTrainer
from .turns import Turns


class IpuBackend(Backend):
    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        super().__init__(plan, ranks)
        s = plan.settings
        self.precision, self.turns = s.precision, Turns()
        self.needed = 1 << math.ceil(math.log2(plan.devices * plan.batch.local_replicas))
        on_hardware = not (s.compile_only or s.ipu_model or popdist_module())
        if on_hardware and not poptorch_module().ipuHardwareIsAvailable(self.needed):
            raise UserError(self._too_few_ipus())

    def describe(self) -> str:
        s = self.plan.settings
        kind = "the IPU Model simulator" if s.ipu_model else "offline" if s.compile_only else "Pod"
        return f"ipu ({kind}, PopTorch {poptorch_module().__version__}), {self.precision}"

    def loader(self, collater: Collater, sampler: Sampler) -> ContextManager[Iterator[Batch]]:
        return load(self.plan, collater, sampler, self.plan.settings.async_type or "rebatch")

    def trainer(self, program: Program, collater: Collater, sampler: Sampler) -> Trainer:
        if not self.plan.settings.compile_only:
            check_shared_memory(self.plan, collater)

        def reload(steps: Sequence[int]) -> ContextManager[Iterator[Batch]]:
            return load(self.plan, collater, dataclasses.replace(sampler, steps=steps), "normal")

        return IpuTrainer(program, collater.layout, self.plan, self.ranks, self.turns, reload)

    def evaluator(self, program: Program) -> Evaluator:
        return _IpuEvaluator(program, self.plan, self.turns)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        except poptorch_module().Error as error:
            text = str(error)
            if "acquire" in text or "attach" in text.lower():
                raise UserError(f"{self._too_few_ipus()} PopTorch says: {text}") from error
            if "memory" in text.lower():
                raise UserError(
                    "the model does not fit the IPUs. These keep the same global batch: a smaller "
                    f"--batch_size with --global_batch_size {self.plan.batch.total}, more --ipus, "
                    "--half, --rts, --offload_optimizer, a lower --memory_proportion. PopTorch "
                    f"says: {text}"
                ) from error
            raise Failure(f"PopTorch failed: {text}") from error
        # Destroying reads weights back, which one instance must not try alone after an error.
        self.turns.destroy()

    def _too_few_ipus(self) -> str:
        batch = self.plan.batch
        return (
            f"this process needs {self.needed} free IPUs ({self.plan.devices} for each of "
            f"{batch.local_replicas} replicas; {self.plan.devices * batch.replicas} for the job), "
            "and they are not to be had. See gc-monitor, or lower --replica and keep "
            f"--global_batch_size {batch.total}."
        )


class _IpuEvaluator(Evaluator):
    def __init__(self, program: Program, plan: Plan, turns: Turns) -> None:
        self.program, self.turns = program, turns
        self.rows = plan.batch.micro * plan.batch.local_replicas * evaluation_iterations(plan)
        model = Staged(program, plan, training=False)
        self.executor = turns.add(poptorch_module().inferenceModel(model, evaluation_options(plan)))

    def compile(self, batch: Batch) -> None:
        self.turns.compile(self.executor, [batch[name] for name in self.program.inputs])

    @contextlib.contextmanager
    def using(self, weights: Tensors) -> Iterator[None]:
        self.program.network.load_state_dict(weights)
        if self.executor.isAttachedToDevice():
            self.executor.copyWeightsToDevice()
        else:
            self.turns.give(self.executor)  # Attaching uploads the weights.
        yield

    def __call__(self, batch: Batch) -> Tensor:
        return self.executor(*(batch[name] for name in self.program.inputs)).clone()
