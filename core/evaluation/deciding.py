"""From held-out outputs to the limits that tell an `ok` answer from an `unsure` one."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import stdtrit

from ...util.config.spec import Thresholds
from ..label_kinds.kind import ClassKind, LabelKind
from ..weights import decision
from ..weights.limits import NEVER
from .abstention import Reliability, least_margin
from .held_out import Judge, Verdict
from .intervals import counted_bound

#: No answer is `ok` that is likelier wrong than right, however well the others pay for it.
_LEAST_PROBABILITY = 0.5
#: The share of true numbers that a value's range holds.
_RANGE = 0.95


@dataclass(frozen=True)
class Pool:
    """A model's calibrated outputs for a fair sample of the unlabelled images."""

    outputs: np.ndarray
    #: A trained network may be surer of these than of new images, without being more right.
    is_learnt: bool = False


@dataclass(frozen=True)
class Decision:
    """The rules of `weights/decision.py` on arrays. The fields are named as in `Limits`."""

    kind: LabelKind
    thresholds: Thresholds = None
    offsets: tuple[float, ...] | None = None
    least_probability: float = 0.0
    least_margins: tuple[float, ...] | None = None
    error: float | None = None

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        return self.kind.answers(outputs, self.thresholds)

    def confidence(self, outputs: np.ndarray) -> np.ndarray:
        return decision.confidence(*self._arguments(outputs), self.offsets).numpy()

    def are_plausible(self, outputs: np.ndarray) -> np.ndarray:
        """bool [images, classes]: the classes that keep an answer from being `ok`."""
        assert self.least_margins
        return decision.are_plausible(*self._arguments(outputs), self.least_margins).numpy()

    def are_sure(self, outputs: np.ndarray) -> np.ndarray:
        is_likely = self.confidence(outputs) >= self.least_probability
        return is_likely & ~self.are_plausible(outputs).any(1)

    def _arguments(self, outputs: np.ndarray) -> tuple[torch.Tensor, torch.Tensor, ClassKind]:
        assert isinstance(self.kind, ClassKind)
        answers = torch.from_numpy(self.answers(outputs)).long()
        return torch.from_numpy(outputs), answers, self.kind


def pile_of(verdict: Verdict, pool: Pool) -> np.ndarray:
    """Outputs for images such as the user will predict, none of which the model has learnt."""
    if pool.is_learnt or not len(pool.outputs):
        return verdict.outputs_of(verdict.rows)
    return np.concatenate([pool.outputs, verdict.outputs])


def reliability_of(found: Decision, judge: Judge, verdict: Verdict) -> Reliability:
    """From the scored images alone: the others' labels may be suggestions that nobody checked."""
    outputs = verdict.outputs_of(verdict.rows)
    is_right = judge.kind.agree(found.answers(outputs), judge.labels[verdict.rows])
    return Reliability(found.confidence(outputs), is_right)


def decide(judge: Judge, verdict: Verdict, pool: Pool, target: float) -> Decision:
    """The `target` share of the `ok` answers are right, and of each class at most the rest slip."""
    kind, labels = judge.kind, judge.labels[verdict.rows]
    held_out, pile = verdict.outputs_of(verdict.rows), pile_of(verdict, pool)
    if not isinstance(kind, ClassKind):
        return Decision(kind, error=_largest_error(np.abs(kind.answers(held_out) - labels)))

    offsets = judge.rare_offsets
    chances, is_member = kind.beliefs(pile + offsets), kind.targets(labels, pile.shape[1]) == 1
    margins, known = (kind.leads(torch.from_numpy(x)).numpy() for x in (pile, held_out))
    found = Decision(
        kind,
        verdict.calibration.thresholds,
        tuple(np.asarray(offsets).tolist()) if np.any(offsets) else None,
        least_margins=tuple(
            least_margin(margins[:, n], chances[:, n], known[is_member[:, n], n], target)
            for n in range(pile.shape[1])
        ),
    )
    reliability = reliability_of(found, judge, verdict)
    least = reliability.least_probability(found.confidence(pile)[found.are_sure(pile)], target)
    least = NEVER if least is None else max(least, _LEAST_PROBABILITY)
    found = dataclasses.replace(found, least_probability=least)
    return _no_surer_of(pool.outputs, found, pile) if pool.is_learnt else found


def _no_surer_of(learnt: np.ndarray, found: Decision, held_out: np.ndarray) -> Decision:
    """Raises the limit until no more of the learnt images are `ok` than held-out ones allow."""
    share = found.are_sure(held_out).mean()
    share += math.sqrt(share * (1 - share) / len(held_out))  # That much may be chance.
    ranked = np.sort(found.confidence(learnt)[found.are_sure(learnt)])[::-1]
    allowed = math.ceil(share * len(learnt))
    if len(ranked) <= allowed:
        return found
    return dataclasses.replace(found, least_probability=float(np.nextafter(ranked[allowed], 2)))


def _largest_error(errors: np.ndarray) -> float:
    """Counted where there are enough errors, and else from a normal distribution of them."""
    if (counted := counted_bound(-errors, _RANGE)) is not None:
        return -counted
    normal = stdtrit(len(errors), (1 + _RANGE) / 2) * np.sqrt(np.square(errors).mean())
    return float(max(normal, errors.max()))
