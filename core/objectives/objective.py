"""The objective seam: a batch in, a loss out."""

from __future__ import annotations

import abc
from typing import Sequence

import torch
from torch import Tensor

from ...util.config.request import Request
from ...util.data.dataset import DataSet
from ...util.data.images.reader import Reader
from ..backends.optimizers import OptimizerSpec
from ..backends.protocol import Tensors, Trainable
from ..evaluation.validation import Context, Validation
from ..models.backbone import Backbone
from ..models.lora import merged
from ..models.program import Batch, Segment, ending_in
from ..planning.plan import Plan


class Objective(Trainable):
    """A subclass adds its `fields` and `extras`, and gives its segments to `run`."""

    #: The names of the values that the output starts with. `metrics.jsonl` records them.
    terms: tuple[str, ...] = ("loss",)

    @staticmethod
    @abc.abstractmethod
    def applies(request: Request) -> bool:
        """Whether the command and its settings ask for this objective."""

    def __init__(self, network: Backbone, plan: Plan, data: DataSet) -> None:
        super().__init__(network, fields=network.training_fields(plan.settings))
        self.plan, self.rows_interact = plan, network.has_batch_statistics
        self.reader = Reader.of(plan.spec.preprocessing, plan.settings)

    def run(self, segments: Sequence[Segment]) -> None:
        """The last segment ends in the criterion. What no segment owns does not train."""
        if self.network.internal_loss:
            segments = ending_in(segments, self._with_internal_loss)
            self.terms, self.rows_interact = (*self.terms, "loss_internal"), True
        self.segments.extend(segments)
        for name, parameter in self.trainable().items():
            parameter.requires_grad_(any(segment.holds(name) for segment in segments))

    def _with_internal_loss(self, outputs: Tensor, _: Batch) -> Tensor:
        own, end = self.network.internal_loss(), len(self.terms) - 1
        own = torch.as_tensor(0.0 if own is None else own).to(outputs).reshape(1)
        return torch.cat([outputs[:1] + own, outputs[1:end], own, outputs[end:]])

    def optimizers(self) -> list[OptimizerSpec]:
        layers, undecayed = self.network.layer_groups(), self.network.undecayed()
        return [OptimizerSpec(self.plan.settings, [*self.trainable()], layers, undecayed)]

    def validation(self, context: Context) -> Validation:
        return Validation(context)

    def observe(self, statistics: Sequence[float]) -> None:
        """Take an applied update's outputs beyond `terms`."""

    def needs_weights(self, step: int) -> bool:
        """Whether `take_weights` is due before the call that starts at `step`."""
        return False

    def take_weights(self, step: int, weights: Tensors) -> None:
        """If it is interrupted, it must have changed nothing."""

    def published(self, trained: Tensors) -> Tensors:
        """The trained tensors as an ordinary model's. Those that it keeps are not copied."""
        return merged({n: x for n, x in trained.items() if not n.startswith("extras.")})

    def host_state(self) -> Tensors:
        """What a resume needs beside `tensors()` and the optimizers' state."""
        return {}

    def load_host_state(self, state: Tensors) -> None:
        """Called before the trainer takes the objective."""
