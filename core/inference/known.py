"""The labels that a user has for some of the images to predict."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass

import numpy as np

from ...util.config.spec import ModelSpec
from ...util.data.batches.batch_fields import are_known
from ...util.data.choices import Choices
from ...util.data.dataset import DataSet
from ...util.data.digests import UNREADABLE, digests
from ...util.data.labels import build_dataset
from ...util.data.listing import TRAIN
from ...util.data.opening import list_source
from ...util.data.samples import Samples
from ...util.data.strings import some
from ...util.data.tables.column_roles import has_model_answers
from ...util.errors import UserError, did_you_mean
from ..label_kinds import kind_of
from ..weights.classes import as_anomaly_classes, find
from .engine import Engine


@dataclass(frozen=True)
class Known:
    """The labelled images of a pile."""

    #: Where they are in it, in order.
    rows: np.ndarray
    #: [rows, outputs]: the outputs of a model that is always right. A label that is unknown is NaN.
    targets: np.ndarray
    is_random: np.ndarray
    #: Whether some count as random only because the table does not say how they were picked.
    is_assumed: bool = False

    @classmethod
    def none(cls, outputs: int) -> Known:
        return cls(np.zeros(0, int), np.zeros((0, outputs)), np.zeros(0, bool))

    @classmethod
    def read(cls, table: str, samples: Samples, engine: Engine, choices: Choices) -> Known:
        """An image is matched by its path, or else by its content."""
        spec = engine.spec
        choices = choices.but(
            labelled=True, regression=spec.regression, shared=True, keeps_table=True
        )
        listing = list_source(table, choices)
        if listing.layout.table and has_model_answers(listing.layout.table.columns):
            raise UserError(
                f"--labels {table} holds a model's answers, in the rows whose source is model. "
                "Pass the table of your own labels."
            )
        picked = listing.layout.columns.get("picked")
        is_assumed = not picked or not {x.lower() for x in picked.cells()} <= {"random", "model"}
        layout = dataclasses.replace(listing.layout, splits=np.full(len(listing.samples), TRAIN))
        listing = dataclasses.replace(listing, layout=dataclasses.replace(layout, split_problem=""))
        data = build_dataset(
            listing, True, spec.multi_label, (), not spec.multi_label, regression=spec.regression
        )
        if spec.classifier.normal_only and engine.limits and engine.limits.claims:
            names = as_anomaly_classes(data.classes, engine.limits.claims["normal_names"])
            data = dataclasses.replace(data, classes=names)
        given = _in_the_models_classes(data, spec, table)
        given = given.subset(are_known(np.asarray(given.labels)))
        places = _places(given, samples)
        if not (places >= 0).any():
            raise UserError(
                f"--labels {table} has no label for any of these images. It lists "
                f"{given.name(0)}, and the first here is {samples.name(0)}."
            )
        rows, labels = np.flatnonzero(places >= 0), np.asarray(given.labels)[places[places >= 0]]
        targets = kind_of(labels).targets(labels, len(spec.classes)).astype(np.float64)
        if spec.multi_label:
            targets[labels < 0] = np.nan
        is_random = np.ones(len(given), bool) if given.chosen is None else ~given.chosen
        # A copy of a random pick has its label, but was not picked itself.
        is_first = np.isin(np.arange(len(rows)), np.unique(places[rows], return_index=True)[1])
        return cls(rows, targets, is_random[places[rows]] & is_first, is_assumed)

    def among(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these images have labels, and where in `rows` those are."""
        is_known = np.isin(indices, self.rows)
        return is_known, np.searchsorted(self.rows, indices[is_known])


def _in_the_models_classes(data: DataSet, spec: ModelSpec, table: str) -> Samples:
    if spec.regression:
        return data.train
    places = find(spec.classes, data.classes)
    if lacking := [name for name, place in zip(data.classes, places) if place is None]:
        raise UserError(
            f"--labels {table} has classes that the model lacks: {some(map(repr, lacking))}."
            f"{did_you_mean(lacking[0], spec.classes)} Correct them, or fit again."
        )
    names = tuple(spec.classes[place or 0] for place in places)
    return DataSet(data.train, None, None, names).with_classes(spec.classes).train


def _places(given: Samples, samples: Samples) -> np.ndarray:
    """For each of the samples, its place among those that are given, or -1."""
    by_path = {os.path.abspath(given.name(n)): n for n in range(len(given))}
    places = np.array(
        [by_path.get(os.path.abspath(samples.name(n)), -1) for n in range(len(samples))]
    )
    lost = np.setdiff1d(np.arange(len(given)), places)
    alike = np.flatnonzero((places < 0) & np.isin(samples.sizes, given.sizes[lost]))
    if len(alike):
        by_content = dict(zip(digests(given.subset(lost)).tolist(), lost.tolist()))
        by_content.pop(UNREADABLE, None)
        places[alike] = [by_content.get(x, -1) for x in digests(samples.subset(alike)).tolist()]
    return places
