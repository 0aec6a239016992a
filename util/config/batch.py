"""Batch arithmetic: global batch = micro-batch x accumulation x all replicas."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UserError
from ..process.launch import Launch
from .devices import traits_of
from .needs import needs_of
from .request import Request
from .settings import Settings

_MOST_DEFAULT_ROWS = 64
#: A probe standardises features over each micro-batch.
_LEAST_PROBE_ROWS = 16
_DEFAULT_CHUNK = 32
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class BatchPlan:
    micro: int
    accumulation: int
    #: Replicas that really run: the IPU's, or the data-parallel ranks.
    replicas: int
    #: Processes that load a slice of the global batch each.
    loaders: int
    #: Updates in one call to the device.
    iterations: int = 1

    @property
    def total(self) -> int:
        return self.micro * self.accumulation * self.replicas

    @property
    def share(self) -> int:
        """One process's rows of an update."""
        return self.total // self.loaders

    @property
    def local_replicas(self) -> int:
        return self.replicas // self.loaders


def default_micro_batch(images: int | None, most: int = _MOST_DEFAULT_ROWS) -> int:
    """A power of two that gives a small data set at least eight updates an epoch."""
    return most if images is None else max(2, min(most, 1 << max(0, images.bit_length() - 4)))


def with_default_global_batch(
    s: Settings, images: int | None, replicas: int, least: int
) -> Settings:
    """Where nothing sets the batch, the data does, so that more devices train the same model.

    It is rounded up to what the replicas can share, in micro-batches that are large enough.
    """
    sizes = (s.global_batch_size, s.batch_size, s.gradient_accumulation_count, s.contrast_pool)
    if s.eval or any(sizes):
        return s
    micro = default_micro_batch(images)
    unit = replicas * least * least_micro_batch(s, images)
    return replace(s, global_batch_size=math.ceil(micro / unit) * unit)


def least_micro_batch(s: Settings, images: int | None) -> int:
    """Each process needs a pair to mix, and on the IPU one process loads for many replicas."""
    if needs_of(s).is_probe:
        return min(default_micro_batch(images), _LEAST_PROBE_ROWS)
    return 1 if traits_of(s.device).drives_replicas else 2


