"""What `pretrain` and `finetune` share. All that can be checked without torch comes first."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Sequence

from ...util.config import rules
from ...util.config.architecture import named_sizes
from ...util.config.request import Request, read_request
from ...util.errors import UserError
from ...util.files import write_json
from ...util.launch import Launch
from ...util.run_folder import checkpoints_in
from ..backends import NO_POPTORCH, asked_device, has_poptorch
from ..explain import explain, plan_record
from ..plan import make_plan

log = logging.getLogger("ipumae")


def main(task: str, argv: Sequence[str]) -> int:
    request = rules.consistent(read_request(task, argv))
    s = request.settings
    if s.model:
        named_sizes(task, s.model)
    if s.eval:
        request = rules.for_scoring(request)
    if s.dry_run:
        return _dry_run(request)
    _check_early(request)

    from ..job import run_job

    return run_job(request)


def _check_early(request: Request) -> None:
    s, device, ranks = request.settings, asked_device(request), Launch.detect().size
    if device == "auto" and not has_poptorch():
        device = "cpu or cuda"
    if device != "auto" and not s.eval:
        rules.for_device(request, device)
        shape_is_known = s.model and (s.input_size or not s.finetune)
        is_new = not (s.resume or checkpoints_in(request.output))
        if shape_is_known and is_new and (device != "ipu" or ranks == 1):
            make_plan(request, device, ranks)
    if device == "ipu" and not has_poptorch():
        raise UserError(NO_POPTORCH)
    if s.generated_data or s.compile_only:
        return
    if not s.data_path:
        raise UserError("there is no data: pass --data_path, or --generated_data for a test.")
    if (
        not any(mark in s.data_path for mark in "*?{[")
        and not Path(s.data_path).expanduser().exists()
    ):
        raise UserError(f"--data_path {s.data_path} does not exist.")


def _dry_run(request: Request) -> int:
    s, launch = request.settings, Launch.detect()
    device = asked_device(request)
    if device == "auto":
        device = "ipu" if s.ipus or has_poptorch() else "cpu"
        log.info(f"Planning for --device {device}, since a dry run looks for no device.")
    source = None
    if reference := s.resume if s.eval else s.finetune:
        from ..weights import load_weights

        source = load_weights(reference)
    elif not s.model:
        log.info("A dry run reads no data. The real run sizes the model and the batch to yours.")
    plan = make_plan(
        request, device, max(launch.size, s.pipeline_ranks), source.spec if source else None
    )
    if source and not s.eval:
        from ..weights import adapt

        adapt(source, plan.spec, s.seed)
    explain(plan)
    if launch.rank == 0:
        write_json(request.output / "plan.json", plan_record(plan))
        log.info(f"The plan is in {request.output / 'plan.json'}.")
    return 0
