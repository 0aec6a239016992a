"""The ViT classifier."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor, nn

from ....util.config.spec import ModelSpec
from ..program import Program
from .encoder import Encoder

NEW_HEAD_STD = 2e-5


class Classifier(Encoder):
    """With no classes it has no head, and serves only for features and as a start."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.final_norm = "fc_norm" if spec.classifier.global_pool else "norm"
        self.add_module(self.final_norm, nn.LayerNorm(self.width, eps=spec.vit.norm_eps))
        if spec.classes:
            self.head = nn.Linear(self.head_width, len(spec.classes))
        if spec.classes and spec.has_summary:
            self.plain_head = nn.Linear(self.width, len(spec.classes))

    def head_parts(self) -> Sequence[str]:
        return ["head", "plain_head"]

    def initialise(self) -> None:
        super().initialise()
        if self.spec.classes:
            nn.init.normal_(self.head.weight, std=NEW_HEAD_STD)

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        if self.spec.classes or self.spec.classifier.global_pool:
            return super().outputs(images)
        tokens = Program(self, self.token_segments())({"images": images})
        return {"features": tokens[:, 1:].mean(1), "cls_features": tokens[:, 0]}
