"""How fast a run goes here, how long it will take, and the length that fits a time limit."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from ...util.config.devices import traits_of
from ...util.config.durations import in_words, seconds_in
from ...util.config.needs import needs_of
from ...util.config.request import Request
from ...util.config.schedule import Schedule, updates_per_epoch
from ...util.config.settings import tagged
from ...util.data.dataset import DataSet
from ...util.process import clock
from ...util.process.ranks import Ranks
from ...util.tracking.recorder import Recorder
from ..backends.choice import make_backend
from ..backends.protocol import Tensors
from ..evaluation.runner import Runner
from ..planning.costs import training_flops
from ..planning.plan import Plan
from .assembly import assemble
from .splits import Splits
from .state import Run

#: The longest schedule of the MAE paper. More time than this is left unused.
MOST_EPOCHS = 1600
_MOST_EVALUATIONS, _EVALUATION_SHARE = 20, 0.1
#: For checkpoints and records, beyond the updates themselves.
_OVERHEAD = 1.05
#: The share of a time limit that is planned for. The rest absorbs a change of speed.
_PLANNED_SHARE = 0.92
#: About three seconds of two processor cores; and a guess for a network that we cannot count.
_SLOW_FLOPS, _OTHER_FLOPS_PER_PIXEL = 5e11, 2e5
#: What the heat maps of a classifier's report cost, in forward passes of one image.
HEAT_MAP_PASSES = 60
_MOST_TRIAL_UPDATES = 200

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Pace:
    """How long each part of a run takes, in seconds."""

    update: float
    #: A forward pass of one image, on all ranks together.
    image: float
    #: Building the model, copying its weights, and the report's heat maps.
    setup: float
    #: What an evaluation takes beyond its images: workers, weights, and on the IPU its program.
    turn: float = 0.0

    def epoch(self, plan: Plan) -> float:
        return plan.schedule.steps_per_epoch * self.labelled_update(plan)

    def labelled_update(self, plan: Plan) -> float:
        """An update's seconds, with its share of the pseudo-labelling in self-training."""
        s = plan.settings
        seen = 1.2 * s.unlabelled_ratio * plan.batch.total if s.unlabelled else 0
        seen *= 1 - s.pseudo_warmup
        return _OVERHEAD * self.update + seen * self.image

    def scoring(self, plan: Plan, images: Any) -> float:
        if not images:
            return 0.0
        return (len(images) * self.image + self.turn) * (2 if plan.settings.ema_decay else 1)

    def rest(self, plan: Plan, data: DataSet, step: int = 0) -> float:
        """The seconds from this step to the end of the schedule."""
        updates, every = plan.schedule.total_steps - step, plan.settings.eval_freq
        evaluations = math.ceil(updates / plan.schedule.steps_per_epoch / every)
        scoring = evaluations * self.scoring(plan, data.val) + self.scoring(plan, data.test)
        return updates * self.labelled_update(plan) + scoring + self.setup


def trial_seconds(limit: float) -> float:
    """A longer limit repays a more careful measurement."""
    return min(8.0, max(1.0, limit / 40))


def _flops(plan: Plan) -> float:
    """Of training on one labelled image, roughly."""
    pixels = math.prod(plan.spec.preprocessing.input_size)
    own = training_flops(plan.spec) or _OTHER_FLOPS_PER_PIXEL * pixels
    return own * needs_of(plan.settings).views


def is_slow_to_start(plan: Plan, data: DataSet) -> bool:
    """Whether a run's own first updates would come too late to state its duration."""
    s = plan.settings
    images = plan.batch.share + bool(s.solve_head) * len(data.train) / 3
    return s.device == "cpu" and images * _flops(plan) > 2 * _SLOW_FLOPS


