"""The ViT classifier."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ....util.config.spec import ModelSpec
from ..segments import Batch, Link, Program, Segment
from .encoder import Encoder

NEW_HEAD_STD = 2e-5
PROBE_EPS = 1e-6


class Classifier(Encoder):
    """With no classes it has no head, and serves only for features and as a start."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        norm = nn.LayerNorm(spec.embed_dim, eps=spec.norm_eps)
        self.add_module("fc_norm" if spec.global_pool else "norm", norm)
        if spec.classes:
            self.head = nn.Linear(spec.embed_dim, len(spec.classes))

    def initialise(self) -> None:
        super().initialise()
        if self.spec.classes:
            nn.init.normal_(self.head.weight, std=NEW_HEAD_STD)

    def logits(self) -> Program:
        """Images to float32 logits."""
        return Program(self, self._ending_in(lambda features, _: self._head(features)))

    def training_program(
        self, criterion: nn.Module, inputs: tuple[str, ...], probe: bool = False
    ) -> Program:
        """`criterion(logits, batch)` gives the loss and its terms.

        A probe standardises the features over the micro-batch, and appends their mean and
        variance to the output. The host averages those, so that the device holds no state that
        would differ between replicas.
        """

        def plain(features: Tensor, batch: Batch) -> Tensor:
            return criterion(self._head(features), batch)

        def standardised(features: Tensor, batch: Batch) -> Tensor:
            rows = features.shape[0]
            mean = features.mean(0)
            variance = (features - mean).square().mean(0)
            terms = plain((features - mean) * torch.rsqrt(variance + PROBE_EPS), batch)
            return torch.cat([terms, mean, variance * (rows / (rows - 1))])

        segments = self._ending_in(standardised if probe else plain)
        return Program(self, segments, inputs, criterion, rows_interact=probe)

    def _head(self, features: Tensor) -> Tensor:
        return self.head(features.to(self.head.weight.dtype)).float()

    def _ending_in(self, finish: Link) -> list[Segment]:
        *trunk, last = self.feature_segments("mean" if self.spec.global_pool else "cls")
        return trunk + [Segment("head", last.then(finish).run, (*last.owns, "head"))]
