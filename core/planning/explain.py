"""A plan, as lines for people and as plan.json."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from ...util.config.batch import usable_cores
from ...util.config.needs import needs_of
from . import ipu_memory
from .costs import input_bytes, segment_costs
from .plan import Plan
from .stages import feeds, stages_for

PLAN_VERSION = 1
log = logging.getLogger("ipumae")


def plan_record(plan: Plan) -> dict[str, Any]:
    s, batch = plan.settings, plan.batch
    record = {
        "format_version": PLAN_VERSION,
        "device": s.device,
        "global_batch_size": batch.total,
        "batch_size": batch.micro,
        "accumulation": batch.accumulation,
        "least_accumulation": plan.least_accumulation,
        "replicas": batch.replicas,
        "lr": s.lr,
        "bytes_per_image": _bytes_per_image(plan),
        "stages": [{**dataclasses.asdict(x), "blocks": x.blocks} for x in plan.stages],
    }
    if needs_of(s).contrasts_rows:
        record["contrast_pool"] = s.contrast_pool
    if s.device == "ipu":
        rows = [{**dataclasses.asdict(m), "total_mb": m.total_mb} for m in _memories(plan)]
        record["ipus"] = [{key: round(value, 1) for key, value in row.items()} for row in rows]
    return record


def explain(plan: Plan) -> None:
    s, spec, batch = plan.settings, plan.spec, plan.batch
    parameters = sum(cost.parameters for cost in segment_costs(spec))
    size = "x".join(map(str, spec.preprocessing.image_shape))
    what = "MAE" if spec.has_decoder else "ViT" if spec.is_vit else str(spec.backbone)
    if spec.classes:
        what += " for regression" if spec.regression else f" for {len(spec.classes):,} classes"
    if spec.is_vit:
        what += f", {parameters / 1e6:.2f}M parameters, {spec.backbone}"
    log.info(f"Model: {what}, input {size}")
    log.info(
        f"Global batch: {batch.total} = micro-batch {batch.micro} x accumulation "
        f"{batch.accumulation} x replicas {batch.replicas}. Peak learning rate {s.lr:.3g}, "
        f"{s.opt}, {s.sched}"
    )
    if plan.schedule.warmup_steps >= plan.schedule.total_steps:
        log.warning(
            "The warm-up is as long as the run, so the learning rate never reaches its peak."
        )
    if plan.request.set_aside:
        log.info(f"Set aside or reduced, as not applying here: {'; '.join(plan.request.set_aside)}")
    if plan.devices > 1 or s.device == "ipu":
        unit = "IPU" if s.device == "ipu" else "rank"
        for index, stage in enumerate(plan.stages):
            span = f"{stage.segments[0]} to {stage.segments[-1]}"
            log.info(f"Stage {index} on {unit} {stage.device}: {stage.blocks} blocks, {span}")
        log.info(f"Least accumulation: {plan.least_accumulation}")
    elif len(plan.stages) > 1:
        log.info(
            f"The {len(plan.stages)} stages run in order on one device; --pipeline_ranks runs "
            "them as a pipeline."
        )
    if s.device == "ipu":
        _explain_memory(plan)
        _explain_ipu_use(plan)
    if needs_of(s).contrasts_rows:
        log.info(
            f"Contrastive pool: {s.contrast_pool} images in two views each, from a micro-batch of "
            "every replica. Accumulation does not enlarge it."
        )
    if s.fsdp and batch.replicas == 1:
        log.info("--fsdp shards over the ranks. There is one, so nothing is sharded.")
    if batch.share % 2 and (s.mixup or s.cutmix or s.cutmix_minmax):
        log.info(
            f"Each process loads an odd {batch.share} images an update, so the last goes unmixed, "
            "and the result depends on the number of processes."
        )
    if (s.num_workers or 0) > usable_cores():
        log.warning(
            f"--num_workers {s.num_workers} is more workers than the {usable_cores()} cores here, "
            "which helps only if reading is slow."
        )


def layout(plan: Plan) -> str:
    """An IPU plan in one line."""
    s, batch = plan.settings, plan.batch
    text = (
        f"{plan.devices * batch.replicas} IPUs, {plan.devices} in each replica, in {s.precision}."
    )
    if s.eval:
        return text
    return (
        f"{text} Global batch {batch.total} = micro-batch {batch.micro} x accumulation "
        f"{batch.accumulation} x replicas {batch.replicas}, at a learning rate of {s.lr:.3g}."
    )


def _bytes_per_image(plan: Plan) -> int:
    sizes = input_bytes(plan.spec, plan.settings)
    if not plan.spec.is_vit:
        return sum(sizes.values())
    reads = {cost.name: cost.reads for cost in segment_costs(plan.spec)}
    stages = stages_for(plan.stages, list(reads))
    sent = [name for name, _ in feeds(stages, sizes, reads)]
    return sum(sizes[name] for name in (sent if plan.settings.device == "ipu" else set(sent)))


def _memories(plan: Plan) -> list[ipu_memory.IpuMemory]:
    batch = plan.batch
    return ipu_memory.estimate(
        plan.spec, plan.stages, plan.settings, batch.micro, batch.local_replicas, plan.teacher
    )


def _explain_memory(plan: Plan) -> None:
    memories = _memories(plan)
    log.info(
        f"IPUs: {plan.devices * plan.batch.replicas}, {plan.devices} in each replica. Memory in "
        "MB, as an estimate from shapes and not from the compiler:"
    )
    for m in memories:
        log.info(
            f"  IPU {m.ipu}: weights and gradients {m.weights_mb:.0f}, optimizer state "
            f"{m.optimizer_mb:.0f}, activations {m.activations_mb:.0f}, code and scratch "
            f"{m.other_mb:.0f}: {m.total_mb:.0f} of {ipu_memory.IPU_MB}"
        )
    log.info(f"Host to device: {_bytes_per_image(plan):,} bytes per image")
    if ipu_memory.overflow_mb(memories):
        log.warning(
            "By this estimate the model does not fit. Try --half, more --ipus, a smaller "
            "--batch_size, --rts or --offload_optimizer."
        )


def _explain_ipu_use(plan: Plan) -> None:
    s, batch = plan.settings, plan.batch
    if s.rts and batch.local_replicas == 1:
        log.info("--rts shards over one process's replicas. Each has one, so nothing is sharded.")
    used = plan.devices * batch.local_replicas
    if s.ipu_model:
        log.info("The IPU Model has one replica, so any others are folded into the accumulation.")
    elif plan.reserved_ipus > used:
        log.warning(
            f"PopTorch reserves IPUs in powers of two, so it takes {plan.reserved_ipus} and uses "
            f"{used}. Choose powers of two for --ipus and --replica."
        )
    if s.pod and plan.reserved_ipus < s.pod and "replica" not in plan.request.asked:
        log.info(
            f"This uses {used} of {s.pod} IPUs. More replicas need a larger --global_batch_size."
        )
    if s.compile_only and not s.ipu_model:
        log.info(
            f"The cache will serve a job of {batch.loaders} x {batch.local_replicas} replicas "
            "(processes x replicas in each). For another count, give the real run's --pod, or "
            "compile under its poprun flags with --offline-mode=yes."
        )
