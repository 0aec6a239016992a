"""The one training loop, and the one way out of it. It names no backend and no objective."""

from __future__ import annotations

import contextlib
import copy
import logging
import traceback
from typing import Callable

from ...util.errors import Diverged
from ...util.process.exits import show
from ...util.process.signals import Interrupted
from ..backends.protocol import Tensors
from .feed import Feed
from .monitor import Monitor
from .saving import Saver, published_weights, summarise
from .state import Run

#: Called on every rank after each call to the trainer. True stops the run as --max_steps would.
Watch = Callable[[Run], bool]

log = logging.getLogger("ipumae")
_FAREWELLS = {
    "finished": "",
    "stopped": " To continue, run it again with a higher --max_steps, or none.",
    "interrupted": " The same command continues from here.",
}


def train(run: Run, watch: Watch = lambda run: False) -> int:
    """Train to the end, to --max_steps or to a stop signal. Returns the exit code."""
    stop = run.consensus.stop
    with stop.listening():
        try:
            status = _train_and_save(run, watch)
        except BaseException as error:
            with contextlib.suppress(Exception):  # The disk may be the cause.
                summarise(run, _status_after(error))
            if not (isinstance(error, Diverged) and stop.exit_code):
                raise
            show(error)  # A caller with more runs to make would go on after a divergence.
        else:
            run.ranks.on_rank_0(lambda: summarise(run, status))
            where = f"at step {run.tally.step}; see {run.plan.request.output}."
            log.info(f"{status.capitalize()} {where}{_FAREWELLS[status]}")
            run.consensus.agree()
    run.recorder.exit_code = run.consensus.exit_code or stop.exit_code
    return run.recorder.exit_code


def _status_after(error: BaseException) -> str:
    if isinstance(error, Diverged):
        return "diverged"
    return "failed" if isinstance(error, Exception) else "interrupted"


def _train_and_save(run: Run, watch: Watch) -> str:
    """Whatever ends the run, on whichever rank, a healthy state is saved first."""
    first_step, saver = run.tally.step, Saver(run)
    with contextlib.closing(Monitor(run)) as monitor:
        try:
            with run.ranks.together(lambda: not run.is_in_trainer):
                summarise(run, "running")
                _updates(run, monitor, saver, watch)
                return _conclude(run, monitor, saver)
        except Interrupted as error:
            if not _can_save(run, error):
                raise SystemExit(run.consensus.stop.exit_code) from None
            _save_on_exit(run, monitor, saver)
            return "interrupted"
        except Exception as error:
            # A checkpoint would fix the settings of a run that has not learnt anything yet.
            if _can_save(run, error) and run.tally.step > first_step:
                traceback.clear_frames(error.__traceback__)  # They may hold what memory there is.
                try:
                    _save_on_exit(run, monitor, saver)
                    log.info(f"Step {run.tally.step} is saved. The same command continues from it.")
                except Exception as second:
                    log.warning(f"Step {run.tally.step} could not be saved: {second}")
            raise


def _can_save(run: Run, error: BaseException) -> bool:
    """An error inside the trainer may have left half an update."""
    is_healthy = not (run.is_in_trainer or isinstance(error, Diverged))
    return is_healthy and run.ranks.has_agreed_on(error)


def _save_on_exit(run: Run, monitor: Monitor, saver: Saver) -> None:
    monitor.drain()
    with contextlib.suppress(Exception):  # Reporting may be what failed.
        monitor.report()
    saver.save_on_exit()


def _updates(run: Run, monitor: Monitor, saver: Saver, watch: Watch) -> None:
    s, schedule, tally = run.plan.settings, run.plan.schedule, run.tally
    if tally.owes_evaluation:
        _evaluate(run)
    must_stop = False
    with Feed(run) as feed:
        while tally.step < run.last_step and not run.has_finished():
            before, rate = tally.step, schedule.rate(tally.step + 1)
            if run.objective.needs_weights(before + 1):
                if run.consensus.check_in(must_stop)[0]:
                    return
                _hand_over_weights(run, monitor)
            batch = feed.next()

            # Here every rank has its batch, and none has begun the update.
            with tally.timing("train"):
                stop, *votes, unreadable = run.consensus.check_in(
                    must_stop, *saver.votes(), monitor.inspect(batch)
                )
            if stop:
                return
            if unreadable:
                monitor.share_unreadable()
            with run.in_trainer():
                with tally.timing("train"):
                    outcomes = run.trainer.step(batch, rate, before + 1)
                    step = monitor.launched(rate)
                    scoring = schedule.ends_epochs(before, step, s.eval_freq)
                    tally.owes_evaluation = scoring or step >= schedule.total_steps
                    saving = saver.is_due(before, step, *votes)
                    if scoring or saving:
                        outcomes += run.trainer.drain()
                monitor.ended(outcomes)
            monitor.report()
            must_stop = watch(run)

            # While updates are being skipped, saving would only push good checkpoints out.
            is_sound = tally.loss is not None and not tally.skipped_in_a_row
            weights = saver.save() if saving and is_sound else None
            if tally.owes_evaluation:
                saver.secure_first()
                _evaluate(run, weights)
            run.recorder.writer.wait(0)
            if run.recorder.report_is_due():
                summarise(run, "running")


def _hand_over_weights(run: Run, monitor: Monitor) -> None:
    monitor.drain()
    monitor.report()
    with run.tally.timing("labelling"):
        run.objective.take_weights(run.tally.step + 1, published_weights(run)[""])


def _evaluate(run: Run, weights: dict[str, Tensors] | None = None, interim: bool = False) -> None:
    """One that is cut short leaves no trace, since a resume makes it again."""
    tally = run.tally
    results, position = copy.deepcopy(tally.results), run.recorder.position()
    try:
        with tally.timing("validation"):
            run.validation.evaluate(tally.step, weights or published_weights(run), interim)
            run.ranks.largest([])
    except BaseException:
        tally.results.clear()
        tally.results.update(results)
        run.recorder.forget_from(position)
        raise
    tally.owes_evaluation = False


def _conclude(run: Run, monitor: Monitor, saver: Saver) -> str:
    """Save, make the last scores, and return the run's status."""
    s, schedule, tally = run.plan.settings, run.plan.schedule, run.tally
    monitor.drain()
    monitor.report()
    finished = run.has_finished()
    if finished and tally.loss is None:
        raise Diverged(
            f"training diverged: none of the {tally.skipped} updates was finite, so nothing was "
            "learnt. --max_skips 1 shows what went wrong."
        ).shared()
    if tally.skipped_in_a_row:
        log.warning(f"The last {tally.skipped_in_a_row} updates were not finite.")
    weights = saver.save()
    saver.flush()
    run.consensus.check_in()
    # The rest comes after the checkpoint, so a resume forgets it.
    if finished:
        with tally.timing("validation"):
            run.validation.finish(tally.step, weights or published_weights(run))
    elif not schedule.ends_epochs(tally.step - run.plan.batch.iterations, tally.step, s.eval_freq):
        _evaluate(run, weights, interim=True)
    saver.flush()
    return "finished" if finished else "stopped"
