"""Training through `poptorch.trainingModel`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch

from ....util.data.batches.batch_fields import Layout
from ....util.data.batches.collate import blank_batch
from ....util.process.ranks import Ranks
from ...models.program import Batch
from ...planning.plan import Plan
from ..protocol import Outcome, Tensors, Trainable, Trainer, TrainerState
from .average import Average
from .device_sharing import Turns
from .gather import gather
from .options import loss_scale, make_optimizer, training_options
from .sdk import poptorch_module
from .spikes import SpikeWatch
from .staged import Staged

#: The batches of the calls that start at these steps.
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
        program: Trainable,
        layout: Layout,
        plan: Plan,
        ranks: Ranks,
        turns: Turns,
        reload: Reload,
    ) -> None:
        self.program, self.layout, self.plan = program, layout, plan
        self.ranks, self.turns, self.reload = ranks, turns, reload
        self.average = None
        if plan.settings.ema_decay:
            start = {name: tensor.detach().clone() for name, tensor in program.tensors().items()}
            self.average = Average(plan.settings, start)
        self.model = Staged(program, plan, training=True)
        if plan.batch.replicas > 1:
            program.gather = partial(gather, replicas=plan.batch.replicas)
        # An executable has one optimizer, so the objective's become groups of it.
        self.specs, held = program.optimizers(), program.trainable()
        groups = [
            {**group, "owner": index}
            for index, spec in enumerate(self.specs)
            for group in spec.groups(held)
        ]
        for group in (group for group in groups if group["owner"]):
            betas = self.specs[group["owner"]].settings.betas
            group.update({"betas": betas} if betas else {})
        self.optimizer = make_optimizer(groups, plan)
        self.executor = turns.add(
            poptorch_module().trainingModel(
                self.model, training_options(plan, self.model.constants), self.optimizer
            )
        )
        self.snapshot: _Snapshot | None = None
        #: The first step and the learning rate of each call since the snapshot.
        self.journal: list[tuple[int, float]] = []
        self.undone: list[int] = []
        #: Until a call has left finite weights, each one's are read back and checked at once.
        self.wary = True
        self.spikes = SpikeWatch(loss_scale(plan))

    def compile(self) -> None:
        batch = blank_batch(self.layout, self.plan.batch.share * self.plan.batch.iterations)
        self.turns.compile(self.executor, self.model, batch)
        # PopTorch's subclasses read all weights back when one is touched, even for its shape. On
        # one instance alone, that would hang the job. We read them back ourselves.
        for tensor in (*self.program.parameters(), *self.program.buffers()):
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor

    def step(self, batch: Batch, rate: float, step: int) -> list[Outcome]:
        due = len(self.journal) * self.plan.batch.iterations >= self.plan.settings.snapshot_steps
        if due or self.snapshot is None:
            self._settle()
        outputs = self._call(batch, rate, step)
        # A bad gradient under a finite loss shows only in the next call, which is innocent.
        if not outputs.isfinite().all() and self.journal:
            self._replay()
            if self._settle():
                outputs = self._call(batch, rate, step)

        applied = bool(outputs.isfinite().all())
        if applied and not self.wary:
            self.journal.append((step, rate))
        else:
            applied = applied and self._take_snapshot()
            self.wary = not applied
            if not applied:
                self._replay()
        if applied and self.plan.settings.precision == "fp16":
            for update, loss in enumerate(outputs[:, 0].tolist(), step):
                self.spikes.see(update, loss)
        if self.average:
            self.average.age += self.plan.batch.iterations
            if self.average.age >= self.average.interval:
                self.average.move(self._weights_alone())
        return [Outcome(row, applied) for row in outputs.tolist()]

    def _call(self, batch: Batch, rate: float, step: int) -> torch.Tensor:
        """The mean outputs of each update of one call, [iterations, outputs], on every rank."""
        self.turns.give(self.executor)
        for group in self.optimizer.param_groups:
            self.specs[group["owner"]].set_rate([group], rate, step)
        self.executor.setOptimizer(self.optimizer)
        outputs, losses = self.executor(*self.model.arguments(self.program.completed(batch, step)))
        plan, width = self.plan.batch, outputs.numel() // losses.numel()
        sums = outputs.double().reshape(plan.iterations, -1, width).sum(1)
        total = sums.new_tensor(self.ranks.summed(sums.flatten().tolist())).view_as(sums)
        return total / (plan.accumulation * plan.replicas)

    def _read(self, moments: bool = True) -> _Snapshot:
        """Reading back is synchronised across instances, so every instance does it."""
        self.turns.give(self.executor)
        self.executor.copyWeightsToHost()
        weights = {name: tensor.detach() for name, tensor in self.program.tensors().items()}
        state = moments and self.optimizer.state_dict()["ipu_state"]
        return _Snapshot(_copies(weights), _copies(state or {}))

    def _weights_alone(self) -> Tensors:
        """Without a new snapshot, whose moments are four times as large in fp16."""
        state = self._read(moments=False)
        is_bad = self.ranks.largest([not state.is_finite()])[0]
        return self.weights() if is_bad else _widened(state.weights)

    def _write(self, state: _Snapshot) -> None:
        self.turns.give(self.executor)
        self.executor.copyWeightsToHost()  # Or PopTorch would do so later, over our edits.
        live = self.optimizer.state_dict()
        self.program.load(state.weights)
        self.executor.copyWeightsToDevice()
        # Loading replaces the parameter groups too, so they are given back as they are.
        restored = {"ipu_state": _copies(state.moments), "ipu_param": live["ipu_param"] or {}}
        self.optimizer.load_state_dict({**live, **restored})
        self.executor.setOptimizer(self.optimizer)

    def _take_snapshot(self) -> bool:
        """Make the device's state the one to go back to, unless it is not finite."""
        state = self._read()
        if self.snapshot is not None and self.ranks.largest([not state.is_finite()])[0]:
            return False
        self.snapshot, self.journal = state, []
        return True

    def _replay(self) -> None:
        """Restore the snapshot, and make the journal's calls again."""
        assert self.snapshot is not None
        self._write(self.snapshot)
        if self.journal:
            with self.reload([step for step, _ in self.journal]) as batches:
                for (step, rate), batch in zip(self.journal, batches):
                    self._call(batch, rate, step)

    def _settle(self) -> bool:
        """Bring the snapshot up to date. Returns whether calls had to be undone for that."""
        known = len(self.undone)
        while (self.journal or self.snapshot is None) and not self._take_snapshot():
            self.undone.append(self.journal.pop()[0])
            self.wary = True
            self._replay()
        return len(self.undone) > known

    def _good_state(self) -> _Snapshot:
        self._settle()
        assert self.snapshot is not None
        return self.snapshot

    def retracted(self) -> list[int]:
        calls, self.undone = self.undone, []
        return [step + n for step in calls for n in range(self.plan.batch.iterations)]

    def weights(self) -> Tensors:
        return _widened(self._good_state().weights)

    def averaged_weights(self) -> Tensors | None:
        return self.average.up_to(self.weights()) if self.average else None

    def _facts(self) -> dict[str, Any]:
        """What the moments depend on. PopTorch keeps SGD's velocity times the loss scale."""
        s = self.plan.settings
        scale = loss_scale(self.plan) if s.opt == "sgd" else 1.0
        return {"backend": "ipu", "precision": s.precision, "moment_scale": scale}

    def state_dict(self) -> TrainerState:
        moments = self._good_state().moments
        tensors = {f"optimizer/{name}": tensor for name, tensor in moments.items()}
        return TrainerState(
            {**tensors, **(self.average.state() if self.average else {})}, self._facts()
        )

    def load_state_dict(self, state: TrainerState) -> bool:
        """PopTorch checks neither shapes nor types, so we do.

        The state has whole shapes however it was sharded, and is named by parameter. So it fits
        any replica count, instance count and pipeline.
        """
        facts = self._facts()
        if any(state.facts.get(name) != facts[name] for name in ("backend", "precision")):
            return False
        fresh = self._good_state()
        if self.average:
            self.average.load(state.tensors)
        saved = {
            n.partition("/")[2]: x for n, x in state.tensors.items() if n.startswith("optimizer/")
        }
        if (factor := facts["moment_scale"] / state.facts["moment_scale"]) != 1:
            saved = {n: x * factor if n.startswith("Accl") else x for n, x in saved.items()}
        pairs = [(saved[name], tensor) for name, tensor in fresh.moments.items() if name in saved]
        renamed = saved and fresh.moments and not pairs
        if renamed or any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
            return False
        self.snapshot = _Snapshot(fresh.weights, {**fresh.moments, **saved})
        self._write(self.snapshot)
        return True


def _widened(tensors: Tensors) -> Tensors:
    return {
        name: x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)
        for name, x in tensors.items()
    }


def _copies(tensors: Tensors) -> Tensors:
    """Plain tensors, free of PopTorch's wrapper classes."""
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).as_subclass(torch.Tensor)
        for name, tensor in tensors.items()
    }
