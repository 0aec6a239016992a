"""Resuming when some of the data's files have changed."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Collection

import numpy as np

from ...util.config.request import Request
from ...util.config.schedule import Schedule, updates_per_epoch
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.io.run_folder import read_document
from ...util.tracking.log import quietly
from ..planning.plan import Plan
from . import file_lists
from .checkpoint import Checkpoint
from .splits import Splits, open_whole, with_pool


def split_as_before(request: Request, splits: Splits, checkpoint: Checkpoint) -> Splits:
    """Keeps the run's split. A new draw would move trained images into validation."""
    s, data = request.settings, splits.data
    if not (splits.held_out or s.max_labels or s.max_val):
        return splits
    with quietly():
        whole = open_whole(request)
    trained = file_lists.stored(checkpoint.files, "training")
    scored: Collection[str] = (
        file_lists.stored(checkpoint.files, "validation")
        or read_document(Path(request.output, "split.json")).get("val")
        or ()
    )
    train, val, held_out = whole.train, data.val, splits.held_out
    if held_out and scored:
        is_held = _among(train, scored)
        val = train.subset(is_held)
        if train.groups is not None:  # A new image of a held-out patient must not be trained on.
            is_held = np.isin(train.groups, train.groups[is_held])
        train, held_out = train.subset(~is_held), {**held_out, "val": list(val.names)}
    elif held_out:
        raise UserError(
            "its files have changed, and split.json, which lists those held out, is gone."
        )
    elif s.max_val and whole.val and scored:
        val = whole.val.subset(_among(whole.val, scored))
    if s.max_labels or (held_out and s.max_val):
        train = train.subset(_among(train, trained or set(data.train.names)))
    if not len(train):
        raise UserError("none of its training images is left.")
    with quietly():
        data = with_pool(s, dataclasses.replace(data, train=train, val=val))
    return dataclasses.replace(splits, data=data, held_out=held_out)


def _among(samples: Samples, names: Collection[str]) -> np.ndarray:
    known = set(names)
    return np.array([name in known for name in samples.names], bool)


def changes(splits: Splits, checkpoint: Checkpoint) -> list[str]:
    lines, parts = [], file_lists.parts_of(splits.data)
    for split, (count, digest) in splits.digest().items():
        old_count, old_digest = checkpoint.record.data.get(split, (0, None))
        if digest != old_digest:
            lines.append(f"the {split} file list changed ({old_count} -> {count} images)")
            before = file_lists.stored(checkpoint.files, split) if old_count else {}
            if before is None:
                lines.append("  names, sizes and labels count; this checkpoint does not list them")
            else:
                named = file_lists.differences(before, parts[split])
                lines += [f"  {line}" for line in named or ["in its order or its groups"]]
    return lines


def with_old_schedule(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """An epoch keeps its number of updates, so the learning rate follows the same curve."""
    images = checkpoint.record.data["training"][0]
    updates = updates_per_epoch(plan.settings, images, plan.batch.total)
    updates = int(checkpoint.files.get("updates_per_epoch", updates))
    return dataclasses.replace(plan, schedule=Schedule.of(plan.settings, updates))
