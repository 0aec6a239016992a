"""The one training loop. It names no backend and no objective."""

from __future__ import annotations

import contextlib
import dataclasses
import logging

from ...util.config.schedule import passes
from ...util.errors import Diverged
from ...util.tracking.progress import Progress
from .monitor import Monitor
from .saving import is_overdue, published_weights, save, summarise
from .state import Interrupted, Run

log = logging.getLogger("ipumae")
_FAREWELLS = {
    "finished": "",
    "stopped": " A call with a higher --max_steps, or none, goes on from here.",
    "interrupted": " The same command goes on from here.",
}


def train(run: Run) -> int:
    """Train to the end, to --max_steps or to a stop signal. Returns the exit code."""
    tally, epochs = run.tally, run.plan.settings.epochs or 0
    with run.consensus.stop.listening():
        try:
            summarise(run, "running")
            progress = Progress(tally.step, run.last_step, epochs, run.ranks.is_first)
            with contextlib.closing(progress), contextlib.suppress(Interrupted):
                _updates(run, Monitor(run, progress))
            status = _conclude(run)
        except Exception as error:
            with contextlib.suppress(Exception):  # The disk may be the cause.
                summarise(run, "diverged" if isinstance(error, Diverged) else "failed")
            raise
        summarise(run, status)
    where = f"at step {tally.step}; see {run.plan.request.output}."
    log.info(f"{status.capitalize()} {where}{_FAREWELLS[status]}")
    return run.consensus.exit_code


def _updates(run: Run, monitor: Monitor) -> None:
    s, schedule, tally, trainer = run.plan.settings, run.plan.schedule, run.tally, run.trainer
    if tally.owes_evaluation:
        _evaluate(run)
    if tally.step >= run.last_step or run.has_finished():
        return

    remaining = dataclasses.replace(run.sampler, steps=range(tally.step + 1, run.last_step + 1))
    with run.backend.loader(run.collater, remaining) as batches:
        while tally.step < run.last_step:
            before, rate = tally.step, schedule.rate(tally.step + 1)
            if run.objective.needs_weights(before + 1):
                monitor.ended(trainer.drain())
                with tally.timing("labelling"):
                    run.objective.take_weights(before + 1, published_weights(run)[""])
            with tally.timing("data_wait"):
                batch = next(batches)
            with tally.timing("train"):
                outcomes = trainer.step(batch, rate, before + 1)
                monitor.launched(batch, rate)
                overdue, unreadable = run.consensus.agree(
                    is_overdue(run), bool(monitor.newly_unreadable)
                )
                step = tally.step
                scoring = schedule.ends_epochs(before, step, s.eval_freq)
                saving = schedule.ends_epochs(
                    before, step, 1 if s.saveckp_freq is None else s.saveckp_freq
                )
                saving = saving or overdue or passes(before, step, s.save_steps)
                if scoring or saving or run.consensus.exit_code or step >= run.last_step:
                    outcomes += trainer.drain()
            monitor.ended(outcomes)
            if unreadable:
                monitor.share_unreadable()

            tally.owes_evaluation = scoring or step >= schedule.total_steps
            if run.consensus.exit_code:
                return
            if tally.owes_evaluation:
                _evaluate(run)
                if run.has_finished():
                    return
            # While updates are being skipped, saving would only push good checkpoints out.
            if saving and not tally.skipped_in_a_row:
                save(run)
            if run.recorder.report_is_due():
                summarise(run, "running")


def _evaluate(run: Run, interim: bool = False) -> None:
    with run.tally.timing("validation"):
        run.validation.evaluate(run.tally.step, published_weights(run), interim)
    run.tally.owes_evaluation = False


def _conclude(run: Run) -> str:
    """Save, make the last scores, and return the run's status."""
    s, schedule, tally = run.plan.settings, run.plan.schedule, run.tally
    finished = run.has_finished() and not tally.owes_evaluation
    if finished and tally.loss is None:
        raise Diverged(
            f"training diverged: none of the {tally.skipped} updates was finite, so nothing was "
            "learnt. --max_skips 1 shows what went wrong."
        ).shared()
    if tally.skipped_in_a_row:
        log.warning(f"The last {tally.skipped_in_a_row} updates were not finite.")
    save(run)
    if run.consensus.exit_code:
        return "interrupted"
    try:  # This comes after the checkpoint, so a resume forgets it.
        if finished:
            with tally.timing("validation"):
                run.validation.finish(tally.step, published_weights(run))
        elif not schedule.ends_epochs(
            tally.step - run.plan.batch.iterations, tally.step, s.eval_freq
        ):
            _evaluate(run, interim=True)
    except Interrupted:
        return "interrupted"
    return "finished" if finished else "stopped"
