"""When and what to give to `torch.compile`."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
from typing import Any, Iterator

import torch

from ....util.config.durations import seconds_in
from ....util.config.needs import needs_of
from ....util.errors import UserError
from ....util.process import clock
from ...planning.costs import training_flops
from ...planning.plan import Plan
from ...planning.stages import stack_of
from ..protocol import Trainable
from .runtime import Runtime, torch_is_at_least

log = logging.getLogger("ipumae")
#: By estimate, compiling takes a minute and saves a quarter of the time.
_SECONDS_THAT_REPAY = 300
#: An H100's estimated uncompiled speed in 16 bits. Slower cards repay it sooner.
_FLOPS_OF_A_MULTIPROCESSOR = 1.5e12
_HOOK_GUARDS = "skip_nnmodule_hook_guards"
#: Each shape of a block is one, and a process may train several models.
_MOST_VARIANTS = 64
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def is_worth_compiling(plan: Plan, runtime: Runtime) -> bool:
    """The choice rests on no timing, so that a resume makes the same one."""
    s, flops = plan.settings, training_flops(plan.spec)
    if s.compile is not None:
        return s.compile
    if not (runtime.is_cuda and flops and torch_is_at_least("2.5")) or s.eval or s.debug:
        return False
    steps = min(plan.schedule.total_steps, s.max_steps or plan.schedule.total_steps)
    work = flops * needs_of(s).views * plan.batch.share * steps / s.pipeline_ranks
    card = torch.cuda.get_device_properties(runtime.device)
    seconds = work / (card.multi_processor_count * _FLOPS_OF_A_MULTIPROCESSOR)
    if s.time_limit:
        seconds = min(seconds, seconds_in(s.time_limit))
    return seconds >= _SECONDS_THAT_REPAY


def compiler_works(device: torch.device, required: bool) -> bool:
    config: Any = importlib.import_module("torch._dynamo.config")
    try:
        with config.patch(suppress_errors=False), clock.compiling():
            torch.compile(lambda x: x + 1, dynamic=False)(torch.zeros(2, device=device))
    except Exception as error:  # Each version of torch has its own classes.
        needs = "Triton and a C compiler" if device.type == "cuda" else "a C++ compiler"
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        if required:
            raise UserError(f"--compile needs {needs}, such as g++. torch says: {cause}") from error
        log.warning(f"Training without torch.compile, which needs {needs}. torch says: {cause}")
        return False
    return True


def compile_parts(program: Trainable, ends: bool) -> None:
    """Blocks of one shape share one compilation. `ends` adds the embedding and the loss."""
    for block in program.network.repeated_blocks():
        block.forward = torch.compile(block.forward, dynamic=False)
    for segment in program.chain:
        if ends and not stack_of(segment.name):
            segment.run = torch.compile(segment.run, dynamic=False)


@contextlib.contextmanager
def compiler_settings(plan: Plan) -> Iterator[None]:
    """torch's own cache is on a local disk. Hosts that share one over NFS crash each other."""
    before = {name: os.environ.get(name) for name in _CACHES}
    try:
        if plan.settings.cache_dir:
            os.environ[_CACHES[0]] = str(plan.cache_dir)
        config: Any = importlib.import_module("torch._dynamo.config")
        options: Any = {"cache_size_limit": _MOST_VARIANTS}
        # Else a block with LoRA's hooks would run the code of a frozen block, which has none.
        options.update({_HOOK_GUARDS: False} if hasattr(config, _HOOK_GUARDS) else {})
        if plan.settings.compile is None:  # Nobody asked for it, so it must not end the run.
            options["suppress_errors"] = True
        with config.patch(options):
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
