"""Training only a head, on features that are standardised over each micro-batch."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ...util.config.request import Request
from ...util.data.dataset import DataSet
from ..backends.protocol import Tensors
from ..models.backbone import Backbone
from ..models.program import Batch, Segment, ending_in
from ..planning.plan import Plan
from .classification import Classification

_HEAD_STD = 0.01  # LARS moves a head in proportion to its norm, so it cannot start near 0.
_MOMENTUM, _EPS = 0.1, 1e-6


class LinearProbing(Classification):
    """The host averages the features' statistics, so no replica holds state of its own."""

    @staticmethod
    def applies(request: Request) -> bool:
        return request.settings.linear_probe

    def __init__(self, network: Backbone, plan: Plan, data: DataSet) -> None:
        network.check_linear_head("--linear_probe")
        super().__init__(network, plan, data)
        self.rows_interact = True
        self.statistics = torch.cat(
            [torch.zeros(network.head_width), torch.ones(network.head_width)]
        )
        self.observed = 0
        self.head = weight, bias = [f"{network.head_name}.{name}" for name in ("weight", "bias")]
        generator = torch.Generator().manual_seed(plan.settings.seed)
        network.get_parameter(weight).detach().normal_(std=_HEAD_STD, generator=generator)
        network.get_parameter(bias).detach().zero_()

    def to_loss(self, reads: Sequence[str]) -> list[Segment]:
        return ending_in(
            self.network.feature_segments(), self._loss, self.network.head_parts(), reads
        )

    def _loss(self, features: Tensor, batch: Batch) -> Tensor:
        rows, mean = features.shape[0], features.mean(0)
        variance = (features - mean).square().mean(0)
        logits = self.network.classify((features - mean) * torch.rsqrt(variance + _EPS))
        terms = self.criterion(logits, batch)
        return torch.cat([terms, mean, variance * (rows / (rows - 1))])

    def observe(self, statistics: Sequence[float]) -> None:
        self.observed += 1
        self.statistics.lerp_(torch.tensor(statistics), max(_MOMENTUM, 1 / self.observed))

    def published(self, trained: Tensors) -> Tensors:
        """The standardisation folds into the head."""
        (mean, variance), (weight, bias) = self.statistics.chunk(2), self.head
        scaled = trained[weight].flatten(1) * torch.rsqrt(variance + _EPS)
        return {
            **trained,
            weight: scaled.view_as(trained[weight]),
            bias: trained[bias] - scaled @ mean,
        }

    def host_state(self) -> Tensors:
        return {"statistics": self.statistics, "observed": torch.tensor([self.observed])}

    def load_host_state(self, state: Tensors) -> None:
        self.statistics, self.observed = state["statistics"].clone(), int(state["observed"])
