"""The forward and backward passes of one update, on one device."""

from __future__ import annotations

import contextlib
import inspect
import logging
from functools import partial
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ....util.config.batch import divisors
from ....util.config.needs import needs_of
from ....util.data.batches.batch_fields import Layout
from ....util.data.batches.collate import blank_batch
from ....util.data.batches.sampler import torch_seed
from ...models.program import Batch, Segment
from ...planning.costs import segment_costs
from ...planning.plan import Plan
from ...planning.stages import stack_of
from ..protocol import Trainable
from .gpu_memory import fitting_size, peak_bytes, usable_bytes
from .mesh import Mesh
from .runtime import Runtime
from .sharding import shard

log = logging.getLogger("ipumae")
#: By then a pass has thousands of tokens, and a larger one has nothing left to gain.
_MOST_GPU_ROWS = 512


def _cpu_pass_values(runtime: Runtime) -> int:
    """The most values of one block in a pass. Longer passes are faster, and take more memory.

    For ViT-B that is 16 rows with the Zen kernels, which store less; 16 in pre-training and 8 in
    fine-tuning with torch's; and 8 in 16 bits, where the weights have a second copy.
    """
    if runtime.trains_with_zen:
        return 56_000_000
    return 48_000_000 if runtime.precision == "fp32" else 28_000_000


def recomputed(segments: Sequence[Segment]) -> list[Segment]:
    """Blocks keep only their input, and run again in the backward pass."""
    return [
        Segment(x.name, partial(checkpoint, x, use_reentrant=False), x.owns, x.reads)
        if stack_of(x.name)
        else x
        for x in segments
    ]


def replicated(module: nn.Module, mesh: Mesh, **options: Any) -> nn.Module:
    """Under DDP, which averages gradients over the replicas during the backward pass."""
    if mesh.data_parallel is None or not any(p.requires_grad for p in module.parameters()):
        return module
    known = inspect.signature(DistributedDataParallel).parameters  # torch has renamed this option.
    options["forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"] = (
        False
    )
    options.update(process_group=mesh.data_parallel, gradient_as_bucket_view=True)
    return DistributedDataParallel(module, **options)


def synchronise_batch_norms(network: nn.Module, group: Any) -> None:
    """timm's conversion keeps the activations that some of its norms hold."""
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in network.modules()):
        from timm.layers import convert_sync_batchnorm

        convert_sync_batchnorm(network, group).train()


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


@contextlib.contextmanager
def _buffers_kept(program: Trainable) -> Iterator[None]:
    """Undo what trial passes do to running statistics."""
    buffers = [x for x in program.tensors().values() if not isinstance(x, nn.Parameter)]
    before = [buffer.clone() for buffer in buffers]
    yield
    for buffer, old in zip(buffers, before):
        buffer.copy_(old)


