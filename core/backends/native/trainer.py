"""One update on the CPU or a GPU: passes, one gradient exchange, clipping and the optimizer."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from typing import Any, Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ....util.data.collate import blank_batch
from ....util.data.layout import Layout
from ....util.errors import Diverged
from ...models.segments import Batch, Program
from ...planning.plan import Plan
from ..optimizers import native_optimizer, parameter_groups, set_rate
from ..protocol import Outcome, Tensors, Trainer, TrainerState
from .mesh import Mesh, flat_views
from .optimizer_state import load_named_state, named_state
from .passes import Passes
from .pipelined import PipelinedPasses
from .runtime import Runtime

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000


class NativeTrainer(Trainer):
    def __init__(
        self, program: Program, layout: Layout, plan: Plan, runtime: Runtime, mesh: Mesh
    ) -> None:
        s = self.settings = plan.settings
        self.program, self.layout, self.runtime, self.mesh = program, layout, runtime, mesh
        network = program.network.train()
        network.use(runtime.training_kernels(static=s.compile))
        if s.compile:  # Blocks of one shape share one compilation.
            for block in network.all_blocks():
                block.forward = torch.compile(block.forward, dynamic=False)  # type: ignore[method-assign]
        self.passes = (
            PipelinedPasses(program, plan, runtime, mesh)
            if mesh.depth > 1
            else Passes(program, plan, runtime)
        )

        everything = dict(network.named_parameters())
        self.held = {
            name: parameter
            for name, parameter in everything.items()
            if any(segment.holds(name) for segment in self.passes.segments)
        }
        self._move(program)
        self.trainable = [name for name, p in everything.items() if p.requires_grad]
        self.trained = {name: p for name, p in self.held.items() if p.requires_grad}
        places = [self.trainable.index(name) for name in self.trained]
        self.norm_places = torch.tensor(places, dtype=torch.long, device=runtime.device)
        self.gradients: Tensor | None = None
        self.shards: dict[int, Tensor] = {}
        self.owned = self._share_out() if mesh.replicas > 1 and self.trained else self.trained
        self.optimizer = None
        if self.owned:
            groups = parameter_groups(self.owned, plan.spec.depth, s)
            self.optimizer = native_optimizer(groups, s, runtime.has_fused_adam)
        self.average = {n: p.detach().clone() for n, p in self.trained.items() if s.ema_decay}

        self.dynamic_scale = runtime.precision == "fp16" and s.loss_scale is None
        first_scale = _FIRST_SCALE if self.dynamic_scale else s.loss_scale or 1.0
        self.scale = torch.tensor(first_scale, device=runtime.device)
        self.good_updates = torch.zeros((), device=runtime.device)
        self.output_count = 0
        self.under_way: deque[Callable[[], Tensor]] = deque()
        #: A GPU's report is read one update late, so the host never waits for the one in hand.
        self.lag = int(runtime.is_cuda)

    def _move(self, program: Program) -> None:
        """Other stages' parameters stay on the CPU, unused."""
        device = self.runtime.device
        for parameter in self.held.values():
            parameter.data = parameter.data.to(device)
        for module in program.network.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        if program.criterion is not None:
            program.criterion.to(device)

    def _share_out(self) -> dict[str, Any]:
        """Lay gradients, and sharded weights, out in flat buffers. Returns what we update."""
        self.gradients, views = flat_views(list(self.trained.values()))
        for parameter, view in zip(self.trained.values(), views):
            parameter.grad = view
        if not self.settings.rts:
            return self.trained
        owners = self.mesh.owners(self.trained)
        for replica in sorted(set(owners.values())):
            shard = [p for name, p in self.trained.items() if owners[name] == replica]
            self.shards[replica], views = flat_views(shard)
            for parameter, view in zip(shard, views):
                parameter.data = view.copy_(parameter.data)
        return {name: p for name, p in self.trained.items() if owners[name] == self.mesh.replica}

    def compile(self) -> None:
        if self.settings.compile or self.mesh.depth > 1:
            outputs = self.passes(
                self._inputs(blank_batch(self.layout, self.passes.rows)), self.scale
            )
            self._clear_gradients()
            counts = self.mesh.ranks.largest([0 if outputs is None else len(outputs)])
            self.output_count = int(counts[0])

    def step(self, batch: Batch, rate: float, step: int) -> list[Outcome]:
        with _finding_nan(step) if self.settings.debug else contextlib.nullcontext():
            outputs = self.passes(self._inputs(batch), self.scale)
        with torch.no_grad():
            outputs, norms = self._exchange(outputs)
            total = torch.linalg.vector_norm(norms)
            finite = total.isfinite() & outputs.isfinite().all()
            report = torch.cat([torch.stack([finite.float(), total, self.scale]), norms, outputs])
            self._update(rate, total, finite)
        self._clear_gradients()
        self.under_way.append(_sent_to_host(report))
        return self._ended(len(self.under_way) - self.lag)

    def drain(self) -> list[Outcome]:
        return self._ended(len(self.under_way))

    def _ended(self, count: int) -> list[Outcome]:
        return [self._outcome(self.under_way.popleft()()) for _ in range(count)]

    def _inputs(self, batch: Batch) -> Batch:
        device = self.runtime.device
        return {name: batch[name].to(device, non_blocking=True) for name in self.program.inputs}

    def _exchange(self, outputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Sum gradients over replicas. Returns the mean outputs and each gradient's norm."""
        if self.gradients is not None:
            dist.all_reduce(self.gradients, group=self.mesh.twins)
        norms = self.scale.new_zeros(len(self.trainable))
        if self.trained and self.mesh.replica == 0:
            own = torch.stack(torch._foreach_norm(self._gradient_list(self.trained)))
            norms.index_copy_(0, self.norm_places, own / self.scale)
        if outputs is None:
            outputs = self.scale.new_zeros(self.output_count)
        if self.mesh.everyone is None:
            return outputs, norms
        both = torch.cat([outputs, norms])
        dist.all_reduce(both, group=self.mesh.everyone)
        return both[: len(outputs)], both[len(outputs) :]

    def _update(self, rate: float, norm: Tensor, finite: Tensor) -> None:
        s, optimizer = self.settings, self.optimizer
        divisor = None
        if s.clip_grad or self.runtime.precision == "fp16":
            divisor = self.scale * ((norm + 1e-6) / (s.clip_grad or math.inf)).clamp(min=1)
        if optimizer is not None:
            set_rate(optimizer, rate)
            if optimizer.defaults.get("fused"):  # The kernel unscales and skips, with no sync.
                optimizer.grad_scale, optimizer.found_inf = divisor, 1 - finite.float()
                optimizer.step()
            elif finite:
                for gradient in self._gradient_list(self.owned) if divisor is not None else ():
                    gradient /= divisor
                optimizer.step()
        for replica, flat in self.shards.items():
            self.mesh.broadcast(flat, replica)
        if self.average:
            latest: list[Tensor] = list(self.trained.values())
            torch._foreach_lerp_(list(self.average.values()), latest, 1 - (s.ema_decay or 0.0))
        if self.dynamic_scale:
            self.good_updates = (self.good_updates + 1) * finite
            grow = self.good_updates >= _GROWTH_INTERVAL
            self.scale = (self.scale * torch.where(finite, 1.0 + grow, 0.5)).clamp(min=1)
            self.good_updates = self.good_updates * ~grow

    def _gradient_list(self, parameters: Mapping[str, Tensor]) -> list[Any]:
        return [parameter.grad for parameter in parameters.values()]

    def _clear_gradients(self) -> None:
        if self.gradients is not None:
            self.gradients.zero_()
        else:
            for parameter in self.trained.values():
                parameter.grad = None

    def _outcome(self, report: Tensor) -> Outcome:
        finite, total, scale, *rest = report.tolist()
        norms, outputs = rest[: len(self.trainable)], rest[len(self.trainable) :]
        rescaled = not finite and self.dynamic_scale and scale > 1 and math.isfinite(outputs[0])
        return Outcome(outputs, bool(finite), total, dict(zip(self.trainable, norms)), rescaled)

    def weights(self) -> Tensors:
        return self._whole(self.held)

    def averaged_weights(self) -> Tensors | None:
        return self._whole({**self.held, **self.average}) if self.settings.ema_decay else None

    def _whole(self, tensors: Mapping[str, Tensor]) -> Tensors:
        own = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        if self.mesh.depth == 1:
            return own
        parts = [self.mesh.ranks.told_by(rank, own) for rank in range(self.mesh.depth)]
        return {name: tensor for part in parts for name, tensor in part.items()}

    def state_dict(self) -> TrainerState:
        own = TrainerState({}, {})
        if self.optimizer is not None and (self.shards or self.mesh.replica == 0):
            own = named_state(self.optimizer, self.owned)
        if self.mesh.replica == 0:
            own.tensors.update(
                {f"ema/{n}": t.to("cpu", copy=True) for n, t in self.average.items()}
            )
        ranks, parts = self.mesh.ranks, [own]
        for rank in range(1, ranks.size if self.settings.rts else self.mesh.depth):
            part = ranks.told_by(rank, own)
            parts += [part] if ranks.is_first else []
        facts: dict[str, Any] = {"backend": "native"}
        facts["optimizer"] = {k: v for part in parts for k, v in part.facts.items()}
        if self.dynamic_scale:
            facts["loss_scale"] = [self.scale.item(), self.good_updates.item()]
        return TrainerState({k: v for part in parts for k, v in part.tensors.items()}, facts)

    def load_state_dict(self, state: TrainerState) -> bool:
        if state.facts["backend"] != "native":
            return False
        if self.optimizer is not None:
            load_named_state(self.optimizer, self.owned, state.tensors, state.facts["optimizer"])
        for name, tensor in self.average.items():
            tensor.copy_(state.tensors[f"ema/{name}"])
        if self.dynamic_scale and "loss_scale" in state.facts:
            self.scale.fill_(state.facts["loss_scale"][0])
            self.good_updates.fill_(state.facts["loss_scale"][1])
        return True


def _sent_to_host(report: Tensor) -> Callable[[], Tensor]:
    """Start the copy, and return what waits for it."""
    if not report.is_cuda:
        return lambda: report
    landing = torch.empty(report.shape, pin_memory=True).copy_(report, non_blocking=True)
    landed = torch.cuda.Event()
    landed.record()

    def wait() -> Tensor:
        landed.synchronize()
        return landing

    return wait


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
