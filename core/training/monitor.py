"""Watching the updates: records, timing, unreadable files and non-finite numbers."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from typing import Any, NamedTuple, Sequence

import numpy as np

from ...util.errors import Diverged, Failure, UserError
from ...util.tracking.progress import Progress
from ..backends.protocol import Outcome
from ..models.program import Batch
from .divergence import explain_divergence
from .state import Run

log = logging.getLogger("ipumae")


class _Launched(NamedTuple):
    step: int
    rate: float


class Monitor:
    def __init__(self, run: Run) -> None:
        self.run, self.tally, epochs = run, run.tally, run.plan.settings.epochs or 0
        self.progress = Progress(run.tally.step, run.last_step, epochs, run.ranks.is_first)
        self.unreported: deque[tuple[str, int, dict[str, Any]]] = deque()
        self.under_way: deque[_Launched] = deque()
        self.last_applied: deque[tuple[int, Outcome]] = deque(maxlen=10)
        self.unreadable = set(self.tally.unreadable)
        self.newly_unreadable: set[int] = set()
        self.window = self._clock()
        self.speed = (0.0, 0.0)

    def inspect(self, batch: Batch) -> bool:
        """Whether it has files that were not known to be unreadable."""
        unread = batch["unread"]
        self.newly_unreadable |= set(unread[unread >= 0].tolist()) - self.unreadable
        if bool((batch["sample"] < 0).any()):  # No stand-in was readable either.
            self.newly_unreadable |= {-1, *unread[batch["sample"] < 0].tolist()}
        return bool(self.newly_unreadable)

    def launched(self, rate: float) -> int:
        """Count a call's updates, whose outcomes may come later. Returns the last one's step."""
        for _ in range(self.run.plan.batch.iterations):
            self.tally.step += 1
            self.tally.timed_updates += 1
            self.under_way.append(_Launched(self.tally.step, rate))
        return self.tally.step

    def drain(self) -> None:
        with self.run.in_trainer():
            self.ended(self.run.trainer.drain())

    def report(self) -> None:
        """Apart from the counting, so that a failure to write leaves the tally whole."""
        self.progress.reach(self.tally.step, self.run.plan.schedule.epoch_of(self.tally.step))
        while self.unreported:
            event, step, record = self.unreported.popleft()
            try:
                self.run.recorder.record(event, step, record)
            except Failure:  # The recorder keeps what it cannot write, so it gets the rest too.
                self.report()
                raise
            if event == "train":
                self.progress.show({"step": step, **record}, self.speed[0])

    def close(self) -> None:
        with contextlib.suppress(Exception):  # The run is ending for a reason of its own.
            self.report()
        self.progress.close()

    def ended(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            step, rate = self.under_way.popleft()
            if outcome.applied:
                self.last_applied.append((step, outcome))
                self._applied(outcome)
            else:
                self._skipped(step, outcome)
            if step % self.run.plan.settings.print_freq == 0:
                self._record_update(step, rate, outcome)
            if step % self.run.plan.schedule.steps_per_epoch == 0:
                self._record_epoch(step)
        self.run.count_retracted()

    def _applied(self, outcome: Outcome) -> None:
        tally, objective = self.tally, self.run.objective
        tally.loss, tally.skipped_in_a_row = outcome.outputs[0], 0
        tally.epoch_losses.append(outcome.outputs[0])
        if outcome.grad_norm is not None:
            tally.epoch_norms.append(outcome.grad_norm)
        objective.observe(outcome.outputs[len(objective.terms) :])

    def _skipped(self, step: int, outcome: Outcome) -> None:
        tally = self.tally
        tally.skipped += 1
        if outcome.rescaled:
            log.info(f"Step {step} overflowed fp16 and was skipped; the loss scale is halved.")
            return
        tally.skipped_in_a_row += 1
        log.warning(f"Step {step} was not finite and was skipped ({tally.skipped} so far).")
        plan = self.run.plan  # A call of several updates is undone whole, and is one skip.
        if tally.skipped_in_a_row >= plan.settings.max_skips * plan.batch.iterations:
            raise Diverged(explain_divergence(self.run, step, outcome, self.last_applied)).shared()

    def _clock(self) -> tuple[int, float, float]:
        seconds = self.tally.seconds
        return self.tally.step, seconds["train"] + seconds["data_wait"], seconds["data_wait"]

    def _record_update(self, step: int, rate: float, outcome: Outcome) -> None:
        now = self._clock()
        steps, seconds, waited = (a - b for a, b in zip(now, self.window))
        if steps and seconds:
            self.window, self.speed = now, (seconds / steps, waited / seconds)
        plan = self.run.plan
        record = {
            "epoch": plan.schedule.epoch_of(step),
            **dict(zip(self.run.objective.terms, outcome.outputs)),
            "lr": rate,
            "images_per_s": plan.batch.total / self.speed[0],
            "data_wait": self.speed[1],
            "grad_norm": outcome.grad_norm,
            "skipped": self.tally.skipped,
        }
        self.unreported.append(("train", step, record))

    def _record_epoch(self, step: int) -> None:
        tally, norms = self.tally, self.tally.epoch_norms
        record = {
            "epoch": self.run.plan.schedule.epoch_of(step),
            "loss": float(np.mean(tally.epoch_losses)) if tally.epoch_losses else math.nan,
            "skipped": tally.skipped,
            "peak_memory_mb": self.run.backend.peak_memory_mb(),
        }
        if norms:
            record.update(grad_norm_mean=float(np.mean(norms)), grad_norm_max=max(norms))
            record.update({f"grad_norm_p{p}": float(np.percentile(norms, p)) for p in (50, 90, 99)})
        self.unreported.append(("epoch", step, record))
        tally.epoch_losses, tally.epoch_norms = [], []

    def share_unreadable(self) -> None:
        """List each unreadable file once, and end the run if there are too many."""
        run = self.run
        found = set().union(*run.ranks.gathered(self.newly_unreadable))
        self.newly_unreadable = set()
        fresh = sorted(found - self.unreadable - {-1})
        count, most = len(run.collater.samples), run.plan.settings.max_bad_fraction
        bad, limit = len(self.unreadable) + len(fresh), math.floor(round(most * count, 6))
        if bad > limit or -1 in found:
            reason = "no readable training image could be found to replace an unreadable one"
            if bad > limit:
                reason = (
                    f"{bad} of the {count} training images have been unreadable so far, and "
                    f"--max_bad_fraction {most:g} allows {limit}"
                )
            example = run.collater.complaint(max(found))
            raise UserError(f"{reason}. `ipumae check` lists them all. One is {example}").shared()
        self.unreadable.update(fresh)
        self.tally.unreadable += fresh
        for sample in fresh if run.ranks.is_first else ():
            log.warning(f"Another image stands in for {run.collater.complaint(sample)}")
