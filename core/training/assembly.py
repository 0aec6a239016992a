"""From a request to a backend with its plan and its data, and from those to a run."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import torch

from ...util.config.auto_defaults import with_auto_defaults
from ...util.config.needs import needs_of
from ...util.config.request import Request
from ...util.config.spec import ModelSpec
from ...util.data.batches.batch_fields import are_known
from ...util.data.batches.collate import TrainingCollater
from ...util.data.batches.sampler import Sampler
from ...util.data.dataset import DataSet
from ...util.data.digests import digests
from ...util.data.migrations import EDITION
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.process.ranks import Ranks
from ...util.tracking.recorder import Recorder
from ..backends.choice import make_backend
from ..backends.protocol import Backend, Tensors
from ..evaluation.validation import Context
from ..features.thumbnails import MOST_DECODED, stored_pixel_digests
from ..models import build
from ..models.freezing import freeze
from ..objectives import objective_for
from ..objectives.objective import Objective
from ..planning.plan import Plan, make_plan
from ..weights import Weights, adapt, load_weights
from ..weights.teachers import planned_teacher
from ..weights.weights_file import with_plain_head
from .checkpoint import Checkpoint, Tally
from .label_checks import MOST_DIGESTS, has_handedness
from .splits import Splits, generated_splits, open_splits, open_whole, with_multi_label
from .state import Consensus, Run

log = logging.getLogger("ipumae")


def scanned(
    request: Request, source: ModelSpec | None, published: bool, edition: int = EDITION
) -> tuple[Request, Splits | None]:
    """The request with the defaults that follow its data, and that data unless it is generated."""
    s = request.settings
    if s.generated_data or not s.data_path:
        return with_auto_defaults(request, source, published, labels=0), None
    data = open_whole(request, edition)
    labels = s.max_labels or len(data.train)
    settled = with_auto_defaults(with_multi_label(request, data), source, published, labels)
    splits, now = open_splits(settled, data, source, edition), settled.settings
    is_free = s.auto_defaults and request.task == "finetune" and "hflip" not in request.asked
    assert splits.facts
    if (
        is_free
        and needs_of(now).makes_updates
        and has_handedness(splits.data.train, now, splits.facts)
    ):
        log.info("Mirror images look like other labels, so none are trained on. See --hflip.")
        settled = settled.changed(hflip=0.0)
    return settled, splits


def planned(
    request: Request,
    ranks: Ranks,
    source: ModelSpec | None,
    published: bool = False,
    edition: int = EDITION,
) -> tuple[Plan, Splits]:
    """Scan the data once for the whole job, and make the plan."""
    s = request.settings

    settled, splits = ranks.on_rank_0(lambda: scanned(request, source, published, edition))
    teacher = ranks.on_rank_0(lambda: planned_teacher(settled)) if s.teacher else None
    plan = make_plan(
        settled, s.device, ranks.size, source, splits.facts if splits else None, teacher
    )
    plan = dataclasses.replace(plan, request=plan.request.changed(output=str(request.output)))
    return plan, splits or generated_splits(plan)


def planned_from_start(request: Request, ranks: Ranks) -> tuple[Plan, Splits, Weights | None]:
    """A new run, with the weights of its --finetune."""
    start = _starting_weights(request, ranks)
    spec, published = (start.spec, start.published) if start else (None, False)
    return (*planned(request, ranks, spec, published), start)


def backend_for(plan: Plan, ranks: Ranks) -> Backend:
    """The backend for this plan, with the precision settled in its own copy of the plan."""
    backend = make_backend(plan, ranks)
    log.info(
        f"Device: {backend.describe()}" + (f", {ranks.size} processes" if ranks.size > 1 else "")
    )
    backend.plan = dataclasses.replace(
        plan, request=plan.request.changed(precision=backend.precision)
    )
    return backend


def _starting_weights(request: Request, ranks: Ranks) -> Weights | None:
    reference = request.settings.finetune
    if not reference:
        return None
    loaded: list[Weights] = []
    ranks.on_rank_0(lambda: loaded.append(load_weights(reference)))  # One download, not many.
    return with_plain_head(loaded[0] if loaded else load_weights(reference))


def starting_tensors(plan: Plan, start: Weights | None) -> Tensors | None:
    """The starting weights, fitted to the plan's model. None stands for a random start."""
    s = plan.settings
    return adapt(start, plan.spec, s.seed) if start and not s.reinitialise else None


