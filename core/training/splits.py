"""Opening a run's data, and settling its splits."""

from __future__ import annotations

import dataclasses
import logging
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...util.config.architecture import DataFacts, Statistics
from ...util.config.request import Request
from ...util.config.rules import consistent
from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec
from ...util.data.batches.batch_fields import are_known, target_scale
from ...util.data.choices import Choices
from ...util.data.dataset import DataSet
from ...util.data.generated import generated_data
from ...util.data.images.statistics import band_statistics, survey
from ...util.data.labels import check_val_classes
from ...util.data.migrations import EDITION, RULES
from ...util.data.omissions import warn_of_pages
from ...util.data.opening import open_data
from ...util.data.pool import open_pool
from ...util.data.samples import Samples
from ...util.data.selection import Selection
from ...util.data.splitting import hold_out, take_labels
from ...util.errors import UserError
from ..features.folds import numbered_folds
from ..label_kinds import kind_of
from ..planning.plan import GENERATED_BATCHES, Plan
from .label_checks import with_copies_grouped

DEFAULT_VAL_SPLIT = 0.1
_GENERATED_VAL_IMAGES = 256
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Splits:
    data: DataSet
    #: None for generated data, which is made to fit the plan.
    facts: DataFacts | None = None
    #: For split.json, where the validation images were held out of the training ones.
    held_out: dict[str, Any] | None = None

    def digest(self) -> dict[str, Any]:
        parts = {"training": self.data.train, "validation": self.data.val}
        parts.update({"unlabelled": self.data.pool} if self.data.pool else {})
        return {
            name: [len(part), part.fingerprint()] if part else [0, None]
            for name, part in parts.items()
        }


def open_whole(request: Request, edition: int = EDITION) -> DataSet:
    s = request.settings
    assert s.data_path
    data = open_data(
        s.data_path,
        labelled=request.task == "finetune",
        multi_label=s.multi_label,
        regression=bool(s.regression),
        ignore_labels=s.ignore_labels,
        nodata=s.nodata,
        has_pool=_pool_is_in_data(s),
        choices=_choices(s, edition),
    )
    if not len(data.train):
        raise UserError(f"{s.data_path} has no training images: add a train/ folder or split.")
    if request.task == "finetune" and RULES[edition].checks_val_classes:
        check_val_classes(data, s.data_path)
    return data


def _choices(s: Settings, edition: int) -> Choices:
    """The flags may be meant for a second source."""
    has_other = s.unlabelled and not _pool_is_in_data(s)
    is_folder = os.path.isdir(os.path.expanduser(s.data_path or ""))
    shared = bool(s.probe_data or (has_other and is_folder))
    return Choices.of(s, shared=shared, edition=edition)


def with_multi_label(request: Request, data: DataSet) -> Request:
    """Turns --multi_label on if the data itself gives an image several labels."""
    s, labels = request.settings, data.train.labels
    if s.multi_label or labels is None or kind_of(labels).flag != "multi_label":
        return request
    unset = dict.fromkeys({"loss", "best_metric"} - request.typed)
    return consistent(request.changed(multi_label=True, **unset))


def open_splits(
    request: Request,
    data: DataSet | None = None,
    source: ModelSpec | None = None,
    edition: int = EDITION,
) -> Splits:
    """`source` is the model that the run starts from."""
    s, labelled, held_out = request.settings, request.task == "finetune", None
    data = data or open_whole(request)
    fraction = DEFAULT_VAL_SPLIT if s.val_split is None and labelled else s.val_split
    fingerprint, whole = data.train.fingerprint(), len(data.train)
    is_divided = s.fold or s.solve_head or (fraction and data.val is None)
    if labelled and is_divided and not s.selection and RULES[edition].groups_copies:
        grouped = with_copies_grouped(data.train, s, facts_of(s, data, source))
        data = dataclasses.replace(data, train=grouped)
    if s.selection:
        data = Selection.load(Path(s.selection)).applied_to(with_pool(s, data, edition))
    elif data.val is not None or s.fold:
        if s.val_split:
            reason = f"{s.data_path} has a validation split of its own"
            request.without("val_split", reason)
            log.info(f"val_split is set aside: {reason}.")
    elif fraction:
        data, held_out = with_held_out(data, fraction, split_seed(s))
        held_out["fingerprint"] = fingerprint
    if held_out is None and not s.fold and "split_seed" in request.typed:
        log.info("--split_seed is set aside: nothing is held out.")
    if s.max_labels and not s.selection:
        if s.max_labels > len(data.train):
            raise UserError(f"--max_labels {s.max_labels} exceeds the {len(data.train)} images.")
        chosen = take_labels(data.train, s.max_labels, s.seed)
        data = dataclasses.replace(data, train=data.train.subset(chosen))

    if s.fold:
        data, held_out = _with_fold(data, s.fold, split_seed(s))
        held_out.update({} if s.max_labels else {"fingerprint": fingerprint})
    data = data if s.selection else with_pool(s, data, edition)
    if s.max_val and not data.val:
        request.without("max_val", "there are no validation images")
    elif s.max_val and data.val:
        chosen = take_labels(data.val, s.max_val, split_seed(s))
        data = dataclasses.replace(data, val=data.val.subset(chosen))
    if not s.test:
        data = dataclasses.replace(data, test=None)
    facts = dataclasses.replace(facts_of(s, data, source), selected_from=whole * bool(s.selection))
    if s.pages_as_bands is None and not facts.pages_as_bands:
        warn_of_pages(data.train, s.max_pixels)
    return Splits(data, facts, held_out)


