"""From a request to a run: the device, the ranks, the folder, the data and the starting point."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import shutil
import time
from pathlib import Path

from ..util.config.request import Request, as_plain
from ..util.config.spec import ModelSpec
from ..util.errors import UserError
from ..util.files import atomic
from ..util.ranks import Ranks, joined
from ..util.run_folder import claimed, read_document, write_config
from ..util.tensorfile import read_header
from ..util.tracking.log import logging_to
from ..util.tracking.recorder import Recorder, recording
from . import resume
from .backends import choose_device, make_backend
from .backends.base import Backend
from .checkpoint import Checkpoint
from .explain import explain, plan_record
from .plan import make_plan
from .run import Run
from .score_only import score_only
from .splits import Splits, generated_splits, open_splits
from .train import train
from .weights import Weights, adapt, load_weights

log = logging.getLogger("ipumae")


def run_job(request: Request) -> int:
    request, launch = choose_device(request)
    s = request.settings
    with joined(launch, request.output, s.timeout) as ranks, contextlib.ExitStack() as stack:
        if s.eval:
            return score_only(request, ranks)
        if s.compile_only:
            return _compile_only(request, ranks)
        ranks.by_first(lambda: stack.enter_context(claimed(request.output)))
        run = _start(request, ranks, stack)
        return train(run) if run else 0


def _prepare(request: Request, ranks: Ranks, source: ModelSpec | None) -> tuple[Backend, Splits]:
    """Scan the data once for the whole job, make the plan, and settle the precision."""
    s = request.settings
    real = s.data_path and not s.generated_data
    splits = ranks.by_first(lambda: open_splits(request)) if real else None
    plan = make_plan(request, s.device, ranks.size, source, splits.facts if splits else None)
    backend = make_backend(plan, ranks)
    log.info(f"Device: {backend.describe()}" + (f", {ranks.size} processes" * (ranks.size > 1)))
    settled = plan.request.changed(precision=backend.precision, output=str(request.output))
    backend.plan = dataclasses.replace(plan, request=settled)
    return backend, splits or generated_splits(plan)


def _starting_weights(request: Request, ranks: Ranks) -> Weights | None:
    reference = request.settings.finetune
    if not reference:
        return None
    loaded: list[Weights] = []
    ranks.by_first(lambda: loaded.append(load_weights(reference)))  # One download, not many.
    return loaded[0] if loaded else load_weights(reference)


def _find(request: Request, ranks: Ranks) -> tuple[Path, Checkpoint] | None:
    """The first rank chooses, and the others read the same file."""
    found: list[tuple[Path, Checkpoint]] = []

    def choose() -> Path | None:
        found.extend(filter(None, [resume.find_checkpoint(request)]))
        return found[0][0] if found else None

    path = ranks.by_first(choose)
    return found[0] if found else path and (path, Checkpoint.load(path))


def _start(request: Request, ranks: Ranks, stack: contextlib.ExitStack) -> Run | None:
    """The run, ready to train; or None if it has finished already."""
    folder = request.output
    path, checkpoint = _find(request, ranks) or (None, None)
    step, position, origin = 0, 0, None
    if path and checkpoint:
        record = checkpoint.record
        backend, splits = _prepare_resume(request, ranks, checkpoint)
        step, position, origin = record.tally.step, record.metrics_bytes, record.origin
        summary = ranks.by_first(lambda: read_document(folder / "summary.json"))
        if (summary.get("status"), summary.get("steps")) == ("finished", step):
            log.info(f"The run in {folder} has already finished, at step {step}. Nothing to do.")
            return None
        log.info(f"Resuming from {path}, after step {step}.")
        if path.parent.parent.resolve() == folder.resolve():
            ranks.by_first(lambda: resume.set_damaged_aside(folder, path))
        else:
            origin = str(Path(request.settings.resume or "").expanduser().resolve())
            ranks.by_first(lambda: _inherit_history(path.parent.parent, folder, step))
        tensors = None
    else:
        source = _starting_weights(request, ranks)
        backend, splits = _prepare(request, ranks, source.spec if source else None)
        tensors = adapt(source, backend.plan.spec, request.settings.seed) if source else None
        ranks.by_first(lambda: _clear_false_start(request))

    plan = backend.plan
    explain(plan)
    log.info(
        f"Training on {len(splits.data.train):,} images for {plan.settings.epochs} epochs of "
        f"{plan.schedule.steps_per_epoch} updates, in {folder}"
    )
    recorder = Recorder()
    if ranks.is_first:
        config = as_plain(plan.settings, request.task)
        stack.enter_context(logging_to(folder / plan.settings.log))
        recorder = stack.enter_context(recording(folder, plan.settings, config, step, position))
    stack.enter_context(backend.in_use())
    run = Run(backend, splits, recorder, checkpoint or tensors, origin)
    if ranks.is_first:
        write_config(folder, request.task, config)
    recorder.document("plan.json", plan_record(plan))
    if splits.held_out:
        recorder.document("split.json", splits.held_out)
    return run


def _prepare_resume(
    request: Request, ranks: Ranks, checkpoint: Checkpoint
) -> tuple[Backend, Splits]:
    request = resume.continuing(request, checkpoint.record)
    try:
        backend, splits = _prepare(request, ranks, checkpoint.weights.spec)
    except UserError as error:
        raise resume.refusal(request, str(error)) from None
    resume.check_same_run(backend.plan, splits.digest(), checkpoint.record)
    old, new = checkpoint.weights.spec.classes, backend.plan.spec.classes
    if old != new:
        changed = ", ".join(sorted(set(old) ^ set(new))[:5])
        raise resume.refusal(request, f"the classes differ: {changed}")
    return backend, splits


def _inherit_history(source: Path, folder: Path, step: int) -> None:
    """A branch keeps the records, and the best weights so far, of the run that it leaves."""
    for name in ("metrics.jsonl", "best.safetensors", "best_ema.safetensors"):
        path = source / name
        if not path.is_file():
            continue
        if (
            path.suffix == ".jsonl"
            or read_header(path).get("best", {}).get("step", step + 1) <= step
        ):
            with atomic(folder / name) as scratch:
                shutil.copyfile(path, scratch)


def _clear_false_start(request: Request) -> None:
    """A run that died before its first checkpoint leaves best weights that are not this run's."""
    folder = request.output
    started = read_document(folder / "summary.json").get("status") in ("running", "diverged")
    if started or request.settings.resume is not None:
        log.info(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    for path in (folder / "best.safetensors", folder / "best_ema.safetensors"):
        if path.exists() and not started:
            raise UserError(f"a new run would overwrite {path}. Choose another --output.")
        path.unlink(missing_ok=True)


def _compile_only(request: Request, ranks: Ranks) -> int:
    s = request.settings
    if s.device != "ipu":
        request = request.changed(compile=True)
    if s.data_path and not Path(s.data_path).exists():
        log.info(f"{s.data_path} is not on this host, so the shapes come from the settings.")
        request = request.changed(data_path=None)
    source = _starting_weights(request, ranks)
    backend, splits = _prepare(
        request.changed(max_steps=None), ranks, source.spec if source else None
    )
    explain(backend.plan)
    if splits.facts is None and request.task == "finetune" and not s.nb_classes:
        log.warning(
            f"Compiling for {len(backend.plan.spec.classes)} classes. The real run misses the "
            "cache unless it has as many: pass --nb_classes."
        )
    began = time.monotonic()
    with backend.in_use():
        Run(backend, splits, Recorder(), None)
    where = "The IPU Model keeps no cache." if s.ipu_model else f"Cache: {backend.plan.cache_dir}"
    log.info(f"Compiled in {time.monotonic() - began:.1f} s. {where}")
    return 0
