"""Our sampler and collater in a `poptorch.DataLoader`."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any, Iterator

import torch

from ....util.data.collate import Collater
from ....util.data.layout import row_bytes
from ....util.data.sampler import Key, Sampler
from ....util.errors import Failure, UserError
from ....util.signals import shielding_children
from ...models.segments import Batch
from ...plan import Plan
from .options import training_options
from .sdk import poptorch_module

SHARED_MEMORY = Path("/dev/shm")
_RING_SLOTS = 3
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
def load(plan: Plan, collater: Collater, sampler: Sampler, mode: str) -> Iterator[Iterator[Batch]]:
    """The sampler covers the whole run, since no `set_epoch` would reach PopTorch's fetcher."""
    poptorch, s = poptorch_module(), plan.settings
    options: dict[str, Any] = {}
    if mode != "normal":
        options["async_options"] = {"buffer_size": _RING_SLOTS, "load_indefinitely": False}
    if mode == "rebatch":
        options["rebatched_worker_size"] = s.rebatched_worker_size
    if s.num_workers:
        options["timeout"] = s.timeout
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
        batches = iter(loader)
    try:
        yield _explaining(batches)
    finally:
        del batches  # The last reference to a synchronous loader's workers.
        loader.terminate()


def _explaining(batches: Iterator[Batch]) -> Iterator[Batch]:
    try:
        yield from batches
    except AssertionError as error:  # PopTorch's way of saying that its fetcher died.
        raise Failure(f"the loader's process ended; see its message above. {error}") from error


def check_shared_memory(plan: Plan, collater: Collater) -> None:
    """Running out of it later would kill a worker with a bare bus error."""
    s = plan.settings
    combined = plan.batch.share * plan.batch.iterations
    ring = 0 if s.async_type == "normal" else _RING_SLOTS * combined
    in_workers = 2 * (s.num_workers or 0) * (s.rebatched_worker_size or combined)
    needed = (ring + in_workers) * row_bytes(collater.layout)
    if SHARED_MEMORY.is_dir() and needed > (free := shutil.disk_usage(SHARED_MEMORY).free):
        raise UserError(
            f"the loader needs {needed / 1e9:.2f} GB of shared memory, and {SHARED_MEMORY} has "
            f"{free / 1e9:.2f} GB free. Enlarge it (Docker: --ipc=host), or lower --num_workers, "
            "--rebatched_worker_size or --device_iterations."
        )
