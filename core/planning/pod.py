"""Laying a run out on a Pod: the IPUs of a replica, the replicas and the accumulation."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple, Sequence

from ...util.config.batch import (
    BatchPlan,
    default_micro_batch,
    least_micro_batch,
    plan_batch,
    with_default_global_batch,
)
from ...util.config.needs import needs_of
from ...util.config.request import Request
from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec
from ...util.errors import UserError
from . import ipu_memory
from .costs import segment_costs
from .stages import Stage, balanced, depths, devices_spanned, forward_stages, stages_of

#: What is planned for on a host that has no IPU to count.
USUAL_POD = 16
_IPU_COUNTS = (1, 2, 4, 8, 16)
_MOST_IPUS_OF_A_PROCESS = 64
_DEFAULT_MICRO_BATCH = 4


class Layout(NamedTuple):
    stages: tuple[Stage, ...]
    batch: BatchPlan
    least_accumulation: int


def plan(
    request: Request, spec: ModelSpec, images: int | None, ranks: int, teacher: ModelSpec | None
) -> Layout:
    """With the largest micro-batch that leaves each IPU room to spare, or else the smallest."""
    s = request.settings
    smallest = least_micro_batch(s, images)
    micro = max(smallest, default_micro_batch(images, _DEFAULT_MICRO_BATCH))
    smallest = max(smallest, 2) if needs_of(s).contrasts_rows else smallest
    is_free = not (s.batch_size or s.gradient_accumulation_count or s.eval)
    while True:
        stages, batch, _ = found = _with_micro_batch(request, spec, images, ranks, teacher, micro)
        memories = ipu_memory.estimate(spec, stages, s, batch.micro, batch.local_replicas, teacher)
        is_too_full = ipu_memory.overflow_mb(memories, ipu_memory.PLANNED_SHARE)
        is_too_wide = len(memories) > (s.pod or USUAL_POD)
        if not (is_free and (is_too_full or is_too_wide)) or micro // 2 < smallest:
            return found
        micro //= 2


def _with_micro_batch(
    request: Request,
    spec: ModelSpec,
    images: int | None,
    ranks: int,
    teacher: ModelSpec | None,
    micro: int,
) -> Layout:
    """The global batch is the one that a CPU would have. The most replicas that can share it get
    the fewest IPUs that hold the model.
    """
    s = request.settings
    smallest = least_micro_batch(s, images)

    def laid_out(s: Settings) -> Layout:
        stages = _stages(s, spec, (smallest, s.batch_size or micro), ranks, teacher)
        least = 2 * forward_stages(stages) - 1
        return Layout(stages, plan_batch(s, True, ranks, micro, least), least)

    is_per_replica = not s.global_batch_size and (s.batch_size or s.gradient_accumulation_count)
    if (s.replica and "replica" in request.asked) or is_per_replica:
        return laid_out(s)
    if not s.replica and ranks == 1 and not s.ipu_model:
        ipus = min(s.pod or USUAL_POD, _MOST_IPUS_OF_A_PROCESS)
        shared = with_default_global_batch(s, images, 1, 1)
        for replicas in (1 << n for n in range(ipus.bit_length() - 1, 0, -1)):
            with contextlib.suppress(UserError):
                stages, batch, least = laid_out(replace(shared, replica=replicas))
                fits = (1 + max(stage.device for stage in stages)) * replicas <= ipus
                if fits and (s.batch_size or batch.micro >= smallest):
                    return Layout(stages, batch, least)
    # The batch grows only if poprun's replicas, or a single pipeline, cannot do with less.
    replicas = s.replica or ranks
    usual = with_default_global_batch(s, images, replicas, 1)
    stages = _stages(usual, spec, (smallest, s.batch_size or micro), ranks, teacher)
    least = 2 * forward_stages(stages) - 1
    if usual is s or (usual.global_batch_size or 0) >= replicas * least * smallest:
        return laid_out(usual)
    grown = with_default_global_batch(s, images, replicas, least)
    return Layout(stages, plan_batch(grown, True, ranks, micro, least), least)


def _stages(
    s: Settings, spec: ModelSpec, micros: tuple[int, int], ranks: int, teacher: ModelSpec | None
) -> tuple[Stage, ...]:
    """`micros` are the least and the most images in a micro-batch."""
    costs, (smallest, micro) = segment_costs(spec), micros
    if s.pipeline:
        spanned = devices_spanned(costs, s.pipeline)
        return stages_of(costs, s.pipeline, s.ipus or spanned)
    declared = s.replica or ranks
    replicas = 1 if s.ipu_model else declared
    total = s.global_batch_size or micro * (s.gradient_accumulation_count or 0) * declared
    most_stages = (total // (micro * replicas) + 1) // 2 if total else sum(depths(costs))

    def overflow(stages: Sequence[Stage], share: float = ipu_memory.PLANNED_SHARE) -> float:
        rows = micro
        if total and not s.batch_size:  # It shrinks until the pipeline has its accumulation.
            rows = max(smallest, min(micro, total // replicas // (2 * forward_stages(stages) - 1)))
        local_replicas = max(1, replicas // ranks)
        return ipu_memory.overflow_mb(
            ipu_memory.estimate(spec, stages, s, rows, local_replicas, teacher), share
        )

    def crowding(stages: Sequence[Stage]) -> float:
        """To overflow an IPU is far worse than to leave it little room."""
        return overflow(stages) + 100 * overflow(stages, 1.0)

    for ipus in [s.ipus] if s.ipus else [n for n in _IPU_COUNTS if n <= depths(costs)[0]]:
        stages = stages_of(costs, balanced(costs, ipus, most_stages, crowding), ipus)
        is_the_whole_pod = 2 * ipus > (s.pod or USUAL_POD)
        if not overflow(stages) or (is_the_whole_pod and ranks == 1 and not overflow(stages, 1.0)):
            break
    return stages


def with_accumulators(request: Request, spec: ModelSpec) -> Request:
    """LayerScale stays in float32, and PopART cannot add its gradient to a half accumulator."""
    s = request.settings
    trains_blocks = not (s.eval or needs_of(s).is_probe) and (not s.lora_rank or s.lora_full_blocks)
    if s.precision != "fp16" or not (spec.vit.layer_scale and trains_blocks):
        return request
    if "float32_accumulators" in request.typed:
        return request.reduced("float32_accumulators", True, "LayerScale trains in float32")
    return request.changed(float32_accumulators=True)
