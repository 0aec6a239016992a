"""Images a second for the training step alone, and for the loader alone."""

from __future__ import annotations

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Callable

import numpy as np
from PIL import Image

from ...util.config.request import Request
from ...util.process.ranks import Ranks
from ...util.tracking.recorder import Recorder
from ..backends.choice import choose_device
from ..training.assembly import assemble, backend_for, planned_from_start

SECONDS = 3.0
_PHOTO_SIZE, _PHOTOS = (500, 375), 32  # ImageNet's usual size.
_ENOUGH_STEPS = range(1, 1_000_000)


@dataclasses.dataclass(frozen=True)
class Speed:
    """The whole job's throughput, in images a second."""

    step: float
    loader: float
    #: What was measured, for people.
    setting: str

    def __str__(self) -> str:
        limit = "The step is the limit."
        if self.loader < self.step:
            limit = "The loader is the limit: give it more cores and workers, or use `ipumae pack`."
        return f"step {self.step:,.1f} images/s, loader {self.loader:,.1f} images/s. {limit}"


def write_photos(folder: Path) -> None:
    """JPEG files that cost about as much to decode as photographs, in two classes."""
    rng = np.random.default_rng(0)
    for index in range(_PHOTOS):
        coarse = Image.fromarray(rng.integers(32, 224, (24, 32, 3), np.uint8)).resize(_PHOTO_SIZE)
        grainy = np.asarray(coarse) + rng.normal(0, 8, (*_PHOTO_SIZE[::-1], 3))
        path = folder / "ab"[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def measure_speed(request: Request, ranks: Ranks) -> Speed:
    """The run is built as `pretrain` or `finetune` builds it. Nothing is scored or saved."""
    request, _ = choose_device(request)
    plan, splits, _ = planned_from_start(request, ranks)
    backend = backend_for(plan, ranks)
    plan = backend.plan
    with backend.in_use():
        run = assemble(backend, splits, Recorder(), None)
        steps = itertools.count(1, plan.batch.iterations)
        with backend.loader(
            run.collater, dataclasses.replace(run.sampler, steps=_ENOUGH_STEPS)
        ) as batches:
            loads = _per_second(lambda: next(batches), lambda: None, ranks)
            batch = next(batches)  # The workers fill their queue, and then leave the cores free.
            calls = _per_second(
                lambda: run.trainer.step(batch, 1e-6, next(steps)), run.trainer.drain, ranks
            )
    s, images = plan.settings, plan.batch.total * plan.batch.iterations
    height, width = plan.spec.preprocessing.input_size
    setting = (
        f"{s.model or s.finetune} at {height} x {width}, {backend.precision}, micro-batch "
        f"{plan.batch.micro}, global batch {plan.batch.total}, --num_workers {s.num_workers}"
    )
    return Speed(calls * images, loads * images, setting)


def _per_second(call: Callable[[], object], finish: Callable[[], object], ranks: Ranks) -> float:
    """Every rank makes the same number of calls, and the slowest sets the time."""

    def timed(seconds: float) -> float:
        began, count = time.perf_counter(), 0
        while not count or ranks.largest([time.perf_counter() - began])[0] < seconds:
            call()
            count += 1
        finish()
        return count / ranks.largest([time.perf_counter() - began])[0]

    timed(0)  # The first call compiles, or starts the workers.
    timed(SECONDS / 3)  # This uses up the batches that were loaded meanwhile.
    return timed(SECONDS)
