"""The one training loop. It names no backend and no task."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time

from ..util.config.schedule import passes
from ..util.errors import Diverged
from ..util.tracking.progress import Progress
from .monitor import Monitor
from .run import Interrupted, Run

log = logging.getLogger("ipumae")


def train(run: Run) -> int:
    """Train to the end, to --max_steps or to a stop signal. Returns the exit code."""
    s, tally = run.plan.settings, run.tally
    progress = Progress(tally.step, run.last_step, s.epochs or 0, run.ranks.is_first)
    monitor = Monitor(run, progress)
    run.summarise("running")
    try:
        with run.stop.listening(), contextlib.closing(progress):
            with contextlib.suppress(Interrupted):
                _updates(run, monitor)
            return _conclude(run, monitor)
    except Diverged:
        run.summarise("diverged")
        raise


def _updates(run: Run, monitor: Monitor) -> None:
    s, schedule, tally, trainer = run.plan.settings, run.plan.schedule, run.tally, run.trainer
    if tally.owes_evaluation:
        with monitor.timing("validation"):
            run.evaluate()
    if tally.step >= run.last_step or run.has_finished():
        return
    sampler = dataclasses.replace(run.sampler, steps=range(tally.step + 1, run.last_step + 1))
    saved_at = time.monotonic()

    with run.backend.loader(run.collater, sampler) as batches:
        while tally.step < run.last_step:
            before, rate = tally.step, schedule.rate(tally.step + 1)
            with monitor.timing("data_wait"):
                batch = next(batches)
            with monitor.timing("train"):
                outcomes = trainer.step(batch, rate, before + 1)
            monitor.launched(batch, rate)
            monitor.ended(outcomes)
            run.count_retracted()

            overdue = time.monotonic() - saved_at > 60 * s.save_minutes
            overdue, unreadable = run.agree(overdue, bool(monitor.newly_unreadable))
            if unreadable:
                monitor.share_unreadable()
            step = tally.step
            tally.owes_evaluation = (
                schedule.ends_epochs(before, step, s.eval_freq) or step >= schedule.total_steps
            )
            saving = schedule.ends_epochs(before, step, s.saveckp_freq)
            saving = saving or overdue or passes(before, step, s.save_steps)
            if run.exit_code or tally.owes_evaluation or saving or step >= run.last_step:
                with monitor.timing("train"):
                    outcomes = trainer.drain()
                monitor.ended(outcomes)
            if run.exit_code:
                return
            if tally.owes_evaluation:
                with monitor.timing("validation"):
                    run.evaluate()
                if run.has_finished():
                    return
            # While updates are being skipped, saving would only push good checkpoints out.
            if saving and not tally.skipped_in_a_row:
                with monitor.timing("saving"):
                    run.save()
                saved_at = time.monotonic()
            if run.recorder.report_is_due():
                run.summarise("running")


def _conclude(run: Run, monitor: Monitor) -> int:
    s, schedule, tally = run.plan.settings, run.plan.schedule, run.tally
    finished = run.has_finished() and not tally.owes_evaluation
    if finished and tally.loss is None:
        raise Diverged(f"none of the {tally.skipped} updates was finite, so nothing was learnt.")
    with monitor.timing("saving"):
        run.save()
    # What follows comes after the checkpoint, so a resume forgets it.
    status = "interrupted"
    with contextlib.suppress(Interrupted), monitor.timing("validation"):
        if finished and not run.exit_code:
            run.task.finish(tally.step, run.all_weights())
            status = "finished"
        elif not run.exit_code:
            if not schedule.ends_epochs(
                tally.step - run.plan.batch.iterations, tally.step, s.eval_freq
            ):
                run.evaluate(interim=True)
            status = "stopped"
    run.summarise(status)
    rest = "" if status == "finished" else " The same command goes on from here."
    if status == "stopped":
        rest = " A call with a higher --max_steps, or none, goes on from here."
    log.info(f"{status.capitalize()} at step {tally.step}; see {run.plan.request.output}.{rest}")
    return run.exit_code
