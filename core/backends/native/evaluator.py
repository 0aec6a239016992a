"""Running a program without gradients, on the CPU or a GPU."""

from __future__ import annotations

import contextlib
import logging
import math
from typing import Callable, Iterator

import torch
from torch import Tensor

from ...models.program import Batch, Program
from ...planning.costs import segment_costs
from ..protocol import Evaluator, Tensors
from . import zen
from .gpu_memory import OutOfGpuMemory, advising
from .runtime import Runtime, zen_would_win
from .transfers import Uploader, sent_to_host

# On the CPU, a pass is fastest while its activations stay in the cache that these threads share.
_CACHED_PIXELS, _THREADS_OF_A_CACHE = 8 * 224 * 224, 8
# A job of this size saves the few seconds that gcc takes to build the Zen kernels.
_LEAST_ZEN_JOB_FLOPS = 1.5e12
log = logging.getLogger("ipumae")


class NativeEvaluator(Evaluator):
    def __init__(self, program: Program, rows: int, runtime: Runtime) -> None:
        self.program, self.rows, self.runtime = program.eval(), rows, runtime
        self.uploader = Uploader(runtime.device) if runtime.is_cuda else None
        #: The most images in one pass. It halves whenever a GPU runs out of memory.
        self.at_once = rows
        if not runtime.is_cuda:
            room = _CACHED_PIXELS * math.ceil(torch.get_num_threads() / _THREADS_OF_A_CACHE)
            pixels = math.prod(program.network.spec.preprocessing.input_size)
            self.at_once = min(rows, max(1, room // pixels))
        self.uses_zen, self.expected = False, 0
        runtime.kernels().apply(program)

    def compile(self, batch: Batch) -> None:
        """Evaluation runs eagerly, so there is nothing to prepare."""

    def expect(self, images: int) -> None:
        spec, runtime = self.program.network.spec, self.runtime
        # An MAE's features are computed with nothing masked.
        costs = segment_costs(spec.changed(kind="classifier"))
        self.expected += images  # A job may come in parts.
        if (
            not (self.uses_zen or runtime.is_cuda)
            and self.expected * sum(cost.flops for cost in costs) >= _LEAST_ZEN_JOB_FLOPS
            and zen_would_win(spec, self.at_once * costs[1].flops, runtime.precision)
            and not zen.obstacle(runtime.precision)
        ):
            log.info("Using the Zen kernels.")
            zen.install(self.program, runtime.precision)
            self.uses_zen = True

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
        is_full = bool(used.all())
        inputs = {
            name: batch[name] if is_full else batch[name][used] for name in self.program.inputs
        }
        with advising(self._advice):
            if self.uploader:
                inputs = self.uploader.receive(self.uploader.send(inputs))
            with torch.no_grad(), self.runtime.autocast(), self.runtime.true_float32():
                landing = sent_to_host(self._outputs(inputs))

        def wait() -> Tensor:
            outputs = landing()
            if is_full:
                return outputs
            rows = torch.zeros(len(used), *outputs.shape[1:], dtype=outputs.dtype)
            rows[used] = outputs
            return rows

        return wait

    def _outputs(self, inputs: Batch) -> Tensor:
        while True:
            parts = zip(*(values.split(self.at_once) for values in inputs.values()))
            try:
                return torch.cat([self._pass(dict(zip(inputs, part))) for part in parts])
            except OutOfGpuMemory:
                if self.at_once == 1:
                    raise
                self.at_once //= 2

    def _pass(self, inputs: Batch) -> Tensor:
        outputs = self.program(inputs)
        # In float32 the Zen kernels add up lines of different images, so a NaN would spread.
        if self.uses_zen and len(outputs) > 1 and not outputs.isfinite().all():
            singles = zip(*(values.split(1) for values in inputs.values()))
            return torch.cat([self.program(dict(zip(inputs, one))) for one in singles])
        return outputs

    def _advice(self) -> str:
        if self.at_once == 1:
            return "the device ran out of memory in evaluation, even for one image at a time."
        return (
            f"the device ran out of memory in evaluation. Lower --batch_size below {self.at_once}."
        )
