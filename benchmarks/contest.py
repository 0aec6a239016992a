"""Timing contenders fairly: each in a process of its own, taking turns."""

from __future__ import annotations

import contextlib
import multiprocessing
import platform
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, ContextManager, Mapping, Tuple

import torch

#: Sets a contender up, and gives a function that does one round and one that gives peak memory.
Contender = Callable[[], ContextManager[Tuple[Callable[[], object], Callable[[], float]]]]


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0.0

    def rate(self, work: float) -> float:
        return work / statistics.median(self.seconds)

    def describe(self, work: float) -> str:
        low, high = work / max(self.seconds), work / min(self.seconds)
        digits = 2 if high < 100 else 0
        return f"{self.rate(work):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def compete(contenders: Mapping[str, Contender], rounds: int, warm_up: int) -> dict[str, Result]:
    """Only one contender works at a time, so a slow spell of the machine falls on all alike."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    results = {name: Result() for name in contenders}
    try:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(contender, theirs, warm_up)))
            processes[-1].start()
            theirs.close()
            pipes[name].recv()
        for _ in range(rounds):
            for name, pipe in pipes.items():
                pipe.send(True)
                seconds, results[name].peak_mb = pipe.recv()
                results[name].seconds.append(seconds)
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join()
    return results


def _serve(contender: Contender, pipe: Any, warm_up: int) -> None:
    multiprocessing.set_start_method(None, force=True)  # Loaders get the platform's default.
    with contender() as (work, peak_mb), contextlib.suppress(EOFError):
        for _ in range(warm_up):
            work()
        forget_peak_memory()
        pipe.send(None)
        while pipe.recv():
            start = time.perf_counter()
            work()
            pipe.send((time.perf_counter() - start, peak_mb()))


def forget_peak_memory() -> None:
    """Set-up and compilation are not the step's."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_mb() -> float:
    """The GPU's allocated peak where one is in use; else the process's resident peak (Linux)."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e6
    return float(_proc_value("/proc/self/status", "VmHWM", "nan").split()[0]) * 1024 / 1e6


def machine() -> str:
    processor = _proc_value("/proc/cpuinfo", "model name", platform.processor())
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _proc_value(path: str, key: str, default: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path(path).read_text().splitlines():
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return default
