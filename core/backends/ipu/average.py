"""The weight EMA, on the host."""

from __future__ import annotations

import torch

from ....util.config.settings import Settings
from ..protocol import Tensors

_SAMPLES_IN_ITS_MEMORY = 10


class Average:
    """Reading weights back is slow, so it moves every k updates, by the decay to the power k."""

    def __init__(self, s: Settings, start: Tensors) -> None:
        assert s.ema_decay
        self.decay, self.age = s.ema_decay, 0
        memory = 1 / (1 - s.ema_decay)
        self.interval = max(1, min(s.snapshot_steps, round(memory / _SAMPLES_IN_ITS_MEMORY)))
        self.tensors = {name: x for name, x in start.items() if x.is_floating_point()}

    def up_to(self, latest: Tensors) -> Tensors:
        """The average, brought up to date in a copy, so that a resume is exact."""
        share = 1 - self.decay**self.age
        return {**latest, **{name: x.lerp(latest[name], share) for name, x in self.tensors.items()}}

    def move(self, latest: Tensors) -> None:
        moved = self.up_to(latest)
        self.tensors, self.age = {name: moved[name] for name in self.tensors}, 0

    def state(self) -> Tensors:
        return {
            "ema_age": torch.tensor([self.age]),
            **{f"ema/{n}": x for n, x in self.tensors.items()},
        }

    def load(self, state: Tensors) -> None:
        self.tensors = {name: state[f"ema/{name}"] for name in self.tensors}
        self.age = int(state["ema_age"])
