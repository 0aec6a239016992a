"""Noticing fp16 gradients that overflow without becoming infinite."""

from __future__ import annotations

import logging
from collections import deque

_FEWEST, _MOST, _FACTOR = 20, 100, 2
log = logging.getLogger("ipumae")


class SpikeWatch:
    """An IPU may clip an overflow to the largest fp16 number. Only the loss then shows it."""

    def __init__(self, loss_scale: float) -> None:
        self.loss_scale = loss_scale
        self.recent: deque[float] = deque(maxlen=_MOST)

    def see(self, step: int, loss: float) -> None:
        if len(self.recent) >= _FEWEST and loss > _FACTOR * max(self.recent) > 0:
            log.warning(
                f"The loss jumped to {loss:.3g} at step {step}, from at most "
                f"{max(self.recent):.3g}. If it stays high, fp16 gradients may have overflowed: "
                f"--resume an earlier checkpoint with a --loss_scale below {self.loss_scale:.0f}."
            )
        self.recent.append(loss)
