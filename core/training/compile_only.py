"""`--compile_only`: fill the compiler's cache, and train nothing."""

from __future__ import annotations

import logging
import time

from ...util.config.devices import traits_of
from ...util.config.needs import needs_of
from ...util.config.paths import is_here
from ...util.config.request import Request
from ...util.process.ranks import Ranks
from ...util.tracking.recorder import Recorder
from ..features.frozen_model import FrozenModel
from ..models import build
from ..planning.explain import explain
from ..weights import Weights
from .assembly import assemble, backend_for, planned_from_start

log = logging.getLogger("ipumae")


def compile_only(request: Request, ranks: Ranks) -> int:
    s = request.settings
    if not traits_of(s.device).compiles_programs:
        request = request.changed(compile=True)
    if s.data_path and not is_here(s.data_path):
        log.warning(
            f"{s.data_path} is not on this host, so the shapes come from the settings. The real "
            "run compiles again if its data gives another batch, model or loss."
        )
        request = request.changed(data_path=None)
    plan, splits, _ = planned_from_start(request.changed(max_steps=None), ranks)
    backend = backend_for(plan, ranks)
    explain(backend.plan)
    if splits.facts is None and request.task == "finetune" and not s.nb_classes:
        log.warning(
            f"Compiling for {len(backend.plan.spec.classes)} classes. The real run misses the "
            "cache unless it has as many: pass --nb_classes."
        )
    began = time.monotonic()
    if traits_of(s.device).compiles_programs and plan.settings.solve_head and not s.selection:
        weights = Weights(plan.spec, build(plan.spec).state_dict())
        FrozenModel(plan.request, ranks, weights).compile_features()
    if needs_of(plan.settings).makes_updates:
        with backend.in_use():
            assemble(backend, splits, Recorder(), None)
    where = "The IPU Model keeps no cache." if s.ipu_model else f"Cache: {backend.plan.cache_dir}"
    log.info(f"Compiled in {time.monotonic() - began:.1f} s. {where}")
    return 0
