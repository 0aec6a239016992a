"""Learning a number for each image, by mean squared error on standardised labels."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ...util.config.request import Request
from ...util.data.batches.batch_fields import Number, are_known
from ...util.data.samples import Samples
from ..models.program import Batch
from .classification import Classification
from .linear_probing import LinearProbing

_LEAST_SHARE = 1e-4


class Regression(Classification):
    @staticmethod
    def applies(request: Request) -> bool:
        return bool(request.settings.regression)

    def learn_from(self, samples: Samples) -> None:
        labels, (mean, std) = np.asarray(samples.labels), self.plan.spec.classifier.target_scale
        self.fields["target"] = Number((labels - mean) / std)
        self.fields["allowed"] = Number(are_known(labels))
        self.criterion, self.terms = _squared_error, ("loss", "loss_mse")


class RegressionProbing(Regression, LinearProbing):
    @staticmethod
    def applies(request: Request) -> bool:
        return Regression.applies(request) and LinearProbing.applies(request)


def _squared_error(outputs: Tensor, batch: Batch) -> Tensor:
    """`allowed` is the share of a mixed image whose label is known, and `target` carries it too."""
    share = batch["allowed"]
    error = outputs * share - batch["target"]
    loss = (error * error / share.clamp(min=_LEAST_SHARE)).mean()
    return torch.stack([loss, loss])
