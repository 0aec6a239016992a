"""Learning from labels, and from a teacher's labels for a pool of other images.

The teacher is an average of the student. Between rounds it labels the images that the next round
will show, so the training graph holds no teacher, and is the same on every device.
"""

from __future__ import annotations

import dataclasses
from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from ...util.config.request import Request
from ...util.data.batches.batch_fields import Field
from ...util.data.batches.sampler import Key
from ...util.data.batches.views import PoolViews
from ...util.data.dataset import DataSet
from ..backends.protocol import Tensors
from ..evaluation.pseudo_labeller import Labeller
from ..evaluation.validation import Context, Validation
from ..models.backbone import Backbone
from ..models.kernels import Tunable
from ..models.losses import Criterion
from ..models.program import Batch, Segment, ending_in
from ..planning.plan import Plan
from .classification import Classification
from .more_views import MORE, WANTED, further, more_fields, on_all_views

#: The least of each distortion in the student's view of a pool image, at --strong_augment 1.
_STRONG = {"shift": 0.08, "tone": 0.4, "cutout": 0.4}


class _FromHost(Field):
    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        rows[:] = 0


class SelfTraining(Classification, Tunable):
    @staticmethod
    def applies(request: Request) -> bool:
        return bool(request.settings.unlabelled)

    def __init__(self, network: Backbone, plan: Plan, data: DataSet) -> None:
        super().__init__(network, plan, data)
        s, ratio = plan.settings, plan.settings.unlabelled_ratio
        assert data.pool is not None
        strong = {name: max(getattr(s, name), s.strong_augment * x) for name, x in _STRONG.items()}
        self.views = PoolViews(data.pool, self.reader, dataclasses.replace(s, **strong), ratio)  # type: ignore[arg-type]
        self.fields.update(more_fields(self.views, network.training_fields(s), s.seed))
        for name in ("target", "allowed")[: 1 + (s.loss == "bce")]:
            self.fields[MORE + name] = _FromHost(ratio, len(plan.spec.classes))
        self.pool_criterion = Criterion(s, self._class_weights(data.train), plan.spec.multi_label)
        self.labeller = Labeller(plan, data, self.views)

    def to_loss(self, reads: Sequence[str]) -> list[Segment]:
        self.terms += ("loss_pseudo",)
        segments = on_all_views(self.network.logits().chain)
        return ending_in(segments, self._loss, reads=[*reads, *(MORE + name for name in reads)])

    def _loss(self, logits: Tensor, batch: Batch) -> Tensor:
        rows = batch["target"].shape[0]
        terms = self.criterion(logits[:rows], batch)
        pseudo = {
            name: further(batch, name) for name in ("target", "allowed") if MORE + name in batch
        }
        # A mean over all the pool's rows: those with no label count as zero, run or not.
        share = pseudo["target"].shape[0] / (rows * self.views.shape[0])
        own = self.pool_criterion(logits[rows:], pseudo)[:1] * share
        return torch.cat([terms[:1] + self.plan.settings.unlabelled_weight * own, terms[1:], own])

    def forward(self, batch: Batch) -> Tensor:
        if self.kernels.skip_dropped and not self.rows_interact:
            used = batch.get(f"{MORE}allowed", batch[f"{MORE}target"]).flatten(0, 1).sum(1) > 0
            used[0] = True  # A mean of no rows is not a number.
            batch = {**batch, WANTED: used.nonzero()[:, 0]}
        return super().forward(batch)

    def completed(self, batch: Batch, step: int) -> Batch:
        target, allowed = self.labeller.targets(step)
        return {**batch, f"{MORE}target": target, f"{MORE}allowed": allowed}

    def validation(self, context: Context) -> Validation:
        validation = super().validation(context)
        self.labeller.join(validation)
        return validation

    def needs_weights(self, step: int) -> bool:
        return self.labeller.is_due(step)

    def take_weights(self, step: int, weights: Tensors) -> None:
        self.labeller.start_round(step, weights)

    def host_state(self) -> Tensors:
        return self.labeller.state()

    def load_host_state(self, state: Tensors) -> None:
        self.labeller.load(state)
