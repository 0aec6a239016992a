"""`fit --normal_only`: a model of good images alone, which calls anything odder an anomaly."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ...util.config.architecture import DataFacts
from ...util.config.fitting import FitSettings
from ...util.config.keywords import command_line
from ...util.config.request import Request
from ...util.config.spec import BANK_SHELVES, ODDNESS_VALUES, ModelSpec
from ...util.data.batches.batch_fields import are_known
from ...util.data.choices import Choices
from ...util.data.dataset import DataSet
from ...util.data.digests import Unchanged
from ...util.data.images.reader import Reader
from ...util.data.listing import TRAIN
from ...util.data.opening import list_source
from ...util.data.samples import Samples
from ...util.data.splitting import lots_of
from ...util.data.strings import some
from ...util.errors import UserError
from ...util.io.files import write_json
from ...util.report.fit_page import SUMMARY_VERSION, write_fit_report
from ...util.report.pictures import heatmap_thumbnail
from ...util.tracking.log import quietly
from ..evaluation import copies
from ..evaluation.heatmaps import heatmaps
from ..evaluation.ridge import Linear
from ..features.banks import bank_of, with_bank
from ..features.evidence import Images, certain_groups
from ..features.novelty import most_oddness
from ..features.solved_head import with_head
from ..features.sources import as_source, thumbnail_preprocessing
from ..features.thumbnails import thumbnails
from ..models import build
from ..models.vit.patch_bank import IMAGES_A_SHELF
from ..training.splits import facts_of, open_whole
from ..weights import Weights, save_weights
from ..weights.classes import ANOMALY_CLASSES, means_normal
from ..weights.limits import Limits
from . import next_commands
from .budget import Budget
from .devices import Devices, Flags
from .folder import MODEL, REPORT, SUMMARY, Folder
from .starts import starts_for

LEAST_IMAGES, _MOST_IMAGES = 20, 1000
#: The bank is the whole model here, so it is larger than a classifier's.
_CENTRES_A_SHELF = 256
#: Of the time left: for the images that only set the limit.
_LIMIT_SHARE = 0.7
_SHOWN = 6

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Good:
    """The good images, each once, in an order in which any first part is a fair sample."""

    images: Images
    groups: np.ndarray
    facts: DataFacts
    #: What their labels call them, if they have any.
    names: tuple[str, ...]
    notes: list[str]


def fit_normal_only(
    own: FitSettings, flags: Flags, devices: Devices, folder: Folder, budget: Budget
) -> None:
    good = _good_images(own, devices.request)
    source, reference = _source(own, devices, good.facts)
    shelves = _dealt(good.groups)
    members = np.flatnonzero(shelves >= 0)
    tokens = devices.bank_tokens(
        source, Unchanged(good.images.samples, good.images.digests).subset(members)
    )
    if len(lost := members[~np.isfinite(tokens).all((1, 2, 3))]):
        raise UserError(f"the features of {good.images.samples.name(lost[0])} are not finite.")
    bank = bank_of(tokens, shelves[members], source.spec.vit.bank_blocks, _CENTRES_A_SHELF)
    source = with_bank(source, bank)

    # Only the bank's own images are recognised, so others of their groups would look too usual.
    others = np.flatnonzero(~np.isin(good.groups, good.groups[members]))
    held_out = good.images[np.r_[members, others]]
    seconds = _LIMIT_SHARE * budget.left
    features = devices.features(source, held_out.samples, held_out.digests, seconds, len(members))
    held_out = held_out[features.found]
    oddness = features.values[features.found, -ODDNESS_VALUES].astype(np.float64)
    (limit,) = most_oddness(oddness, np.zeros(len(oddness), int), 1, own.false_alarms / 100)
    weights = _model(source, limit, good, len(oddness), own.false_alarms)

    flags = next_commands.flags_of(own, flags)
    summary = {
        "format_version": SUMMARY_VERSION,
        "task": "fit",
        "status": "finished",
        "normal_only": True,
        "start": reference,
        "input_size": weights.spec.preprocessing.input_size,
        "images": len(good.images),
        "in_the_bank": len(members),
        "held_out": len(oddness),
        "flagged": int((oddness > limit).sum()),
        "false_alarms": own.false_alarms,
        "oddest": _oddest(weights, held_out.samples, np.exp(oddness - limit), devices.request),
        "notes": good.notes,
        "device": devices.request.settings.device,
        "seconds": budget.spent,
        "flags": flags,
        "commands": _commands(flags["output"]),
    }
    folder.save(budget.spent, finished=True)
    save_weights(folder.path / MODEL, weights)
    write_json(folder.path / SUMMARY, summary)
    write_fit_report(folder.path, folder.path / REPORT)
    log.info(
        f"Wrote {folder.path / MODEL}. It calls about {own.false_alarms:g}% of good images an "
        "anomaly. How many defects it catches is unknown until `evaluate` sees some. "
        f"See {folder.path / REPORT}."
    )


def compile_normal_only(own: FitSettings, devices: Devices) -> None:
    """A program depends on the size of its bank, and not on what that holds."""
    source, _ = _source(own, devices, _good_images(own, devices.request).facts)
    spec = source.spec.changed(patch_bank=_CENTRES_A_SHELF)
    devices.compile_features(Weights(spec, dict(build(spec).state_dict())))


def _good_images(own: FitSettings, request: Request) -> Good:
    s, notes = request.settings, []
    samples, names = _listed(own.data_path, request)
    if len(names) > 1:
        notes.append(f"All of these labels or folders are taken as good: {some(names)}.")
    facts = facts_of(s, DataSet(samples, None, None, ANOMALY_CLASSES), None)
    images = Images.of(samples, np.argsort(lots_of(samples.names), kind="stable")[:_MOST_IMAGES])
    fed = thumbnail_preprocessing(request, facts)
    small = thumbnails(images.samples, images.digests, fed)
    if unreadable := [images.samples.name(n) for n in np.flatnonzero(~small.found).tolist()]:
        if len(unreadable) > max(1, s.max_bad_fraction * len(images)):
            raise UserError(
                f"{len(unreadable):,} of {len(images):,} images are unreadable: "
                f"{some(unreadable)}. `ipumae check` says why."
            )
        notes.append(f"Files that cannot be read are left out: {some(unreadable)}.")
    is_kept = small.found & images.are_first_copies
    images, pixels = images[is_kept], small.values[is_kept]
    if len(images) < LEAST_IMAGES:
        raise UserError(
            f"--normal_only needs {LEAST_IMAGES} different good images, and {own.data_path} has "
            f"{len(images)}. Add more: 60 is a good start."
        )
    certain = certain_groups([images])[1]
    alike = copies.copies_among(pixels, fed.in_chans, np.zeros(len(images), int))
    alike = copies.joined(certain, alike)
    groups = next((x for x in (alike, certain) if len(np.unique(x)) >= BANK_SHELVES), None)
    if groups is not alike:
        notes.append(
            f"The images form fewer than {BANK_SHELVES} groups of near copies, or by their table. "
            "So the share of false alarms holds only for new images that are as much alike."
        )
    for note in notes:
        log.warning(note)
    return Good(images, np.arange(len(images)) if groups is None else groups, facts, names, notes)


def _listed(path: str, request: Request) -> tuple[Samples, tuple[str, ...]]:
    """The training images, and their labels' names. A label that marks defects is refused."""
    s = request.settings
    with quietly():
        try:
            data = open_whole(request)
        except UserError:
            if s.ignore_labels or s.label_column:
                raise
            listing = list_source(path, Choices.of(s).but(labelled=False))
            is_train = listing.layout.splits == TRAIN
            return listing.samples.subset(is_train) if is_train.any() else listing.samples, ()
    names = data.classes
    others = [name for name in names if not means_normal(name)]
    if others and len(others) < len(names):
        raise UserError(
            f"--normal_only would learn {some(map(repr, others))} as good too. Give only the good "
            "images, pass those labels to --ignore_labels, or leave --normal_only out."
        )
    return data.train.subset(are_known(np.asarray(data.train.labels))), names


