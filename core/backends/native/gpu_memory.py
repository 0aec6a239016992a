"""Sizing a pass to a GPU's free memory, and what to say when memory runs out."""

from __future__ import annotations

import contextlib
import gc
import math
from typing import Any, Callable, Iterator, Sequence

import torch

from ....util.config.batch import divisors
from ....util.config.needs import needs_of
from ....util.errors import UserError
from ...planning.plan import Plan

#: torch 2.0 does not declare it as an exception.
OutOfGpuMemory: Any = torch.cuda.OutOfMemoryError
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")
#: Of the free memory. The rest is for fragmentation, evaluation and other programs.
_USABLE = 0.7


def usable_bytes(device: torch.device) -> float:
    gc.collect()  # A trainer that was thrown away holds its memory in reference cycles.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _USABLE * (torch.cuda.mem_get_info(device)[0] + cached)


def peak_bytes(work: Callable[[], object], device: torch.device, set_aside: int) -> float:
    """What `work` takes at its peak; infinite if it fails while `set_aside` bytes are held."""
    try:
        ballast = torch.empty(set_aside, dtype=torch.uint8, device=device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        del ballast
    except OutOfGpuMemory:
        return math.inf
    return torch.cuda.max_memory_allocated(device) - before


def fitting_size(
    cost: Callable[[int], float], sizes: Sequence[int], planned: int, room: float
) -> int:
    """The largest of the ascending `sizes` that is found to fit, starting from `planned`."""
    size = planned
    while (spent := cost(size)) == math.inf and size > sizes[0]:
        size = sizes[sizes.index(size) - 1]
    if size < planned:  # It only just fits, so one size less leaves a margin.
        return size if spent <= room else sizes[max(0, sizes.index(size) - 1)]
    # Part of the cost is fixed, so scaling it overestimates.
    likely = (n for n in reversed(sizes) if n > size and spent * n / size <= room)
    return next((n for n in likely if cost(n) <= room), size)


@contextlib.contextmanager
def advising(advice: str | Callable[[], str]) -> Iterator[None]:
    """Turn running out of memory into this message."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = f"{error!r} {error.__cause__}"  # A pipeline stage wraps what it raises.
        if isinstance(error, MemoryError) or any(words in text for words in _OUT_OF_MEMORY):
            raise UserError(advice if isinstance(advice, str) else advice()) from error
        raise


def advice_for_passes(plan: Plan, rows: int) -> str:
    """`rows` is the size of the pass that failed."""
    s, batch, remedies = plan.settings, plan.batch, []
    micro = min(rows, batch.micro)
    if micro > 1 and not needs_of(s).contrasts_rows:  # Its pool is one micro-batch of each replica.
        micro = divisors(micro)[-2]
        remedies.append(
            f"--batch_size {micro} --global_batch_size {batch.total} (an accumulation of "
            f"{batch.share // micro})"
        )
    if not s.grad_checkpointing and (plan.spec.is_vit or plan.spec.is_timm):
        remedies.append("--grad_checkpointing")
    remedies.append("on several ranks --rts, --fsdp or --pipeline_ranks")
    return f"the device ran out of memory. These keep the same global batch: {'; '.join(remedies)}."


ADVICE_FOR_STATE = (
    "the device ran out of memory for the weights and the optimizer's state, which a smaller "
    "batch does not shrink. Train fewer weights (--lora_rank, --freeze_blocks), or split them "
    "over several ranks (--rts, --fsdp, --pipeline_ranks)."
)
