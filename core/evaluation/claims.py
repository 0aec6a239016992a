"""What may be said of a model: each figure with its interval, or None where nothing can be said.

docs/fit.md names the keys, which go into summary.json as they are.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, cast

import numpy as np

from ..label_kinds.kind import ClassKind
from ..weights.limits import NEVER
from .deciding import Decision, Pool, pile_of, reliability_of
from .held_out import Judge, Verdict
from .intervals import grouped_interval

#: A rate from fewer images or groups than this is not shown.
LEAST_FOR_A_RATE = 3
_MOST_POINTS = 60


def rate(name: str, is_hit: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """A percentage under `name`, and its interval, widened to whole percents."""
    if len(np.unique(groups)) < LEAST_FOR_A_RATE:
        return {name: None, f"{name}_interval": None}
    low, high = grouped_interval(is_hit, groups)
    interval = (math.floor(low), math.ceil(high))
    return {name: 100 * float(is_hit.mean()), f"{name}_interval": interval}


def class_rates(
    truth: np.ndarray, said: np.ndarray, is_ok: np.ndarray | None, groups: np.ndarray
) -> list[dict[str, Any]]:
    """From bool [images, classes]. A class slips where it is missed in an answer that is `ok`."""
    found = []
    for is_member, is_said in zip(truth.T, said.T):
        is_caught, own = is_said[is_member], groups[is_member]
        entry = {"images": len(own), **rate("recall", is_caught, own)}
        if is_ok is not None:
            entry.update(rate("slips", ~is_caught & is_ok[is_member], own))
        found.append(entry)
    return found


class Claims:
    """Rates come from the images that were picked at random, and confusions from all the labels."""

    def __init__(self, judge: Judge, verdict: Verdict, pool: Pool, decision: Decision) -> None:
        self.judge, self.verdict, self.pool, self.decision = judge, verdict, pool, decision
        self.outputs, self.pile = verdict.outputs_of(verdict.rows), pile_of(verdict, pool)
        self.labels, self.groups = judge.labels[verdict.rows], judge.groups[verdict.rows]

    def score(self, less_luck: Verdict) -> Verdict:
        """A few random picks give a noisy accuracy. So where a model picked the other labels, the
        picks only tell how often answers of each probability are right, and the pile tells how
        common those are. The interval is still that of the picks.
        """
        judge, plain = self.judge, self.verdict.score
        has_pile = len(self.pile) > len(self.outputs)
        if judge.metric != "acc1" or judge.is_random is None or not has_pile:
            return less_luck
        assert plain is not None and less_luck.score is not None and less_luck.interval
        reliability = reliability_of(self.decision, judge, self.verdict)
        value = 100 * reliability.accuracy(self.decision.confidence(self.pile))
        value += less_luck.score - plain
        low, high = less_luck.interval
        return dataclasses.replace(
            less_luck, score=value, interval=(min(low, value), max(high, value))
        )

    def classes(self) -> list[dict[str, Any]]:
        judge, decision = self.judge, self.decision
        if not isinstance(judge.kind, ClassKind):
            return [{"name": name, "labels": len(judge.labels)} for name in judge.classes]
        truth, said = self._marks(self.labels), self._marks(decision.answers(self.outputs))
        rates = class_rates(truth, said, decision.are_sure(self.outputs), self.groups)
        every_truth = self._marks(judge.labels[self.verdict.compared])
        every_said = self._marks(decision.answers(self.verdict.outputs))
        is_likely = decision.confidence(self.pile) >= decision.least_probability
        held_back = (decision.are_plausible(self.pile) & is_likely[:, None]).mean(0)
        found = []
        for n, name in enumerate(judge.classes):
            is_missed = every_truth[:, n] & ~every_said[:, n]
            instead = (every_said & ~every_truth)[is_missed].sum(0)
            found.append(
                {
                    "name": name,
                    "labels": int(judge.counts[n]),
                    **rates[n],
                    "held_out": int(every_truth[:, n].sum()),
                    "missed": int(is_missed.sum()),
                    "taken_for": judge.classes[instead.argmax()] if instead.any() else None,
                    "holds_back": 100 * float(held_back[n]),
                }
            )
        return found

    def taken_alone(self, target: float, odd: float = 0) -> dict[str, Any] | None:
        """What `ok` is worth. `target` is in percent. The share `odd` is unsure for its look."""
        if not isinstance(kind := self.judge.kind, ClassKind):
            return None
        decision, is_ok = self.decision, self.decision.are_sure(self.outputs)
        is_right = kind.agree(decision.answers(self.outputs), self.labels)[is_ok]
        least = decision.least_probability
        # With no mistake at all, it takes this many answers to show the target (the rule of three).
        needed = math.ceil(3 / (1 - target / 100) - 1e-6)
        return {
            "target": target,
            "least_probability": None if least == NEVER else least,
            "share": self._sure_percent(odd),
            "answers": len(is_right),
            "accuracy": 100 * float(is_right.mean()) if len(is_right) else None,
            "interval": grouped_interval(is_right, self.groups[is_ok]) if len(is_right) else None,
            "images": len(is_ok),
            "needed": needed,
            "too_few": (len(is_right) or len(is_ok)) < needed,
        }

    def trade_off(self) -> dict[str, Any] | None:
        """Of two classes: misses against false alarms, for the one to catch or else the rarer."""
        judge = self.judge
        if not judge.kind.is_exclusive or len(judge.classes) != 2:
            return None
        watched = next(iter(judge.catch), int(judge.counts[1] <= judge.counts[0]))
        chances, is_member = judge.kind.beliefs(self.outputs)[:, watched], self.labels == watched
        if is_member.all() or not is_member.any():
            return None
        is_said = self.decision.answers(self.outputs) == watched
        limits = np.unique(chances[is_member])
        limits = limits[:: -(-len(limits) // _MOST_POINTS)]
        points = [
            {
                "threshold": float(limit),
                "misses": 100 * float((chances[is_member] < limit).mean()),
                "false_alarms": 100 * float((chances[~is_member] >= limit).mean()),
            }
            for limit in limits
        ]
        return {
            "class": judge.classes[watched],
            **rate("misses", ~is_said[is_member], self.groups[is_member]),
            **rate("false_alarms", is_said[~is_member], self.groups[~is_member]),
            "points": points,
        }

    def for_groups(self, declared: np.ndarray | None) -> dict[str, Any] | None:
        """The accuracy of one answer for each of the data's groups, if each has one label."""
        kind = self.judge.kind
        if declared is None or not isinstance(kind, ClassKind):
            return None
        _, first, member = np.unique(declared[self.verdict.rows], True, True)
        if (
            len(first) == len(member)
            or not kind.agree(self.labels[first][member], self.labels).all()
        ):
            return None
        sums = np.zeros((len(first), self.outputs.shape[1]))
        np.add.at(sums, member, kind.beliefs(self.outputs))
        chances = sums / np.bincount(member)[:, None]
        said = cast(ClassKind, kind).at_thresholds(chances, self.decision.thresholds)
        is_right = kind.agree(said, self.labels[first])
        return {"groups": len(first), **rate("accuracy", is_right, self.groups[first])}

    def expected_counts(self, unfamiliar: float, odd: float = 0) -> dict[str, Any]:
        """The percentages that `predict` should find in images like these."""
        found: dict[str, Any] = {"images": len(self.pile), "classes": []}
        found["statuses"] = {"unfamiliar": unfamiliar, "unsure": 0.0}
        if isinstance(self.judge.kind, ClassKind):
            found["statuses"]["unsure"] = 100 - self._sure_percent(odd)
            said = self._marks(self.decision.answers(self.pile))
            found["classes"] = (100 * said.mean(0)).round(2).tolist()
        return found

    def _sure_percent(self, odd: float) -> float:
        return 100 * (1 - odd) * float(self.decision.are_sure(self.pile).mean())

    def _marks(self, labels: np.ndarray) -> np.ndarray:
        """bool [images, classes]."""
        return self.judge.kind.targets(labels, len(self.judge.classes)) == 1
