"""This process's rank and world size, from torchrun's, MPI's or SLURM's variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

# Rank, size, local rank and local size. The innermost launcher comes first: torchrun and mpirun are
# often started by srun. An sbatch script also has SLURM_PROCID, but only srun sets the step's size.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_TASKS_PER_NODE"),
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    #: The ranks on this host, which share its cores and its GPUs.
    local_size: int = 1
    #: The environment variable that gave `size`.
    size_variable: str = field(default="", compare=False)

    @classmethod
    def detect(cls) -> Launch:
        env = os.environ
        for rank, size, local_rank, local_size in _LAUNCHERS:
            if size == "SLURM_NTASKS" and _outside_srun():
                continue
            if env.get(rank, "").isdecimal() and env.get(size, "").isdecimal():
                count = int(env[size])
                place = _number(local_rank, "SLURM_LOCALID")
                here = _here(local_size) or _here("SLURM_STEP_TASKS_PER_NODE")
                here = max(1, min(count, max(here, place + 1)))
                return cls(int(env[rank]), count, place, here, size)
        return cls()


def _number(*names: str) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _here(name: str) -> int:
    """A plain count, or this node's in a SLURM list such as `8(x3),4`; 0 if it is not given."""
    node, count = _number("SLURM_NODEID"), "0"
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, "")):  # noqa: B007
        node -= int(repeats or 1)
        if node < 0:
            break
    return int(count)


def _outside_srun() -> bool:
    """Whether this is a batch script's own shell, which has the job's task count and no peers."""
    return "SLURM_JOB_NODELIST" in os.environ and "SLURM_STEP_ID" not in os.environ
