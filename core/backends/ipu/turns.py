"""Executors taking turns on the same IPUs."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor


class Turns:
    """Each executor would hold IPUs of its own, so at most one is attached at a time."""

    def __init__(self) -> None:
        self.executors: list[Any] = []

    def add(self, executor: Any) -> Any:
        self.executors.append(executor)
        return executor

    def compile(self, executor: Any, inputs: Sequence[Tensor]) -> None:
        if not executor.isCompiled():
            self._detach_all_but(executor)  # Compiling attaches.
            executor.compile(*inputs)

    def give(self, executor: Any) -> None:
        if not executor.isAttachedToDevice():
            self._detach_all_but(executor)
            executor.attachToDevice()

    def _detach_all_but(self, keep: Any) -> None:
        for executor in self.executors:
            if executor is not keep and executor.isAttachedToDevice():
                executor.detachFromDevice()

    def destroy(self) -> None:
        while self.executors:
            executor = self.executors.pop()
            if executor.isCompiled():
                executor.destroy()
