"""A data set: its splits and its classes."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from ..errors import UserError, did_you_mean
from .samples import ArraySamples, Samples
from .strings import some
from .tables.numbers import UNNAMED

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class DataSet:
    """Data with no splits is all `train`, which is empty when there is only val or test data."""

    train: Samples
    val: Samples | None
    test: Samples | None
    #: Where the labels are numbers, the one name of what they measure.
    classes: tuple[str, ...]
    #: Further images with no labels, for self-training.
    pool: Samples | None = None
    #: [pool, classes]: a teacher's probabilities for the pool, if they are stored.
    soft_targets: np.ndarray | None = None

    @property
    def splits(self) -> dict[str, Samples]:
        """The splits that hold images, by name."""
        parts = zip(SPLITS, (self.train, self.val, self.test))
        return {name: part for name, part in parts if part is not None and len(part)}

    def with_classes(self, names: Sequence[str]) -> DataSet:
        """The same data, with labels that index `names`: a model's classes."""
        names = tuple(names)
        if names == self.classes:
            return self
        if self.train.has_numbers:  # The name is only a heading.
            return dataclasses.replace(self, classes=names)
        position = {name: index for index, name in reversed(list(enumerate(names)))}
        lacking = [name for name in self.classes if name not in position]
        if lacking:
            raise UserError(
                f"the data has classes that the model lacks: {some(map(repr, lacking))}. "
                f"The model's are: {some(map(repr, names)) or 'none'}."
                f"{did_you_mean(lacking[0], names)} Rename them in the data, pass them to "
                "--ignore_labels, or train a new head with --finetune."
            )
        target = np.array([position[name] for name in self.classes], np.int32)
        val, test = (p and _reindexed(p, target, len(names)) for p in (self.val, self.test))
        return DataSet(_reindexed(self.train, target, len(names)), val, test, names)


def _reindexed(samples: Samples, target: np.ndarray, classes: int) -> Samples:
    def widened(matrix: np.ndarray) -> np.ndarray:
        wide = np.zeros((len(matrix), classes), matrix.dtype)
        wide[:, target] = matrix
        return wide

    result = copy.copy(samples)
    labels = samples.labels
    if labels is not None and labels.ndim == 1:
        result.labels = np.append(target, -1).astype(np.int32)[labels]
    elif labels is not None:
        result.labels = widened(labels)
        result.labels[(labels < 0).all(axis=1)] = -1
    if samples.excluded is not None:
        result.excluded = widened(samples.excluded)
    return result


def dataset_from_arrays(
    splits: Mapping[str, tuple[np.ndarray, np.ndarray]], classes: Sequence[str] | np.ndarray = ()
) -> DataSet:
    """A data set in memory, from the (images, labels) of `train`, `val` and `test`, or of some.

    Labels index `classes`. With one name or none they are numbers, for regression.
    """
    if not splits or not set(splits) <= set(SPLITS):
        raise ValueError(f"the splits must be among {SPLITS}, not {tuple(splits)}")
    names = tuple(map(str, classes))
    parts = {name: ArraySamples(*arrays, prefix=f"{name}/") for name, arrays in splits.items()}
    flat = {n: np.asarray(labels) for n, (_, labels) in splits.items() if np.ndim(labels) == 1}
    is_one_class = len(names) == 1 and all(np.isin(x, (0, -1)).all() for x in flat.values())
    are_numbers = bool(flat) and len(names) <= 1 and not is_one_class
    for name, labels in flat.items():
        if not are_numbers and labels.dtype.kind == "f" and (labels != labels.round()).any():
            raise ValueError(
                f"the labels of {name} are not whole numbers, so they cannot index {len(names)} "
                "classes. For regression, give one name in place of the classes."
            )
        parts[name].labels = labels.astype(np.float64 if are_numbers else np.int32)
    train = parts.get("train", next(iter(parts.values())).subset([]))
    names = names or ((UNNAMED,) if are_numbers else ())
    return DataSet(train, parts.get("val"), parts.get("test"), names)
