"""`--dry_run`: the plan, and with data its measured duration. Without data it needs no torch."""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING

from ...util.config.auto_defaults import FEW_LABELS, with_auto_defaults
from ...util.config.devices import traits_of
from ...util.config.durations import in_words, seconds_in
from ...util.config.needs import needs_of
from ...util.config.paths import check_exists, is_here
from ...util.config.recipes import named_recipes
from ...util.config.request import Request
from ...util.io.files import write_json
from ...util.io.run_folder import checkpoints_in
from ...util.process import clock
from ...util.process.launch import Launch
from ..backends.choice import asked_device, choose_device
from ..backends.installed import has_poptorch
from ..planning.explain import explain, plan_record
from ..planning.plan import Plan, make_plan
from ..planning.pod import USUAL_POD

if TYPE_CHECKING:
    from ..weights import Weights
    from .splits import Splits

log = logging.getLogger("ipumae")


def dry_run(request: Request, began: float) -> int:
    s, launch = request.settings, Launch.detect()
    has_data = bool(s.data_path and is_here(s.data_path) and not (s.eval or s.generated_data))
    device = asked_device(request)
    if device == "auto" and has_data and not (s.ipus or has_poptorch()):
        device = choose_device(request)[0].settings.device
    elif device == "auto":
        device = "ipu" if s.ipus or has_poptorch() else "cpu"
        log.info(f"Planning for --device {device}, since a dry run looks for no device.")
    if device == "ipu" and has_poptorch():  # It knows the size of the Pod.
        request, launch = choose_device(request.changed(device=device))
    elif device == "ipu":
        request = request.changed(pod=s.pod or USUAL_POD)

    check_exists("class_parents", s.class_parents)
    if not s.eval and s.resume != s.output:
        check_exists("resume", s.resume)
    source = None
    if reference := s.resume if s.eval else s.finetune:
        from ..weights import load_weights

        source = load_weights(reference)
    start, published = (source.spec, source.published) if source else (None, False)
    if has_data:
        from .assembly import scanned

        request, splits = scanned(request, start, published)
    else:
        request, splits = with_auto_defaults(request, start, published, 0), None
        if s.data_path and not (s.eval or s.generated_data):
            log.warning(f"{s.data_path} is not on this host, so the plan does not follow it.")
        elif not (s.model or source):
            log.info("With --data_path, a dry run sizes the model and the batch to your data.")
    is_solved = not needs_of(request.settings).makes_updates
    if is_solved:
        log.info(f"On up to {FEW_LABELS:,} images the probe is solved, and makes no updates.")
    teacher = None
    if s.teacher and not s.eval and traits_of(device).needs_vit:
        from ..weights.teachers import planned_teacher

        teacher = planned_teacher(request)
    ranks = max(launch.size, s.pipeline_ranks)
    plan = make_plan(request, device, ranks, start, splits.facts if splits else None, teacher)
    if not s.eval:
        _check_with_torch(plan, source)
    if splits and not checkpoints_in(request.output):
        plan = _timed(plan, splits, source, began)
    elif s.time_limit and not s.eval:
        log.info("--time_limit chooses the length once the speed is measured on the data.")
    explain(plan)
    if splits and not is_solved:
        schedule = plan.schedule
        log.info(
            f"{len(splits.data.train):,} training images: {plan.settings.epochs} epochs of "
            f"{schedule.steps_per_epoch} updates."
        )
    if checkpoints_in(request.output):
        log.info(
            f"{request.output} holds a run, so its plan.json stays. The real command resumes that "
            "run if the settings and the data match."
        )
    elif launch.rank == 0:
        write_json(request.output / "plan.json", plan_record(plan))
        log.info(f"The plan is in {request.output / 'plan.json'}.")
    return 0


def _timed(plan: Plan, splits: Splits, source: Weights | None, began: float) -> Plan:
    import torch

    from ...util.process.ranks import Ranks
    from .assembly import starting_tensors
    from .timing import forecast, measure, trial_seconds

    s, data = plan.settings, splits.data
    obstacles = {
        "the IPU would first have to compile": traits_of(s.device).compiles_programs,
        "this host has no GPU": s.device == "cuda" and not torch.cuda.is_available(),
        "a dry run joins no other ranks": plan.batch.loaders * s.pipeline_ranks > 1,
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        log.info(f"The speed is not measured: {reason}. The real run states its expected duration.")
        return plan
    tensors = starting_tensors(plan, source)
    limit = seconds_in(s.time_limit) if s.time_limit else 0
    pace = measure(plan, splits, tensors, Ranks(), trial_seconds(limit))
    if not needs_of(s).makes_updates:
        seconds = pace.image * sum(map(len, data.splits.values())) + pace.setup
        log.info(f"Expected duration: about {in_words(seconds)}, or less if features are cached.")
        return plan
    return forecast(plan, data, pace, clock.now() - began)


def _check_with_torch(plan: Plan, source: Weights | None) -> None:
    """These cost seconds to import, so a dry run checks them only where they are the user's own."""
    s = plan.settings
    if source:
        from ..weights import adapt

        adapt(source, plan.spec, s.seed)
    if s.freeze or not plan.spec.is_vit:
        from ..models import outline
        from ..models.freezing import freeze

        freeze(outline(plan.spec), dataclasses.replace(s, lora_rank=None))
    if s.aa not in ("none", *(recipe.get("aa") for recipe in named_recipes().values())):
        from ...util.data.augment.augmenter import Augmenter
        from ...util.data.images.reader import Reader

        Augmenter(Reader.of(plan.spec.preprocessing, s), s)
