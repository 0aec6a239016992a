"""Training through `poptorch.trainingModel`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch

from ....util.data.collate import blank_batch
from ....util.data.layout import Layout
from ....util.ranks import Ranks
from ...models.segments import Batch, Program
from ...optim import set_rate
from ...plan import Plan
from ..base import Outcome, Tensors, Trainer, TrainerState
from .options import make_optimizer, training_options
from .sdk import poptorch_module
from .staged import Staged
from .turns import Turns

Reload = Callable[[Sequence[int]], ContextManager[Iterator[Batch]]]


@dataclass(frozen=True)
class _Snapshot:
    weights: Tensors
    moments: Tensors

    def is_finite(self) -> bool:
        tensors = (*self.weights.values(), *self.moments.values())
        return all(bool(tensor.isfinite().all()) for tensor in tensors)


class IpuTrainer(Trainer):
    """The host cannot veto an update, so it undoes a bad call instead.

    It keeps a recent finite snapshot and a journal of the calls since. Batches are a function of
    the step, so it can restore the snapshot and make the good calls again.
    """

    def __init__(
        self,
        program: Program,
        layout: Layout,
        plan: Plan,
        ranks: Ranks,
        turns: Turns,
        reload: Reload,
    ) -> None:
        self.program, self.layout, self.plan = program, layout, plan
        self.ranks, self.turns, self.reload = ranks, turns, reload
        self.model = Staged(program, plan, training=True)
        self.optimizer = make_optimizer(program.network, plan)
        self.executor = turns.add(
            poptorch_module().trainingModel(self.model, training_options(plan), self.optimizer)
        )
        self.snapshot: _Snapshot | None = None
        self.journal: list[tuple[int, float]] = []
        self.undone: list[int] = []

    def compile(self) -> None:
        batch = blank_batch(self.layout, self.plan.batch.share * self.plan.batch.iterations)
        self.turns.compile(self.executor, [batch[name] for name in self.program.inputs])

    def step(self, batch: Batch, rate: float, step: int) -> list[Outcome]:
        due = len(self.journal) * self.plan.batch.iterations >= self.plan.settings.snapshot_steps
        if due or self.snapshot is None:
            self._good_state()
        outputs = self._call(batch, rate)
        if not outputs.isfinite().all() and self.journal:
            # A bad gradient under a finite loss shows only in the next call, which is innocent.
            known = len(self.undone)
            self._replay(self.journal)
            self._good_state()
            if len(self.undone) > known:
                outputs = self._call(batch, rate)
        applied = bool(outputs.isfinite().all())
        if applied:
            self.journal.append((step, rate))
        else:
            self._replay([])
        return [Outcome(row, applied) for row in outputs.tolist()]

    def _call(self, batch: Batch, rate: float) -> torch.Tensor:
        """The mean outputs of each update of one call, [iterations, outputs]."""
        # Attaching uploads the saved optimizer with its old rate, so the new rate goes after it.
        self.turns.give(self.executor)
        set_rate(self.optimizer, rate)
        self.executor.setOptimizer(self.optimizer)
        outputs, losses = self.executor(*(batch[name] for name in self.program.inputs))
        plan = self.plan.batch
        sums = (
            outputs.double().reshape(plan.iterations, -1, outputs.numel() // losses.numel()).sum(1)
        )
        total = torch.tensor(self.ranks.summed(sums.flatten().tolist())).view_as(sums)
        return total / (plan.accumulation * plan.replicas)

    def _read(self) -> _Snapshot:
        """Reading back is synchronised across instances, so every instance does it."""
        self.turns.give(self.executor)
        self.executor.copyWeightsToHost()
        weights = self.program.network.state_dict()
        moments = self.optimizer.state_dict()["ipu_state"] or {}
        return _Snapshot(_copies(weights), _copies(moments))

    def _write(self, state: _Snapshot) -> None:
        self.turns.give(self.executor)
        # Keep the device's own scalars: stored ones would bring back an old rate.
        live = self.optimizer.state_dict()
        self.executor.copyWeightsToHost()
        self.program.network.load_state_dict(state.weights)
        self.executor.copyWeightsToDevice()
        self.optimizer.load_state_dict({**live, "ipu_state": _copies(state.moments)})
        self.executor.setOptimizer(self.optimizer)

    def _replay(self, calls: list[tuple[int, float]]) -> None:
        assert self.snapshot is not None
        self._write(self.snapshot)
        self.journal = calls
        if calls:
            count = self.plan.batch.iterations
            with self.reload([step + n for step, _ in calls for n in range(count)]) as batches:
                for (_, rate), batch in zip(calls, batches):
                    self._call(batch, rate)

    def _good_state(self) -> _Snapshot:
        """Take a snapshot, first undoing the latest calls if they left anything non-finite."""
        if self.snapshot is not None and not self.journal:
            return self.snapshot
        state = self._read()
        while self.journal and self.ranks.largest([not state.is_finite()])[0]:
            self.undone.append(self.journal[-1][0])
            self._replay(self.journal[:-1])
            state = self._read()
        self.snapshot, self.journal = state, []
        return state

    def retracted(self) -> list[int]:
        calls, self.undone = self.undone, []
        return [step + n for step in calls for n in range(self.plan.batch.iterations)]

    def weights(self) -> Tensors:
        return {
            name: t.to(torch.float32, copy=True) for name, t in self._good_state().weights.items()
        }

    def state_dict(self) -> TrainerState:
        moments = {f"optimizer/{name}": t for name, t in self._good_state().moments.items()}
        return TrainerState(moments, {"backend": "ipu", "precision": self.plan.settings.precision})

    def load_state_dict(self, state: TrainerState) -> bool:
        """PopTorch checks neither names, shapes nor types, so we do."""
        if state.facts != {"backend": "ipu", "precision": self.plan.settings.precision}:
            return False
        fresh = self._read()
        moments = {name.partition("/")[2]: tensor for name, tensor in state.tensors.items()}
        if _kinds(moments) != _kinds(fresh.moments):
            return False
        self.snapshot = _Snapshot(fresh.weights, moments)
        self._write(self.snapshot)
        return True


def _copies(tensors: Tensors) -> Tensors:
    """Plain tensors, free of PopTorch's wrapper classes."""
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).as_subclass(torch.Tensor)
        for name, tensor in tensors.items()
    }


def _kinds(tensors: Tensors) -> dict[str, Any]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
