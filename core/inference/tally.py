"""How many answers `predict` gave of each class and status, and whether that is as expected."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

from ...util.report.formats import aligned
from ..evaluation.intervals import share_interval
from ..weights.limits import STATUSES, Limits

_MOST_CLASSES = 30
#: Weights of version 3 do not record it.
_USUAL_FALSE_ALARMS = 2.0
#: A difference counts if chance cannot explain it, and it is at least so many points.
_LEVEL, _POINTS = 0.999, {"unfamiliar": 5, "unsure": 15, "class": 15}


class Tally:
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.statuses: Counter[str] = Counter()
        self.cells: Counter[tuple[str, str]] = Counter()

    def add(self, classes: Sequence[str], status: str) -> None:
        self.statuses[status] += 1
        self.cells.update((name, status) for name in classes)

    def of_class(self, name: str) -> int:
        return sum(self.cells[name, status] for status in STATUSES)

    def table(self, has_status: bool, unit: str) -> str:
        """The commonest classes first."""
        statuses = STATUSES if has_status else ()
        ranked = sorted(self.classes, key=self.of_class, reverse=True)
        shown = ranked if len(ranked) <= _MOST_CLASSES else ranked[:_MOST_CLASSES]
        counts = [(x, self.of_class(x), *(self.cells[x, y] for y in statuses)) for x in shown]
        if rest := ranked[len(shown) :]:
            sums = (sum(self.cells[x, status] for x in rest) for status in statuses)
            counts.append((f"{len(rest):,} more classes", sum(map(self.of_class, rest)), *sums))
        counts.append(("All", sum(self.statuses.values()), *(self.statuses[x] for x in statuses)))
        rows = [(str(name), *(f"{x:,}" for x in numbers)) for name, *numbers in counts]
        return aligned([("", unit, *statuses), *rows], str.rjust)

    def drift(self, limits: Limits, compares_answers: bool) -> list[str]:
        """In words, each count that is far from what the fit found among its own images."""
        pile, total = (limits.claims or {}).get("pile"), sum(self.statuses.values())
        usual = pile["statuses"] if pile else {"unfamiliar": _USUAL_FALSE_ALARMS}
        signs = []

        def compare(count: int, expected: float, points: float, words: str, sides: int) -> None:
            low, high = share_interval(count, total, _LEVEL)
            then = (expected, expected)
            if pile:
                then = share_interval(expected / 100 * pile["images"], pile["images"])
            share, is_beyond_chance = 100 * count / total, low > then[1] or high < then[0]
            apart = abs(share - expected) if sides == 2 else share - expected
            if is_beyond_chance and apart >= points:
                signs.append(f"{share:.0f}% are {words}, where the fit had {expected:.0f}%")

        for status in ("unfamiliar", "unsure") if pile and compares_answers else ("unfamiliar",):
            compare(self.statuses[status], usual[status], _POINTS[status], status, 1)
        for name, share in zip(self.classes, pile["classes"] if pile and compares_answers else ()):
            compare(self.of_class(name), share, _POINTS["class"], f"called {name!r}", 2)
        return signs
