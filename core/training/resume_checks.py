"""Checking that a resume continues the run that wrote the checkpoint."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import shlex
from functools import partial
from typing import Any

from ...util.config.auto_defaults import auto_default_names
from ...util.config.fields import fields_of
from ...util.config.flags import show
from ...util.config.request import Request, as_plain
from ...util.config.settings import Settings, tagged
from ...util.data.migrations import EDITION
from ...util.errors import UserError
from ...util.io.addresses import concealed
from ...util.process.ranks import Ranks
from ..backends.protocol import Backend
from ..planning.plan import Plan
from .assembly import backend_for, planned
from .changed_data import changes, split_as_before, with_old_schedule
from .checkpoint import Checkpoint, Record
from .splits import Splits

log = logging.getLogger("ipumae")


def prepare_resume(
    request: Request, ranks: Ranks, checkpoint: Checkpoint
) -> tuple[Backend, Splits]:
    request = _continuing(request, checkpoint.record)
    try:
        plan, splits = _planned_as_stored(request, ranks, checkpoint)
        if splits.facts and splits.digest() != checkpoint.record.data:
            splits = ranks.on_rank_0(partial(split_as_before, plan.request, splits, checkpoint))
        backend = backend_for(plan, ranks)
    except UserError as error:
        raise _refusal(request, str(error)) from None
    _check_same_run(backend.plan, splits.digest(), checkpoint.record)
    _check_same_data(request, splits, checkpoint)
    backend.plan = with_old_schedule(backend.plan, checkpoint)
    asked, batch = request.settings.gradient_accumulation_count, backend.plan.batch
    if asked not in (None, batch.accumulation):
        log.info(
            f"The run's global batch of {batch.total} stands, so the accumulation here is "
            f"{batch.accumulation}, not {asked}."
        )
    old, new = checkpoint.weights.spec.classes, backend.plan.spec.classes
    if old != new:
        changed = ", ".join(sorted(set(old) ^ set(new))[:5])
        raise _refusal(request, f"the classes differ: {changed}")
    return backend, splits


def _planned_as_stored(request: Request, ranks: Ranks, stored: Checkpoint) -> tuple[Plan, Splits]:
    """A run of an earlier release knows its data by that release's rules, and keeps to them."""
    spec = stored.weights.spec

    def is_same(plan: Plan, splits: Splits) -> bool:
        return (splits.digest(), plan.spec.classes) == (stored.record.data, spec.classes)

    def by_earlier_rules() -> tuple[Plan, Splits] | None:
        for edition in range(EDITION - 1, 0, -1):
            with contextlib.suppress(UserError):
                if is_same(*(found := planned(request, ranks, spec, edition=edition))):
                    log.info("The run goes on with the files and the order of classes that it had.")
                    return found
        return None

    try:
        now = planned(request, ranks, spec)
    except UserError:
        if earlier := by_earlier_rules():
            return earlier
        raise
    return now if is_same(*now) else by_earlier_rules() or now


def _continuing(request: Request, record: Record) -> Request:
    if record.task != request.task:
        raise UserError(
            f"{request.output} holds a {record.task} run. To start from its weights, pass "
            f"--finetune {shlex.quote(str(request.output))} with another --output."
        )
    unset = [name for name in tagged("settled") if getattr(request.settings, name) is None]
    unset = [name for name in unset if name in record.settings]
    paths = (request.settings.finetune or "", record.settings["finetune"] or "")
    if all(paths) and len({os.path.realpath(os.path.expanduser(path)) for path in paths}) == 1:
        unset.append("finetune")  # The same place, spelt another way.
    if request.settings.auto_defaults:
        unset += auto_default_names(request.task) - request.asked
    fields, stored = fields_of(Settings), {**as_plain(Settings(), record.task), **record.settings}
    standing = {name: fields[name].read(stored[name], name) for name in unset}
    return request.changed(**standing, auto_defaults=False)


def _check_same_run(plan: Plan, data: dict[str, Any], record: Record) -> None:
    """Refuse a change to what the run computes, and log any other."""
    fields, now = fields_of(Settings), as_plain(plan.settings, record.task)
    before = {
        **as_plain(Settings(pages_as_bands=False, regression=False), record.task),
        **{n: concealed(x) if isinstance(x, str) else x for n, x in record.settings.items()},
    }
    changed = {
        name: f"{name}: {show(before[name])} -> {show(value)}"
        for name, value in now.items()
        if value != before[name] and name not in tagged("uncompared")
    }
    refused = [text for name, text in changed.items() if not fields[name].rule.movable]
    iterations = before["device_iterations"]
    hold = math.ceil(before["optimizer_step"] / iterations) * iterations
    if hold != plan.schedule.hold:
        refused.append(f"updates for which a learning rate is held: {hold} -> {plan.schedule.hold}")
    if "unlabelled" in record.data.keys() - data.keys():
        refused.append("the run has --unlabelled images")
    if refused:
        raise _refusal(plan.request, "\n  ".join(["these differ:", *refused]))
    if changed:
        log.info(f"Changed for this resume: {'; '.join(changed.values())}")


def _check_same_data(request: Request, splits: Splits, checkpoint: Checkpoint) -> None:
    lines = changes(splits, checkpoint)
    if lines and not request.settings.accept_changed_data:
        remedy = (
            "Restore the files, or add --accept_changed_data to continue from step "
            f"{checkpoint.record.tally.step} with the data as it is now."
        )
        raise _refusal(request, "\n  ".join(["its data has changed:", *lines]) + f"\n{remedy}")
    if lines:
        log.info("\n  ".join(["Continuing with changed data:", *lines]))
        checkpoint.record.tally.unreadable.clear()  # These are places in the old list.


def _refusal(request: Request, reason: str) -> UserError:
    folder = shlex.quote(str(request.settings.resume or request.output))
    return UserError(
        f"cannot resume the run in {folder}: {reason}\nTo start a new run from its weights, pass "
        f"--finetune {folder} with another --output."
    )
