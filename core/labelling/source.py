"""The features that images are chosen by. They are `fit`'s own, so it finds them in the store."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np

from ...util.config.architecture import DataFacts
from ...util.config.request import Request
from ...util.data.codecs.kept_decodes import keeping_decodes
from ...util.data.digests import digests
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.process.ranks import Ranks
from ...util.tracking.log import quietly
from ..backends.choice import choose_device
from ..features.banks import with_settled_bank
from ..features.solved_head import head_of
from ..features.sources import as_source, part_weights, thumbnail_preprocessing
from ..features.thumbnails import thumbnails
from ..fit.devices import Devices
from ..fit.recipes import own_model
from ..fit.starts import starts_for
from ..label_kinds import kind_for
from ..weights import Weights

#: The images whose decodes are kept at once.
_AT_A_TIME = 1024

log = logging.getLogger("ipumae")


def on_one_device(request: Request, command: str) -> Request:
    request, launch = choose_device(request)
    if launch.size > 1:
        raise UserError(f"{command} is a small job for one process: start it with no launcher.")
    return request


def first_start(reference: str | None, facts: DataFacts) -> Weights | None:
    """The weights that are named, or `fit`'s first. None stands for random features."""
    if starts := starts_for([reference] if reference else [], facts, "cpu"):
        try:
            return starts[0].weights
        except UserError as error:
            if reference:
                raise
            log.warning(f"Going on with random features, which choose less well: {error}")
    return None


def classes_of(start: Weights | None) -> tuple[str, ...]:
    """Those of a fit's classifier. Other weights give only features."""
    if start and start.limits and kind_for(start.spec).has_probabilities:
        return start.spec.classes
    return ()


def display_reader(request: Request, facts: DataFacts) -> Reader:
    fed = thumbnail_preprocessing(request, _with_two_classes(facts))
    return Reader(fed, "float32" if facts.deep else "uint8", request.settings.max_pixels)


def _with_two_classes(facts: DataFacts) -> DataFacts:
    """Features do not depend on the classes, but a model is refused without any."""
    return facts if facts.classes else dataclasses.replace(facts, classes=("0", "1"))


class Source:
    """Use it inside `devices.leading()`. A fit's classifier stays whole, and gives its answers."""

    def __init__(self, start: Weights | None, request: Request, facts: DataFacts) -> None:
        self.reader = display_reader(request, facts)
        flags = {} if start else own_model(request.settings)[1]
        self.classes = classes_of(start)
        if start and self.classes:
            self.weights = start
        else:
            with quietly():
                self.weights = as_source(start, request.changed(**flags), _with_two_classes(facts))
        self.devices = Devices(request.changed(pixel_type=self.reader.pixel_type), Ranks())

    def settle(self, *sets: Samples) -> None:
        """Call it before any features. Any first part of each set is a fair sample."""
        if not self.classes:
            self.weights = with_settled_bank(self.weights, sets, self.devices.bank_tokens)

    @property
    def part_weights(self) -> list[np.ndarray]:
        return part_weights(self.weights.spec)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """[images, classes]"""
        if not self.classes:
            return features[:, :0]
        return kind_for(self.weights.spec).beliefs(head_of(self.weights)(features))

    def look_at(
        self, samples: Samples, keys: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Features, thumbnails, and which images have both. `keys` are their digests."""
        keys = digests(samples) if keys is None else keys
        parts = []
        for rows in np.split(np.arange(len(keys)), range(_AT_A_TIME, len(keys), _AT_A_TIME)):
            with keeping_decodes():
                small = thumbnails(part := samples.subset(rows), keys[rows], self.reader.spec)
                features = self.devices.features(self.weights, part, keys[rows], np.inf, 0)
            parts.append((features.values, small.values, features.found & small.found))
        values, thumbnail_values, found = map(np.concatenate, zip(*parts))
        return values, thumbnail_values, found
