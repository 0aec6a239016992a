"""An estimate of each IPU's memory. It comes from shapes alone, not from the Poplar compiler."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Sequence

from ...util.config.needs import needs_of
from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec
from .costs import input_bytes, segment_costs
from .stages import Stage, dealt, depths, forward_stages

IPU_MB = 900
#: The compiler needs room that no estimate shows, since its tiles do not fill evenly.
PLANNED_SHARE = 0.75
#: Of a block's activations, the share that has gradients at one time.
_GRADIENTS = 0.5
_CODE_MB = 100  # An allowance for vertex and exchange code.


@dataclass(frozen=True)
class IpuMemory:
    ipu: int
    weights_mb: float  # With their gradient accumulators.
    optimizer_mb: float
    activations_mb: float
    other_mb: float  # Code, and the temporary memory that matmuls may use.

    @property
    def total_mb(self) -> float:
        return self.weights_mb + self.optimizer_mb + self.activations_mb + self.other_mb


def estimate(
    spec: ModelSpec,
    stages: Sequence[Stage],
    s: Settings,
    micro: int,
    local_replicas: int,
    teacher: ModelSpec | None = None,
) -> list[IpuMemory]:
    costs = {cost.name: cost for cost in segment_costs(spec)}
    size = 2 if s.precision == "fp16" else 4
    gradient_size = 4 if s.float32_accumulators else size
    moment_bytes = 0.0 if s.offload_optimizer else 4.0 if s.opt == "sgd" else 8.0
    moment_bytes /= local_replicas if s.rts else 1
    count, frozen = forward_stages(stages), _frozen(spec, s)
    micro *= needs_of(s).views
    lodger = segment_costs(teacher) if teacher else []
    lodged = [[lodger[n] for n in share] for share in dealt(len(lodger), count)]
    devices = [device for device, _ in groupby(stage.device for stage in stages)]
    found = []
    for ipu in range(max(stage.device for stage in stages) + 1):
        parameters = trained = stashed = 0
        internals = []
        for index, stage in enumerate(stages):
            if stage.device != ipu:
                continue
            mine = [costs[name] for name in stage.segments]
            parameters += sum(cost.parameters for cost in mine)
            trained += sum(cost.parameters for cost in mine if cost.name not in frozen)
            added = (s.lora_rank or 0) * sum(cost.adapters for cost in mine if cost.name in frozen)
            parameters, trained = parameters + added, trained + added
            internals += [cost.internals for cost in mine]
            # A stage keeps each block's input until that micro-batch's gradient comes back.
            in_flight = max(1, 2 * (count - index) - 1)
            kept = size * sum(cost.inputs for cost in mine)
            stashed += in_flight * (
                kept + (input_bytes(spec, s)["images"] // needs_of(s).views if index == 0 else 0)
            )
        guests = [cost for device, share in zip(devices, lodged) if device == ipu for cost in share]
        parameters += sum(cost.parameters for cost in guests)
        stashed += size * max((cost.internals for cost in guests), default=0)
        # A pipeline recomputes one block at a time; one IPU keeps them all.
        live = size * (_GRADIENTS * max(internals) + (max if count > 1 else sum)(internals))
        if s.eval or needs_of(s).is_probe:  # Nothing is kept for a backward pass through blocks.
            trained, stashed, live = 0 if s.eval else trained, 0, size * max(internals)
        share = s.memory_proportion[ipu % len(s.memory_proportion)]
        found.append(
            IpuMemory(
                ipu,
                weights_mb=(parameters * size + trained * gradient_size) / 1e6,
                optimizer_mb=trained * moment_bytes / 1e6,
                activations_mb=micro * (stashed + live) / 1e6,
                other_mb=_CODE_MB + share * IPU_MB,
            )
        )
    return found


def _frozen(spec: ModelSpec, s: Settings) -> set[str]:
    """Whole segments that do not train. What --freeze names is counted as if it did."""
    blocks = depth = depths(segment_costs(spec))[0]
    if not needs_of(s).is_probe:
        blocks = depth - s.lora_full_blocks if s.lora_rank else s.freeze_blocks
    return {"embed", *(f"blocks.{index}" for index in range(blocks))} if blocks else set()


def overflow_mb(memories: Sequence[IpuMemory], share: float = 1.0) -> float:
    return sum(max(0.0, memory.total_mb - share * IPU_MB) for memory in memories)
