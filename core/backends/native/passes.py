"""The forward and backward passes of one update, on one device."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ....util.config.batch import divisors
from ...models.segments import Batch, Program, Segment, run_segments
from ...planning.costs import segment_costs
from ...planning.plan import Plan
from .runtime import Runtime


def _cpu_pass_values(runtime: Runtime) -> int:
    """The most values of one block in a pass. Longer passes are faster, and take more memory.

    For ViT-B that is 16 rows with the Zen kernels, which store less; 16 in pre-training and 8 in
    fine-tuning with torch's; and 8 in 16 bits, where the weights have a second copy.
    """
    if runtime.trains_with_zen:
        return 56_000_000
    return 48_000_000 if runtime.precision == "fp32" else 28_000_000


def recomputed(segments: Sequence[Segment]) -> list[Segment]:
    """Blocks keep only their input, and run again in the backward pass."""
    return [
        Segment(x.name, partial(checkpoint, x.run, use_reentrant=False), x.owns)
        if "blocks." in x.name
        else x
        for x in segments
    ]


class Passes:
    """Accumulates the gradient of this rank's part of the global batch's mean loss."""

    def __init__(self, program: Program, plan: Plan, runtime: Runtime) -> None:
        self.runtime, self.total = runtime, plan.batch.total
        self.segments = program.segments
        if plan.settings.grad_checkpointing:
            self.segments = recomputed(self.segments)
        self.rows = plan.batch.micro
        if not runtime.is_cuda and not program.rows_interact:
            largest = max(cost.internals for cost in segment_costs(plan.spec))
            enough = max(1, _cpu_pass_values(runtime) // largest)
            fitting = [rows for rows in divisors(self.rows) if enough <= 2 * rows <= 2 * enough]
            self.rows = max(fitting or [self.rows])

    def __call__(self, batch: Batch, loss_scale: Tensor) -> Tensor | None:
        """This rank's part of the mean outputs, if the criterion is on this rank."""
        weight = self.rows / self.total
        factor = loss_scale * weight
        results = []
        # One autocast region for the whole update casts each weight once, not once a pass.
        with self.runtime.autocast():
            for start in range(0, len(batch["images"]), self.rows):
                part = {name: values[start : start + self.rows] for name, values in batch.items()}
                outputs = run_segments(self.segments, part["images"], part)
                with self.runtime.autocast(enabled=False):
                    (outputs[0] * factor).backward()
                results.append(outputs.detach())
        return torch.stack(results).sum(0) * weight
