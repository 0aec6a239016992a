"""The backbone seam: what objectives and backends may ask of any network."""

from __future__ import annotations

import abc
from typing import Sequence

from torch import Tensor, nn

from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec
from ...util.data.fields import Fields
from .program import Program, Segment, ending_in


class Backbone(nn.Module, abc.ABC):
    """Images [rows, height, width, channels], uint8 or from 0 to 1, to features.

    It also holds its spec's head, so that its `state_dict()` is a weights file's tensors.
    """

    #: Of a feature vector.
    width: int
    #: The linear layer that gives logits, if there are classes.
    head_name = "head"
    #: Whether training normalises over the micro-batch.
    has_batch_statistics = False

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec

    @abc.abstractmethod
    def initialise(self) -> None:
        """Draw a random start from torch's generator."""

    @abc.abstractmethod
    def layer_groups(self) -> list[Sequence[str]]:
        """Modules and parameters by depth: the stem's, then each block's. The rest is the top."""

    @abc.abstractmethod
    def repeated_blocks(self) -> list[nn.Module]:
        """The units to compile, and to shard."""

    @abc.abstractmethod
    def feature_segments(self, pool: str | None = None) -> list[Segment]:
        """To float32 [rows, width]: the "mean" of places, the "cls" token, or the head's input."""

    def training_fields(self, s: Settings) -> Fields:
        """What its segments read from a training batch."""
        return {}

    def features(self, pool: str | None = None) -> Program:
        return Program(self, self.feature_segments(pool))

    def classify(self, features: Tensor) -> Tensor:
        head = self.get_submodule(self.head_name)
        return head(features.to(next(head.parameters()).dtype)).float()

    def logits(self) -> Program:
        segments = self.feature_segments()
        return Program(self, ending_in(segments, lambda x, _: self.classify(x), [self.head_name]))

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """What an exported graph returns, by name."""
        features = self.features()({"images": images})
        logits = {"logits": self.classify(features)} if self.spec.classes else {}
        return {**logits, "features": features}
