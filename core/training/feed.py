"""The training batches, from the run's step on."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from typing import Iterator

from ...util.data.batches.loader import LostWorker
from ...util.process.signals import waiting
from ..models.program import Batch
from .state import Run

_REOPENINGS = 3
log = logging.getLogger("ipumae")


class Feed(contextlib.ExitStack):
    """A batch depends only on its step, so a loader that breaks is simply opened again."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.batches: Iterator[Batch] | None = None

    def next(self) -> Batch:
        for _ in range(_REOPENINGS):
            try:
                return self._next()
            except LostWorker as loss:
                log.warning(f"The loader starts again: {loss}")
                self.close()
                self.batches = None
        return self._next()

    def _next(self) -> Batch:
        run = self.run
        if self.batches is None:
            steps = range(run.tally.step + 1, run.last_step + 1)
            sampler = dataclasses.replace(run.sampler, steps=steps)
            self.batches = self.enter_context(run.backend.loader(run.collater, sampler))
        with run.tally.timing("data_wait"), waiting():
            return next(self.batches)
