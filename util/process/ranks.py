"""Host-side collectives between the ranks of a job, always over gloo."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import re
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist

from ..errors import Failure, UserError
from .exits import show, skip_exit_hooks
from .launch import Launch
from .network import gloo_interface
from .rendezvous import fresh_store, warning_if_slow
from .signals import Interrupted

T = TypeVar("T")
_LOST_PEER = ("gloo", "nccl", "connection closed", "connection reset", "timed out")
_INLINE_VALUES = 7  # So many numbers travel with a check-in, and cost no second exchange.
_REPORT_FAILURE_S = 120
_STACK_LINE = re.compile(r"frame #|Exception raised from|C\+\+ CapturedTraceback|#\d+ ")


class Ranks:
    """Collectives that also pass on failures. With one process, each is a local operation.

    Each collective begins with a check-in: an all-reduce of one fixed shape. A rank that has failed
    can therefore join whichever collective the others reach next: see `together`.
    """

    def __init__(self, launch: Launch | None = None) -> None:
        launch = launch or Launch()
        self.rank, self.size, self.local_rank = launch.rank, launch.size, launch.local_rank
        self.local_size, self.is_first = launch.local_size, launch.rank == 0
        self._agreed: BaseException | None = None

    def largest(self, values: Sequence[float]) -> list[float]:
        if self.size > 1 and len(values) <= _INLINE_VALUES:
            return self._check_in(values)
        return self._reduce(values, "MAX")

    def summed(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "SUM")

    def gathered(self, value: T) -> list[T]:
        """All-gather: every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self._check_in()
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, rank: int, value: T) -> T:
        """One rank's value, on every rank. This suits large ones, which `gathered` would pad."""
        message = [value]
        if self.size > 1:
            self._check_in()
            dist.broadcast_object_list(message, rank)
        return message[0]

    def on_rank_0(self, work: Callable[[], T]) -> T:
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
        result, failure = self.broadcast(0, (result, failure))
        if failure:
            raise failure.shared()
        return result

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        self._check_in()
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()

    @contextlib.contextmanager
    def together(self, reachable: Callable[[], bool]) -> Iterator[None]:
        """If one rank raises in this block, all do, so that they can still save a checkpoint.

        `reachable` says that the others are not waiting in the device's own collective calls.
        """
        try:
            yield
            self.largest([])
        except (Exception, Interrupted) as error:
            if self.size == 1 or error is self._agreed or is_lost_contact(error) or not reachable():
                raise
            with contextlib.suppress(RuntimeError):  # Then its own error is the one to show.
                self._check_in(error=error)
            raise

    def has_agreed_on(self, error: BaseException) -> bool:
        """Whether every rank has raised this at the same point."""
        return self.size == 1 or error is self._agreed

    def _check_in(
        self, values: Sequence[float] = (), error: BaseException | None = None
    ) -> list[float]:
        padding = [0] * (_INLINE_VALUES - len(values))
        tensor = torch.tensor([error is not None, *values, *padding], dtype=torch.float64)
        work: Any = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)
        work.wait(*([timedelta(seconds=_REPORT_FAILURE_S)] if error else []))
        failed, *largest = tensor.tolist()
        if failed:
            errors: list[Any] = [None] * self.size
            dist.all_gather_object(errors, error and _picklable(error, self.rank))
            failures = [x.shared() for x in errors if isinstance(x, Failure)]
            self._agreed = failures[0] if failures else Interrupted()
            raise self._agreed from error
        return largest[: len(values)]


def _picklable(error: BaseException, rank: int) -> BaseException:
    if isinstance(error, (Failure, Interrupted)):
        return error
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return Failure(f"rank {rank} failed:\n{trace}")


def is_lost_contact(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(x in str(error).lower() for x in _LOST_PEER)


@contextlib.contextmanager
def joined(launch: Launch, folder: Path, timeout_s: float) -> Iterator[Ranks]:
    """Join the process group, which is created once and lasts until the process exits.

    A launcher kills every rank as soon as one exits. So none leaves before the others have
    finished, and one that fails alone prints its cause before the others can miss it.
    """
    if launch.size == 1:
        yield Ranks()
        return
    if not dist.is_initialized():
        _init_process_group(launch, folder, timeout_s)
    ranks = Ranks(launch)
    try:
        yield ranks
        ranks.largest([])
    except BaseException as error:
        if isinstance(error, Failure) and error.on_all_ranks:
            show(error)
            with contextlib.suppress(RuntimeError):
                dist.barrier()
            raise
        # Closing an NCCL group is a collective call, which the others will never make.
        atexit.unregister(leave)
        skip_exit_hooks()
        if is_lost_contact(error):
            raise Failure(_broken_contact(error, timeout_s)) from error
        raise


def _broken_contact(error: BaseException, timeout_s: float) -> str:
    if re.search("nccl(Invalid|Internal|UnhandledCuda|System)", str(error)):
        return f"NCCL failed. NCCL_DEBUG=WARN tells more. {_cause(error)}"
    return (
        f"lost contact with another rank, which died or was silent for {timeout_s:g} seconds "
        f"(--timeout). Its own message, if any, names the cause. {_cause(error)}"
    )


def _init_process_group(launch: Launch, folder: Path, timeout_s: float) -> None:
    """Rendezvous at MASTER_ADDR, or else through files in `folder`."""
    # Its default arguments would keep the default group alive, if it were imported any later.
    import torch.distributed.optim  # noqa: F401

    if launch.rank >= launch.size:
        raise UserError(
            f"the environment says rank {launch.rank} of {launch.size}, but ranks count from 0."
        )
    if interface := gloo_interface(launch):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    options: dict[str, Any] = {"rank": launch.rank, "world_size": launch.size}
    options["timeout"] = timedelta(seconds=timeout_s)
    if not ("MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ):
        with warning_if_slow(launch):
            store = fresh_store(folder, launch, timeout_s)
        options["store"] = dist.FileStore(str(store), launch.size)
        options["store"].set_timeout(options["timeout"])
    try:
        with warning_if_slow(launch):
            dist.init_process_group("gloo", **options)
    except (RuntimeError, TimeoutError) as error:
        raise Failure(
            f"the {launch.size} ranks could not connect within {timeout_s:g} seconds (--timeout). "
            "Check MASTER_ADDR and MASTER_PORT; GLOO_SOCKET_IFNAME chooses the network. "
            + _cause(error)
        ) from error
    atexit.register(leave)


@functools.lru_cache(maxsize=None)
def group_of(members: range, backend: str, timeout_s: float) -> Any:
    """A process group, cached across runs because each NCCL group keeps GPU memory."""
    return dist.new_group(list(members), timedelta(seconds=timeout_s), backend)


def leave() -> None:
    """Destroy the process groups. One that is open when the interpreter ends can abort it."""
    if dist.is_initialized():
        # Gloo's threads need the GIL to free their last tensors. On torch 2.0 a group that dies
        # joins them with the GIL held, whereas a backend lets go of it. So the backends die last.
        backends = [
            group._get_backend(torch.device("cpu"))  # type: ignore[attr-defined]
            for group in dist.distributed_c10d._world.pg_map
            if dist.get_backend(group) == "gloo"
        ]
        group_of.cache_clear()
        dist.destroy_process_group()
        gc.collect()  # Wrapped models hold their groups in cycles.
        backends.clear()


def _cause(error: BaseException) -> str:
    """The error's text without its C++ stack. NCCL gives the real cause on the last line."""
    lines = map(str.strip, str(error).splitlines())
    return " ".join(line for line in lines if line and not _STACK_LINE.match(line))
