"""Which image goes in which row of which update: a pure function of the seed and the step."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Iterator, NamedTuple, Sequence

import numpy as np


class Stream(enum.IntEnum):
    """Independent random streams from one seed. Resuming depends on these numbers."""

    ORDER = 1
    VIEW = 2
    STAND_IN = 3
    MIX = 4
    DROP_PATH = 5
    HELD_OUT_MASK = 6
    GENERATED = 7
    NETWORK = 8
    POOL_ORDER = 9
    MORE_VIEWS = 10
    MORE_FIELDS = 11


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.array([seed, stream, *position], dtype=np.uint32))


def torch_seed(seed: int, step: int, row: int) -> int:
    """For what a network draws itself, such as dropout, in the micro-batch that starts at `row`."""
    return int(generator(seed, Stream.NETWORK, step, row).integers(2**63))


class Key(NamedTuple):
    """Identifies one row of a batch. The row's content depends on nothing else."""

    step: int
    row: int  # Of the global batch.
    epoch: int
    sample: int
    crop: int


@dataclass(frozen=True)
class Sampler:
    """Yields one process's keys for `steps`. It is stateless, so it needs no `set_epoch`."""

    seed: int
    images: int
    global_batch: int
    steps_per_epoch: int
    rows: range  # This process's slice of the global batch.
    steps: Sequence[int] = ()
    crops: int = 1

    def keys(self, step: int) -> list[Key]:
        epoch, update = divmod(step - 1, self.steps_per_epoch)
        places, crops = np.divmod(update * self.global_batch + np.array(self.rows), self.crops)
        samples = permutation(self.seed, Stream.ORDER, epoch, self.images)[places % self.images]
        return [
            Key(step, row, epoch, sample, crop)
            for row, sample, crop in zip(self.rows, samples.tolist(), crops.tolist())
        ]

    def batches(self) -> Iterator[list[Key]]:
        return map(self.keys, self.steps)

    def __iter__(self) -> Iterator[Key]:
        return (key for keys in self.batches() for key in keys)

    def __len__(self) -> int:
        return len(self.steps) * len(self.rows)


@functools.lru_cache(maxsize=4)  # Two epochs each, of the training images and of the pool.
def permutation(seed: int, stream: Stream, epoch: int, images: int) -> np.ndarray:
    return generator(seed, stream, epoch).permutation(images)
