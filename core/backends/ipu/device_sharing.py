"""Executors taking turns on the same IPUs."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

from ....util.process import clock
from ...models.program import Batch
from ...planning.plan import Plan
from .cache import cache_note
from .staged import Staged

_WAIT = "POPTORCH_WAIT_FOR_IPU"


class Turns:
    """Each executor would hold IPUs of its own, so at most one is attached at a time."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.executors: list[Any] = []

    def add(self, executor: Any) -> Any:
        self.executors.append(executor)
        return executor

    def compile(self, executor: Any, model: Staged, batch: Batch) -> None:
        if not executor.isCompiled():
            inputs = model.arguments(batch)
            # Compiling attaches.
            note = cache_note(model, self.plan, inputs)
            with self._handing_over(executor), note, clock.compiling():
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
