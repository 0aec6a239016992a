"""A pass recorded as a CUDA graph, so that the host launches it with one call."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from ...models.program import Batch


class Replay:
    """`one_pass(batch, factor)` runs forward and backward. Its Python runs only while recording."""

    def __init__(
        self,
        one_pass: Callable[[Batch, Tensor], Tensor],
        blank: Batch,
        parameters: Sequence[Tensor],
    ) -> None:
        self.batch, self.factor = blank, torch.ones((), device=blank["images"].device)
        self.graph = torch.cuda.CUDAGraph()
        stream: Any = _recording_stream(self.factor.device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # Libraries set themselves up for a stream on first use, which cannot be recorded.
            with torch.cuda.stream(stream):
                one_pass(self.batch, self.factor)
            _forget_gradients(parameters)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = one_pass(self.batch, self.factor)
            self.parameters = [x for x in parameters if x.grad is not None]
            self.gradients: list[Any] = [x.grad for x in self.parameters]
        finally:
            torch.cuda.current_stream().wait_stream(stream)
            _forget_gradients(parameters)

    def __call__(self, batch: Batch, factor: Tensor, alone: bool) -> Tensor:
        """Add to the gradients. An update's only pass lends its own, until the next replay."""
        for name, values in self.batch.items():
            values.copy_(batch[name])
        self.factor.copy_(factor)
        self.graph.replay()
        if self.parameters[0].grad is not None:
            sums: list[Any] = [x.grad for x in self.parameters]
            torch._foreach_add_(sums, self.gradients)
        else:
            first = self.gradients if alone else torch._foreach_mul(self.gradients, 1)
            for parameter, gradient in zip(self.parameters, first):
                parameter.grad = gradient
        return self.outputs.clone()


@functools.lru_cache(maxsize=None)
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _forget_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