def facts_of(s: Settings, data: DataSet, source: ModelSpec | None) -> DataFacts:
    pages = s.pages_as_bands
    if pages is None:
        pages = bool(source and source.preprocessing.pages_as_bands)
    seen = survey(data.train, bands=s.bands, max_pixels=s.max_pixels, pages_as_bands=pages)
    return DataFacts(
        images=len(data.train),
        classes=data.classes,
        size=seen.size,
        file_bands=seen.file_bands,
        channels=seen.channels,
        deep=seen.deep,
        target_scale=target_scale(data.train.labels),
        measure=partial(_measure, data.train, s.max_pixels, pages, seen.white_level),
        pages_as_bands=pages,
        white_level=seen.white_level,
    )


def with_pool(s: Settings, data: DataSet, edition: int = EDITION) -> DataSet:
    if not s.unlabelled:
        return data
    pool = open_pool(s.unlabelled, data, _pool_is_in_data(s), s.nodata, _choices(s, edition))
    return dataclasses.replace(data, pool=pool)


def _pool_is_in_data(s: Settings) -> bool:
    paths = (s.data_path, s.unlabelled)
    return all(paths) and len({os.path.realpath(os.path.expanduser(str(x))) for x in paths}) == 1


def split_seed(s: Settings) -> int:
    return s.seed if s.split_seed is None else s.split_seed


def with_held_out(data: DataSet, fraction: float, seed: int) -> tuple[DataSet, dict[str, Any]]:
    whole = data.train
    train, val = hold_out(whole, fraction, seed)
    if not len(val) or not len(train):
        raise UserError(
            f"{len(whole)} images are too few to hold out {fraction:g} of them. Add a val/ "
            "folder, or pass --val_split 0."
        )
    log.info(
        f"There is no validation split, so a seeded {100 * fraction:g}% is held out: {len(val)} of "
        f"{len(whole)} images."
    )
    record = {"fingerprint": whole.fingerprint(), "fraction": fraction, "seed": seed}
    record["val"] = [whole.names[int(index)] for index in val]
    return dataclasses.replace(data, train=whole.subset(train), val=whole.subset(val)), record


def fold_numbers(samples: Samples, seed: int) -> np.ndarray:
    """Each image's fold, from 1, as a solved head splits them; 0 if it is in none."""
    labels, numbers = np.asarray(samples.labels), np.zeros(len(samples), int)
    known = np.flatnonzero(are_known(labels))
    groups = None if samples.groups is None else samples.groups[known]
    for number, (_, unseen) in enumerate(numbered_folds(labels[known], groups, seed), 1):
        numbers[known[unseen]] = number
    return numbers


def _with_fold(data: DataSet, fold: int, seed: int) -> tuple[DataSet, dict[str, Any]]:
    whole = data.train
    numbers = fold_numbers(whole, seed)
    if fold > numbers.max():
        raise UserError(f"--fold {fold}: these images or groups make only {numbers.max()} folds.")
    train, val = whole.subset(numbers != fold), whole.subset(numbers == fold)
    log.info(f"Fold {fold} of {numbers.max()} is held out: {len(val)} of {len(whole)} images.")
    record = {
        "fingerprint": whole.fingerprint(),
        "fold": fold,
        "seed": seed,
        "val": list(val.names),
    }
    return dataclasses.replace(data, train=train, val=val), record


def generated_splits(plan: Plan) -> Splits:
    total = plan.batch.total
    data = generated_data(plan.spec, GENERATED_BATCHES * total, min(total, _GENERATED_VAL_IMAGES))
    return Splits(dataclasses.replace(data, pool=data.train if plan.settings.unlabelled else None))


def _measure(
    samples: Samples,
    max_pixels: int,
    pages: bool,
    white: float | None,
    channels: int,
    bands: Any,
    nodata: float | None,
) -> Statistics:
    return band_statistics(
        samples,
        in_chans=channels,
        bands=bands,
        nodata=nodata,
        max_pixels=max_pixels,
        pages_as_bands=pages,
        white_level=white,
    )
