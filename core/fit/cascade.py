"""The limit below which a student's answers go to its teacher, and what the two then score."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..evaluation.calibration import Calibration
from ..evaluation.claims import Claims
from ..evaluation.held_out import Verdict
from .leaderboard import Candidate

#: The student's mistakes that its teacher would mend lie mostly among this share of the images.
_DOUBTED = 0.15


@dataclass(frozen=True)
class Cascade:
    below: float
    #: Held-out outputs, for the images that score the student.
    outputs: np.ndarray
    verdict: Verdict | None
    milliseconds: float
    speed_up: float

    @classmethod
    def of(cls, student: Candidate, claims: Claims, teacher: Candidate) -> Cascade:
        assert student.model and teacher.model
        judge, ours, theirs = claims.judge, student.verdict, teacher.verdict

        sureness = dataclasses.replace(claims.decision, offsets=None).confidence

        below = float(np.quantile(sureness(claims.pile), _DOUBTED))
        outputs, doubted = judge.blank(), ours.compared[sureness(ours.outputs) < below]
        taught = judge.blank()
        outputs[ours.compared], taught[theirs.compared] = ours.outputs, theirs.outputs
        outputs[doubted] = taught[doubted]
        # Without the hard images that the teacher was not scored on, the score would flatter.
        outputs[np.isnan(taught).any(1)] = np.nan
        given = Calibration(thresholds=ours.calibration.thresholds)
        seconds = student.model.seconds_an_image + _DOUBTED * teacher.model.seconds_an_image
        return cls(
            below,
            outputs[ours.compared],
            judge.verdict(outputs, given=given),
            milliseconds=1000 * seconds,
            speed_up=teacher.model.seconds_an_image / seconds,
        )

    def summary(self) -> dict[str, Any]:
        verdict = self.verdict
        return {
            "score": verdict and verdict.score,
            "interval": verdict and verdict.interval,
            "images": len(verdict.rows) if verdict else 0,
            "to_the_teacher": 100 * _DOUBTED,
            "milliseconds": self.milliseconds,
            "speed_up": self.speed_up,
        }