def measure(
    plan: Plan, splits: Splits, start: Tensors | None, ranks: Ranks, seconds: float
) -> Pace:
    """Train a throw-away copy for about this long. Every rank gets the slowest one's pace."""
    began, trial = clock.now(), _shortened(plan)
    backend = make_backend(trial, ranks)
    with backend.in_use():
        run = assemble(backend, splits, Recorder(), start)
        run.objective.rows_interact = True  # No image is skipped, as late in self-training.
        setup = clock.now() - began
        update = _time_updates(run, seconds) * plan.batch.total / backend.plan.batch.total
        image, turn = update / plan.batch.total / 3, 0.0
        if runners := run.validation.runners:
            image, turn = _time_evaluation(run, runners[-1], splits.data, seconds / 4)
    maps = (
        HEAT_MAP_PASSES * image * bool(plan.spec.classes and (splits.data.val or splits.data.test))
    )
    return Pace(*ranks.largest([update, image, 2 * setup + maps, turn]))


def _shortened(plan: Plan) -> Plan:
    """On the CPU, where time follows the number of images, a small batch stands for a large one."""
    s, batch = plan.settings, plan.batch
    plan = dataclasses.replace(
        plan, request=plan.request.changed(max_steps=None, compile=bool(s.compile))
    )
    if s.device != "cpu" or s.pipeline_ranks > 1 or batch.share * _flops(plan) < _SLOW_FLOPS:
        return plan
    micro = min(batch.micro, 2 * math.ceil(_SLOW_FLOPS / _flops(plan) / 2))
    batch = dataclasses.replace(batch, micro=micro, accumulation=1)
    request = plan.request.changed(
        global_batch_size=batch.total, rebatched_worker_size=s.rebatched_worker_size and micro
    )
    return dataclasses.replace(plan, batch=batch, request=request)


