"""The backbone seam: what objectives and backends may ask of any network."""

from __future__ import annotations

import abc
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec
from ...util.data.batches.batch_fields import Fields
from .program import Batch, Program, Segment, ending_in, is_under


class Backbone(nn.Module, abc.ABC):
    """Images [rows, height, width, channels], uint8 or from 0 to 1, to features.

    It also holds its spec's head, so that its `state_dict()` is a weights file's tensors.
    """

    #: Of a feature vector, and of what the head reads.
    width: int
    head_width: int
    #: The linear layer that gives logits, if there are classes.
    head_name = "head"
    #: A loss term of the network's own from the last pass, such as a mixture of experts has.
    internal_loss: Callable[[], Tensor] | None = None
    #: Whether BatchNorm keeps its statistics, and normalises by them, in layers that train too.
    holds_statistics = False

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

    @abc.abstractmethod
    def token_segments(self) -> list[Segment]:
        """To float32 [rows, 1 + places, width]: the whole image's feature, then each place's."""

    @abc.abstractmethod
    def token_layout(self) -> tuple[tuple[int, int], int]:
        """The grid of those places, and their width."""

    def head_parts(self) -> Sequence[str]:
        """The modules and parameters that are not the backbone's."""
        return [self.head_name]

    def linear_layers(self) -> dict[str, nn.Module]:
        """The linear layers of its blocks, which LoRA can adapt."""
        names = {name for group in self.layer_groups()[1:] for name in group}
        return {
            name: module
            for name, module in self.named_modules()
            if (type(module) is nn.Linear or (type(module) is nn.Conv2d and module.groups == 1))
            and is_under(f"{name}.weight", names)
        }

    def undecayed(self) -> Sequence[str]:
        """Matrices that take no weight decay, beside tokens and position tables."""
        return ()

    def recompute(self) -> None:
        """Store less for the backward pass, if its segments are not blocks."""

    @property
    def has_batch_statistics(self) -> bool:
        return any(isinstance(x, _BatchNorm) and x.training for x in self.modules())

    def train(self, mode: bool = True) -> Any:
        """A frozen layer keeps its statistics too."""
        super().train(mode)
        mode = mode and not self.holds_statistics
        for parent in self.modules():
            for norm in (x for x in parent.children() if isinstance(x, _BatchNorm)):
                owner = norm if norm.affine else parent
                norm.train(mode and any(p.requires_grad for p in owner.parameters()))
        return self

    def training_fields(self, s: Settings) -> Fields:
        """What its segments read from a training batch."""
        return {}

    def features(self, pool: str | None = None) -> Program:
        return Program(self, self.feature_segments(pool))

    def classify(self, features: Tensor) -> Tensor:
        head = self.get_submodule(self.head_name)
        features = features.to(next(head.parameters()).dtype)
        is_convolution = isinstance(head, nn.Conv2d)
        return head(features[..., None, None] if is_convolution else features).flatten(1).float()

    def check_linear_head(self, flag: str) -> None:
        """Refuse the flag unless the logits are one linear layer of the features."""

    def logits(self) -> Program:
        segments = self.feature_segments()
        return Program(self, ending_in(segments, lambda x, _: self.classify(x), [self.head_name]))

    def logits_and(self, chosen: Callable[[Tensor], Tensor]) -> Program:
        """The logits of a linear head, and beside them some of the features that it reads."""

        def both(x: Tensor, _: Batch) -> Tensor:
            return torch.cat([self.classify(x), chosen(x)], dim=1)

        return Program(self, ending_in(self.feature_segments(), both, [self.head_name]))

    def describing(self) -> Backbone:
        """Itself, made ready for `descriptor`."""
        return self

    def descriptor(self, features: Tensor) -> Tensor:
        """What tells an unfamiliar image, after the pass that gave the head these features."""
        return torch.cat([features[:, part] for part in self.spec.descriptor_parts], dim=1)

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """What an exported graph returns, by name."""
        features = self.features()({"images": images})
        logits = {"logits": self.classify(features)} if self.spec.classes else {}
        return {**logits, "features": features}
