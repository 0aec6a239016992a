"""Rebuilding the pixels of masked patches, maybe with a contrastive and an adversarial term."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Sequence

import torch
from torch import Tensor

from ...util.config.request import Request
from ...util.data.batches.views import MoreViews
from ...util.data.dataset import DataSet
from ..backends.optimizers import OptimizerSpec
from ..evaluation.pretraining_validation import PretrainingValidation
from ..evaluation.validation import Context, Validation
from ..models.backbone import Backbone
from ..models.program import Batch, Segment, ending_in
from ..models.vit.mae import MaskedAutoencoder, PatchErrors
from ..planning.plan import Plan
from .contrast import contrastive_loss, projector
from .discriminator import Discriminator, discriminator_optimizer
from .more_views import more_fields, on_all_views
from .objective import Objective


class MaskedAutoencoding(Objective):
    @staticmethod
    def applies(request: Request) -> bool:
        return request.task == "pretrain"

    def __init__(self, network: Backbone, plan: Plan, data: DataSet) -> None:
        super().__init__(network, plan, data)
        assert isinstance(network, MaskedAutoencoder)
        s, predictions = plan.settings, network.predictions()
        self.fields.update(predictions.fields)
        if s.adversarial_weight or s.contrast_weight:
            self.terms += ("loss_pixels",)
        if s.adversarial_weight:
            self.terms += ("loss_adversarial", "loss_discriminator")
            self.extras["discriminator"] = Discriminator(network.decoder_pred.out_features)
        segments = ending_in(
            predictions.chain, self._loss, ["extras.discriminator"], PatchErrors.reads
        )
        if s.contrast_weight:
            self.terms, self.rows_interact = (*self.terms, "loss_contrast"), True
            self.extras["projector"] = projector(network.width, network.decoder_pred.in_features)
            views = MoreViews(data.train, self.reader, s)
            self.fields.update(more_fields(views, self.fields, s.seed))
            segments = on_all_views(self._contrasting(segments))
        self.run(segments)

    def _loss(self, rebuilt: Tensor, batch: Batch) -> Tensor:
        pixels = self.network.errors(rebuilt, batch).mean()
        if "discriminator" not in self.extras:
            return pixels.expand(1 + ("loss_pixels" in self.terms))
        true = self.network.errors.target(rebuilt.shape[1], batch)
        fooled, own = self.extras["discriminator"](true, rebuilt)
        # The discriminator's loss adds its gradient, and nothing to the figure that is logged.
        total = pixels + self.plan.settings.adversarial_weight * fooled + (own - own.detach())
        return torch.stack([total, pixels, fooled, own])

    def _contrasting(self, segments: Sequence[Segment]) -> list[Segment]:
        """Only the activation passes between stages, so the embedding rides as a last token."""
        s, at = self.plan.settings, [segment.name for segment in segments].index("decoder_embed")
        bridge, first, *decoder, head = segments[at:]

        def board(x: Tensor, batch: Batch) -> Tensor:
            mean = self.network.norm(x[:, self.network.prefix :]).mean(1, keepdim=True)
            tokens = bridge(x, batch)
            return torch.cat([tokens, self.extras["projector"](mean).to(tokens.dtype)], dim=1)

        def ride(block: Segment, x: Tensor, batch: Batch) -> Tensor:
            return torch.cat([block(x[:, :-1], batch), x[:, -1:]], dim=1)

        def alight(x: Tensor, batch: Batch) -> Tensor:
            terms = head(x[:, :-1], batch)
            own = contrastive_loss(x[:, -1], s.contrast_temperature, self.gather).reshape(1)
            return torch.cat([terms[:1] + s.contrast_weight * own, terms[1:], own])

        return [
            *segments[:at],
            Segment(bridge.name, board, (*bridge.owns, "extras.projector"), bridge.reads),
            # On the CPU the first block looks its mask tokens up by their order.
            Segment(first.name, partial(ride, first), first.owns, bridge.reads),
            *(Segment(x.name, partial(ride, x), x.owns) for x in decoder),
            Segment(head.name, alight, head.owns, head.reads),
        ]

    def optimizers(self) -> list[OptimizerSpec]:
        (main,) = super().optimizers()
        own = [name for name in main.parameters if name.startswith("extras.discriminator.")]
        if not own:
            return [main]
        main = dataclasses.replace(main, parameters=[x for x in main.parameters if x not in own])
        return [main, discriminator_optimizer(own, self.plan.settings, self.plan.schedule)]

    def validation(self, context: Context) -> Validation:
        return PretrainingValidation(
            context, lambda: MaskedAutoencoder(self.plan.spec).row_losses()
        )