def _time_updates(run: Run, seconds: float) -> float:
    calls = run.plan.batch.iterations
    sampler = dataclasses.replace(run.sampler, steps=range(1, 1 + _MOST_TRIAL_UPDATES * calls))
    ends: list[float] = []
    with run.backend.loader(run.collater, sampler) as batches:
        for step in sampler.steps[::calls]:
            run.trainer.step(next(batches), 0.0, step)
            run.trainer.drain()
            ends.append(clock.now())
            if run.ranks.largest([ends[-1] - ends[0]])[0] > seconds:
                break
    timed = ends[len(ends) // 4 :]  # The first updates also fill caches.
    return (timed[-1] - timed[0]) / (len(timed) - 1) / calls


def _time_evaluation(
    run: Run, runner: Runner, data: DataSet, seconds: float
) -> tuple[float, float]:
    """The seconds of an image, from the batches after the first; and those of a turn."""
    samples, rows = data.val or data.test or data.train, runner.evaluator.rows * run.ranks.size
    images = samples.subset(np.arange(max(len(samples), 2 * rows)) % len(samples))
    began, ends = clock.now(), []
    weights = run.objective.published(run.trainer.weights())
    with runner.holding(weights), contextlib.closing(runner.run(images, len)) as batches:
        for _ in batches:
            ends.append(clock.now())
            if run.ranks.largest([ends[-1] - ends[0]])[0] > seconds:
                break
    image = (ends[-1] - ends[0]) / (min(len(images), len(ends) * rows) - rows)
    turn = max(0.0, ends[0] - began - rows * image)
    # On the IPU, the training program is then loaded again.
    return image, turn * (2 if traits_of(run.plan.settings.device).compiles_programs else 1)


def within(plan: Plan, data: DataSet, pace: Pace, seconds: float) -> Plan:
    """The plan with the longest schedule that ends in this time. A typed --epochs is the most."""
    s, typed = plan.settings, plan.request.typed
    assert s.epochs
    spare = _PLANNED_SHARE * seconds - pace.setup - pace.scoring(plan, data.test)
    evaluation, epoch = pace.scoring(plan, data.val), pace.epoch(plan)
    if "eval_freq" in typed:
        epochs = (spare - evaluation) / (epoch + evaluation / s.eval_freq)
    else:
        evaluations = int(_EVALUATION_SHARE * spare / max(evaluation, 1e-9))
        evaluations = max(1, min(_MOST_EVALUATIONS, evaluations))
        epochs = (spare - evaluations * evaluation) / epoch
    epochs = min(epochs, s.epochs if "epochs" in typed else MOST_EPOCHS)
    per_epoch = plan.schedule.steps_per_epoch
    epochs = max(epochs, 1 / per_epoch)

    # Few whole epochs would waste much of the time, so each visits a part of the data.
    whole = math.ceil(epochs) if epochs < 10 else int(epochs)
    values: dict[str, Any] = {"epochs": whole}
    updates = max(1, min(per_epoch, int(epochs * per_epoch / whole + 1e-9)))
    if updates < per_epoch:
        images = updates * plan.batch.total // s.crops_per_image or 1
        values["epoch_fraction"] = min(s.epoch_fraction, images / len(data.train))
    if "eval_freq" not in typed:
        values["eval_freq"] = math.ceil(whole / evaluations)
    for name in {"warmup_epochs", "warmup_steps", "decay_epochs"} & plan.request.asked - typed:
        if old := getattr(s, name):  # A recipe's keep their share of the run.
            values[name] = type(old)(
                old * whole / s.epochs * (updates / per_epoch if name == "warmup_steps" else 1)
            )
    request = plan.request.changed(**values)
    updates = updates_per_epoch(request.settings, len(data.train), plan.batch.total)
    return dataclasses.replace(
        plan, request=request, schedule=Schedule.of(request.settings, updates)
    )


def with_stored_length(request: Request, stored: Mapping[str, Any]) -> Request:
    """Gives a resumed run the length that it began with."""
    s = request.settings
    if not (s.time_limit or stored.get("time_limit")):
        return request
    if s.time_limit != stored.get("time_limit") and s.time_limit:
        log.info("A resumed run keeps its length, so the new --time_limit does not change it.")
    kept = {name: stored[name] for name in tagged("length")}
    for name in request.typed & kept.keys() - (
        {"epochs", "epoch_fraction"} if s.time_limit else set()
    ):
        del kept[name]
    return request.changed(**kept)


def forecast(plan: Plan, data: DataSet, pace: Pace, spent: float) -> Plan:
    """State the duration of a new run. Returns the plan as its time limit would have it."""
    spent += bool(plan.settings.solve_head) * len(data.train) * pace.image
    if plan.settings.time_limit:
        plan = within(plan, data, pace, seconds_in(plan.settings.time_limit) - spent)
    first = plan.settings.start_epoch * plan.schedule.steps_per_epoch
    _announce(plan, spent + pace.rest(plan, data, first))
    return plan


def _announce(plan: Plan, seconds: float) -> None:
    limit = plan.settings.time_limit
    hint = "" if limit else " --time_limit chooses a length to fit your time."
    hint += " Compiling is not counted." if limit and clock.compilations else ""
    log.info(f"Expected duration: about {in_words(seconds)}.{hint}")
    if limit and plan.schedule.total_steps == 1 and seconds > seconds_in(limit):
        log.warning(f"--time_limit {limit} is too short: even a single update will exceed it.")


class Watch:
    """States a run's duration after its first updates, and stops it at a deadline if it has one."""

    _UPDATES, _PATIENCE_S = 8, 5.0

    def __init__(self, data: DataSet, announced: bool = False) -> None:
        self.data, self.announced, self.deadline = data, announced, math.inf
        self.first: tuple[int, float] | None = None

    def __call__(self, run: Run) -> bool:
        step, now = run.tally.step, clock.now()
        if not self.announced:
            busy = run.tally.seconds["train"] + run.tally.seconds["data_wait"]
            self.first = self.first or (step, busy)
            updates, seconds = step - self.first[0], busy - self.first[1]
            if updates >= self._UPDATES or seconds > self._PATIENCE_S or step >= run.last_step:
                update = seconds / updates if updates else busy / run.tally.timed_updates
                images = run.plan.batch.total * needs_of(run.plan.settings).views
                _announce(
                    run.plan, Pace(update, update / images / 3, 0).rest(run.plan, self.data, step)
                )
                self.announced = True
        return now > self.deadline
