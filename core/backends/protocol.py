"""What the loop needs of a device. The backend owns the step: the loop gives a batch and a rate."""

from __future__ import annotations

import abc
import contextlib
import resource
import sys
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Dict, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...util.config.devices import traits_of
from ...util.data.batches.collate import Collater
from ...util.data.batches.loader import load
from ...util.data.batches.sampler import Sampler
from ...util.process.ranks import Ranks
from ..models.program import Batch, Program
from ..planning.plan import Plan
from .optimizers import OptimizerSpec

Tensors = Dict[str, Tensor]
#: Either takes about a third of a second to decode.
_IMAGES_WORTH_A_WORKER, _BYTES_WORTH_A_WORKER = 256, 32_000_000


class Trainable(Program, abc.ABC):
    """A program that ends in its criterion.

    It returns a float32 vector of means over the micro-batch: the loss, then whatever else the
    host wants averaged.
    """

    @abc.abstractmethod
    def optimizers(self) -> list[OptimizerSpec]:
        """Between them they hold every trainable parameter once."""

    #: Set by a backend with replicas: [rows, ...] to every replica's rows. All replicas must
    #: compute the same loss from the result.
    gather: Callable[[Tensor], Tensor] | None = None

    def completed(self, batch: Batch, step: int) -> Batch:
        """The batch of the call that starts at `step`, with what only the host knows."""
        return batch


@dataclass(frozen=True)
class Outcome:
    """The result of one update. It is the same on every rank."""

    #: The training program's outputs, averaged over the global batch. The loss comes first.
    outputs: Sequence[float]
    applied: bool
    grad_norm: float | None = None
    #: Gradient norms by parameter, where the device can tell.
    layer_norms: Mapping[str, float] = field(default_factory=dict)
    #: Skipped only because a dynamic loss scale was too high, which mends itself.
    rescaled: bool = False


@dataclass(frozen=True)
class TrainerState:
    """What a resume needs beside the weights. It says nothing of ranks, shards or stages."""

    tensors: Tensors
    facts: dict[str, Any]


class Trainer(abc.ABC):
    """Every rank makes every call, in the same order."""

    @abc.abstractmethod
    def compile(self) -> None:
        """Get ready to step, without data."""

    @abc.abstractmethod
    def step(self, batch: Batch, rate: float, step: int) -> list[Outcome]:
        """Start the updates of one call, from `step` on. Returns those that have ended since."""

    def drain(self) -> list[Outcome]:
        """Wait for the updates that are still under way."""
        return []

    def retracted(self) -> list[int]:
        """Updates that were reported as applied, and have been found bad and undone since."""
        return []

    @abc.abstractmethod
    def weights(self) -> Tensors:
        """Copies of the program's tensors on the CPU, with floats as float32."""

    def averaged_weights(self) -> Tensors | None:
        """The weight EMA, if one is kept."""
        return None

    @abc.abstractmethod
    def state_dict(self) -> TrainerState:
        """Whole on the first rank only."""

    @abc.abstractmethod
    def load_state_dict(self, state: TrainerState) -> bool:
        """Returns whether the optimizer's moments could be kept."""


class Evaluator(abc.ABC):
    #: Rows in one call.
    rows: int

    @abc.abstractmethod
    def compile(self, batch: Batch) -> None:
        """Get ready for batches like this one."""

    @abc.abstractmethod
    def using(self, weights: Tensors) -> ContextManager[None]:
        """Hold the device, with these weights on it."""

    @abc.abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """One float32 row on the CPU for each of the batch's."""

    def expect(self, images: int) -> None:  # noqa: B027
        """Prepare whatever a job of so many images would repay."""

    def start(self, batch: Batch) -> Callable[[], Tensor]:
        """Begin a call, and return what waits for its result. The batch may be reused at once.

        Starting the next batch before waiting keeps a GPU busy.
        """
        outputs = self(batch)
        return lambda: outputs


class Backend(abc.ABC):
    #: "fp32", "bf16" or "fp16".
    precision: str
    #: Where plain torch code, such as a heat map's, runs.
    torch_device = torch.device("cpu")

    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        self.plan, self.ranks = plan, ranks

    @property
    def will_compile(self) -> bool:
        """Whether `Trainer.compile` runs a compiler, which takes from half a minute upwards."""
        return traits_of(self.plan.settings.device).compiles_programs

    @abc.abstractmethod
    def loader(self, collater: Collater, sampler: Sampler) -> ContextManager[Iterator[Batch]]:
        """One batch for each call to the trainer."""

    @abc.abstractmethod
    def trainer(self, program: Trainable, collater: Collater, sampler: Sampler) -> Trainer:
        """The collater and the sampler describe the batches that will come."""

    @abc.abstractmethod
    def evaluator(self, program: Program) -> Evaluator: ...

    def evaluation_loader(
        self, collater: Collater, batches: Iterable[Sequence[int]], rows: int
    ) -> ContextManager[Iterator[Batch]]:
        s, samples = self.plan.settings, collater.samples
        by_count = len(samples) // _IMAGES_WORTH_A_WORKER
        by_bytes = samples.bytes_to_decode() // _BYTES_WORTH_A_WORKER
        workers = min(s.num_workers or 0, max(by_count, by_bytes) // self.ranks.size)
        return load(
            collater, batches, rows, workers=workers, chunk=min(rows, 32), timeout=s.timeout
        )

    @abc.abstractmethod
    def in_use(self) -> ContextManager[None]:
        """Wraps all use of the device: explains its known failures, and frees it at the end."""

    def explaining(self) -> ContextManager[None]:
        """Explains the device's failures at once, for a caller that stays inside `in_use`."""
        return contextlib.nullcontext()

    def peak_memory_mb(self) -> float:
        """The device's, where it tells; else this process's."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / (1e6 if sys.platform == "darwin" else 1e3)

    @abc.abstractmethod
    def describe(self) -> str:
        """The device and the precision, for people."""
