"""A linear head, solved on its backbone's frozen features."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import torch

from ...util.config.spec import ModelSpec
from ...util.data.batches.batch_fields import are_known
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.process.ranks import Ranks
from ..backends.protocol import Tensors
from ..evaluation.logistic import solve
from ..evaluation.scorer import Scored, Scorer
from ..evaluation.scores import linear_batches
from ..models import build, outline
from ..planning.plan import Plan
from ..weights import Weights
from .frozen_model import FrozenModel

log = logging.getLogger("ipumae")


def with_head(spec: ModelSpec, tensors: Tensors, weight: np.ndarray, bias: np.ndarray) -> Tensors:
    """The head is given in the labels' units."""
    tensors = dict(tensors)
    layer = outline(spec).head_name
    mean, std = spec.classifier.target_scale
    for name, values in ((f"{layer}.weight", weight / std), (f"{layer}.bias", (bias - mean) / std)):
        tensors[name] = torch.from_numpy(values).float().reshape(tensors[name].shape)
    return tensors


class SolvedHead:
    def __init__(self, plan: Plan, ranks: Ranks, start: Tensors | None) -> None:
        self.plan, spec = plan, plan.spec
        network = build(spec, start, plan.settings.seed)
        network.check_linear_head("--linear_probe")
        start = start or {name: x.clone() for name, x in network.state_dict().items()}
        self.model = FrozenModel(plan.request, ranks, Weights(spec, start))
        #: It must be in use around `solve` and `score`.
        self.backend = self.model.backend

    def solve(self, samples: Samples) -> None:
        s, spec, extractor = self.plan.settings, self.plan.spec, self.model.extractor
        self.features = extractor.on_all_ranks
        self.scorer = Scorer(extractor.runner, spec.classes, s)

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
        self.solution = found = self.backend.ranks.on_rank_0(
            lambda: solve(rows.outputs, labels, read.groups, len(spec.classes), s.seed)
        )
        #: The starting tensors, with the new head.
        self.tensors = with_head(spec, self.model.weights.tensors, found.weight, found.bias)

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
