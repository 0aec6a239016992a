"""A backend for weights that are only run, not trained."""

from __future__ import annotations

import dataclasses
import logging

from ...util.config.request import Request
from ...util.config.settings import Settings, tagged
from ...util.config.spec import ModelSpec
from ...util.process.ranks import Ranks
from ..planning.plan import make_plan
from .choice import make_backend
from .protocol import Backend

log = logging.getLogger("ipumae")


def inference_backend(
    request: Request, spec: ModelSpec, ranks: Ranks, whole_pod: bool = False
) -> Backend:
    """A backend for these weights. Only the request's placement settings are read."""
    values = {name: getattr(request.settings, name) for name in tagged("placement")}
    if request.settings.device == "ipu" and not request.settings.ipu_model:
        values["pod"] = request.settings.pod if whole_pod else 1
    if "pipeline" not in request.typed:
        values["pipeline"] = None
    if request.settings.device != "ipu":
        values["replica"] = None
    # In 16 bits an image's result would move with the batch size and the processor.
    values["half"] = bool(values["half"])
    if request.settings.kernels == "torch":
        values["kernels"] = "torch"
    values["multi_label"] = spec.multi_label
    task = "pretrain" if spec.has_decoder else "finetune"
    placed = dataclasses.replace(request, task=task, settings=Settings(eval=True, **values))
    backend = make_backend(make_plan(placed, request.settings.device, ranks.size, spec), ranks)
    log.info(f"Device: {backend.describe()}")
    return backend
