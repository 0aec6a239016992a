"""Running a program without gradients, on the CPU or a GPU."""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator

import torch
from torch import Tensor

from ...models.program import Batch, Program
from ..protocol import Evaluator, Tensors
from .memory import advising
from .runtime import Runtime
from .transfers import Uploader, sent_to_host


class NativeEvaluator(Evaluator):
    def __init__(self, program: Program, rows: int, runtime: Runtime) -> None:
        self.program, self.rows, self.runtime = program.eval(), rows, runtime
        self.uploader = Uploader(runtime.device) if runtime.is_cuda else None
        #: The most images in one pass. It halves whenever a GPU runs out of memory.
        self.at_once = rows
        runtime.kernels().apply(program)

    def compile(self, batch: Batch) -> None:
        """Evaluation runs eagerly, so there is nothing to prepare."""

    @contextlib.contextmanager
    def using(self, weights: Tensors) -> Iterator[None]:
        self.program.load(weights)
        try:
            with advising("the device has too little free memory for the model's weights."):
                self.program.to(self.runtime.device)
            yield
        finally:
            self.program.to("cpu")

    def __call__(self, batch: Batch) -> Tensor:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Tensor]:
        used = batch["sample"] >= 0  # Padding and unreadable files need no work here.
        used[0] = True
        inputs = {name: batch[name][used] for name in self.program.inputs}
        with advising(self._advice):
            if self.uploader:
                inputs = self.uploader.receive(self.uploader.send(inputs))
            with torch.no_grad(), self.runtime.autocast(), self.runtime.true_float32():
                landing = sent_to_host(self._outputs(inputs))

        def wait() -> Tensor:
            outputs = landing()
            rows = torch.zeros(len(used), *outputs.shape[1:], dtype=outputs.dtype)
            rows[used] = outputs
            return rows

        return wait

    def _outputs(self, inputs: Batch) -> Tensor:
        while True:
            parts = zip(*(values.split(self.at_once) for values in inputs.values()))
            try:
                return torch.cat([self.program(dict(zip(inputs, part))) for part in parts])
            except torch.cuda.OutOfMemoryError:
                if self.at_once == 1:
                    raise
                self.at_once //= 2

    def _advice(self) -> str:
        if self.at_once == 1:
            return "the device ran out of memory in evaluation, even for one image at a time."
        return f"the device ran out of memory in evaluation. Lower --batch_size from {self.rows}."
