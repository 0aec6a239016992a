"""Executors taking turns on the same IPUs."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Sequence

from torch import Tensor

_WAIT = "POPTORCH_WAIT_FOR_IPU"


class Turns:
    """Each executor would hold IPUs of its own, so at most one is attached at a time."""

    def __init__(self) -> None:
        self.executors: list[Any] = []

    def add(self, executor: Any) -> Any:
        self.executors.append(executor)
        return executor

    def compile(self, executor: Any, inputs: Sequence[Tensor]) -> None:
        if not executor.isCompiled():
            with self._handing_over(executor):  # Compiling attaches.
                executor.compile(*inputs)

    def give(self, executor: Any) -> None:
        if not executor.isAttachedToDevice():
            with self._handing_over(executor):
                executor.attachToDevice()

    @contextlib.contextmanager
    def _handing_over(self, taker: Any) -> Iterator[None]:
        """Another job may take the IPUs between two turns, and then we wait for them.

        PopTorch must do the waiting, since an executor cannot try again after a failed attach.
        """
        holders = [x for x in self.executors if x is not taker and x.isAttachedToDevice()]
        for holder in holders:
            holder.detachFromDevice()
        waits = holders and _WAIT not in os.environ
        if waits:
            os.environ[_WAIT] = "1"
        try:
            yield
        finally:
            if waits:
                del os.environ[_WAIT]

    def destroy(self) -> None:
        while self.executors:
            executor = self.executors.pop()
            if executor.isCompiled():
                executor.destroy()
