"""`fit --compile_only`: the programs that the policy may ask an IPU for."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Sequence

import numpy as np

from ...util.config.architecture import DataFacts
from ...util.config.request import Request, request_from
from ...util.data.selection import Selection
from ...util.process.ranks import Ranks
from ...util.tracking.log import quietly
from ..features.banks import with_settled_bank
from ..features.evidence import Images
from ..features.sources import as_source
from ..models import build
from ..training.assembly import planned
from ..weights import Weights, save_weights
from . import recipes
from .devices import Devices, Flags
from .routes import pretraining_flags
from .starts import Start
from .student import QuickStudent, Student

log = logging.getLogger("ipumae")


def warm_up(
    devices: Devices,
    request: Request,
    flags: Flags,
    facts: DataFacts,
    starts: Sequence[Start],
    student: Student | None,
    images: tuple[Images, Images],
    scratch: Path,
) -> None:
    """Which start wins is not yet known, so each one's training is compiled.

    `images` are the labelled ones and the pool.
    """
    s, (train, pool), path = request.settings, images, scratch / "selection.npz"
    taught = bool(len(pool)) and not s.regression
    names = list(pool.samples.names) if taught else []
    Selection(list(train.samples.names), names, np.zeros((len(names), len(facts.classes)))).save(
        path
    )
    shared = {**flags, "selection": str(path), "output": str(scratch / "run")}
    shared.update({"unlabelled": s.unlabelled} if taught else {})

    def features_of(weights: Weights | None) -> Weights:
        with quietly():
            source = as_source(weights, request, facts)
        source = with_settled_bank(source, [train.samples, pool.samples], devices.bank_tokens)
        devices.compile_features(source)
        return source

    if not starts:
        features_of(None)
    if not starts and len(pool) >= recipes.LEAST_MAE_IMAGES:
        mae = pretraining_flags(flags, s.unlabelled or "", pool, scratch / "mae.npz")
        devices.compile_run("pretrain", {**mae, "output": shared["output"]})
        pretraining = request_from("pretrain", mae).changed(device=s.device)
        with quietly():
            spec = planned(pretraining, Ranks(), None)[0].spec
        save_weights(path := scratch / "mae.safetensors", Weights(spec, build(spec).state_dict()))
        starts = [Start("mae", str(path))]
    elif not starts:
        devices.compile_run("finetune", {**shared, **recipes.from_nothing(s, facts, taught)})
    for start in starts:
        source = features_of(start.weights)
        own = recipes.adapting(start.reference, source, s, facts, taught)
        devices.compile_run("finetune", {**shared, **own})
    if isinstance(student, QuickStudent):
        sets = [train.samples, pool.samples]
        devices.compile_features(with_settled_bank(student.source, sets, devices.bank_tokens))
    elif student:
        devices.compile_features(student.source)
        counts = len(train), len(names)
        own = recipes.student(student.start.reference, student.source, s, facts, *counts)
        devices.compile_run("finetune", {**shared, **own})
    log.info("Compiled. The same command without --compile_only finds its programs in the cache.")
