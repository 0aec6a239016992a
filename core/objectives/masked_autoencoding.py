"""Rebuilding the pixels of masked patches."""

from __future__ import annotations

from ...util.config.request import Request
from ...util.data.sources import DataSet
from ..evaluation.pretraining_validation import PretrainingValidation
from ..evaluation.validation import Context, Validation
from ..models.backbone import Backbone
from ..models.program import ending_in
from ..models.vit.mae import MaskedAutoencoder
from ..planning.plan import Plan
from .objective import Objective


class MaskedAutoencoding(Objective):
    @staticmethod
    def applies(request: Request) -> bool:
        return request.task == "pretrain"

    def __init__(self, network: Backbone, plan: Plan, data: DataSet) -> None:
        super().__init__(network, plan, data)
        assert isinstance(network, MaskedAutoencoder)
        losses = network.row_losses()
        self.fields.update(losses.fields)
        self.run(ending_in(losses.chain, lambda rows, _: rows.mean(0)))

    def validation(self, context: Context) -> Validation:
        return PretrainingValidation(
            context, lambda: MaskedAutoencoder(self.plan.spec).row_losses()
        )
