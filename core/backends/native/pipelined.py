"""The passes of one update as a real pipeline over ranks, by torch.distributed.pipelining."""

from __future__ import annotations

import importlib
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ....util.config.batch import divisors
from ...models.segments import Batch, Program, Segment, run_segments
from ...planning.plan import Plan
from .mesh import Mesh
from .passes import Passes
from .runtime import Runtime


class _StageModule(nn.Module):
    def __init__(self, segments: Sequence[Segment], program: Program, runtime: Runtime) -> None:
        super().__init__()
        self.segments, self.runtime = segments, runtime
        self.held = nn.ParameterList(
            parameter
            for name, parameter in program.network.named_parameters()
            if any(segment.holds(name) for segment in segments)
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        with self.runtime.autocast():
            x = run_segments(self.segments, x, batch).contiguous()
        # The schedule sends a gradient back to every stage, a wholly frozen one too.
        return x if x.requires_grad else x.requires_grad_().clone()


class PipelinedPasses(Passes):
    """Every rank of a pipeline loads the same batch, so only activations travel."""

    def __init__(self, program: Program, plan: Plan, runtime: Runtime, mesh: Mesh) -> None:
        pipelining: Any = importlib.import_module("torch.distributed.pipelining")  # Not in 2.0.

        super().__init__(program, plan, runtime)
        by_name = {segment.name: segment for segment in self.segments}
        count, stages, self.segments = len(plan.stages), [], []
        for index, stage in enumerate(plan.stages):
            if stage.device == mesh.place:
                segments = [by_name[name] for name in stage.segments]
                self.segments += segments
                module = _StageModule(segments, program, runtime)
                stages.append(
                    pipelining.PipelineStage(
                        module, index, count, runtime.device, group=mesh.pipeline
                    )
                )
        self.is_first = mesh.place == 0
        self.weight = plan.batch.micro / self.total
        self.factor = torch.ones(())

        self.flight = accumulation = plan.batch.accumulation
        options: dict[str, Any] = {"loss_fn": self._loss, "scale_grads": False}
        self.schedule: Any
        if len(stages) == 1:
            self.schedule = pipelining.Schedule1F1B(stages[0], self.flight, **options)
        else:
            # This schedule holds every micro-batch's activations, so it takes a few at a time.
            self.flight = min(n for n in divisors(accumulation) if n >= count)
            self.schedule = pipelining.ScheduleLoopedBFS(stages, self.flight, **options)
        self.rows = self.flight * plan.batch.micro

    def _loss(self, outputs: Tensor, _: Tensor) -> Tensor:
        return outputs[0] * self.factor

    def __call__(self, batch: Batch, loss_scale: Tensor) -> Tensor | None:
        self.factor = loss_scale * self.weight
        results = []
        for start in range(0, len(batch["images"]), self.rows):
            part = {name: values[start : start + self.rows] for name, values in batch.items()}
            first = [part["images"]] if self.is_first else []
            outputs = self.schedule.step(*first, target=part["images"], batch=part)
            if outputs is not None:
                results.append(outputs.detach().view(self.flight, -1))
        return torch.cat(results).sum(0) * self.weight if results else None
