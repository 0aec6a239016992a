"""Scoring a run as it trains. An objective names its validation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from ...util.data.dataset import DataSet
from ...util.data.images.reader import Reader
from ...util.tracking.recorder import Recorder
from ..backends.protocol import Backend, Tensors
from ..models.program import Program
from .runner import Runner


@dataclass(frozen=True)
class Context:
    backend: Backend
    data: DataSet
    reader: Reader
    recorder: Recorder
    #: The scores so far, which the validation keeps up to date for summary.json.
    results: dict[str, Any]
    #: Raises on every rank if the run has been told to stop.
    check_in: Callable[[], object]


class Validation:
    """This base scores nothing. Every rank makes every call."""

    #: Whether to evaluate before the first update.
    wants_baseline = False

    def __init__(self, context: Context) -> None:
        self.context, self.plan = context, context.backend.plan
        self.runners: list[Runner] = []

    def runner(self, program: Program) -> Runner:
        """`program` must be over a network of its own, which the backend may move and change."""
        c = self.context
        self.runners.append(
            Runner(c.backend, program, c.reader, self.plan.settings.seed, c.check_in)
        )
        return self.runners[-1]

    def evaluate(self, step: int, weights: dict[str, Tensors], interim: bool) -> None:
        """Score each set of weights: "" and maybe "_ema", the suffixes of their records.

        An interim evaluation, at a stop between the scheduled ones, must not change the run.
        """

    def has_converged(self, step: int) -> bool:
        return False

    def finish(self, step: int, weights: dict[str, Tensors]) -> None:
        """Called once, when training has come to its end."""
