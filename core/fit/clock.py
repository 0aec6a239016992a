"""A fit's time limit, over all the calls that a pre-empted fit takes."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Callable

#: The rest absorbs a change of speed, and writes the report.
_PLANNED_SHARE = 0.96


@dataclass
class Clock:
    limit: float
    #: When the fit would have begun, by `now`, had it never been stopped.
    began: float
    now: Callable[[], float] = time.monotonic
    #: Seconds that are kept for scoring the test split.
    reserved: float = 0.0

    @property
    def spent(self) -> float:
        return self.now() - self.began

    @property
    def left(self) -> float:
        return _PLANNED_SHARE * self.limit - self.reserved - self.spent