class Passes:
    """Accumulates the gradient of the global batch's mean loss."""

    #: The calls after which DDP's buckets have settled.
    warm_ups = 2

    def __init__(
        self, program: Trainable, layout: Layout, plan: Plan, runtime: Runtime, mesh: Mesh
    ) -> None:
        self.program, self.plan, self.runtime, self.mesh = program, plan, runtime, mesh
        self.layout = layout
        if plan.settings.grad_checkpointing:
            program.segments = nn.ModuleList(recomputed(program.chain))
            program.network.recompute()
        self.is_sharded = plan.settings.fsdp and mesh.replicas > 1
        self.root: Any = program
        self.rows = plan.batch.micro
        if not runtime.is_cuda and not program.rows_interact and plan.spec.is_vit:
            largest = needs_of(plan.settings).views * max(
                x.internals for x in segment_costs(plan.spec)
            )
            enough = max(1, _cpu_pass_values(runtime) // largest)
            fitting = [rows for rows in divisors(self.rows) if enough <= 2 * rows <= 2 * enough]
            self.rows = max(fitting or [self.rows])

    def distribute(self) -> dict[str, Tensor]:
        """Put the program on the devices. Returns the tensors that this rank holds."""
        if self.runtime.is_cuda and self.mesh.replicas > 1:
            synchronise_batch_norms(self.program.network, self.mesh.data_parallel)
        if self.is_sharded:
            shard(self.program, self.program.network.repeated_blocks(), self.mesh)
        else:
            self.program.to(self.runtime.device)
            if self.runtime.is_cuda and self.is_resizable:
                self._fit_to_memory()
            unused = self.mesh.replicas > 1 and self._leaves_some_unused(self.blank(2))
            self.root = replicated(self.program, self.mesh, find_unused_parameters=unused)
        return self.program.tensors()

    def blank(self, rows: int) -> Batch:
        batch = blank_batch(self.layout, rows)
        return {name: batch[name].to(self.runtime.device) for name in self.program.inputs}

    @property
    def is_resizable(self) -> bool:
        """Whether passes of another size give the same gradient."""
        return not (self.program.rows_interact or self.is_sharded or self.mesh.depth > 1)

    def _fit_to_memory(self) -> None:
        """Try passes on blank images. No rank waits for another in one, so any may fail."""
        plan, s, device = self.plan, self.plan.settings, self.runtime.device
        trained = list(self.program.trainable().values())
        # Two moments and a sum of gradients; an average; and what undoes an unfused update.
        copies = 3 + bool(s.ema_decay) + 3 * (s.opt not in ("adamw", "adam"))
        state = copies * sum(map(_bytes, trained))
        # Two whole batches are on the device: one in use, and one on its way.
        state += 2 * plan.batch.share * sum(map(_bytes, self.blank(1).values()))
        room = usable_bytes(device) - state

        def cost(rows: int) -> float:
            def work() -> None:
                with self.runtime.autocast():
                    outputs = self.program(self.blank(rows))
                outputs[0].backward()

            with self.runtime.own_generator(), _buffers_kept(self.program):
                spent = peak_bytes(work, device, state)
            self.program.zero_grad(set_to_none=True)
            return spent

        # Another network draws its dropout for a pass, so the size would change the draws.
        grows = plan.spec.is_vit and "batch_size" not in plan.request.typed
        most = max(self.rows, _MOST_GPU_ROWS) if grows else self.rows
        sizes = [n for n in divisors(plan.batch.share) if n <= most]
        own = fitting_size(cost, sizes, self.rows, room)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        self._resize(-int(self.mesh.ranks.largest([-own])[0]))

    def back_off(self) -> bool:
        """After running out of memory, try less. Not among ranks, which would be left waiting."""
        if not self.is_resizable or self.rows == 1 or self.mesh.everyone is not None:
            return False
        self._resize(max(n for n in divisors(self.plan.batch.share) if n < self.rows))
        return True

    def _resize(self, rows: int) -> None:
        if rows != self.rows:
            log.info(
                f"To suit the GPU's free memory, micro-batches have {rows} images, not "
                f"{self.rows}. The global batch is still {self.plan.batch.total}."
            )
        self.rows = rows

    def _leaves_some_unused(self, blank: Batch) -> bool:
        """As a mixture of experts does. DDP would wait for their gradients, unless it is told."""
        if self.plan.spec.is_vit:
            return False
        outputs = self.program.eval()(blank)
        self.program.train()
        trained = list(self.program.trainable().values())
        return any(x is None for x in torch.autograd.grad(outputs[0], trained, allow_unused=True))

    def __call__(self, batch: Batch, loss_scale: Tensor, step: int) -> Tensor | None:
        """This replica's mean outputs, if the criterion is on this rank."""
        weight = self.rows / self.plan.batch.share
        factor, count = loss_scale * weight, len(batch["images"])
        results = []
        # One autocast region for the whole update casts each weight once, not once a pass.
        with self.runtime.own_generator() as generator, self.runtime.autocast(
            cache=not self.is_sharded
        ):
            for start in range(0, count, self.rows):
                part = {name: values[start : start + self.rows] for name, values in batch.items()}
                row = self.mesh.replica * self.plan.batch.share + start
                generator.manual_seed(torch_seed(self.plan.settings.seed, step, row))
                silent = self.root is not self.program and start + self.rows < count
                with self.root.no_sync() if silent else contextlib.nullcontext():
                    outputs = self.root(part)
                    with self.runtime.autocast(enabled=False):
                        (outputs[0] * factor).backward()
                results.append(outputs.detach())
        return torch.stack(results).sum(0) * weight
