"""What `pretrain` and `finetune` share. All that can be checked without torch comes first."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import Sequence

from ...util.config import rules
from ...util.config.architecture import SPEC_SETTINGS, named_model
from ...util.config.devices import traits_of
from ...util.config.fields import fields_of
from ...util.config.operating_point import Asked
from ...util.config.paths import check_exists
from ...util.config.request import Request, read_request
from ...util.config.settings import ReadingSettings, tagged
from ...util.errors import UserError
from ...util.io.run_folder import checkpoints_in, holds_training
from ...util.process import clock
from ...util.process.launch import Launch
from ..backends.choice import asked_device
from ..backends.installed import NO_POPTORCH, has_poptorch
from ..planning.plan import make_plan
from .dry_run import dry_run

# What --eval reads, beside the model's own settings.
SCORING = (*tagged("scoring", "placement"), *fields_of(ReadingSettings))
log = logging.getLogger("ipumae")


def main(task: str, argv: Sequence[str]) -> int:
    return run(read_request(task, argv))


def run(request: Request, deadline: float = math.inf, threshold: Asked = None) -> int:
    """Returns the exit code. At `deadline`, by `clock.now`, training saves and stops.

    `threshold` is for weights that are only scored.
    """
    began, request = clock.now(), rules.consistent(request)
    s = request.settings
    if s.model:
        named_model(request, s.model)
    if s.eval:
        request = _for_scoring(request)
    if s.dry_run:
        return dry_run(request, began)
    _check_early(request)

    from .job import run_job

    return run_job(request, began, deadline, threshold)


def _for_scoring(request: Request) -> Request:
    """--eval may be added to a training command, so its settings are listed, not refused."""
    idle = request.typed - {*SCORING, *SPEC_SETTINGS}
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
        has_known_replicas = ranks == 1 or not traits_of(device).drives_replicas
        if shape_is_known and is_new and has_known_replicas:
            make_plan(request, device, ranks)
    if device == "ipu" and not has_poptorch():
        raise UserError(NO_POPTORCH)
    if s.generated_data or s.compile_only:
        return
    if not s.data_path:
        raise UserError("there is no data: pass --data_path, or --generated_data for a test.")
    check_exists("data_path", s.data_path)
    check_exists("unlabelled", s.unlabelled)
