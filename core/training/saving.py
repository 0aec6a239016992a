"""Writing a run down: its checkpoint, its latest weights and its summary."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from typing import Any

import torch

from ...util.config.request import as_plain
from ...util.config.schedule import passes
from ...util.errors import Failure
from ..backends.protocol import Tensors, TrainerState
from ..planning.costs import training_flops
from ..weights import Weights, save_weights
from . import file_lists
from .checkpoint import Checkpoint, Record
from .divergence import refuse_non_finite
from .state import Run
from .summary import RunSummary, write_summary

#: Saving by epoch may take this long, and this share of the run's time on top.
_FREE_S, _SHARE = 2.0, 0.04
_LEAST_SECURING_S = 0.3


def published_weights(run: Run, trained: Tensors | None = None) -> dict[str, Tensors]:
    """The weights as users get them, by the suffix of their file: "" and maybe "_ema"."""
    run.ranks.largest([])  # Gathering sharded weights needs every rank.
    with run.in_trainer():
        both = {"": trained or run.trainer.weights(), "_ema": run.trainer.averaged_weights()}
    published = {name: run.objective.published(w) for name, w in both.items() if w is not None}
    for weights in published.values():
        refuse_non_finite(run, weights)
    return published


class Saver:
    """Training waits only while the state is copied. The first rank writes it in the background."""

    def __init__(self, run: Run) -> None:
        self.run, self.writer = run, run.recorder.writer
        self.began = self.saved_at = time.monotonic()
        self.saved_step: int | None = None
        #: How long the last save took to reach the disk; None while it is on its way.
        self.took: float | None = 0.0
        self.spent = 0.0
        self.is_secured = False

    def votes(self) -> tuple[bool, bool]:
        """What this rank's clock says. The ranks pool their votes, and give them to `is_due`."""
        minutes = (time.monotonic() - self.saved_at) / 60
        return minutes > self.run.plan.settings.save_minutes, self._is_too_costly()

    def is_due(self, before: int, step: int, is_overdue: bool, is_too_costly: bool) -> bool:
        """Whether to save after the updates that led from step `before` to `step`."""
        s, schedule = self.run.plan.settings, self.run.plan.schedule
        epochs = int(not is_too_costly) if s.saveckp_freq is None else s.saveckp_freq
        is_planned = schedule.ends_epochs(before, step, epochs) or passes(
            before, step, s.save_steps
        )
        return is_planned or is_overdue or step >= self.run.last_step

    def _is_too_costly(self) -> bool:
        """Whether another save like the last would overspend their share of the time.

        The first never does. The run's last save is allowed for too.
        """
        now, took = time.monotonic(), self.took
        last = now - self.saved_at if took is None else took
        return self.spent + 2 * last > _FREE_S + _SHARE * (now - self.began)

    def save(self) -> dict[str, Tensors] | None:
        """Begin to save this step, unless that is done. Returns the weights that it copied."""
        run = self.run
        if self.saved_step == run.tally.step:
            return None
        with run.tally.timing("saving"):
            # One copy of the state at a time.
            run.ranks.on_rank_0(lambda: self.writer.wait(None if self.took is None else 0))
            started = time.monotonic()
            with run.in_trainer():
                trained, state = run.trainer.weights(), run.trainer.state_dict()
            weights = published_weights(run, trained)
            run.count_retracted()
            self.spent += self.took or 0
            self.saved_at, self.took = started, None if run.ranks.is_first else 0.0
            run.ranks.on_rank_0(lambda: self._submit(trained, weights, state))
        self.saved_step = run.tally.step
        return weights

    def _submit(self, trained: Tensors, weights: dict[str, Tensors], state: TrainerState) -> None:
        run, tally = self.run, copy.deepcopy(self.run.tally)
        unpublished = {name: x for name, x in trained.items() if weights[""].get(name) is not x}
        refuse_non_finite(run, {**unpublished, **state.tensors})
        request, spec = run.plan.request, run.plan.spec
        settings, position = as_plain(request.settings, request.task), run.recorder.position()
        record = Record(request.task, settings, run.digest, tally, position, run.origin)
        own = {**unpublished, **{n: x.clone() for n, x in run.objective.host_state().items()}}
        unwritten = torch.tensor(list(run.recorder.unwritten), dtype=torch.uint8)
        state = TrainerState(state.tensors, copy.deepcopy(state.facts))

        def write() -> None:
            run.recorder.sync()
            files = {**self._files, **({"unwritten_records": unwritten} if len(unwritten) else {})}
            whole = {x: Weights(spec, weights[x], trained_on=run.plan.trained_on) for x in weights}
            checkpoint = Checkpoint(record, whole[""], own, state, files)
            checkpoint.save(request.output, request.settings.keep_checkpoints)
            for suffix, each in whole.items():
                path = request.output / ("ema.safetensors" if suffix else "model.safetensors")
                save_weights(path, each, {"step": tally.step})
            self.took = time.monotonic() - self.saved_at

        self.writer.submit("checkpoint", write)

    @functools.cached_property
    def _files(self) -> Tensors:
        lists = file_lists.as_tensors(self.run.validation.context.data)
        return {**lists, "updates_per_epoch": torch.tensor(self.run.plan.schedule.steps_per_epoch)}

    def secure_first(self) -> None:
        """The first evaluation may run out of memory, and get the process killed.

        So the checkpoint may reach the disk first, for as long as the work in it is worth.
        """
        if not self.is_secured:
            self.is_secured, age = True, time.monotonic() - self.began
            with self.run.tally.timing("saving"):
                self.writer.wait(max(_LEAST_SECURING_S, _SHARE * age))

    def flush(self) -> None:
        with self.run.tally.timing("saving"):
            self.run.ranks.on_rank_0(self.writer.wait)

    def save_on_exit(self) -> None:
        """Saves before the process exits, even if an earlier write has failed."""
        with self.run.tally.timing("saving"):
            self.writer.try_again()
        if self.saved_step != self.run.tally.step:
            with contextlib.suppress(Failure):
                self.flush()
            self.save()
        self.flush()


def summarise(run: Run, status: str) -> None:
    """Write summary.json and the report."""
    tally, plan = run.tally, run.plan
    run.count_retracted()
    parameters = list(run.objective.network.parameters())
    busy = tally.seconds["train"] + tally.seconds["data_wait"]
    summary: RunSummary = {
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
        "bad_files": len(tally.unreadable) + _unscored(tally.results),
        "parameters": sum(p.numel() for p in parameters),
        "trainable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "flops_per_image": training_flops(plan.spec),
        "images_per_s": tally.timed_updates * plan.batch.total / busy if busy else None,
        "peak_memory_mb": run.backend.peak_memory_mb(),
        "seconds": tally.seconds,
    }
    write_summary(run.recorder, summary, tally.results)
    run.recorder.report()


def _unscored(results: dict[str, Any]) -> int:
    """The most files that any evaluation of each split could not read."""
    missing = results.get("missing", ())
    splits = {entry["split"] for entry in missing}
    return sum(max(x["unreadable"] for x in missing if x["split"] == split) for split in splits)
