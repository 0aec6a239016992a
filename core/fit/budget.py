"""How a fit shares out its time limit, which holds over all the calls of a pre-empted fit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

from ...util.process import clock

#: The rest absorbs a change of speed, and writes the report.
_PLANNED_SHARE = 0.96
#: The most of the time left that one compilation is charged, so that it leaves time to be used.
_COMPILING_SHARE = 2 / 3
#: Of the time left: for a start's labelled images; and for its pool, if other work may follow.
_LABELLED_SHARE, _POOL_SHARE, _LAST_POOL_SHARE = 0.6, 0.4, 0.8
#: Of the time left: for the part of the pool that a student's teacher has not seen.
_STUDENTS_POOL_SHARE = 0.3
#: The most of the limit: for finding copies, for the test split, and for a pass that only informs.
_LOOKING_SHARE, _TEST_SHARE, _ASIDE_SHARE = 0.15, 0.15, 0.02


@dataclass
class Budget:
    limit: float
    #: When the fit would have begun, by `now`, had it never been stopped.
    began: float
    now: Callable[[], float] = clock.now
    #: Seconds that are kept for scoring the test split, and for teaching a student.
    for_the_test: float = 0.0
    for_student: float = 0.0
    #: Of the process's compilations: those before this fit, and those before the last look.
    _earlier: int = field(default_factory=lambda: len(clock.compilations))
    _charged: int = field(default_factory=lambda: len(clock.compilations))

    @property
    def spent(self) -> float:
        for seconds in clock.compilations[self._charged :]:
            left = max(0.0, self.limit - (self.now() - self.began))
            self.began -= min(seconds, _COMPILING_SHARE * left)
        self._charged = len(clock.compilations)
        return self.now() - self.began

    @property
    def for_compiling(self) -> float:
        """The time that must be left to start one more program, going by those so far."""
        return max(clock.compilations[self._earlier :], default=0.0) / _COMPILING_SHARE

    @property
    def left(self) -> float:
        return _PLANNED_SHARE * self.limit - self.for_the_test - self.for_student - self.spent

    @property
    def is_hardly_touched(self) -> bool:
        return self.left >= _LAST_POOL_SHARE * self.limit

    @property
    def for_finding_copies(self) -> float:
        return _LOOKING_SHARE * self.limit

    @property
    def for_labelled(self) -> float:
        return _LABELLED_SHARE * self.left

    def for_pool(self, is_last_step: bool) -> float:
        return (_LAST_POOL_SHARE if is_last_step else _POOL_SHARE) * self.left

    @property
    def for_students_pool(self) -> float:
        return _STUDENTS_POOL_SHARE * self.left

    @property
    def for_pretraining(self) -> float:
        """Half of the time left; or none, if that is little. It leads to two more programs."""
        is_enough = self.left >= max(self.limit / 5, 3 * self.for_compiling)
        return self.left / 2 if is_enough else 0.0

    @property
    def for_an_aside(self) -> float:
        """For a pass that sets limits or compares with an earlier model, and chooses nothing."""
        return _ASIDE_SHARE * self.limit

    def keep_for_the_test(self, seconds: float) -> None:
        self.for_the_test = min(_TEST_SHARE * self.limit, 1.2 * seconds)
