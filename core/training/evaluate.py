"""`finetune --eval`: score weights on the validation split, and train nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from ...util.config.architecture import SPEC_SETTINGS, choose_spec
from ...util.config.operating_point import Asked, with_thresholds
from ...util.config.recipes import layers_of
from ...util.config.request import Request, as_plain, merged
from ...util.config.settings import Settings, tagged
from ...util.config.spec import ModelSpec
from ...util.data.choices import Choices
from ...util.data.dataset import DataSet
from ...util.data.generated import generated_data
from ...util.data.images.statistics import survey
from ...util.data.migrations import EDITION
from ...util.data.opening import open_data
from ...util.data.samples import Samples
from ...util.data.strings import some
from ...util.errors import UserError
from ...util.io.run_folder import claimed, read_document, write_config
from ...util.process.ranks import Ranks
from ...util.report.checkup_words import findings
from ...util.tracking.log import logging_to
from ...util.tracking.recorder import recording
from ..evaluation.checkup import MOST_CHECKED, check_up
from ..evaluation.held_out import LEAST_RANDOM
from ..evaluation.scorer import Scored, Scorer
from ..features.evidence import Images
from ..features.frozen_model import FrozenModel
from ..features.thumbnails import MOST_DECODED
from ..label_kinds import kind_for
from ..weights import Weights, adapt, load_weights, match_classes
from ..weights.classes import are_named, as_anomaly_classes, find
from .splits import split_seed, with_held_out
from .summary import RunSummary, write_summary

_GENERATED_IMAGES = 256
_TITLES = {"val": "Validation", "test": "Test", "all": "All images"}
log = logging.getLogger("ipumae")


def score_only(request: Request, ranks: Ranks, threshold: Asked = None) -> int:
    s = request.settings
    weights = _as_asked(request, load_weights(s.resume or ""))
    weights = dataclasses.replace(weights, spec=with_thresholds(weights.spec, threshold))
    split, samples, classes, trained_on = "val", None, weights.spec.classes, 0
    if not s.compile_only:
        split, given, classes = ranks.on_rank_0(lambda: _images(request, weights))
        new = ranks.on_rank_0(lambda: _not_trained_on(given, weights, str(s.resume)))
        samples, trained_on = _fair_sample(new), len(given) - len(new)
    pixel_type = s.pixel_type or ranks.on_rank_0(lambda: _pixel_type(samples, weights.spec, s))
    model = FrozenModel(request.changed(pixel_type=pixel_type), ranks, weights)
    backend, network = model.backend, model.network()
    facts: dict[str, Any] = {}
    program = (
        network.describing().logits_and(network.descriptor) if weights.limits else network.logits()
    )
    with model.running(program) as runner:
        if samples is None:
            runner.compile()
            log.info(f"Compiled. Cache: {backend.plan.cache_dir}")
            return 0
        is_plain = not weights.limits and classes == weights.spec.classes
        if is_plain and len(samples) * len(classes) > MOST_CHECKED:
            scored = Scorer(runner, classes, s)(samples, weights.tensors)
        else:
            scored, facts = check_up(runner, weights, samples, classes, s)
    log.info(f"{_TITLES[split]}: {scored}")
    scored.warn_of_doubts(_TITLES[split])
    for line in findings(facts):
        log.info(line)
    summary: RunSummary = {
        "task": request.task,
        "status": "evaluated",
        "steps": 0,
        "weights": s.resume,
        "device": backend.plan.settings.device,
        "precision": backend.precision,
        "global_batch_size": backend.plan.batch.total,
        "bad_files": len(scored.unreadable),
    }
    facts.update(trained_on=trained_on, scored_split=split)
    facts["thresholds"] = weights.spec.classifier.thresholds
    ranks.on_rank_0(lambda: _write(request, scored, weights, summary, facts))
    return 0


def _fair_sample(samples: Samples) -> Samples:
    """Of a table from `label` or `review`: a model picked the other images for being hard."""
    chosen = samples.chosen
    if chosen is None or not chosen.any():
        return samples
    if (~chosen).sum() < LEAST_RANDOM:
        log.warning("A model picked nearly all of these images for being hard, so they score low.")
        return samples
    log.info(f"Only the {(~chosen).sum():,} images that were picked at random are scored.")
    return samples.subset(~chosen)


def _not_trained_on(samples: Samples, weights: Weights, reference: str) -> Samples:
    if weights.trained_on is None:
        return samples
    images = Images.of(samples, np.arange(len(samples)))
    seen = images.are_among(weights.trained_on, bool(weights.limits) or len(images) <= MOST_DECODED)
    names = some(map(samples.name, np.flatnonzero(seen).tolist()), 3)
    if seen.all():
        raise UserError(
            f"{reference} was trained on all {len(seen):,} of these images ({names}), so their "
            "score would flatter it. Give other labelled images; a fit's report has its own score."
        )
    if seen.any():
        log.warning(
            f"{reference} was trained on {seen.sum():,} of these {len(seen):,} images ({names}). "
            f"Only the other {(~seen).sum():,} are scored."
        )
    return samples.subset(~seen)


def _as_asked(request: Request, weights: Weights) -> Weights:
    """Flags may change how the weights are fed. A recipe's model settings do not count."""
    s, spec = request.settings, weights.spec
    if not spec.classes:
        raise UserError(
            f"{s.resume} has no classifier head to score. Train one with --finetune {s.resume}."
        )
    if s.regression and not spec.regression:
        raise UserError(f"{s.resume} predicts classes, so leave out --regression.")
    typed = {n: getattr(s, n) for n in request.typed & {*SPEC_SETTINGS, "model", "cls_token"}}
    task = {"eval": True, "multi_label": spec.multi_label}
    asked = choose_spec(Request("finetune", Settings(**{**task, **typed})), spec, None)
    fixed = [name for name in SPEC_SETTINGS if name not in (*tagged("feeding"), *weights.guessed)]
    differing = [name for name in fixed if getattr(asked.flat, name) != getattr(spec.flat, name)]
    if s.nb_classes not in (None, len(spec.classes)) and "nb_classes" in request.typed:
        differing.append("nb_classes")
    if differing:
        raise UserError(
            f"the flags give another {', '.join(differing)} than {s.resume} has. --eval needs no "
            "model flags: leave them out."
        )
    if asked != spec and spec.classifier.normal_only:
        raise UserError(f"the limit of {s.resume} holds only for its own size and crop.")
    return weights if asked == spec else _adapted(weights, asked, s.seed)


