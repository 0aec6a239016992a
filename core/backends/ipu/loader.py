"""Our sampler and collater in a `poptorch.DataLoader`."""

from __future__ import annotations

import contextlib
import multiprocessing
import shutil
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Generator, Iterator

import torch

from ....util.data.batches.batch_fields import row_bytes
from ....util.data.batches.collate import Collater
from ....util.data.batches.loader import LostWorker
from ....util.data.batches.sampler import Key, Sampler
from ....util.errors import Failure, UserError
from ....util.process.signals import shielding_children
from ...models.program import Batch
from ...planning.plan import Plan
from .loader_processes import Reporting, deaf_to_deaths, killing_after, noting_children, obey_parent
from .options import training_options
from .sdk import poptorch_module

SHARED_MEMORY = Path("/dev/shm")
_RING_SLOTS = 3
_CHUNKS_AHEAD = 2  # For each of torch's workers.
_CLOSING_SECONDS = 2.0
_MODES = {"normal": "Sync", "async": "Async", "rebatch": "AsyncRebatched"}


class _Keys(torch.utils.data.Dataset):
    """Passes keys through to the collater, which loads a whole chunk into one block of memory."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Key) -> Key:
        return key


@contextlib.contextmanager
def load(plan: Plan, collater: Collater, sampler: Sampler) -> Iterator[Iterator[Batch]]:
    """The sampler covers the whole run, since no `set_epoch` would reach PopTorch's fetcher.

    Stop signals must not reach the fetcher: on SIGINT it exits with 0, and its consumer then
    waits for ever.
    """
    failures, line = multiprocessing.Pipe(duplex=False)
    children: list[BaseProcess] = []

    @contextlib.contextmanager
    def explained(*kinds: type[Exception]) -> Iterator[None]:
        try:
            yield
        except kinds as error:
            if failures.poll():
                raise failures.recv() from None
            raise _lost(error) from error

    def in_time(source: Iterator[Batch]) -> Generator[Batch, None, None]:
        while True:
            # Not `yield from`: asking PopTorch's iterator for an iterator may start it again.
            # An AssertionError is its way of saying that the fetcher died. A worker that dies
            # as it hands a batch over breaks a socket before torch sees its death.
            watchdog = killing_after(plan.settings.timeout, children)
            with explained(AssertionError, RuntimeError, OSError, EOFError, Failure), watchdog:
                batch = next(source, None)
            if batch is None:
                return
            yield batch

    with failures, line, contextlib.ExitStack() as stack:
        with explained(poptorch_module().Error, RuntimeError), shielding_children():
            with noting_children(children):
                loader = _loader(plan, Reporting(collater, line), sampler)
                batches = in_time(iter(loader))
            stack.enter_context(deaf_to_deaths())
        try:
            yield batches
        finally:
            with killing_after(_CLOSING_SECONDS, children):
                batches.close()  # It holds the last reference to a synchronous loader's workers.
                loader.terminate()


def _loader(plan: Plan, collater: Reporting, sampler: Sampler) -> Any:
    poptorch, s = poptorch_module(), plan.settings
    mode = s.async_type or "rebatch"
    options: dict[str, Any] = {}
    if mode != "normal":
        options["async_options"] = {"buffer_size": _RING_SLOTS, "load_indefinitely": False}
    if mode == "rebatch":
        options["rebatched_worker_size"] = s.rebatched_worker_size
    if s.num_workers:  # Forked workers share the file list, and need not import torch again.
        options.update(worker_init_fn=obey_parent, multiprocessing_context="fork")
    return poptorch.DataLoader(
        training_options(plan),
        _Keys(len(sampler)),
        batch_size=plan.batch.micro,
        sampler=sampler,
        collate_fn=collater,
        num_workers=s.num_workers,
        persistent_workers=False,
        drop_last=True,
        auto_distributed_partitioning=False,
        mode=getattr(poptorch.DataLoaderMode, _MODES[mode]),
        **options,
    )


def _lost(error: Exception) -> LostWorker:
    return LostWorker(
        f"the loader failed ({str(error).strip()}). One of its processes died, or stalled for "
        "--timeout seconds; its own message, if any, is above. If memory ran out, lower "
        "--num_workers."
    )


def check_shared_memory(plan: Plan, collater: Collater, instances_here: int) -> None:
    """Running out of it later would kill a worker with a bare bus error."""
    s = plan.settings
    combined = plan.batch.share * plan.batch.iterations
    ring = 0 if s.async_type == "normal" else _RING_SLOTS * combined
    in_workers = _CHUNKS_AHEAD * (s.num_workers or 0) * (s.rebatched_worker_size or combined)
    needed = instances_here * (ring + in_workers) * row_bytes(collater.layout)
    if SHARED_MEMORY.is_dir() and needed > (free := shutil.disk_usage(SHARED_MEMORY).free):
        raise UserError(
            f"the loader needs {needed / 1e6:,.1f} MB of shared memory, and {SHARED_MEMORY} has "
            f"{free / 1e6:,.1f} MB free. Enlarge it (Docker: --ipc=host), or lower --num_workers, "
            "--rebatched_worker_size or --device_iterations. --async_type normal with "
            "--num_workers 0 needs none."
        )