def with_trained_on(plan: Plan, splits: Splits, start: Weights | None, ranks: Ranks) -> Plan:
    """The plan with the digests of the images that the weights will have learnt, if known."""
    train, earlier = splits.data.train, start.trained_on if start else None
    if not plan.spec.classes or not splits.facts:
        return dataclasses.replace(plan, trained_on=earlier)
    if len(train) > MOST_DIGESTS or (start and start.may_have_learnt(plan.spec.classes)):
        return plan
    learnt = train.subset(are_known(np.asarray(train.labels)))
    own = ranks.on_rank_0(lambda: _digests_of(learnt))
    return dataclasses.replace(
        plan, trained_on=np.union1d(own, own if earlier is None else earlier)
    )


def _digests_of(samples: Samples) -> np.ndarray:
    of_files = digests(samples)
    if len(samples) > MOST_DECODED:
        return of_files
    return np.r_[of_files, stored_pixel_digests(samples, of_files)]


def seeded_objective(plan: Plan, data: DataSet, start: Tensors | None) -> Objective:
    """Every rank draws the same new tensors."""
    s = plan.settings
    network = build(plan.spec, start, s.seed, s)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(s.seed)
        freeze(network, s)
        return objective_for(plan.request)(network, plan, data)


def assemble(
    backend: Backend,
    splits: Splits,
    recorder: Recorder,
    start: Checkpoint | Tensors | None,
    origin: str | None = None,
) -> Run:
    """`start` is a checkpoint to resume, weights to begin with, or None for random ones."""
    plan, data, consensus = backend.plan, splits.data, Consensus(backend.ranks)
    s, batch, steps_per_epoch = plan.settings, plan.batch, plan.schedule.steps_per_epoch
    resumed = start if isinstance(start, Checkpoint) else None
    tally = resumed.record.tally if resumed else Tally(s.start_epoch * steps_per_epoch)
    last_step = _last_step(plan, tally.step)

    tensors = start.weights.tensors if isinstance(start, Checkpoint) else start
    objective = seeded_objective(plan, data, tensors)
    if resumed:
        live = objective.tensors()
        objective.load({n: x for n, x in resumed.objective_state.items() if n in live})
        objective.load_host_state(resumed.objective_state)

    reader = objective.reader
    collater = TrainingCollater(data.train, reader, s, objective.fields, batch.share)
    first_row = backend.ranks.rank // s.pipeline_ranks * batch.share
    rows = range(first_row, first_row + batch.share)
    sampler = Sampler(
        s.seed, len(data.train), batch.total, steps_per_epoch, rows, crops=s.crops_per_image
    )
    context = Context(backend, data, reader, recorder, tally.results, consensus.check_in)
    validation = objective.validation(context)
    if not resumed:
        tally.owes_evaluation = validation.wants_baseline

    trainer = backend.trainer(objective, collater, sampler)
    for runner in validation.runners:
        runner.compile()
    trainer.compile()
    if resumed and not trainer.load_state_dict(resumed.trainer_state):
        log.warning(
            "The checkpoint comes from another backend or precision. The weights, the step "
            "and the data position are kept, and the optimizer's moments start again."
        )
    parts = (backend, objective, validation, trainer, collater, sampler, recorder, consensus)
    return Run(*parts, tally, last_step, splits.digest(), origin)


def _last_step(plan: Plan, step: int) -> int:
    """A call to the device cannot be cut short, so a run is a whole number of them."""
    s, count = plan.settings, plan.batch.iterations
    total = plan.schedule.total_steps
    if s.max_steps and s.max_steps < total:
        if s.max_steps > step and (s.max_steps - step) % count:
            raise UserError(
                f"--max_steps {s.max_steps} cannot be reached from step {step} in calls of "
                f"--device_iterations {count}."
            )
        return s.max_steps
    extra = (step - total) % count if step < total else 0
    if extra:
        log.info(f"The last call to the device runs {extra} updates past the last epoch.")
    return total + extra