def _adapted(weights: Weights, spec: ModelSpec, seed: int) -> Weights:
    return Weights(spec, adapt(weights, spec, seed), trained_on=weights.trained_on)


def _pixel_type(samples: Samples | None, spec: ModelSpec, s: Settings) -> str:
    """As training chooses it, so that both give the same scores."""
    if samples is None:
        return "uint8"
    seen = survey(
        samples,
        bands=spec.preprocessing.bands,
        max_pixels=s.max_pixels,
        pages_as_bands=spec.preprocessing.pages_as_bands,
    )
    return "float32" if seen.deep else "uint8"


def _images(request: Request, model: Weights) -> tuple[str, Samples, tuple[str, ...]]:
    """Which of `_TITLES` is scored, its images, and the model's classes with any that it lacks."""
    s, spec = request.settings, model.spec
    if s.generated_data:
        return "all", generated_data(spec, _GENERATED_IMAGES, 1).train, spec.classes
    weights = Path(s.resume or "").expanduser()
    folders = (weights, weights.parent, weights.parent.parent)
    choices = _choices(s, folders)

    def opened(edition: int) -> DataSet:
        return open_data(
            s.data_path or "",
            labelled=True,
            **kind_for(spec).flags,
            ignore_labels=s.ignore_labels,
            nodata=spec.preprocessing.nodata,
            choices=choices.but(edition=edition),
        )

    data = opened(EDITION)
    prints = {read_document(folder / "split.json").get("fingerprint") for folder in folders} - {
        None
    }
    for edition in range(EDITION - 1, 0, -1):  # The run may be of an earlier release.
        if prints and data.train.fingerprint() not in prints:
            with contextlib.suppress(UserError):
                data = old if (old := opened(edition)).train.fingerprint() in prints else data
    if data.val is not None:
        if s.val_split:
            request.without("val_split", f"{s.data_path} has a validation split of its own")
    else:
        stored = _with_stored_split(data, folders)
        if stored.val is None and s.val_split and "val_split" in request.typed:
            stored, _ = with_held_out(data, s.val_split, split_seed(s))
        elif stored.val is not None and request.typed & {"val_split", "split_seed"}:
            log.info("Any other split would hold images that the run learnt from.")
        data = stored
    samples = data.val or data.test or data.train
    split = "val" if data.val else "test" if data.test else "all"
    if data.val is None:
        which = "test split" if data.test else "whole data set"
        log.info(f"There is no validation split, so the {which} is scored.")
    if spec.regression:
        return split, samples, spec.classes
    if spec.classifier.normal_only and model.limits and model.limits.claims:
        wanted = as_anomaly_classes(data.classes, model.limits.claims["normal_names"])
    else:
        wanted = _as_the_model_names_them(data.classes, spec.classes, str(s.resume))
    labelled = DataSet(samples, None, None, wanted)
    classes = (*spec.classes, *(name for name in wanted if name not in spec.classes))
    return split, labelled.with_classes(classes).train, classes


