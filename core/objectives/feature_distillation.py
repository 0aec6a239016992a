"""Learning a frozen teacher's features of the whole image and of each place in it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ...util.config.request import Request
from ...util.data.batches.views import MoreViews
from ...util.data.dataset import DataSet
from ..evaluation.pretraining_validation import PretrainingValidation
from ..evaluation.validation import Context, Validation
from ..models.backbone import Backbone
from ..models.program import Batch, ending_in
from ..planning.plan import Plan
from ..weights.teachers import load_feature_teacher
from .contrast import contrastive_loss, projector
from .more_views import more_fields, on_all_views
from .objective import Objective

_EMBEDDING = 128


class FeatureDistillation(Objective):
    """Linear maps take the student's features to the teacher's width, and are then thrown away."""

    terms: tuple[str, ...] = ("loss", "loss_class", "loss_patches")

    @staticmethod
    def applies(request: Request) -> bool:
        return request.task == "pretrain" and bool(request.settings.teacher)

    def __init__(self, network: Backbone, plan: Plan, data: DataSet) -> None:
        super().__init__(network, plan, data)
        s, (grid, width) = plan.settings, network.token_layout()
        self.teacher = load_feature_teacher(s, plan.spec, grid)
        for name in ("whole", "places"):
            self.extras[name] = nn.Linear(width, self.teacher.width)
        self.beside = self.teacher.segments
        segments = ending_in(network.token_segments(), self._loss, ["extras"])
        if s.contrast_weight:
            self.terms, self.rows_interact = (*self.terms, "loss_contrast"), True
            self.extras["projector"] = projector(width, _EMBEDDING)
            views = MoreViews(data.train, self.reader, s)
            self.fields.update(more_fields(views, self.fields, s.seed))
            segments, self.beside = on_all_views(segments), on_all_views(self.beside)
        self.run(segments)

    def _loss(self, tokens: Tensor, batch: Batch) -> Tensor:
        s, wanted = self.plan.settings, batch["teacher"]
        tokens = tokens.to(next(self.extras.parameters()).dtype)
        whole = (self.extras["whole"](tokens[:, 0]).float() - wanted[:, 0]).square().mean()
        places = (self.extras["places"](tokens[:, 1:]).float() - wanted[:, 1:]).square().mean()
        if not s.contrast_weight:
            return torch.stack([whole + places, whole, places])
        embeddings = self.extras["projector"](tokens[:, 0])
        own = contrastive_loss(embeddings, s.contrast_temperature, self.gather)
        return torch.stack([whole + places + s.contrast_weight * own, whole, places, own])

    def validation(self, context: Context) -> Validation:
        self.plan.request.without(
            "val_split", "distillation has no held-out loss; use --probe_data"
        )
        return PretrainingValidation(context)
