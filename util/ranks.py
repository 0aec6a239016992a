"""The processes of one job, and what they tell each other on the host (always over gloo)."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist

from .errors import Failure
from .files import write_text
from .launch import Launch

T = TypeVar("T")
_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")
_LOST_PEER = ("gloo", "nccl", "connection closed", "connection reset", "timed out")


class Ranks:
    """With one process, every method is the obvious local operation."""

    def __init__(self, launch: Launch | None = None) -> None:
        launch = launch or Launch()
        self.rank, self.size, self.local_rank = launch.rank, launch.size, launch.local_rank
        self.is_first = launch.rank == 0

    def largest(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "MAX")

    def summed(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "SUM")

    def gathered(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gathered_on_first(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.is_first else None)
        return values if self.is_first else []

    def by_first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank. All ranks return its result, or raise its `Failure`."""
        if self.size == 1:
            return work()
        message: list[Any] = [None, None]
        if self.is_first:
            try:
                message[0] = work()
            except Failure as failure:
                message[1] = (failure.exit_code, str(failure))
        dist.broadcast_object_list(message)
        if message[1]:
            shared = Failure(message[1][1])
            shared.exit_code = message[1][0]
            raise shared
        return message[0]

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()


@contextlib.contextmanager
def joined(launch: Launch, folder: Path, timeout_s: float) -> Iterator[Ranks]:
    """Meet the other ranks at the launcher's address, or else through a file in `folder`."""
    if launch.size == 1:
        yield Ranks()
        return
    options: dict[str, Any] = {"rank": launch.rank, "world_size": launch.size}
    options["timeout"] = timedelta(seconds=timeout_s)
    try:
        if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
            dist.init_process_group("gloo", **options)
        else:
            _meet_in(folder, launch, timeout_s, options)
        yield Ranks(launch)
        dist.barrier()
    except RuntimeError as error:
        if not any(word in str(error).lower() for word in _LOST_PEER):
            raise
        raise Failure(
            f"lost contact with another rank, which died or was silent for {timeout_s:g} seconds "
            f"(--timeout). Its own message, if any, names the cause. {str(error).splitlines()[0]}"
        ) from error
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _meet_in(folder: Path, launch: Launch, timeout_s: float, options: dict[str, Any]) -> None:
    """The first rank posts the name of a fresh store, so a killed job's store is never reused."""
    job = hashlib.sha256(str([os.environ.get(name) for name in _JOB_VARIABLES]).encode())
    notice = folder / f".meeting-{job.hexdigest()[:12]}"
    if launch.rank == 0:
        write_text(notice, f".store-{uuid.uuid4().hex}")
    deadline = time.monotonic() + timeout_s
    while not notice.exists():
        if time.monotonic() > deadline:
            raise Failure(
                f"rank 0 did not appear in {folder} within {timeout_s:g} seconds. All hosts must "
                "share that folder, or set MASTER_ADDR and MASTER_PORT."
            )
        time.sleep(0.05)
    try:
        store = dist.FileStore(str(folder / notice.read_text()), launch.size)
        store.set_timeout(options["timeout"])
        dist.init_process_group("gloo", store=store, **options)
        dist.barrier()
    finally:
        if launch.rank == 0:
            notice.unlink()