def _as_the_model_names_them(
    wanted: tuple[str, ...], known: tuple[str, ...], model: str
) -> tuple[str, ...]:
    """A class that the model lacks keeps its name. If it lacks them all, that is a mistake."""
    places = find(known, wanted)
    if not are_named(known) or all(place is None for place in places):
        places = list(match_classes(known, wanted, model))
    names = tuple(name if n is None else known[n] for name, n in zip(wanted, places))
    if len(set(names)) < len(names):
        match_classes(known, wanted, model)  # This says which two classes would be one.
    return names


def _choices(s: Settings, folders: Sequence[Path]) -> Choices:
    """With no flag of its own, the data is read as the weights' run read its data."""
    configs = [folder / "config.yml" for folder in folders if (folder / "summary.json").is_file()]
    if Choices.of(s).given() or not configs or not configs[0].is_file():
        return Choices.of(s)
    stored = merged(list(layers_of(str(configs[0]), "finetune").values()))
    choices = Choices.of(Settings(**stored), shared=True)
    if choices.given():
        log.info(f"As in {configs[0]}:{choices.typed()}")
    return choices


def _with_stored_split(data: DataSet, folders: Sequence[Path]) -> DataSet:
    """The images that these weights' run held out of this data, if it did."""
    for folder in folders:
        split, whole = read_document(folder / "split.json"), data.train
        held = set(split.get("val", ()))
        indices = [n for n in range(len(whole)) if whole.names[n] in held] if held else []
        if indices and split.get("fingerprint") == whole.fingerprint():
            log.info(f"Scoring the images that the run held out: see {folder / 'split.json'}.")
            return dataclasses.replace(data, val=whole.subset(indices))
        if indices and not data.test:
            log.warning(
                f"This looks like the data of the run in {folder}, but its files or labels differ, "
                "so the run's split is not used. The scores may count images that it learnt from."
            )
    return data


def _write(
    request: Request, scored: Scored, weights: Weights, summary: RunSummary, facts: dict[str, Any]
) -> None:
    s, folder = request.settings, request.output
    config = as_plain(s, request.task)
    with contextlib.ExitStack() as stack:
        stack.enter_context(claimed(folder))
        stack.enter_context(logging_to(folder / s.log))
        recorder = stack.enter_context(recording(folder, s, config))
        write_config(folder, request.task, config)
        recorder.record("eval", 0, scored.summary)
        recorder.document("scores.json", scored.details(facts["scored_split"], 0, weights.tensors))
        write_summary(recorder, summary, {**facts, "eval": scored.summary})
        recorder.report()
        log.info(f"The scores are in {folder}.")
