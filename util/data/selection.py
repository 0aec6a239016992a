"""The images that one of a fit's runs learns from, and the soft targets of its pool."""

from __future__ import annotations

import dataclasses
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np

from ..errors import UserError
from ..io.files import atomic, check_version
from .dataset import DataSet
from .samples import Samples

VERSION = 1


@dataclass(frozen=True)
class Selection:
    """Images are identified by their relative names, so the data may be moved."""

    #: Of --data_path, and of --unlabelled.
    train: Sequence[str]
    pool: Sequence[str] = ()
    #: [pool, classes]
    targets: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))
    #: [outputs, features + 1]: a head that was solved on `train`, and its bias, in the labels'
    #: units. It saves --solve_head its pass over the images.
    head: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))

    def save(self, path: Path) -> None:
        train, pool = np.array(self.train, str), np.array(self.pool, str)
        targets = self.targets.astype(np.float16)
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(
                file,
                format_version=VERSION,
                train=train,
                pool=pool,
                targets=targets,
                head=self.head,
            )

    @classmethod
    def load(cls, path: Path) -> Selection:
        try:
            with np.load(path.expanduser()) as file:
                check_version(int(file["format_version"]), VERSION, path)
                names = file["train"].tolist(), file["pool"].tolist()
                return cls(*names, *(file[x] for x in ("targets", "head") if x in file))
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise UserError(
                f"--selection {path} is not a file that `fit` wrote: {error}"
            ) from error

    def applied_to(self, data: DataSet) -> DataSet:
        """The selected images of `data`, with no val or test split: the fit scores its runs."""
        chosen = DataSet(_named(data.train, self.train), None, None, data.classes)
        if data.pool is None or not self.pool:
            return dataclasses.replace(chosen, pool=data.pool)
        if self.targets.shape != (len(self.pool), len(data.classes)):
            raise UserError("--selection has soft targets of other classes than the data's.")
        pool = _named(data.pool, self.pool)
        return dataclasses.replace(chosen, pool=pool, soft_targets=self.targets)


def _named(samples: Samples, names: Sequence[str]) -> Samples:
    places = {name: index for index, name in enumerate(samples.names)}
    if missing := [name for name in names if name not in places]:
        raise UserError(
            f"--selection names {missing[0]}, which the data lacks. Give the fit's own data."
        )
    return samples.subset([places[name] for name in names])
