"""One update on the CPU or a GPU: the passes, one verdict for all ranks, and the optimizers."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from typing import Any, Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ....util.data.batches.batch_fields import Layout
from ....util.errors import Diverged
from ....util.process import clock
from ...models.program import Batch
from ...planning.plan import Plan
from ..protocol import Outcome, Tensors, Trainable, Trainer, TrainerState
from . import zen
from .compiling import compile_parts
from .gpu_memory import ADVICE_FOR_STATE, OutOfGpuMemory, advice_for_passes, advising
from .loss_scale import LossScale
from .mesh import Mesh
from .passes import Passes
from .pipelined import PipelinedPasses
from .runtime import Runtime
from .sharding import on_host, own_part, placed_like
from .transfers import sent_to, sent_to_host
from .updater import Updater


class NativeTrainer(Trainer):
    def __init__(
        self,
        program: Trainable,
        layout: Layout,
        plan: Plan,
        runtime: Runtime,
        mesh: Mesh,
        compiled: bool,
    ) -> None:
        s = self.settings = plan.settings
        self.program, self.runtime, self.mesh = program.train(), runtime, mesh
        runtime.training_kernels(static=compiled).apply(program)
        program.gather = mesh.gather if mesh.replicas > 1 else None
        if runtime.trains_with_zen:
            zen.install(program, runtime.precision)
        self.trainable, self.compiled = list(program.trainable()), compiled
        kind = PipelinedPasses if mesh.depth > 1 else Passes
        self.passes = kind(program, layout, plan, runtime, mesh)
        self.held = self.passes.distribute()
        if compiled:
            ends = runtime.is_cuda and plan.spec.is_vit and self.passes.is_resizable
            compile_parts(program, ends)
        self.trained = {name: x for name, x in self.held.items() if x.requires_grad}
        self.buffers = {n: x for n, x in self.held.items() if not isinstance(x, torch.nn.Parameter)}
        places = [self.trainable.index(name) for name in self.trained]
        self.norm_places = torch.tensor(places, dtype=torch.long, device=runtime.device)
        self.updaters = [
            Updater(spec, self.trained, runtime, mesh, compiled)
            for spec in program.optimizers()
            if self.trained.keys() & set(spec.parameters)
        ]
        moving = {**self.trained, **self.buffers} if s.ema_decay else {}
        self.average = {n: x.detach().clone() for n, x in moving.items() if x.is_floating_point()}
        self.scale = LossScale(runtime, s.loss_scale)
        self.output_count = 0
        self.under_way: deque[Callable[[], Tensor]] = deque()
        #: A GPU's report is read one update late, so the host never waits for the one in hand.
        self.lag = int(runtime.is_cuda)

    def compile(self) -> None:
        """DDP lays its buckets out anew in its second pass, which changes the order of its sums.

        Those passes are made here, so a resumed run sums as an unbroken one does.
        """
        if not self.compiled and self.mesh.everyone is None:
            return
        before = self._copies()
        with clock.compiling() if self.compiled else contextlib.nullcontext():
            for _ in range(self.passes.warm_ups if self.mesh.replicas > 1 else 1):
                outputs = self._run_passes(
                    lambda: self.passes.blank(self.passes.rows), self.scale.base, 0, before
                )
                self._clear_gradients()
        self._restore(before)
        count = 0 if outputs is None else len(outputs)
        self.output_count = int(self.mesh.ranks.largest([count])[0])

    def step(self, batch: Batch, rate: float, step: int) -> list[Outcome]:
        scale, before = self.scale.value(), self._copies()
        batch = self.program.completed(batch, step)
        with _finding_nan(step) if self.settings.debug else contextlib.nullcontext():
            outputs = self._run_passes(lambda: self._inputs(batch), scale, step, before)
        with torch.no_grad(), advising(ADVICE_FOR_STATE):
            for name, parameter in self.trained.items():
                if parameter.grad is not None:
                    continue
                # timm's networks may skip a layer. Its update is the same whichever rank used it.
                if not self.program.network.spec.is_timm:
                    raise RuntimeError(f"{name} is to be trained, and it got no gradient")
                parameter.grad = torch.zeros_like(parameter)
            outputs, norms = self._agree(outputs, scale)
            total = torch.linalg.vector_norm(norms)
            finite = total.isfinite() & outputs.isfinite().all()
            report = torch.cat([torch.stack([finite.float(), total, scale]), norms, outputs])
            divisor, s = None, self.settings
            if s.clip_grad or self.runtime.precision == "fp16":
                divisor = scale * ((total + 1e-6) / (s.clip_grad or math.inf)).clamp(min=1)
            for updater in self.updaters:
                updater.step(rate, step, divisor, finite, may_wait=not self.lag)
            self.scale.update(total)
            self._restore(before, finite)
            if self.average:
                weight = finite * (1 - (s.ema_decay or 0.0))
                for name, mean in self.average.items():
                    own_part(mean).lerp_(own_part(self.held[name]), weight.to(mean.dtype))
        self._clear_gradients()
        self.under_way.append(sent_to_host(report))
        return self._ended(len(self.under_way) - self.lag)

    def _run_passes(
        self, inputs: Callable[[], Batch], scale: Tensor, step: int, before: list[Tensor]
    ) -> Tensor | None:
        """If a GPU runs out of memory, the update starts again with smaller passes."""
        with advising(lambda: advice_for_passes(self.passes.plan, self.passes.rows)):
            while True:
                try:
                    return self.passes(inputs(), scale, step)
                except OutOfGpuMemory:
                    if not self.passes.back_off():
                        raise
                self._clear_gradients()
                self._restore(before)

    def drain(self) -> list[Outcome]:
        return self._ended(len(self.under_way))

    def _ended(self, count: int) -> list[Outcome]:
        return [self._outcome(self.under_way.popleft()()) for _ in range(count)]

    def _inputs(self, batch: Batch) -> Batch:
        device = self.runtime.device
        return {name: sent_to(device, batch[name]) for name in self.program.inputs}

    def _copies(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self.buffers.values()]

    def _restore(self, before: list[Tensor], applied: Tensor | None = None) -> None:
        """A pass changes buffers, even if its update is then skipped."""
        for buffer, old in zip(self.buffers.values(), before):
            buffer.copy_(old if applied is None else torch.where(applied, buffer, old))

    def _agree(self, outputs: Tensor | None, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The global batch's mean outputs and each gradient's norm, the same on every rank."""
        squares = scale.new_zeros(len(self.trainable))
        if self.trained and (self.mesh.replica == 0 or self.passes.is_sharded):
            gradients = [own_part(parameter.grad) for parameter in self.trained.values()]
            own = torch.stack(torch._foreach_norm(gradients)) / scale
            squares.index_copy_(0, self.norm_places, own.square())
        if outputs is None:
            outputs = scale.new_zeros(self.output_count)
        both = torch.cat([outputs / self.mesh.replicas, squares])
        if self.mesh.everyone is not None:
            dist.all_reduce(both, group=self.mesh.everyone)
        return both[: len(outputs)], both[len(outputs) :].sqrt()

    def _clear_gradients(self) -> None:
        """Under DDP they are views of its buckets, and a second copy would only cost memory."""
        if self.trained and self.mesh.replicas > 1 and not self.passes.is_sharded:
            views: list[Any] = [x.grad for x in self.trained.values() if x.grad is not None]
            torch._foreach_zero_(views)
        else:
            for parameter in self.trained.values():
                parameter.grad = None

    def _outcome(self, report: Tensor) -> Outcome:
        finite, total, scale, *rest = report.tolist()
        norms, outputs = rest[: len(self.trainable)], rest[len(self.trainable) :]
        rescaled = not finite and self.scale.is_dynamic and scale > 1 and math.isfinite(outputs[0])
        return Outcome(outputs, bool(finite), total, dict(zip(self.trainable, norms)), rescaled)

    def weights(self) -> Tensors:
        return self._whole(self.held)

    def averaged_weights(self) -> Tensors | None:
        return self._whole({**self.held, **self.average}) if self.settings.ema_decay else None

    def _whole(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Buffers may differ between replicas, and the first replica's count."""
        own, mesh = {name: on_host(tensor) for name, tensor in tensors.items()}, self.mesh
        if mesh.depth > 1:
            return mesh.joined(own, range(mesh.depth), everywhere=True)
        return {**own, **mesh.ranks.broadcast(0, {name: own[name] for name in self.buffers})}

    def state_dict(self) -> TrainerState:
        s, mesh, tensors, others = self.settings, self.mesh, {}, {}
        if mesh.replica == 0 or s.rts or s.fsdp:
            for state in (updater.state() for updater in self.updaters):
                tensors.update(state.tensors)
                others.update(state.facts)
        if mesh.replica == 0 or s.fsdp:
            tensors.update({f"ema/{name}": on_host(x) for name, x in self.average.items()})
        holders = range(mesh.ranks.size if s.rts else mesh.depth)
        facts: dict[str, Any] = {"backend": "native"}
        facts["optimizer"] = mesh.joined(others, holders, everywhere=False)
        if self.scale.is_dynamic:
            facts["loss_scale"] = self.scale.state()
        return TrainerState(mesh.joined(tensors, holders, everywhere=False), facts)

    def load_state_dict(self, state: TrainerState) -> bool:
        if state.facts["backend"] != "native":
            return False
        for updater in self.updaters:
            updater.load(state.tensors, state.facts["optimizer"])
        for name, tensor in self.average.items():
            tensor.copy_(placed_like(state.tensors[f"ema/{name}"], tensor))
        if self.scale.is_dynamic and "loss_scale" in state.facts:
            self.scale.load(*state.facts["loss_scale"])
        return True


@contextlib.contextmanager
def _finding_nan(step: int) -> Iterator[None]:
    try:
        with torch.autograd.set_detect_anomaly(True):
            yield
    except RuntimeError as error:
        cause = str(error.__cause__ or error)  # A pipeline stage wraps what it raises.
        if "returned nan values" not in cause:
            raise
        raise Diverged(
            f"--debug stopped at step {step}: {cause} The warning above shows the forward call."
        ) from error
