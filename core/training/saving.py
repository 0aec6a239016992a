"""Writing a run down: its checkpoint, its latest weights and its summary."""

from __future__ import annotations

import time

from ...util.config.request import as_plain
from ..backends.protocol import Tensors, TrainerState
from ..planning.costs import training_flops
from ..weights import Weights, save_weights
from .checkpoint import Checkpoint, Record
from .divergence import refuse_non_finite
from .state import Run


def published_weights(run: Run, trained: Tensors | None = None) -> dict[str, Tensors]:
    """As users get them, by the suffix of their names: "" and maybe "_ema"."""
    both = {"": trained or run.trainer.weights(), "_ema": run.trainer.averaged_weights()}
    published = {name: run.objective.published(w) for name, w in both.items() if w is not None}
    for weights in published.values():
        refuse_non_finite(run, weights)
    return published


def is_overdue(run: Run) -> bool:
    return time.monotonic() - run.saved_at > 60 * run.plan.settings.save_minutes


def save(run: Run) -> None:
    tally = run.tally
    if run.saved == (tally.step, tally.owes_evaluation):
        return
    with tally.timing("saving"):
        trained, state = run.trainer.weights(), run.trainer.state_dict()
        weights = published_weights(run, trained)
        run.count_retracted()
        run.ranks.by_first(lambda: _write(run, trained, weights, state))
    run.saved, run.saved_at = (tally.step, tally.owes_evaluation), time.monotonic()


def _write(run: Run, trained: Tensors, weights: dict[str, Tensors], state: TrainerState) -> None:
    unpublished = {name: x for name, x in trained.items() if weights[""].get(name) is not x}
    refuse_non_finite(run, {**unpublished, **state.tensors})
    request, spec = run.plan.request, run.plan.spec
    settings, position = as_plain(request.settings, request.task), run.recorder.position()
    record = Record(request.task, settings, run.digest, run.tally, position, run.origin)
    own = {**unpublished, **run.objective.host_state()}
    checkpoint = Checkpoint(record, Weights(spec, weights[""]), own, state)
    checkpoint.save(request.output, request.settings.keep_checkpoints)
    for suffix, tensors in weights.items():
        path = request.output / ("ema.safetensors" if suffix else "model.safetensors")
        save_weights(path, Weights(spec, tensors), {"step": run.tally.step})


def summarise(run: Run, status: str) -> None:
    """Write summary.json and the report."""
    tally, plan = run.tally, run.plan
    run.count_retracted()
    parameters = list(run.objective.network.parameters())
    busy = tally.seconds["train"] + tally.seconds["data_wait"]
    summary = {
        "task": plan.request.task,
        "status": status,
        "steps": tally.step,
        "total_steps": plan.schedule.total_steps,
        "global_batch_size": plan.batch.total,
        "train_images": len(run.collater.samples),
        "device": plan.settings.device,
        "precision": run.backend.precision,
        "loss": tally.loss,
        "skipped": tally.skipped,
        "bad_files": len(tally.unreadable),
        "parameters": sum(p.numel() for p in parameters),
        "trainable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "flops_per_image": training_flops(plan.spec),
        "images_per_s": tally.timed_updates * plan.batch.total / busy if busy else None,
        "peak_memory_mb": run.backend.peak_memory_mb(),
        "seconds": tally.seconds,
    }
    run.recorder.document("summary.json", {**summary, **tally.results})
    run.recorder.report()
