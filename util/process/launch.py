"""Where this process stands in its job, as its launcher tells it."""

from __future__ import annotations

import os
from dataclasses import dataclass

# Rank, size and local rank. The innermost launcher comes first: torchrun and mpirun are often
# started by srun. An sbatch script also has SLURM_PROCID, but only srun sets the step's size.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def detect(cls) -> Launch:
        env = os.environ
        for rank, size, local_rank in _LAUNCHERS:
            if size == "SLURM_NTASKS" and _outside_srun():
                continue
            if env.get(rank, "").isdigit() and env.get(size, "").isdigit():
                local = env.get(local_rank, env.get("SLURM_LOCALID", "0"))
                return cls(int(env[rank]), int(env[size]), int(local))
        return cls()


def _outside_srun() -> bool:
    """Whether this is a batch script's own shell, which has the job's task count and no peers."""
    return "SLURM_JOB_NODELIST" in os.environ and "SLURM_STEP_ID" not in os.environ
