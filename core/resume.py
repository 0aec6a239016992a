"""Finding the checkpoint to go on from, and checking that this is still the same run."""

from __future__ import annotations

import logging
import math
import shlex
from pathlib import Path
from typing import Any

from ..util.config.fields import fields_of
from ..util.config.flags import show
from ..util.config.request import Request, as_plain
from ..util.config.settings import Settings
from ..util.errors import UserError
from ..util.files import writing
from ..util.run_folder import checkpoints_in
from ..util.tensorfile import DamagedFile
from .checkpoint import Checkpoint, Record
from .plan import Plan

log = logging.getLogger("ipumae")
# Left unset, these were worked out when the run began, and stand.
_STANDING = ("finetune", "epochs", "pixel_type", "layer_decay", "global_batch_size")
# What these lead to is compared instead.
_DERIVING = ("model", "blr", "cls_token", "optimizer_step")
_UNREMARKABLE = ("config", "resume", "output", "local_rank")


def find_checkpoint(request: Request) -> tuple[Path, Checkpoint] | None:
    """The output's newest whole checkpoint, or the one that --resume names for a new folder."""
    folder, asked = request.output, request.settings.resume
    own = _newest_whole(folder)
    if not asked:
        if own is None and (folder / "model.safetensors").exists():
            raise UserError(
                f"{folder} holds weights but no checkpoint, and a new run would overwrite them. "
                "Choose another --output."
            )
        return own
    path = Path(asked).expanduser().resolve()
    if own and (path in (folder.resolve(), own[0].resolve()) or own[1].record.origin == str(path)):
        return own
    if own:
        raise UserError(
            f"{folder} has a run at step {own[1].record.tally.step}, which --resume {asked} would "
            "overwrite. Give a new --output to branch, or leave --resume out to go on."
        )
    if path.is_file() and path.suffix == ".safetensors":
        return path, Checkpoint.load(path)
    found = _newest_whole(path) if path.is_dir() else None
    if found is None and path != folder.resolve():
        raise UserError(
            f"--resume {asked} is neither one of our checkpoints nor a run folder with one. To "
            "start from weights, pass them as --finetune."
        )
    return found


def _newest_whole(folder: Path) -> tuple[Path, Checkpoint] | None:
    paths = checkpoints_in(folder)
    for path in reversed(paths):
        try:
            return path, Checkpoint.load(path)
        except DamagedFile as damage:
            log.warning(f"Passing over a checkpoint: {damage}")
    if paths:
        raise UserError(
            f"every checkpoint in {folder} is damaged ({', '.join(p.name for p in paths)}). "
            "Restore one from a copy, or start again in another --output."
        )
    return None


def set_damaged_aside(folder: Path, resumed: Path) -> None:
    """Keep them, but not among the checkpoints, where they would push whole ones out."""
    for path in checkpoints_in(folder):
        if path.name > resumed.name:
            with writing(path):
                path.replace(path.with_suffix(".damaged"))


def continuing(request: Request, record: Record) -> Request:
    if record.task != request.task:
        raise UserError(
            f"{request.output} holds a {record.task} run. To start from its weights, pass "
            f"--finetune {shlex.quote(str(request.output))} with another --output."
        )
    unset = [name for name in _STANDING if getattr(request.settings, name) is None]
    return request.changed(**{name: record.settings[name] for name in unset})


def check_same_run(plan: Plan, data: dict[str, Any], record: Record) -> None:
    """Refuse a change to the run's maths, and log any other."""
    fields, now = fields_of(Settings), as_plain(plan.settings, record.task)
    before = {**as_plain(Settings(), record.task), **record.settings}
    changes = {
        name: f"{name}: {show(before[name])} -> {show(value)}"
        for name, value in now.items()
        if value != before[name] and name not in (*_DERIVING, *_UNREMARKABLE)
    }
    refused = [text for name, text in changes.items() if not fields[name].rule.movable]
    iterations = before["device_iterations"]
    hold = math.ceil(before["optimizer_step"] / iterations) * iterations
    if hold != plan.schedule.hold:
        refused.append(f"updates for which a rate is held: {hold} -> {plan.schedule.hold}")
    for split, (count, digest) in data.items():
        old_count, old_digest = record.data.get(split, (0, None))
        if digest != old_digest:
            refused.append(
                f"the {split} file list changed ({old_count} -> {count} images; names, sizes and "
                "labels count)"
            )
    if refused:
        raise refusal(plan.request, "\n  ".join(["these differ:", *refused]))
    if changes:
        log.info(f"Changed for this resume: {'; '.join(changes.values())}")


def refusal(request: Request, reason: str) -> UserError:
    folder = shlex.quote(str(request.settings.resume or request.output))
    return UserError(
        f"cannot resume the run in {folder}: {reason}\nTo start a new run from its weights, pass "
        f"--finetune {folder} with another --output."
    )
