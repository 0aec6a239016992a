"""The one training loop. It names no backend and no task."""

from __future__ import annotations

import contextlib
import logging

from ...util.config.schedule import passes
from ...util.errors import Diverged
from ...util.tracking.progress import Progress
from .monitor import Monitor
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
    with run.stop.listening():
        try:
            run.summarise("running")
            progress = Progress(tally.step, run.last_step, epochs, run.ranks.is_first)
            with contextlib.closing(progress), contextlib.suppress(Interrupted):
                _updates(run, Monitor(run, progress))
            status = _conclude(run)
        except Exception as error:
            with contextlib.suppress(Exception):  # The disk may be the cause.
                run.summarise("diverged" if isinstance(error, Diverged) else "failed")
            raise
        run.summarise(status)
    where = f"at step {tally.step}; see {run.plan.request.output}."
    log.info(f"{status.capitalize()} {where}{_FAREWELLS[status]}")
    return run.exit_code


def _updates(run: Run, monitor: Monitor) -> None:
    s, schedule, tally, trainer = run.plan.settings, run.plan.schedule, run.tally, run.trainer
    if tally.owes_evaluation:
        run.evaluate()
    if tally.step >= run.last_step or run.has_finished():
        return

    with run.batches() as batches:
        while tally.step < run.last_step:
            before, rate = tally.step, schedule.rate(tally.step + 1)
            with tally.timing("data_wait"):
                batch = next(batches)
            with tally.timing("train"):
                outcomes = trainer.step(batch, rate, before + 1)
                monitor.launched(batch, rate)
                overdue, unreadable = run.agree(run.is_overdue(), bool(monitor.newly_unreadable))
                step = tally.step
                scoring = schedule.ends_epochs(before, step, s.eval_freq)
                saving = schedule.ends_epochs(before, step, s.saveckp_freq)
                saving = saving or overdue or passes(before, step, s.save_steps)
                if scoring or saving or run.exit_code or step >= run.last_step:
                    outcomes += trainer.drain()
            monitor.ended(outcomes)
            if unreadable:
                monitor.share_unreadable()

            tally.owes_evaluation = scoring or step >= schedule.total_steps
            if run.exit_code:
                return
            if tally.owes_evaluation:
                run.evaluate()
                if run.has_finished():
                    return
            # While updates are being skipped, saving would only push good checkpoints out.
            if saving and not tally.skipped_in_a_row:
                run.save()
            if run.recorder.report_is_due():
                run.summarise("running")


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
    run.save()
    if run.exit_code:
        return "interrupted"
    try:  # This comes after the checkpoint, so a resume forgets it.
        if finished:
            with tally.timing("validation"):
                run.task.finish(tally.step, run.all_weights())
        elif not schedule.ends_epochs(
            tally.step - run.plan.batch.iterations, tally.step, s.eval_freq
        ):
            run.evaluate(interim=True)
    except Interrupted:
        return "interrupted"
    return "finished" if finished else "stopped"
