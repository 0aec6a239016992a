"""The parts of one training run, and what its ranks must agree on."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass
from typing import Any, Iterator

from ...util.data.batches.collate import TrainingCollater
from ...util.data.batches.sampler import Sampler
from ...util.process.ranks import Ranks
from ...util.process.signals import Interrupted, StopRequest
from ...util.tracking.recorder import Recorder
from ..backends.protocol import Backend, Trainer
from ..evaluation.validation import Validation
from ..objectives import Objective
from ..planning.plan import Plan
from .checkpoint import Tally

log = logging.getLogger("ipumae")


class Consensus:
    """Every rank learns of a stop signal at the same point."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.stop, self.exit_code = ranks, StopRequest(), 0

    def agree(self, *flags: bool) -> list[bool]:
        """Whether any rank has raised each flag."""
        code, *agreed = self.ranks.largest([self.stop.exit_code, *flags])
        self.exit_code = int(code)
        return [bool(flag) for flag in agreed]

    def check_in(self, *flags: bool) -> list[bool]:
        """`agree`, but raises on every rank if the run has been told to stop."""
        agreed = self.agree(*flags)
        if self.exit_code:
            raise Interrupted
        return agreed


@dataclass
class Run:
    backend: Backend
    objective: Objective
    validation: Validation
    trainer: Trainer
    collater: TrainingCollater
    sampler: Sampler
    recorder: Recorder
    consensus: Consensus
    tally: Tally
    last_step: int
    #: Of the data's file lists.
    digest: dict[str, Any]
    #: The --resume path that the run branched from, if any.
    origin: str | None
    #: Whether a call to the trainer is under way, or has failed.
    is_in_trainer: bool = False

    @property
    def plan(self) -> Plan:
        return self.backend.plan

    @property
    def ranks(self) -> Ranks:
        return self.backend.ranks

    @contextlib.contextmanager
    def in_trainer(self) -> Iterator[None]:
        self.is_in_trainer = True
        yield
        self.is_in_trainer = False

    def has_finished(self) -> bool:
        step = self.tally.step
        return step >= self.plan.schedule.total_steps or self.validation.has_converged(step)

    def count_retracted(self) -> None:
        for step in self.trainer.retracted():
            self.tally.skipped += 1
            log.warning(f"Step {step} left weights that were not finite, and was undone.")
