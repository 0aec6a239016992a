"""One training run: its parts, put together, and the acts that the loop asks of them."""

from __future__ import annotations

import dataclasses
import logging
import time
from typing import ContextManager, Iterator

from ...util.config.request import as_plain
from ...util.data.collate import TrainingCollater
from ...util.data.images import Reader
from ...util.data.layout import training_layout
from ...util.data.sampler import Sampler
from ...util.errors import UserError
from ...util.process.signals import StopRequest
from ...util.tracking.recorder import Recorder
from ..backends.optimizers import freeze
from ..backends.protocol import Backend, Tensors, TrainerState
from ..models import build
from ..models.segments import Batch
from ..objectives.classification import Classification
from ..objectives.masked_autoencoding import Pretraining
from ..objectives.objective import Context, Task
from ..planning.costs import training_flops
from ..weights import Weights, save_weights
from .checkpoint import Checkpoint, Record, Tally
from .divergence import refuse_non_finite
from .splits import Splits

log = logging.getLogger("ipumae")


class Interrupted(Exception):
    """Leaves an evaluation, on all ranks at once, when the run has been told to stop."""


class Run:
    def __init__(
        self,
        backend: Backend,
        splits: Splits,
        recorder: Recorder,
        start: Checkpoint | Tensors | None,
        origin: str | None = None,
    ) -> None:
        """`start` is a checkpoint to resume, weights to begin with, or None for random ones."""
        self.backend, self.recorder, self.origin = backend, recorder, origin
        self.plan, self.ranks, self.digest = backend.plan, backend.ranks, splits.digest()
        s, spec, batch, data = self.plan.settings, self.plan.spec, self.plan.batch, splits.data
        self.stop, self.exit_code = StopRequest(), 0
        self.saved: tuple[int, bool] | None = None

        layout = training_layout(spec, s, exclusions=data.train.excluded is not None)
        reader = Reader(spec, s.pixel_type or "uint8", s.max_pixels, s.fast_decode)
        self.collater = TrainingCollater(data.train, reader, s, layout, batch.share)
        first_row = self.ranks.rank // s.pipeline_ranks * batch.share
        steps_per_epoch = self.plan.schedule.steps_per_epoch
        rows = range(first_row, first_row + batch.share)
        self.sampler = Sampler(
            s.seed, len(data.train), batch.total, steps_per_epoch, rows, crops=s.crops_per_image
        )

        resumed = start if isinstance(start, Checkpoint) else None
        self.tally = resumed.record.tally if resumed else Tally(s.start_epoch * steps_per_epoch)
        self.last_step = self._last_step()
        network = build(
            spec, start.weights.tensors if isinstance(start, Checkpoint) else start, s.seed
        )
        freeze(network, s)
        context = Context(
            backend, data, reader, layout, recorder, self.tally.results, self.check_in
        )
        self.task: Task = (Pretraining if spec.kind == "mae" else Classification)(context, network)
        if resumed:
            self.task.load_state_dict(resumed.task_state)
        else:
            self.tally.owes_evaluation = self.task.wants_baseline()

        self.trainer = backend.trainer(self.task.program, self.collater, self.sampler)
        self.parameters = {
            name: (p.numel(), p.requires_grad) for name, p in network.named_parameters()
        }
        for runner in self.task.runners:
            runner.compile()
        self.trainer.compile()
        if resumed and not self.trainer.load_state_dict(resumed.trainer_state):
            log.warning(
                "The checkpoint comes from another backend or precision. The weights, the step "
                "and the data position are kept, and the optimizer's moments start again."
            )
        self.saved_at = time.monotonic()

    def _last_step(self) -> int:
        """A call to the device cannot be cut short, so a run is a whole number of them."""
        s, step, count = self.plan.settings, self.tally.step, self.plan.batch.iterations
        total = self.plan.schedule.total_steps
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

    def has_finished(self) -> bool:
        step = self.tally.step
        return step >= self.plan.schedule.total_steps or self.task.has_converged(step)

    def agree(self, *flags: bool) -> list[bool]:
        """Whether any rank has raised each flag. All ranks learn of a stop signal here."""
        code, *agreed = self.ranks.largest([self.stop.exit_code, *flags])
        self.exit_code = int(code)
        return [bool(flag) for flag in agreed]

    def check_in(self) -> None:
        self.agree()
        if self.exit_code:
            raise Interrupted

    def batches(self) -> ContextManager[Iterator[Batch]]:
        """One for each call to the trainer, from here to the last step."""
        steps = range(self.tally.step + 1, self.last_step + 1)
        return self.backend.loader(self.collater, dataclasses.replace(self.sampler, steps=steps))

    def all_weights(self, trained: Tensors | None = None) -> dict[str, Tensors]:
        """As users get them, by the suffix of their names: "" and maybe "_ema"."""
        both = {"": trained or self.trainer.weights(), "_ema": self.trainer.averaged_weights()}
        published = {suffix: self.task.published(w) for suffix, w in both.items() if w is not None}
        for weights in published.values():
            refuse_non_finite(self, weights)
        return published

    def evaluate(self, interim: bool = False) -> None:
        with self.tally.timing("validation"):
            self.task.evaluate(self.tally.step, self.all_weights(), interim)
        self.tally.owes_evaluation = False

    def count_retracted(self) -> None:
        for step in self.trainer.retracted():
            self.tally.skipped += 1
            log.warning(f"Step {step} left weights that were not finite, and was undone.")

    def is_overdue(self) -> bool:
        return time.monotonic() - self.saved_at > 60 * self.plan.settings.save_minutes

    def save(self) -> None:
        tally = self.tally
        if self.saved == (tally.step, tally.owes_evaluation):
            return
        with tally.timing("saving"):
            trained, state = self.trainer.weights(), self.trainer.state_dict()
            weights = self.all_weights(trained)
            self.count_retracted()
            self.ranks.by_first(lambda: self._write(weights, self.task.state_dict(trained), state))
        self.saved, self.saved_at = (tally.step, tally.owes_evaluation), time.monotonic()

    def _write(self, weights: dict[str, Tensors], task_state: Tensors, state: TrainerState) -> None:
        refuse_non_finite(self, state.tensors)
        request, spec = self.plan.request, self.plan.spec
        settings, position = as_plain(request.settings, request.task), self.recorder.position()
        record = Record(request.task, settings, self.digest, self.tally, position, self.origin)
        checkpoint = Checkpoint(record, Weights(spec, weights[""]), task_state, state)
        checkpoint.save(request.output, request.settings.keep_checkpoints)
        for suffix, tensors in weights.items():
            path = request.output / ("ema.safetensors" if suffix else "model.safetensors")
            save_weights(path, Weights(spec, tensors), {"step": self.tally.step})

    def summarise(self, status: str) -> None:
        """Write summary.json and the report."""
        tally, plan = self.tally, self.plan
        self.count_retracted()
        busy = tally.seconds["train"] + tally.seconds["data_wait"]
        summary = {
            "task": plan.request.task,
            "status": status,
            "steps": tally.step,
            "total_steps": plan.schedule.total_steps,
            "global_batch_size": plan.batch.total,
            "train_images": len(self.collater.samples),
            "device": plan.settings.device,
            "precision": self.backend.precision,
            "loss": tally.loss,
            "skipped": tally.skipped,
            "bad_files": len(tally.unreadable),
            "parameters": sum(count for count, _ in self.parameters.values()),
            "trainable_parameters": sum(n for n, trains in self.parameters.values() if trains),
            "flops_per_image": training_flops(plan.spec),
            "images_per_s": tally.timed_updates * plan.batch.total / busy if busy else None,
            "peak_memory_mb": self.backend.peak_memory_mb(),
            "seconds": tally.seconds,
        }
        self.recorder.document("summary.json", {**summary, **tally.results})
        self.recorder.report()
