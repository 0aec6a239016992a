"""What `pretrain` and `finetune` share. All that can be checked without torch comes first."""

from __future__ import annotations

import dataclasses
import logging
import os
from typing import Sequence

from ...util.config import rules
from ...util.config.architecture import SPEC_SETTINGS, named_model
from ...util.config.auto_defaults import FEW_LABELS, following
from ...util.config.fields import fields_of
from ...util.config.recipes import named_recipes
from ...util.config.request import Request, read_request
from ...util.config.settings import ReadingSettings
from ...util.errors import UserError
from ...util.io.files import write_json
from ...util.io.run_folder import checkpoints_in, holds_training
from ...util.process.launch import Launch
from ..backends.choice import asked_device
from ..backends.installed import NO_POPTORCH, has_poptorch
from ..planning.explain import explain, plan_record
from ..planning.plan import Plan, make_plan

# What --eval reads, beside the model's own settings.
_SCORING = (
    *("eval", "resume", "config", "output", "log", "dry_run", "dist_eval", "local_rank"),
    *("model", "cls_token", "nb_classes", "top_k", "class_parents", "ignore_labels"),
    *("data_path", "generated_data", "val_split", "split_seed", "seed"),
    *fields_of(ReadingSettings),
    *("pixel_type", "fast_decode", "max_pixels"),
    *("wandb", "wandb_project_name", "wandb_run_name", "tensorboard", "tags"),
    *("device", "batch_size", "precision", "half", "num_workers", "timeout", "compile_only"),
    *("replica", "pipeline", "ipus", "memory_proportion", "ipu_model", "cache_dir"),
)
log = logging.getLogger("ipumae")


def main(task: str, argv: Sequence[str]) -> int:
    request = rules.consistent(read_request(task, argv))
    s = request.settings
    if s.model:
        named_model(request, s.model)
    if s.eval:
        request = _for_scoring(request)
    if s.dry_run:
        return _dry_run(request)
    _check_early(request)

    from .training_job import run_job

    return run_job(request)


def _for_scoring(request: Request) -> Request:
    """--eval may be added to a training command, so its settings are listed, not refused."""
    idle = request.typed - {*_SCORING, *SPEC_SETTINGS}
    if idle:
        log.info(f"--eval trains nothing, so these are set aside: {', '.join(sorted(idle))}")
    request = dataclasses.replace(request, typed=request.typed - idle)
    folder = request.output
    while holds_training(folder) or (folder / "model.safetensors").exists():
        folder = folder / "eval"
    return request.changed(output=str(folder))


def _check_early(request: Request) -> None:
    s, device, ranks = request.settings, asked_device(request), Launch.detect().size
    if device == "auto" and not has_poptorch():
        device = "cpu or cuda"
    if device != "auto" and not s.eval:
        rules.for_device(request, device)
        shape_is_known = s.model and (not s.finetune or (s.input_size and "vit_" in s.model[:8]))
        is_new = not (s.resume or checkpoints_in(request.output))
        if shape_is_known and is_new and (device != "ipu" or ranks == 1):
            make_plan(request, device, ranks)
    if device == "ipu" and not has_poptorch():
        raise UserError(NO_POPTORCH)
    if s.generated_data or s.compile_only:
        return
    if not s.data_path:
        raise UserError("there is no data: pass --data_path, or --generated_data for a test.")
    _check_exists("data_path", s.data_path)
    _check_exists("unlabelled", s.unlabelled)


def _check_exists(name: str, path: str | None) -> None:
    is_pattern = any(mark in (path or "") for mark in "*?{[")
    if path and not is_pattern and not os.path.exists(os.path.expanduser(path)):
        raise UserError(f"--{name} {path} does not exist.")


def _dry_run(request: Request) -> int:
    s, launch = request.settings, Launch.detect()
    device = asked_device(request)
    if device == "auto":
        device = "ipu" if s.ipus or has_poptorch() else "cpu"
        log.info(f"Planning for --device {device}, since a dry run looks for no device.")
    _check_exists("class_parents", s.class_parents)
    if not s.eval and s.resume != s.output:
        _check_exists("resume", s.resume)
    source = None
    if reference := s.resume if s.eval else s.finetune:
        from ..weights import load_weights

        source = load_weights(reference)
    elif not s.model:
        log.info("A dry run reads no data. The real run sizes the model and the batch to yours.")
    request = following(
        request, source.spec if source else None, bool(source and source.published), 0
    )
    if s.linear_probe and request.settings.solve_head:
        log.info(f"On up to {FEW_LABELS:,} images the probe is solved, and makes no updates.")
    teacher = None
    if s.teacher and not s.eval and device == "ipu":
        from ..weights.teachers import planned_teacher

        teacher = planned_teacher(request)
    ranks = max(launch.size, s.pipeline_ranks)
    plan = make_plan(request, device, ranks, source.spec if source else None, None, teacher)
    if source and not s.eval:
        from ..weights import adapt

        adapt(source, plan.spec, s.seed)
    if not s.eval:
        _check_with_torch(plan)
    explain(plan)
    if checkpoints_in(request.output):
        log.info(
            f"{request.output} holds a run, so its plan.json stays. The real command resumes that "
            "run if the settings and the data match."
        )
    elif launch.rank == 0:
        write_json(request.output / "plan.json", plan_record(plan))
        log.info(f"The plan is in {request.output / 'plan.json'}.")
    return 0


def _check_with_torch(plan: Plan) -> None:
    """These cost seconds to import, so a dry run checks them only where they are the user's own."""
    s = plan.settings
    if s.freeze or not plan.spec.is_vit:
        from ..models import outline
        from ..models.freezing import freeze

        freeze(outline(plan.spec), dataclasses.replace(s, lora_rank=None))
    if s.aa not in ("none", *(recipe.get("aa") for recipe in named_recipes().values())):
        from ...util.data.images import Augmenter, Reader

        Augmenter(Reader(plan.spec.preprocessing, s.pixel_type or "uint8"), s)
