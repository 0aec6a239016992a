"""Frozen weights on an Apple GPU, if that agrees with the CPU on their first batch."""

from __future__ import annotations

import contextlib
import logging
from typing import Iterator

import torch
from torch import Tensor

from ...models.program import Batch, Program
from ..protocol import Tensors
from .evaluator import NativeEvaluator
from .runtime import Runtime

#: Of the outputs' own size.
_TOLERANCE = 1e-3
log = logging.getLogger("ipumae")


def apple_gpu() -> torch.device | None:
    return torch.device("mps") if torch.backends.mps.is_available() else None


class AppleEvaluator(NativeEvaluator):
    def __init__(self, program: Program, rows: int, runtime: Runtime, gpu: torch.device) -> None:
        super().__init__(program, rows, runtime)
        self.gpu = gpu
        #: None until the first batch.
        self.agrees: bool | None = None

    @contextlib.contextmanager
    def using(self, weights: Tensors) -> Iterator[None]:
        with super().using(weights):
            if self.agrees:
                self.program.to(self.gpu)
            yield

    def _pass(self, inputs: Batch) -> Tensor:
        if self.agrees:
            return self._on_gpu(inputs)
        outputs = super()._pass(inputs)
        if self.agrees is None:
            self.agrees = self._matches(inputs, outputs)
            self.program.to(self.gpu if self.agrees else "cpu")
        return outputs

    def _on_gpu(self, inputs: Batch) -> Tensor:
        return self.program({name: x.to(self.gpu) for name, x in inputs.items()}).cpu()

    def _matches(self, inputs: Batch, wanted: Tensor) -> bool:
        try:
            self.program.to(self.gpu)
            error = (self._on_gpu(inputs) - wanted).norm() / wanted.norm()
        except (RuntimeError, TypeError) as problem:  # It lacks an operator, a type or memory.
            log.info(f"The Apple GPU cannot run this network, so the CPU does: {problem}")
            return False
        if not error <= _TOLERANCE:
            log.info(f"The Apple GPU's results are off by {error:.2%}, so the CPU is used.")
            return False
        log.info("Using the Apple GPU (mps), which agrees with the CPU on a first batch.")
        return True
