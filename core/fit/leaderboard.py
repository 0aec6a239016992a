"""The models so far, and which of them is the best."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Callable, Protocol

import numpy as np

from ...util.report import formats
from ...util.report.fit_page import score_within
from ..evaluation.held_out import Judge, Verdict
from ..features.evidence import Images
from ..weights import Weights

#: Standard errors by which one model is clearly better than another.
CLEARLY = 2.0
#: A model replaces another on this many shared images, or on all that the other has. On fewer,
#: down to the least, it takes an overwhelming lead.
ENOUGH_TO_REPLACE, _LEAST_TO_REPLACE, _OVERWHELMING = 80, 20, 3.0

log = logging.getLogger("ipumae")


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

    def descriptors(self) -> tuple[np.ndarray, np.ndarray]:
        """Novelty features of a sample of the fit's images, and those images' groups."""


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
    #: A student is shipped although its teacher is better.
    is_student: bool = False


class Leaderboard:
    def __init__(self, judge: Judge, on_new_best: Callable[[], object] = lambda: None) -> None:
        self.judge, self.on_new_best = judge, on_new_best
        self.candidates: dict[str, Candidate] = {}
        self.best: Candidate | None = None

    def enter(self, *candidates: Candidate) -> None:
        """A name that is there already gives up its place."""
        before = self.best
        self.candidates.update({x.name: x for x in candidates})
        self.best = None
        for each in self.candidates.values():
            if each.model and (self.best is None or self.replaces(each, self.best)):
                self.best = each
        for each in candidates:
            shown = score_within(self.judge.metric, each.verdict.score, each.verdict.interval)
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
            return new.is_student
        lead, shared = self.judge.lead(new.verdict, old.verdict)
        if shared < min(ENOUGH_TO_REPLACE, len(old.verdict.compared)):
            return shared >= _LEAST_TO_REPLACE and lead > _OVERWHELMING
        if new.runs and old.is_stopgap:  # A check is shorter than the training that follows it.
            return lead > -1
        return lead > (1 if new.runs or old.runs else 0)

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
        return [x.name for x in baselines if not self.best or self.lead(self.best, x) <= CLEARLY]

    def explained(self, candidate: Candidate | None) -> float:
        """The share of the constant answer's loss that a model removes."""
        if candidate is None:
            return 0.0
        return 1 - candidate.verdict.loss / max(self.candidates["majority"].verdict.loss, 1e-300)
