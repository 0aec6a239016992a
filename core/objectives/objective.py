"""What the loop needs of a task."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Callable, Sequence

from ...util.data.images import Reader
from ...util.data.layout import Layout
from ...util.data.sources import DataSet
from ...util.tracking.recorder import Recorder
from ..backends.protocol import Backend, Tensors
from ..evaluation.runner import Runner
from ..models.segments import Program
from ..models.vit.encoder import Encoder


@dataclass(frozen=True)
class Context:
    backend: Backend
    data: DataSet
    reader: Reader
    layout: Layout
    recorder: Recorder
    #: The scores so far, which the task keeps up to date for summary.json.
    results: dict[str, Any]
    #: Raises on every rank if the run has been told to stop.
    check_in: Callable[[], None]


class Task(abc.ABC):
    #: The training program, and the names of the loss terms that its output starts with.
    program: Program
    terms: tuple[str, ...] = ("loss",)

    def __init__(self, context: Context, network: Encoder) -> None:
        self.context, self.plan = context, context.backend.plan
        self.runners: list[Runner] = []

    def runner(self, program: Program, mask_seed: int | None = None) -> Runner:
        c = self.context
        self.runners.append(Runner(c.backend, program, c.reader, mask_seed, c.check_in))
        return self.runners[-1]

    @abc.abstractmethod
    def evaluate(self, step: int, weights: dict[str, Tensors], interim: bool) -> None:
        """Score each set of weights: "" and maybe "_ema", the suffixes of their records.

        An interim evaluation, at a stop between the scheduled ones, must not change the run.
        """

    def wants_baseline(self) -> bool:
        """Whether to evaluate before the first update."""
        return False

    def has_converged(self, step: int) -> bool:
        return False

    def finish(self, step: int, weights: dict[str, Tensors]) -> None:  # noqa: B027
        """Called once, when training has come to its end."""

    def observe(self, statistics: Sequence[float]) -> None:  # noqa: B027
        """Take an applied update's outputs beyond the loss terms."""

    def published(self, weights: Tensors) -> Tensors:
        """The trained weights as an ordinary model's."""
        return weights

    def state_dict(self, weights: Tensors) -> Tensors:
        return {}

    def load_state_dict(self, state: Tensors) -> None:  # noqa: B027
        """Called before the trainer takes the network."""
