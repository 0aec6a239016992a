"""`--compile_only`: fill the compiler's cache, and train nothing."""

from __future__ import annotations

import logging
import time

from ...util.config.paths import is_here
from ...util.config.request import Request
from ...util.data.images import Reader
from ...util.process.ranks import Ranks
from ...util.tracking.recorder import Recorder
from ..evaluation.runner import Runner
from ..inference.placement import inference_backend
from ..models import build
from ..planning.explain import explain
from ..planning.plan import Plan
from ..training.assembly import assemble, backend_for, planned, starting_weights

log = logging.getLogger("ipumae")


def compile_only(request: Request, ranks: Ranks) -> int:
    s = request.settings
    if s.device != "ipu":
        request = request.changed(compile=True)
    if s.data_path and not is_here(s.data_path):
        log.warning(
            f"{s.data_path} is not on this host, so the shapes come from the settings. The real "
            "run compiles again if its data gives another batch, model or loss."
        )
        request = request.changed(data_path=None)
    source = starting_weights(request, ranks)
    request, published = request.changed(max_steps=None), bool(source and source.published)
    plan, splits = planned(request, ranks, source.spec if source else None, published)
    backend = backend_for(plan, ranks)
    explain(backend.plan)
    if splits.facts is None and request.task == "finetune" and not s.nb_classes:
        log.warning(
            f"Compiling for {len(backend.plan.spec.classes)} classes. The real run misses the "
            "cache unless it has as many: pass --nb_classes."
        )
    began = time.monotonic()
    if s.device == "ipu" and plan.settings.solve_head and not s.selection:
        _compile_features(plan, ranks)
    if not (plan.settings.linear_probe and plan.settings.solve_head):
        with backend.in_use():
            assemble(backend, splits, Recorder(), None)
    where = "The IPU Model keeps no cache." if s.ipu_model else f"Cache: {backend.plan.cache_dir}"
    log.info(f"Compiled in {time.monotonic() - began:.1f} s. {where}")
    return 0


def _compile_features(plan: Plan, ranks: Ranks) -> None:
    """The program whose features a solved head is fitted to."""
    backend = inference_backend(plan.request, plan.spec, ranks)
    reader = Reader(plan.spec.preprocessing, plan.settings.pixel_type or "uint8")
    with backend.in_use():
        Runner(backend, build(plan.spec).features(), reader).compile()
