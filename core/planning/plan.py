"""From a request to a plan: every derived value, worked out once. Imports no torch."""

from __future__ import annotations

import dataclasses
import getpass
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...util.config import rules
from ...util.config.architecture import SPEC_SETTINGS, DataFacts, choose_spec
from ...util.config.batch import (
    BatchPlan,
    default_micro_batch,
    plan_batch,
    plan_loader,
    with_default_global_batch,
)
from ...util.config.devices import traits_of
from ...util.config.needs import needs_of
from ...util.config.request import Request
from ...util.config.schedule import Schedule, default_epochs, updates_per_epoch
from ...util.config.settings import Settings, tagged
from ...util.config.spec import DecoderSpec, ModelSpec
from ...util.errors import UserError
from ...util.io.files import cache_folder
from . import pod
from .costs import segment_costs
from .stages import Costs, Stage, balanced, devices_spanned, stages_of

GENERATED_BATCHES = 10


@dataclass(frozen=True)
class Plan:
    #: With every setting resolved.
    request: Request
    spec: ModelSpec
    batch: BatchPlan
    stages: tuple[Stage, ...]
    least_accumulation: int
    schedule: Schedule
    #: As it is fed.
    teacher: ModelSpec | None = None
    #: For `Weights.trained_on`.
    trained_on: Any = dataclasses.field(default=None, compare=False)

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def devices(self) -> int:
        """Devices in one replica."""
        return 1 + max(stage.device for stage in self.stages)

    @property
    def reserved_ipus(self) -> int:
        """What PopTorch takes for one process: the next power of two."""
        return 1 << (self.devices * self.batch.local_replicas - 1).bit_length()

    @property
    def cache_dir(self) -> Path:
        s = self.settings
        is_poplar = traits_of(s.device).compiles_programs
        variable = "POPTORCH_CACHE_DIR" if is_poplar else "TORCHINDUCTOR_CACHE_DIR"
        if asked := s.cache_dir or os.environ.get(variable):
            return Path(asked).expanduser().resolve()
        if is_poplar:
            return (cache_folder() / "ipu").resolve()
        return Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")  # torch's own.


def make_plan(
    request: Request,
    device: str,
    ranks: int,
    source: ModelSpec | None = None,
    data: DataFacts | None = None,
    teacher: ModelSpec | None = None,
) -> Plan:
    """`source` describes the starting weights. With no `data`, ordinary photos are assumed."""
    spec = choose_spec(request, source, data)
    request = rules.for_device(rules.for_backbone(request, spec, device), device)
    request = _with_model(request, spec, data).changed(device=device)
    s = request.settings
    if s.lora_rank and not source and not s.finetune:
        raise UserError("--lora_rank would freeze a random backbone. Add --finetune WEIGHTS.")
    if spec.is_vit:
        check_block_counts(s, spec.vit.depth)

    if teacher and traits_of(device).needs_vit and not teacher.is_vit:
        raise UserError(
            f"--teacher is refused on the IPU: it is {teacher.backbone}, and only our own ViT can "
            "be cut into stages. Use a ViT, such as facebook/dinov2-small, or --device cuda or cpu."
        )

    images = data.images if data else None
    sized_for = (data and data.selected_from) or images
    if device == "ipu":
        request = pod.with_accumulators(request, spec)
        stages, batch, least = pod.plan(request, spec, sized_for, ranks, teacher)
    else:
        stages = _native_stages(s, segment_costs(spec))
        least = len(stages) if s.pipeline_ranks > 1 else 1
        if not s.replica:
            s = with_default_global_batch(s, sized_for, max(1, ranks // s.pipeline_ranks), least)
        batch = plan_batch(s, False, ranks, default_micro_batch(sized_for), least)
    request = plan_loader(request, batch, device)

    steps_per_epoch = updates_per_epoch(s, images or GENERATED_BATCHES * batch.total, batch.total)
    request = request.changed(
        batch_size=batch.micro,
        gradient_accumulation_count=batch.accumulation,
        replica=batch.replicas,
        global_batch_size=batch.total,
        lr=s.blr * batch.total / 256 if s.lr is None else s.lr,
        epochs=s.epochs or s.start_epoch + default_epochs(request.task, steps_per_epoch),
    )
    if needs_of(s).contrasts_rows:
        request = request.changed(contrast_pool=batch.micro * batch.replicas)
    schedule = Schedule.of(request.settings, steps_per_epoch)
    plan = Plan(request, spec, batch, stages, least, schedule, teacher)
    if device == "ipu":
        _check_ipu_counts(plan)
        placed = request.changed(ipus=plan.devices, pipeline=tuple(x.blocks for x in stages))
        return dataclasses.replace(plan, request=placed)
    return plan


def check_block_counts(s: Settings, depth: int) -> None:
    for name in ("freeze_blocks", "lora_full_blocks"):
        if getattr(s, name) > depth:
            raise UserError(f"--{name} {getattr(s, name)} exceeds the {depth} blocks.")


def _with_model(request: Request, spec: ModelSpec, data: DataFacts | None) -> Request:
    s = request.settings
    values: dict[str, Any] = {name: getattr(spec.flat, name) for name in SPEC_SETTINGS}
    values["pixel_type"] = s.pixel_type or ("float32" if data and data.deep else "uint8")
    adapting = spec.classes and s.finetune and not (needs_of(s).is_probe or s.reinitialise)
    values["layer_decay"] = s.layer_decay or (0.75 if adapting else 1.0)
    if not (spec.has_decoder or spec.classes):
        values.update({field.name: None for field in dataclasses.fields(DecoderSpec)})
    if spec.classes:
        values["cls_token"] = not spec.classifier.global_pool
        values["nb_classes"] = len(spec.classes)
        loss, metric = ("bce", "map") if spec.multi_label else ("ce", "acc1")
        loss, metric = ("mse", "rmse") if spec.regression else (loss, metric)
        values.update(loss=s.loss or loss, best_metric=s.best_metric or metric)
    if not spec.is_vit:
        values.update(dict.fromkeys(tagged("vit")))
    return request.changed(**values)


def _native_stages(s: Settings, costs: Costs) -> tuple[Stage, ...]:
    devices = s.pipeline_ranks
    if not s.pipeline:
        if devices == 1:
            return (Stage(0, tuple(cost.name for cost in costs)),)
        return stages_of(costs, balanced(costs, devices, most_stages=devices), devices)
    devices_spanned(costs, s.pipeline)
    if len(s.pipeline) % devices:
        raise UserError(
            f"the {len(s.pipeline)} stages of --pipeline do not divide evenly over "
            f"--pipeline_ranks {devices}. Change one, or pass --pipeline none to have it planned."
        )
    return stages_of(costs, s.pipeline, devices)


def _check_ipu_counts(plan: Plan) -> None:
    s = plan.settings
    if len(s.memory_proportion) not in (1, plan.devices):
        raise UserError(
            f"--memory_proportion has {len(s.memory_proportion)} values for {plan.devices} IPUs. "
            "Give one value, or one for each IPU."
        )
    count = plan.devices * plan.batch.local_replicas
    if count > 64:
        raise UserError(
            f"one process can drive 64 IPUs, and this one would need {count}. Start more "
            "instances with poprun."
        )
    if s.compile_only and not s.ipu_model and count != plan.reserved_ipus:
        raise UserError(
            f"--compile_only needs a power of two of IPUs in each process, not {count}: a real "
            "run rounds the count up, and would miss the cache. Change --ipus or --replica."
        )
