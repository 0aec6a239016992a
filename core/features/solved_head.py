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
from ..evaluation.ridge import Linear
from ..evaluation.scorer import Scored, Scorer
from ..evaluation.scores import linear_batches
from ..models import build, outline
from ..planning.plan import Plan
from ..weights import Weights
from .frozen_model import FrozenModel
from .linear_probe import solve

log = logging.getLogger("ipumae")


def with_head(spec: ModelSpec, tensors: Tensors, head: Linear, layer: str = "") -> Tensors:
    """The head is given in the labels' units. `layer` names another than the network's own."""
    network, (mean, std) = outline(spec), spec.classifier.target_scale
    tensors, layer = dict(tensors), layer or network.head_name
    for name, values in (("weight", head.weight / std), ("bias", (head.bias - mean) / std)):
        shape = network.get_parameter(f"{layer}.{name}").shape
        tensors[f"{layer}.{name}"] = torch.from_numpy(values).float().reshape(shape)
    return tensors


def head_of(weights: Weights, in_label_units: bool = True) -> Linear:
    layer = outline(weights.spec).head_name
    weight, bias = (weights.tensors[f"{layer}.{name}"].double() for name in ("weight", "bias"))
    mean, std = weights.spec.classifier.target_scale if in_label_units else (0.0, 1.0)
    return Linear(std * weight.flatten(1).numpy(), std * bias.numpy() + mean)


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
            lambda: solve(rows.outputs, labels, read.groups, spec.classes, s.seed)
        )
        #: The starting tensors, with the new head.
        self.tensors = with_head(spec, self.model.weights.tensors, found.head)

        #: The training images' scores, each from the fold that left it out.
        self.cross_validated: Scored | None = None
        note = "too few to cross-validate"
        if found.held_out is not None:
            held_out = dataclasses.replace(rows, outputs=found.held_out)
            self.cross_validated = self.scorer.of_logits(samples, held_out)
            note = f"cross-validated: {self.cross_validated}"
        log.info(f"Solved the head on {len(read):,} images; {note}")

    def score(self, samples: Samples) -> Scored:
        rows = self.features(samples)
        head = self.solution.head
        batches = linear_batches(rows.outputs, head.weight, head.bias, rows.indices)
        return self.scorer.of_logits(samples, rows, batches)
