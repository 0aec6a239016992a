"""Our sampler and collater in a `poptorch.DataLoader`."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
from pathlib import Path
from typing import Any, Generator, Iterator

import torch

from ....util.data.collate import Collater
from ....util.data.fields import row_bytes
from ....util.data.sampler import Key, Sampler
from ....util.errors import Failure, UserError
from ....util.process.signals import shielding_children
from ...models.program import Batch
from ...planning.plan import Plan
from .options import training_options
from .sdk import poptorch_module

SHARED_MEMORY = Path("/dev/shm")
_RING_SLOTS = 3
_CHUNKS_AHEAD = 2  # For each of torch's workers.
_REMEDY = "If memory ran out, lower --num_workers. The same command resumes from a checkpoint."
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
    poptorch, s = poptorch_module(), plan.settings
    mode = s.async_type or "rebatch"
    options: dict[str, Any] = {}
    if mode != "normal":
        options["async_options"] = {"buffer_size": _RING_SLOTS, "load_indefinitely": False}
    if mode == "rebatch":
        options["rebatched_worker_size"] = s.rebatched_worker_size
    if s.num_workers:  # Forked workers share the file list, and need not import torch again.
        options.update(timeout=s.timeout, worker_init_fn=_obey_parent)
        options.update(multiprocessing_context="fork")
    with shielding_children():
        loader = poptorch.DataLoader(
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
        batches = _explaining(iter(loader))
    try:
        yield batches
    except RuntimeError as error:  # torch raises this wherever we are when a worker dies.
        if not str(error).startswith("DataLoader "):
            raise
        raise Failure(f"the loader failed: {str(error).strip()} {_REMEDY}") from error
    finally:
        batches.close()  # It holds the last reference to a synchronous loader's workers.
        loader.terminate()


def _explaining(batches: Iterator[Batch]) -> Generator[Batch, None, None]:
    try:
        # Not `yield from`: asking PopTorch's iterator for an iterator may start it again.
        while (batch := next(batches, None)) is not None:
            yield batch
    except AssertionError as error:  # PopTorch's way of saying that its fetcher died.
        raise Failure(
            f"the loader's fetcher process died; its own message, if any, is above. {_REMEDY}"
        ) from error


def _obey_parent(_: int) -> None:
    """A shielded worker must still end when its parent dies, or terminates it and waits."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if sent and sent.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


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
