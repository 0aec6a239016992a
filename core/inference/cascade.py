"""A fit's student answers every image, and its teacher those that the student is least sure of."""

from __future__ import annotations

import dataclasses
import itertools
from pathlib import Path
from typing import Any, Generator, Iterator

import numpy as np

from ...util.config.operating_point import Asked
from ...util.data.samples import Samples
from ...util.errors import UserError
from ..weights.weights_file import TEACHER
from .engine import Engine, Source, Task
from .predictions import Predictions, joined

#: The two take turns on the device, and each turn builds its network. So the turns grow.
_FIRST_TURN, _LONGEST_TURN = 2048, 32_768
QUICKER = "A model from `fit --student quick` is several times as fast, with `predict --cascade`."


class Cascade:
    def __init__(self, student: Engine, threshold: Asked = None) -> None:
        """Both decide by the student's thresholds."""
        path = Path(student.reference).expanduser()
        path = (path if path.is_dir() else path.parent) / TEACHER
        limit = student.limits and student.limits.cascade_below
        if student.spec.regression:
            raise UserError("--cascade is refused: a model of a number has no measure of doubt.")
        if limit is None or not path.is_file():
            raise UserError(
                f"--cascade needs the student of a fit, with its {TEACHER} beside it, and "
                f"{student.reference} is not one. `fit --student quick` makes one, unless its "
                "report says that the student was too far behind. Otherwise leave out --cascade."
            )
        self.student, self.limit = student, limit
        self.teacher = Engine(str(path), student.settings, student.ranks)
        if self.teacher.spec.classes != student.spec.classes:
            raise UserError(f"{path} has other classes, so it is not this student's teacher.")
        thresholds = student.deciding_spec(threshold).classifier.thresholds
        self.first = student.predicting(threshold)
        self.second = self.teacher.deciding(self.teacher.spec.changed(thresholds=thresholds))

    def __call__(self, source: Source) -> Generator[Predictions, None, None]:
        """The first rank gets every answer, and the others an empty batch for each of its."""
        for start, samples in self._turns(source):
            said = self._all(self.first, samples)
            doubted = np.flatnonzero(said.confidence < self.limit)
            if len(doubted):
                self.teacher.job_size += len(doubted)
                said = self._corrected(said, samples, doubted)
            said = dataclasses.replace(said, indices=said.indices + start)
            yield said if self.student.ranks.is_first else _none_of(said)

    def identity(self) -> dict[str, str]:
        """What its answers depend on, beside the student."""
        return {"--cascade": self.teacher.identity()["weights or preprocessing"]}

    def _corrected(self, said: Predictions, samples: Samples, doubted: np.ndarray) -> Predictions:
        better = self._all(self.second, samples.subset(said.indices[doubted]))
        rows, status = doubted[better.indices], np.array(said.status, object)
        chances = said.probabilities.copy()
        chances[rows], status[rows] = better.probabilities, better.status
        return dataclasses.replace(said, probabilities=chances, status=status.tolist())

    def _all(self, task: Task[Any], samples: Samples) -> Predictions:
        shares = self.student.ranks.gathered(list(task(samples)))
        return joined([batch for turn in zip(*shares) for batch in turn])

    def _turns(self, source: Source) -> Iterator[tuple[int, Samples]]:
        """Each with its first image's place. An iterator's images may be large arrays."""
        start, size = 0, _FIRST_TURN
        if isinstance(source, Samples):
            while start < len(source):
                yield start, source.subset(np.arange(start, min(start + size, len(source))))
                start, size = start + size, min(2 * size, _LONGEST_TURN)
            return
        for items in iter(lambda: list(itertools.islice(source, _FIRST_TURN // 8)), []):
            yield start, self.student.given(items, start)
            start += len(items)


def _none_of(said: Predictions) -> Predictions:
    arrays: Any = {"indices": said.indices[:0], "probabilities": said.probabilities[:0]}
    return dataclasses.replace(said, paths=[], unreadable=[], status=[], **arrays)


def quicker_way(engine: Engine) -> str:
    """What to say before hours of work."""
    is_a_student = engine.limits and engine.limits.cascade_below is not None
    return "" if is_a_student or engine.spec.classifier.normal_only else QUICKER
