"""A linear head, solved on its backbone's frozen features."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import torch

from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec
from ...util.data.fields import are_known
from ...util.data.images import Reader
from ...util.data.sources import Samples
from ...util.errors import UserError
from ..backends.protocol import Backend, Tensors
from ..evaluation.logistic import solve
from ..evaluation.scorer import Scored, Scorer
from ..evaluation.scores import linear_batches
from ..models import build, outline
from .extraction import Extractor

log = logging.getLogger("ipumae")


def with_head(spec: ModelSpec, tensors: Tensors, weight: np.ndarray, bias: np.ndarray) -> Tensors:
    """The head is given in the labels' units."""
    tensors, layer, (mean, std) = dict(tensors), outline(spec).head_name, spec.flat.target_scale
    for name, values in ((f"{layer}.weight", weight / std), (f"{layer}.bias", (bias - mean) / std)):
        tensors[name] = torch.from_numpy(values).float().reshape(tensors[name].shape)
    return tensors


class SolvedHead:
    def __init__(
        self, backend: Backend, s: Settings, start: Tensors | None, samples: Samples
    ) -> None:
        spec = backend.plan.spec
        network = build(spec, start, s.seed)
        start = start or {name: x.clone() for name, x in network.state_dict().items()}
        network.check_linear_head("--linear_probe")
        reader = Reader(spec.preprocessing, s.pixel_type or "uint8", s.max_pixels, s.fast_decode)
        extractor = Extractor(backend, spec, start, reader)
        self.features, self.scorer = extractor.everywhere, Scorer(extractor.runner, spec.classes, s)

        assert samples.labels is not None
        samples = samples.subset(are_known(samples.labels))
        rows = self.features(samples)
        self.unreadable = len(rows.unreadable)
        if self.unreadable > s.max_bad_fraction * len(samples):
            raise UserError(
                f"{self.unreadable} of the {len(samples)} training images are unreadable, "
                f"more than --max_bad_fraction {s.max_bad_fraction:g} of them. "
                f"One is {rows.unreadable[0]}"
            ).shared()
        read = samples.subset(rows.indices)
        labels = np.asarray(read.labels)
        self.solution = found = backend.ranks.by_first(
            lambda: solve(rows.outputs, labels, read.groups, len(spec.classes), s.seed)
        )
        #: The starting tensors, with the new head.
        self.tensors = with_head(spec, start, found.weight, found.bias)

        #: The training images' scores, each from the fold that left it out.
        self.cross_validated: Scored | None = None
        note = "too few to cross-validate"
        if found.held_out is not None:
            held_out = dataclasses.replace(rows, outputs=found.held_out)
            self.cross_validated = self.scorer.of_logits(samples, held_out)
            note = f"cross-validated: {self.cross_validated}"
        log.info(f"Solved the head on {len(read):,} images, with C = {found.strength:g}; {note}")

    def score(self, samples: Samples) -> Scored:
        rows = self.features(samples)
        found = self.solution
        batches = linear_batches(rows.outputs, found.weight, found.bias, rows.indices)
        return self.scorer.of_logits(samples, rows, batches)
