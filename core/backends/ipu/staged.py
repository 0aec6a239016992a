"""A program as PopTorch wants it: one module, with each stage marked and one loss."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor, nn

from ...models.layers import Kernels
from ...models.segments import Batch, Program, Segment
from ...pipeline import forward_stages
from ...plan import Plan
from .sdk import poptorch_module


class _Stage(nn.Module):
    def __init__(self, segments: Sequence[Segment], checkpoints: bool) -> None:
        super().__init__()
        self.segments, self.checkpoints = segments, checkpoints

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for segment in self.segments:
            x = segment.run(x, batch)
            # Storing each block's input means that only one block at a time is recomputed.
            if self.checkpoints and segment is not self.segments[-1]:
                x = poptorch_module().recomputationCheckpoint(x)
        return x


class Staged(nn.Module):
    def __init__(self, program: Program, plan: Plan, training: bool) -> None:
        super().__init__()
        self.program = program
        program.network.use(Kernels(composed_gelu=True))
        if plan.settings.precision == "fp16":
            program.network.to_half()

        # An evaluation program may have no decoder; its head then stays with its last block.
        places = {name: n for n, stage in enumerate(plan.stages) for name in stage.segments}
        groups: dict[int, list[Segment]] = {}
        for segment in program.segments:
            index = max(groups) if segment.name == "head" else places[segment.name]
            groups.setdefault(index, []).append(segment)
        checkpoints = training and forward_stages(plan.stages) > 1
        self.stages = nn.ModuleList(
            # Stage numbers must rise even where an IPU comes round again, so each id is new.
            poptorch_module().BeginBlock(
                _Stage(segments, checkpoints), f"stage{index}", ipu_id=plan.stages[index].device
            )
            for index, segments in groups.items()
        )
        self.train(training)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        batch = dict(zip(self.program.inputs, inputs))
        x = batch["images"]
        for stage in self.stages:
            x = stage(x, batch)
        if not self.training:
            return x
        return x, poptorch_module().identity_loss(x[0], reduction="sum")
