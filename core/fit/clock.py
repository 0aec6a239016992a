"""A fit's time limit, over all the calls that a pre-empted fit takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

from ...util.process import clock

#: The rest absorbs a change of speed, and writes the report.
_PLANNED_SHARE = 0.96
#: The most of the time left that one compilation is charged, so that it leaves time to be used.
_COMPILING_SHARE = 2 / 3


@dataclass
class Clock:
    limit: float
    #: When the fit would have begun, by `now`, had it never been stopped.
    began: float
    now: Callable[[], float] = clock.now
    #: Seconds that are kept for scoring the test split, and for teaching a student.
    reserved: float = 0.0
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
        return _PLANNED_SHARE * self.limit - self.reserved - self.for_student - self.spent
