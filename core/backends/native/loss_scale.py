"""The factor that keeps fp16 gradients in range."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .runtime import Runtime, torch_is_at_least

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000


class LossScale:
    """Fixed, or else kept by a `GradScaler`.

    The scaler is shown only the job's gradient norm. So the stages and shards of a model reach
    one verdict, and the gradients are not read once more.
    """

    def __init__(self, runtime: Runtime, fixed: float | None) -> None:
        self.is_dynamic = runtime.precision == "fp16" and fixed is None
        self.base = torch.tensor(fixed or 1.0, device=runtime.device)
        self.watched = torch.optim.SGD([self.base], lr=0.0)
        options: Any = {"init_scale": _FIRST_SCALE, "growth_interval": _GROWTH_INTERVAL}
        amp: Any = torch.cuda.amp
        if torch_is_at_least("2.3"):
            amp, options["device"] = torch.amp, runtime.device.type
        self.scaler = amp.GradScaler(enabled=self.is_dynamic, **options)

    def value(self) -> Tensor:
        return self.scaler.scale(self.base)

    def update(self, norm: Tensor) -> None:
        if self.is_dynamic:
            self.base.grad = norm.clone()
            self.scaler.unscale_(self.watched)
            self.scaler.update()

    def state(self) -> list[float]:
        state = self.scaler.state_dict()
        return [state["scale"], state["_growth_tracker"]]

    def load(self, scale: float, good_updates: float) -> None:
        changes = {"scale": scale, "_growth_tracker": int(good_updates)}
        self.scaler.load_state_dict({**self.scaler.state_dict(), **changes})
