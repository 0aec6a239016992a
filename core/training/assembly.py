"""From a request to a backend with its plan and its data."""

from __future__ import annotations

import dataclasses
import logging

from ...util.config.request import Request
from ...util.config.spec import ModelSpec
from ...util.process.ranks import Ranks
from ..backends import make_backend
from ..backends.protocol import Backend
from ..planning.plan import make_plan
from ..weights import Weights, load_weights
from .splits import Splits, generated_splits, open_splits

log = logging.getLogger("ipumae")


def prepare(request: Request, ranks: Ranks, source: ModelSpec | None) -> tuple[Backend, Splits]:
    """Scan the data once for the whole job, make the plan, and settle the precision."""
    s = request.settings
    real = s.data_path and not s.generated_data
    splits = ranks.by_first(lambda: open_splits(request)) if real else None
    plan = make_plan(request, s.device, ranks.size, source, splits.facts if splits else None)
    backend = make_backend(plan, ranks)
    log.info(f"Device: {backend.describe()}" + (f", {ranks.size} processes" * (ranks.size > 1)))
    settled = plan.request.changed(precision=backend.precision, output=str(request.output))
    backend.plan = dataclasses.replace(plan, request=settled)
    return backend, splits or generated_splits(plan)


def starting_weights(request: Request, ranks: Ranks) -> Weights | None:
    reference = request.settings.finetune
    if not reference:
        return None
    loaded: list[Weights] = []
    ranks.by_first(lambda: loaded.append(load_weights(reference)))  # One download, not many.
    return loaded[0] if loaded else load_weights(reference)