def plan_batch(s: Settings, on_ipu: bool, ranks: int, micro: int, least: int = 1) -> BatchPlan:
    """`micro` is used where the settings give none; `least` is the least accumulation."""
    if ranks % s.pipeline_ranks:
        raise UserError(
            f"--pipeline_ranks {s.pipeline_ranks} needs a multiple of that many processes, and "
            f"there are {ranks}. Start the job with torchrun, mpirun or srun."
        )
    loaders = ranks // s.pipeline_ranks
    declared = s.replica or loaders
    replicas = declared if on_ipu and not s.ipu_model else loaders  # The simulator has one.
    if replicas % loaders:
        raise UserError(f"--replica {replicas} does not divide evenly over {loaders} instances.")
    if s.contrast_pool:
        micro = s.contrast_pool // replicas
        if s.contrast_pool != (s.batch_size or micro) * replicas:
            remedy = "" if s.contrast_pool % replicas else f" Pass --batch_size {micro}."
            raise UserError(
                f"the contrastive pool of {s.contrast_pool} images must be one micro-batch from "
                f"each of the {replicas} replicas.{remedy}"
            )
    micro = s.batch_size or micro
    total = s.global_batch_size or micro * (s.gradient_accumulation_count or least) * declared
    if s.batch_size is None and not s.contrast_pool and total % replicas == 0:
        fitting = [n for n in divisors(total // replicas) if n <= micro]
        micro = max([n for n in fitting if total // replicas // n >= least] or [1])
    if total % (micro * replicas):
        raise UserError(_uneven(total, micro, replicas, "replicas" if on_ipu else "processes"))
    if needs_of(s).is_probe and micro == 1:
        raise UserError(
            "--linear_probe normalises features over each micro-batch, so --batch_size must be "
            "at least 2."
        )
    if needs_of(s).contrasts_rows and micro * replicas == 1:
        raise UserError(
            "--contrast_weight needs other images to contrast with. Raise --batch_size."
        )
    accumulation = total // (micro * replicas)
    if accumulation < least:
        raise UserError(
            f"this pipeline needs an accumulation of at least {least}, and has {accumulation}. "
            f"Pass --gradient_accumulation_count {least} or more, or use fewer stages; for a "
            "fixed global batch, lower --batch_size."
        )
    return BatchPlan(micro, accumulation, replicas, loaders, s.device_iterations if on_ipu else 1)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _uneven(total: int, micro: int, replicas: int, unit: str) -> str:
    text = f"the global batch of {total} is not a multiple of --batch_size {micro} x {replicas}"
    text += f" {unit}."
    if total % micro == 0:
        counts = ", ".join(map(str, divisors(total // micro)[:12]))
        text += f" With this --batch_size, these numbers of {unit} work: {counts}."
    if total % replicas == 0:
        sizes = ", ".join(map(str, divisors(total // replicas)[:12]))
        text += f" With {replicas} {unit}, --batch_size may be {sizes}."
    elif total % micro:
        text += (
            f" Numbers of {unit} that can divide it: {', '.join(map(str, divisors(total)[:12]))}."
        )
    return text


def usable_cores() -> int:
    """Those that this process may run on, within a container's CPU quota."""
    return int(min(_allowed_cores(), _cpu_quota()))


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cpu_quota() -> float:
    """In cores, from either version of cgroups. Having none reads as "max" or -1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(x) for n in names for x in (_CGROUP / n).read_text().split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def cores_of_a_rank() -> int:
    """A launcher may have bound each rank to cores of its own, which are then not divided."""
    ranks = Launch.detect().local_size
    host = min(os.cpu_count() or 1, _cpu_quota())
    is_bound = "LOCAL_WORLD_SIZE" not in os.environ and _allowed_cores() * ranks <= host
    return usable_cores() // (1 if is_bound else ranks)


def plan_loader(request: Request, batch: BatchPlan, device: str) -> Request:
    """Settle the workers, the loader mode and the chunk that a worker loads."""
    cores = usable_cores()
    workers = request.settings.num_workers
    if workers is None:  # On the CPU the model needs the cores more than the loader does.
        workers = min(16, cores_of_a_rank() // (4 if device == "cpu" else 1))
        request = request.changed(num_workers=workers)
    elif workers > cores and "num_workers" not in request.typed:
        request, workers = request.reduced("num_workers", cores, ""), cores

    s = request.settings
    by_poptorch = traits_of(device).drives_replicas
    chunked = by_poptorch or workers > 0 or "rebatched_worker_size" in request.typed
    request = request.changed(async_type=s.async_type or ("rebatch" if chunked else "normal"))
    one_row = batch.share * batch.iterations == 1
    if request.settings.async_type == "rebatch" and by_poptorch and one_row:
        request = request.changed(async_type=s.async_type or "async")
        request = request.reduced("async_type", "async", "PopTorch cannot rebatch one sample")
    if request.settings.async_type != "rebatch":
        return request.without("rebatched_worker_size", "it needs --async_type rebatch")

    share, asked = batch.share, s.rebatched_worker_size
    fitting = [n for n in divisors(share) if n % 2 == 0 and n <= max(2, asked or _DEFAULT_CHUNK)]
    chunk = max(fitting or [share])
    if asked is None:
        return request.changed(rebatched_worker_size=chunk)
    # PopTorch's chunks run on from one update into the next, so an odd share would shift pairs.
    if asked % 2 == 0 and asked <= share and (share % 2 == 0 or not by_poptorch):
        return request
    return request.reduced(
        "rebatched_worker_size",
        chunk,
        f"a chunk must be even, so that it splits no mixup pair, and within a process's {share} "
        f"samples of an update (an odd number of them is loaded whole); try {chunk}",
    )
