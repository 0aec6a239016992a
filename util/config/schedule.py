"""Durations as updates, and the rate at each. Steps count from 1."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .settings import Settings


@dataclass(frozen=True)
class Schedule:
    steps_per_epoch: int
    total_steps: int
    warmup_steps: int
    #: Updates for which a rate is held.
    hold: int
    settings: Settings

    @classmethod
    def of(cls, s: Settings, steps_per_epoch: int) -> Schedule:
        assert s.epochs is not None
        total = s.epochs * steps_per_epoch
        if s.warmup_steps is not None:
            warmup = s.warmup_steps
        elif s.warmup_epochs is not None:
            warmup = round(s.warmup_epochs * steps_per_epoch)
        else:
            warmup = total // 20
        hold = math.ceil(s.optimizer_step / s.device_iterations) * s.device_iterations
        return cls(steps_per_epoch, total, warmup, hold, s)

    def rate(self, step: int) -> float:
        s = self.settings
        assert s.lr is not None
        done = (step - 1) // self.hold * self.hold
        if done < self.warmup_steps:
            return s.warmup_lr + (s.lr - s.warmup_lr) * done / self.warmup_steps
        least = min(s.min_lr, s.lr)
        if s.sched == "constant":
            return s.lr
        if s.sched == "step":
            drops = int(done / (s.decay_epochs * self.steps_per_epoch))
            return max(least, s.lr * s.decay_rate**drops)
        through = (done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        through = min(1.0, through)
        left = 1 - through if s.sched == "linear" else (1 + math.cos(math.pi * through)) / 2
        return least + (s.lr - least) * left

    def epoch_of(self, step: int) -> int:
        """The epoch that holds this update, counted from 1."""
        return -(-step // self.steps_per_epoch)

    def ends_epochs(self, before: int, step: int, every: int = 1) -> bool:
        """Whether a multiple of `every` epochs ended after update `before`, up to `step`."""
        return passes(before, step, every * self.steps_per_epoch)


def passes(before: int, step: int, every: int | None) -> bool:
    return bool(every and step // every > before // every)


def updates_per_epoch(s: Settings, images: int, global_batch: int) -> int:
    rows = math.ceil(round(images * s.epoch_fraction, 6)) * s.crops_per_image
    return max(1, math.ceil(rows / global_batch))


def default_epochs(task: str, steps_per_epoch: int) -> int:
    """Enough passes for a useful number of updates, within what suits the task."""
    updates, least, most = (20_000, 100, 400) if task == "pretrain" else (3_000, 20, 100)
    return max(least, min(most, updates // steps_per_epoch))
