"""The tensors that a batch holds beside its images, and how each is made. Imports no torch."""

from __future__ import annotations

import math
from typing import Dict, Mapping, Sequence, Tuple

import numpy as np

from ...errors import UserError
from ..samples import Samples
from .sampler import Key, Stream, generator

#: Each tensor's shape for one row, and its type.
Layout = Dict[str, Tuple[Tuple[int, ...], str]]

#: These stay on the host. `sample` is the image in a row, and `unread` the one that should have
#: been there but could not be read; -1 means none.
HOST_ONLY = ("sample", "unread")


class Field:
    """One tensor of a batch. A subclass overrides `draw` or `fill`, and must pickle."""

    dtype = "float32"
    #: Whether mixup and cutmix blend it as they do the images.
    mixed = False

    def __init__(self, *shape: int) -> None:
        self.shape = shape

    def draw(self, row: np.ndarray, rng: np.random.Generator) -> None:
        """Write one row from its view's generator, before augmentation uses that."""

    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        """Write the rows of a training batch, whose images are those numbered in `samples`."""


Fields = Mapping[str, Field]


class Permutation(Field):
    """A random permutation for each view, such as MAE's order of patches."""

    dtype = "int32"

    def draw(self, row: np.ndarray, rng: np.random.Generator) -> None:
        row[:] = rng.permutation(len(row))


class DropPath(Field):
    """[blocks, branches]: 0 for a dropped branch, and else 1 / its keep probability."""

    def __init__(self, blocks: int, rate: float, seed: int) -> None:
        super().__init__(blocks, 2)
        self.stay, self.seed = 1 - np.linspace(0, rate, blocks)[:, None], seed

    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        for row, key in zip(rows, keys):
            rng = generator(self.seed, Stream.DROP_PATH, key.step, key.row)
            row[:] = (rng.random(self.shape) < self.stay) / self.stay


class Allowed(Field):
    """[classes]: 0 for a class that cannot apply to an image, and for all of an ignored one's."""

    mixed = True

    def __init__(self, samples: Samples, classes: int) -> None:
        super().__init__(classes)
        assert samples.labels is not None
        self.labels, self.excluded = samples.labels, samples.excluded

    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        rows[:] = self.labels[samples].reshape(len(rows), -1) >= 0
        if self.excluded is not None:
            rows[self.excluded[samples]] = 0


class Target(Allowed):
    """[classes]: 1 for each allowed class that an image has."""

    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        super().fill(rows, keys, samples)
        labels = self.labels[samples]
        rows *= labels[:, None] == np.arange(rows.shape[1]) if labels.ndim == 1 else labels > 0


class Number(Field):
    """[1]: one given number for each sample, with 0 in place of NaN."""

    mixed = True

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(1)
        self.values = np.nan_to_num(values).astype(np.float32)

    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        rows[:, 0] = self.values[samples]


def are_numbers(labels: np.ndarray) -> bool:
    """Whether the labels are a regression's."""
    return labels.ndim == 1 and labels.dtype.kind == "f"


def are_known(labels: np.ndarray) -> np.ndarray:
    """Which samples have a label, of any kind."""
    if are_numbers(labels):
        return np.isfinite(labels)
    return labels >= 0 if labels.ndim == 1 else (labels >= 0).sum(1) > 0


def target_scale(labels: np.ndarray | None) -> tuple[float, float] | None:
    """The mean and standard deviation of a regression's labels; None for other labels."""
    if labels is None or not are_numbers(labels):
        return None
    known = labels[are_known(labels)]
    if len(np.unique(known)) < 2:
        raise UserError(
            "--regression needs two different values or more among the training labels, and "
            + (f"all are {known[0]:g}." if len(known) else "none is known.")
        )
    unit = np.abs(known).max()  # Squares of very large or small labels would leave float64.
    return float((known / unit).mean() * unit), float((known / unit).std() * unit)


def row_bytes(layout: Layout) -> int:
    """What goes to the device for one image."""
    inputs = (entry for name, entry in layout.items() if name not in HOST_ONLY)
    return sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in inputs)
