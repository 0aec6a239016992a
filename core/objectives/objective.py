"""The objective seam: a batch in, a loss out."""

from __future__ import annotations

import abc
from typing import Sequence

from ...util.config.request import Request
from ...util.data.sources import DataSet
from ..backends.optimizers import OptimizerSpec
from ..backends.protocol import Tensors, Trainable
from ..evaluation.validation import Context, Validation
from ..models.backbone import Backbone
from ..models.program import Segment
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

    def run(self, segments: Sequence[Segment]) -> None:
        """The last segment ends in the criterion. What no segment owns does not train."""
        self.segments.extend(segments)
        for name, parameter in self.trainable().items():
            parameter.requires_grad_(any(segment.holds(name) for segment in segments))

    def optimizers(self) -> list[OptimizerSpec]:
        return [OptimizerSpec(self.plan.settings, [*self.trainable()], self.network.layer_groups())]

    def validation(self, context: Context) -> Validation:
        return Validation(context)

    def observe(self, statistics: Sequence[float]) -> None:
        """Take an applied update's outputs beyond `terms`."""

    def published(self, trained: Tensors) -> Tensors:
        """The trained tensors as an ordinary model's. Those that it keeps are not copied."""
        return {name: x for name, x in trained.items() if not name.startswith("extras.")}

    def host_state(self) -> Tensors:
        """What a resume needs beside `tensors()` and the optimizers' state."""
        return {}

    def load_host_state(self, state: Tensors) -> None:
        """Called before the trainer takes the objective."""
