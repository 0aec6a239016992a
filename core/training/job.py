"""From a request to a run: the device, the ranks, the folder and the starting point."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math

from ...util.config.durations import seconds_in
from ...util.config.needs import needs_of
from ...util.config.operating_point import Asked
from ...util.config.request import Request, as_plain
from ...util.io.run_folder import claimed, read_document, write_config
from ...util.process import clock
from ...util.process.ranks import Ranks, joined
from ...util.tracking.log import logging_to
from ...util.tracking.recorder import Recorder, recording
from ..backends.choice import choose_device
from ..backends.ipu.overflow import with_enough_ipus
from ..backends.protocol import Backend, Tensors
from ..planning.explain import explain, plan_record
from . import resume
from .assembly import assemble, backend_for, planned_from_start, starting_tensors, with_trained_on
from .checkpoint import Checkpoint
from .compile_only import compile_only
from .evaluate import score_only
from .loop import train
from .resume_checks import prepare_resume
from .solved_probe import solve_head, solved_probe
from .splits import Splits
from .state import Run
from .timing import (
    Watch,
    forecast,
    is_slow_to_start,
    measure,
    trial_seconds,
    with_stored_length,
    within,
)

log = logging.getLogger("ipumae")


def run_job(
    request: Request, began: float, deadline: float = math.inf, threshold: Asked = None
) -> int:
    """`began` and `deadline` are by `clock.now`. At the deadline the run saves and stops."""
    request, launch = choose_device(request)
    s = request.settings
    if s.local_rank is not None:
        launch = dataclasses.replace(launch, local_rank=s.local_rank)
    with joined(launch, request.output, s.timeout) as ranks:
        if s.eval:
            return with_enough_ipus(request, lambda asked: score_only(asked, ranks, threshold))
        if s.compile_only:
            return with_enough_ipus(request, lambda asked: compile_only(asked, ranks))
        return with_enough_ipus(request, lambda asked: _train(asked, ranks, began, deadline))


def _train(request: Request, ranks: Ranks, began: float, deadline: float) -> int:
    with contextlib.ExitStack() as stack:
        ranks.on_rank_0(lambda: stack.enter_context(claimed(request.output)))
        # In a function of its own, so that the starting tensors are freed before training.
        started = _start(request, ranks, stack, began)
        if started is None:
            return 0
        run, watch = started
        watch.deadline = deadline
        return train(run, watch)


def _start(
    request: Request, ranks: Ranks, stack: contextlib.ExitStack, began: float
) -> tuple[Run, Watch] | None:
    """The run, ready to train; or None if it has finished already."""
    found = resume.find_checkpoint(request, ranks)
    if found is None:
        return _begin(request, ranks, stack, began)

    (path, checkpoint), folder = found, request.output
    backend, splits = prepare_resume(
        with_stored_length(request, checkpoint.record.settings), ranks, checkpoint
    )
    step = checkpoint.record.tally.step
    summary = ranks.on_rank_0(lambda: read_document(folder / "summary.json"))
    if (summary.get("status"), summary.get("steps")) == ("finished", step):
        log.info(f"The run in {folder} has already finished, at step {step}. Nothing to do.")
        return None
    backend.plan = dataclasses.replace(backend.plan, trained_on=checkpoint.weights.trained_on)
    if request.settings.accept_changed_data:
        backend.plan = with_trained_on(backend.plan, splits, checkpoint.weights, ranks)
    log.info(f"Resuming from {path}, after step {step}.")
    origin = ranks.on_rank_0(lambda: resume.rewind(request, path, checkpoint))
    return _open(backend, splits, stack, checkpoint, origin), Watch(splits.data)


def _begin(
    request: Request, ranks: Ranks, stack: contextlib.ExitStack, began: float
) -> tuple[Run, Watch] | None:
    plan, splits, source = planned_from_start(request, ranks)
    s, scores = plan.settings, None
    plan = with_trained_on(plan, splits, None if s.reinitialise else source, ranks)
    if not needs_of(s).makes_updates:
        solved_probe(plan, splits, source, ranks)
        return None
    backend = backend_for(plan, ranks)
    tensors = starting_tensors(plan, source)
    ranks.on_rank_0(lambda: resume.clear_false_start(request))
    data, limit = splits.data, seconds_in(s.time_limit) if s.time_limit else 0
    pace = None
    if limit or is_slow_to_start(plan, data):
        pace = measure(backend.plan, splits, tensors, ranks, trial_seconds(limit))
        forecast(plan, data, pace, clock.now() - began)
    if s.solve_head:
        tensors, scores = solve_head(plan, splits, tensors, ranks)
    if limit and pace:
        left = limit - ranks.largest([clock.now() - began])[0]
        backend.plan = within(backend.plan, data, pace, left)
    run = _open(backend, splits, stack, tensors)
    if scores:
        run.tally.results["probe"] = {"step_0": scores}
    return run, Watch(data, announced=pace is not None)


def _open(
    backend: Backend,
    splits: Splits,
    stack: contextlib.ExitStack,
    start: Checkpoint | Tensors | None,
    origin: str | None = None,
) -> Run:
    plan, task = backend.plan, backend.plan.request.task
    s, folder = plan.settings, plan.request.output
    explain(plan)
    log.info(
        f"Training on {len(splits.data.train):,} images for {s.epochs} epochs of "
        f"{plan.schedule.steps_per_epoch} updates, in {folder}"
    )
    recorder, config = Recorder(), as_plain(s, task)
    if backend.ranks.is_first:
        step, position, unscored = 0, 0, False
        if isinstance(start, Checkpoint):
            step, position = start.record.tally.step, start.record.metrics_bytes
            unscored = start.record.tally.owes_evaluation
        stack.enter_context(logging_to(folder / s.log))
        recorder = stack.enter_context(recording(folder, s, config, step, position, unscored))
    stack.enter_context(backend.in_use())
    run = assemble(backend, splits, recorder, start, origin)
    backend.ranks.on_rank_0(lambda: write_config(folder, task, config))
    recorder.document("plan.json", plan_record(plan))
    if splits.held_out:
        recorder.document("split.json", splits.held_out)
    return run
