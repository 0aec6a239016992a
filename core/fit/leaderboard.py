"""The models so far, and which of them is the best."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Callable, NamedTuple, Protocol

import numpy as np

from ...util.report import formats
from ..evaluation.held_out import Judge, Verdict
from ..evaluation.scores import LOWER_IS_BETTER
from ..features.evidence import Images
from ..weights import Weights

#: Standard errors by which one model is clearly better than another.
CLEARLY = 2.0
#: A model replaces another on this many shared images, or on all that the other has. On fewer,
#: down to the least, it takes an overwhelming lead.
ENOUGH_TO_REPLACE, _LEAST_TO_REPLACE, _OVERWHELMING = 80, 20, 3.0
#: The share of its teacher's lead that a student may lose.
_FAR = 0.5

log = logging.getLogger("ipumae")


class Seen(NamedTuple):
    """What a model makes of a fair sample of the fit's images."""

    #: Novelty features, their images' uncalibrated outputs, and their groups.
    descriptors: np.ndarray
    outputs: np.ndarray
    groups: np.ndarray
    #: Uncalibrated outputs for unlabelled images.
    pool: np.ndarray


class Model(Protocol):
    """A candidate's model. Only the winner's is asked for more than its size and speed."""

    megabytes: float
    seconds_an_image: float
    #: The labelled and the unlabelled images that it learns from.
    learnt_from: tuple[int, int]

    def weights(self) -> tuple[Weights, Verdict | None]:
        """The uncalibrated weights, and the verdict on their plain head if they have one."""

    def outputs(self, images: Images, seconds: float) -> np.ndarray:
        """Logits or values, with NaN for the images that the time did not reach."""

    def seen(self) -> Seen: ...


@dataclass(frozen=True)
class Candidate:
    name: str
    title: str
    verdict: Verdict
    #: What its score rests on.
    basis: str
    seconds: float = 0.0
    #: A baseline has none.
    model: Model | None = None
    #: The run that scored it and the one that has its weights, if it is a trained network.
    runs: tuple[str, str] | None = None
    #: A head on random features is there only so that there is a model.
    is_stopgap: bool = False
    #: A student is shipped although its teacher is better, unless it is far behind.
    is_student: bool = False


class Leaderboard:
    def __init__(self, judge: Judge, on_new_best: Callable[[], object] = lambda: None) -> None:
        self.judge, self.on_new_best = judge, on_new_best
        self.candidates: dict[str, Candidate] = {}
        self.best: Candidate | None = None
        #: The best that is no student.
        self.teacher: Candidate | None = None

    def enter(self, *candidates: Candidate) -> None:
        """A name that is there already gives up its place."""
        before = self.best
        self.candidates.update({x.name: x for x in candidates})
        self.best = None
        for each in self.candidates.values():
            if each.model and (self.best is None or self.replaces(each, self.best)):
                self.best = each
                self.teacher = self.teacher if each.is_student else each
        for each in candidates:
            shown = formats.score_within(
                self.judge.metric, each.verdict.score, each.verdict.interval
            )
            log.info(
                f"{each.title}: {formats.score_title(self.judge.metric)} {shown} and loss "
                f"{each.verdict.loss:.3g}, from {each.basis}."
                + (" The best so far." if each is self.best else "")
            )
        if self.best is not before:
            self.on_new_best()

    def lead(self, first: Candidate, second: Candidate) -> float:
        return self.judge.lead(first.verdict, second.verdict)[0]

    def replaces(self, new: Candidate, old: Candidate) -> bool:
        if new.is_student or old.is_student:
            return new.is_student and not self.is_far_behind(new, old)
        lead, shared = self.judge.lead(new.verdict, old.verdict)
        if shared < min(ENOUGH_TO_REPLACE, len(old.verdict.compared)):
            return shared >= _LEAST_TO_REPLACE and lead > _OVERWHELMING
        if new.runs and old.is_stopgap:  # A check is shorter than the training that follows it.
            return lead > -1
        return lead > (1 if new.runs or old.runs else 0)

    def is_far_behind(self, student: Candidate, teacher: Candidate) -> bool:
        """Whether it has lost most of the teacher's lead over the constant answer."""
        verdicts = [x.verdict for x in (student, teacher, self.candidates["majority"])]
        rows = np.intersect1d(student.verdict.compared, teacher.verdict.compared)
        own, taught, constant = (x.losses[np.isin(x.compared, rows)].sum() for x in verdicts)
        return self.lead(student, teacher) < -1 and own - taught > _FAR * (constant - taught)

    def claim(self) -> Verdict:
        """The best model's verdict, less the luck of having been picked."""
        assert self.best
        if self.best.is_student:
            return self.best.verdict
        rivals = [x.verdict for x in self.candidates.values() if x.model and x is not self.best]
        return self.judge.less_luck(self.best.verdict, rivals)

    def unbeaten(self) -> list[str]:
        """The baselines that the best model does not clearly lead."""
        baselines = (x for x in self.candidates.values() if not x.model)
        return [x.name for x in baselines if not (self.best and self._beats(self.best, x))]

    def _beats(self, model: Candidate, baseline: Candidate) -> bool:
        """By its loss, or by a score whose whole interval is better."""
        interval, theirs = model.verdict.interval, baseline.verdict.score
        if self.lead(model, baseline) > CLEARLY:
            return True
        if interval is None or theirs is None:
            return False
        return (
            interval[1] < theirs if self.judge.metric in LOWER_IS_BETTER else interval[0] > theirs
        )

    def explained(self, candidate: Candidate | None) -> float:
        """The share of the constant answer's loss that a model removes."""
        if candidate is None:
            return 0.0
        return 1 - candidate.verdict.loss / max(self.candidates["majority"].verdict.loss, 1e-300)
