"""The processes of one job, and what they tell each other on the host (always over gloo)."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
from datetime import timedelta
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist

from ..errors import Failure, UserError
from .exits import show
from .launch import Launch
from .meeting import fresh_store

T = TypeVar("T")
_LOST_PEER = ("gloo", "nccl", "connection closed", "connection reset", "timed out")


class Ranks:
    """With one process, every method is the obvious local operation."""

    def __init__(self, launch: Launch | None = None) -> None:
        launch = launch or Launch()
        self.rank, self.size, self.local_rank = launch.rank, launch.size, launch.local_rank
        self.local_size, self.is_first = launch.local_size, launch.rank == 0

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

    def told_by(self, rank: int, value: T) -> T:
        """One rank's value, on every rank. This suits large ones, which `gathered` would pad."""
        message = [value]
        if self.size > 1:
            dist.broadcast_object_list(message, rank)
        return message[0]

    def by_first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank. All ranks return its result, or raise its `Failure`."""
        if self.size == 1:
            return work()
        result: Any = None
        failure = None
        if self.is_first:
            try:
                result = work()
            except Failure as error:
                failure = error
        result, failure = self.told_by(0, (result, failure))
        if failure:
            raise failure.shared()
        return result

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()


@contextlib.contextmanager
def joined(launch: Launch, folder: Path, timeout_s: float) -> Iterator[Ranks]:
    """Work with the other ranks. They meet once, and stay in touch until the process exits.

    A launcher kills every rank as soon as one exits. So none leaves before the others have
    finished, and one that fails alone prints its cause before the others can miss it.
    """
    if launch.size == 1:
        yield Ranks()
        return
    if not dist.is_initialized():
        _meet(launch, folder, timeout_s)
    try:
        yield Ranks(launch)
        dist.barrier()
    except Failure as failure:
        if failure.on_all_ranks:
            show(failure)
            with contextlib.suppress(RuntimeError):
                dist.barrier()
        raise
    except RuntimeError as error:
        if not any(word in str(error).lower() for word in _LOST_PEER):
            raise
        raise Failure(
            f"lost contact with another rank, which died or was silent for {timeout_s:g} seconds "
            f"(--timeout). Its own message, if any, names the cause. {_first_line(error)}"
        ) from error


def _meet(launch: Launch, folder: Path, timeout_s: float) -> None:
    """At the launcher's address, or else through files in `folder`."""
    # Its default arguments would keep the default group alive, if it were imported any later.
    import torch.distributed.optim  # noqa: F401

    if launch.rank >= launch.size:
        raise UserError(
            f"the environment says rank {launch.rank} of {launch.size}, but ranks count from 0."
        )
    options: dict[str, Any] = {"rank": launch.rank, "world_size": launch.size}
    options["timeout"] = timedelta(seconds=timeout_s)
    if not ("MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ):
        options["store"] = dist.FileStore(str(fresh_store(folder, launch, timeout_s)), launch.size)
        options["store"].set_timeout(options["timeout"])
    try:
        dist.init_process_group("gloo", **options)
    except (RuntimeError, TimeoutError) as error:
        raise Failure(
            f"the {launch.size} ranks could not connect within {timeout_s:g} seconds (--timeout). "
            "Check MASTER_ADDR and MASTER_PORT; GLOO_SOCKET_IFNAME chooses the network. "
            + _first_line(error)
        ) from error
    atexit.register(leave)


def leave() -> None:
    """A group that is still open when the interpreter ends can abort it."""
    if dist.is_initialized():
        # Gloo's threads need the GIL to free their last tensors. On torch 2.0 a group that dies
        # joins them with the GIL held, whereas a backend lets go of it. So the backends die last.
        backends = [
            group._get_backend(torch.device("cpu"))  # type: ignore[attr-defined]
            for group in dist.distributed_c10d._world.pg_map
            if dist.get_backend(group) == "gloo"
        ]
        dist.destroy_process_group()
        gc.collect()  # Wrapped models hold their groups in cycles.
        backends.clear()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
