"""A program as PopTorch wants it: one module, with each stage marked and one loss."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ...models.kernels import Kernels
from ...models.program import Batch, Program, Segment, run_segments
from ...planning.plan import Plan
from ...planning.stages import dealt, feeds, stages_for
from .constants import constants_digest
from .sdk import poptorch_module


class _DetachedInPlace(TorchFunctionMode):
    """Detaches each frozen parameter where it is used.

    PopTorch would do so at the start of the graph. The parameter would then live on IPU 0, and
    travel down the pipeline with every micro-batch.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def detached(x: Any) -> Any:
            return x.detach() if isinstance(x, nn.Parameter) and not x.requires_grad else x

        args, kwargs = tree_map(detached, (args, kwargs or {}))
        return function(*args, **kwargs)


class _Stage(nn.Module):
    """Some of the program's segments, and beside them some of its teacher's."""

    def __init__(
        self, segments: Sequence[Segment], beside: Sequence[Segment], checkpoints: bool
    ) -> None:
        super().__init__()
        self.segments, self.beside, self.checkpoints = segments, beside, checkpoints

    def forward(self, x: Tensor, teacher: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.beside:
            teacher = run_segments(self.beside, teacher, batch).detach()
        for segment in self.segments:
            x = segment(x, {**batch, "teacher": teacher})
            # Storing each block's input means that only one block at a time is recomputed.
            if self.checkpoints and segment is not self.segments[-1]:
                x = poptorch_module().recomputationCheckpoint(x)
        return x, teacher


class Staged(nn.Module):
    def __init__(self, program: Program, plan: Plan, training: bool) -> None:
        super().__init__()
        self.program = program
        Kernels(composed_gelu=True, spread_mask_tokens=True).apply(program)
        if plan.settings.precision == "fp16":  # Buffers, such as pixel statistics, stay float32.
            for module in (x for x in program.modules() if not hasattr(x, "keeps_float32")):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.half()
        for tensor in (*program.parameters(), *program.buffers()):
            tensor.data = tensor.data.contiguous()  # PopTorch copies the memory as it lies.

        #: The subfolder of the executable cache.
        self.constants = constants_digest(program.train(training), plan)

        segments = {segment.name: segment for segment in program.chain}
        stages = stages_for(plan.stages, list(segments))
        beside = [
            [program.beside[n] for n in share] for share in dealt(len(program.beside), len(stages))
        ]
        reads = {segment.name: segment.reads for segment in program.chain}
        reads[program.chain[0].name] += tuple(name for x in program.beside for name in x.reads)
        self.feeds = feeds(stages, program.inputs, reads)
        checkpoints = training and len(stages) > 1
        self.stages = nn.ModuleList(
            poptorch_module().BeginBlock(
                _Stage([segments[name] for name in stage.segments], beside[index], checkpoints),
                f"stage{index}",  # Stage numbers must rise even where an IPU comes round again.
                ipu_id=stage.device,
            )
            for index, stage in enumerate(stages)
        )
        self.train(training)

    def arguments(self, batch: Batch) -> list[Tensor]:
        return [batch[name] for name, _ in self.feeds]

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        x, teacher, fed = inputs[0], inputs[0], list(zip(self.feeds, inputs))
        with _DetachedInPlace() if self.training else contextlib.nullcontext():
            for index, stage in enumerate(self.stages):
                batch = {name: tensor for (name, readers), tensor in fed if index in readers}
                x, teacher = stage(x, teacher, batch)
        if not self.training:
            return x
        return x, poptorch_module().identity_loss(x[0], reduction="sum")