def _source(own: FitSettings, devices: Devices, facts: DataFacts) -> tuple[Weights, str]:
    request = devices.request.changed(input_size=own.input_size)
    starts = starts_for(own.weights, facts, request.settings.device)
    if not starts or not starts[0].weights.spec.is_vit:
        raise UserError(
            "--normal_only compares patches, so it needs a pre-trained ViT for these images. Name "
            "one with --weights, such as a run of `ipumae pretrain`."
        )
    devices.take_pixels_as("float32" if facts.deep else "uint8")
    with quietly():
        return as_source(starts[0].weights, request, facts), starts[0].reference


def _dealt(groups: np.ndarray) -> np.ndarray:
    """Each image's shelf, or -1. A group lies on one shelf, and each gives one image by turns."""
    _, first, member = np.unique(groups, return_index=True, return_inverse=True)
    own = (first.argsort().argsort() % BANK_SHELVES)[member]
    turn = np.array([(member[:row] == member[row]).sum() for row in range(len(groups))])
    shelves = np.full(len(groups), -1)
    for shelf in range(BANK_SHELVES):
        rows = np.flatnonzero(own == shelf)
        shelves[rows[np.argsort(turn[rows], kind="stable")][:IMAGES_A_SHELF]] = shelf
    return shelves


def _model(source: Weights, limit: float, good: Good, count: int, false_alarms: float) -> Weights:
    """An ordinary classifier, whose odds of an anomaly are the image's oddness over the limit."""
    spec: ModelSpec = source.spec.changed(classes=ANOMALY_CLASSES, normal_only=True)
    weight = np.zeros((2, spec.pooled_width))
    weight[1, -ODDNESS_VALUES] = 1
    tensors = with_head(spec, source.tensors, Linear(weight, np.array([0, -limit])))
    unused = Linear(np.zeros((2, spec.vit.embed_dim)), np.zeros(2))
    tensors = with_head(spec, tensors, unused, "plain_head")
    pile = {"images": count, "statuses": {"unfamiliar": false_alarms, "unsure": 0}, "classes": []}
    look = np.zeros((1, 2 * spec.vit.embed_dim), np.float32)
    limits = Limits(
        least_probability=0.0,
        centre=look[0],
        directions=look,
        most_distance=2.0,  # No unit vector is so far from the origin.
        most_oddness=(limit,),
        claims={"pile": pile, "false_alarms": false_alarms, "normal_names": good.names},
    )
    learnt = np.union1d(good.images.digests, good.images.pixel_digests)
    return dataclasses.replace(
        source, spec=spec, tensors=tensors, published=False, trained_on=learnt, limits=limits
    )


def _oddest(
    weights: Weights, samples: Samples, scores: np.ndarray, request: Request
) -> list[dict[str, Any]]:
    """A defect among the good images raises the limit, so its user should look at these."""
    rows: Sequence[int] = np.argsort(-scores)[:_SHOWN].tolist()
    reader = Reader.of(weights.spec.preprocessing, request.settings)
    pixels = np.stack([reader.evaluation(samples.read(row)) for row in rows])
    maps = heatmaps(build(weights.spec, weights.tensors), pixels, [1] * len(rows))
    return [
        {"path": samples.name(row), "score": scores[row], "picture": heatmap_thumbnail(image, heat)}
        for row, image, heat in zip(rows, pixels, maps)
    ]


def _commands(output: str) -> dict[str, str]:
    predict = {"weights": output, "data_path": "NEW_IMAGES", "output": "predictions.csv"}
    evaluate = {"weights": output, "data_path": "CHECKED_IMAGES"}
    return {
        "predict": command_line("predict", {**predict, "heatmaps": "heatmaps"}),
        "evaluate": command_line("evaluate", evaluate),
    }
