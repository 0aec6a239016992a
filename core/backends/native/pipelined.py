"""The passes of one update as a real pipeline over ranks, by torch.distributed.pipelining."""

from __future__ import annotations

import importlib
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ....util.config.batch import divisors
from ....util.data.batches.batch_fields import Layout
from ...models.program import Batch, Segment, run_segments
from ...planning.plan import Plan
from ...planning.stages import stages_for
from ..protocol import Trainable
from .mesh import Mesh
from .passes import Passes, replicated
from .runtime import Runtime


class _Stage(nn.Module):
    def __init__(self, segments: Sequence[Segment], program: Trainable, runtime: Runtime) -> None:
        super().__init__()
        self.segments, self.runtime = nn.ModuleList(segments), runtime
        self.taught = program.taught if program.chain[-1] in segments else dict
        self.held = {
            name: tensor
            for name, tensor in program.tensors().items()
            if any(segment.holds(name) for segment in segments)
        }
        self.trained = nn.ParameterList(x for x in self.held.values() if x.requires_grad)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        with self.runtime.autocast():
            x = run_segments(self.segments, x, self.taught(batch))
        # The schedule sends a gradient back to every stage, a wholly frozen one too.
        return x.contiguous() if x.requires_grad else x.contiguous().requires_grad_().clone()


class PipelinedPasses(Passes):
    """Every rank of a pipeline loads the same batch, so only activations travel."""

    # The first call goes round DDP: the schedule's search for shapes would leave its hooks armed.
    warm_ups = 3
    knows_shapes = False

    def __init__(
        self, program: Trainable, layout: Layout, plan: Plan, runtime: Runtime, mesh: Mesh
    ) -> None:
        super().__init__(program, layout, plan, runtime, mesh)
        by_name = {segment.name: segment for segment in program.chain}
        stages = stages_for(plan.stages, list(by_name))
        self.count, self.factor = len(stages), torch.ones(())
        self.modules = {
            index: _Stage([by_name[name] for name in stage.segments], program, runtime)
            for index, stage in enumerate(stages)
            if stage.device == mesh.place
        }
        self.flight = plan.batch.accumulation
        if len(self.modules) > 1:
            # A looped schedule holds every micro-batch's activations, so it takes a few at a time.
            self.flight = min(n for n in divisors(self.flight) if n >= self.count)
        self.rows = self.flight * plan.batch.micro

    def distribute(self) -> dict[str, Tensor]:
        """Other stages' tensors stay on the CPU, unused."""
        pipelining: Any = importlib.import_module("torch.distributed.pipelining")  # Not in 2.0.
        device, group = self.runtime.device, self.mesh.pipeline
        held = {name: x for module in self.modules.values() for name, x in module.held.items()}
        others = {id(x) for name, x in self.program.tensors().items() if name not in held}
        for tensor in (*self.program.parameters(), *self.program.buffers()):
            if id(tensor) not in others:
                tensor.data = tensor.data.to(device)
        self.wrapped = [replicated(module, self.mesh) for module in self.modules.values()]
        self.stages = [
            pipelining.PipelineStage(module, index, self.count, device, group=group)
            for index, module in self.modules.items()
        ]
        options: dict[str, Any] = {"loss_fn": self._loss, "scale_grads": False}
        if len(self.stages) == 1:
            self.schedule = pipelining.Schedule1F1B(self.stages[0], self.flight, **options)
        else:
            self.schedule = pipelining.ScheduleLoopedBFS(self.stages, self.flight, **options)
        return held

    def _loss(self, outputs: Tensor, _: Tensor) -> Tensor:
        return outputs[0] * self.factor

    def __call__(self, batch: Batch, loss_scale: Tensor, step: int) -> Tensor | None:
        weight, count = 1 / self.plan.batch.accumulation, len(batch["images"])
        self.factor = loss_scale * weight
        results = []
        for start in range(0, count, self.rows):
            # A stage under DDP exchanges gradients as each flight ends, so only the last has it.
            is_last = start + self.rows >= count
            for stage, bare, wrapped in zip(self.stages, self.modules.values(), self.wrapped):
                stage.submod = wrapped if is_last and self.knows_shapes else bare
            part = {name: values[start : start + self.rows] for name, values in batch.items()}
            first = [part["images"]] if self.mesh.place == 0 else []
            outputs = self.schedule.step(*first, target=part["images"], batch=part)
            if outputs is not None:
                results.append(outputs.detach().view(self.flight, -1))
        self.knows_shapes = True
        return torch.cat(results).sum(0) * weight if results else None
