"""Learning from labels, and maybe from a teacher's logits."""

from __future__ import annotations

from typing import Sequence, cast

import torch
from torch import Tensor

from ...util.config.request import Request
from ...util.data.batches.batch_fields import Allowed, Target, are_known
from ...util.data.dataset import DataSet
from ...util.data.samples import Samples
from ...util.errors import UserError
from ..evaluation.classifier_validation import ClassifierValidation
from ..evaluation.validation import Context, Validation
from ..label_kinds import kind_of
from ..label_kinds.kind import ClassKind
from ..models.backbone import Backbone
from ..models.losses import Criterion, class_weights
from ..models.program import Link, Segment, ending_in
from ..planning.plan import Plan
from ..weights import load_teacher
from .objective import Objective


class Classification(Objective):
    @staticmethod
    def applies(request: Request) -> bool:
        return request.task == "finetune"

    def __init__(self, network: Backbone, plan: Plan, data: DataSet) -> None:
        super().__init__(network, plan, data)
        self.learn_from(data.train)
        self.run(self.to_loss(["target", "allowed"]))

    def learn_from(self, samples: Samples) -> None:
        """Set the criterion, its terms and the fields that it reads."""
        s, spec = self.plan.settings, self.plan.spec
        if s.teacher:
            self.teacher = load_teacher(s.teacher, spec)
            self.beside = self.teacher.segments
        criterion = Criterion(s, self._class_weights(samples), spec.multi_label, bool(s.teacher))
        self.criterion: Link = criterion
        self.terms = criterion.terms
        self.fields["target"] = Target(samples, len(spec.classes))
        if samples.excluded is not None or s.loss == "bce":
            self.fields["allowed"] = Allowed(samples, len(spec.classes))

    def to_loss(self, reads: Sequence[str]) -> list[Segment]:
        return ending_in(self.network.logits().chain, self.criterion, reads=reads)

    def validation(self, context: Context) -> Validation:
        return ClassifierValidation(context)

    def _class_weights(self, samples: Samples) -> Tensor:
        s, count, labels = self.plan.settings, len(self.plan.spec.classes), samples.labels
        assert labels is not None
        counts = cast(ClassKind, kind_of(labels)).counts(labels, count).tolist()
        weights = class_weights(
            counts, int(are_known(labels).sum()), s.loss_weight, s.loss == "bce"
        )
        if s.pos_weight and len(s.pos_weight) not in (1, count):
            raise UserError(f"--pos_weight takes 1 or {count} values, not {len(s.pos_weight)}.")
        return weights * torch.tensor(s.pos_weight or 1.0)
