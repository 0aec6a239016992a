"""Leaving a job."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.processes import Job, wait_until

from ipumae.util.process.launch import Launch
from ipumae.util.process.ranks import joined, leave


def _threads():
    return len(os.listdir("/proc/self/task"))


def _leave_a_busy_group(folder, subgroup):
    """Gloo's thread is left as the only owner of a tensor, and frees it during `leave`."""
    torch.ones(1, requires_grad=True).backward()  # Autograd's threads stay.
    before = _threads()
    with joined(Launch.detect(), folder, 60) as ranks:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        group = dist.new_group([0, 1]) if subgroup else None
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(2, 2), process_group=group
        )
        model(torch.ones(2)).sum().backward()
        model.optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group)
        model.optimizer.step()
        model.cycle = [model]
    if not ranks.is_first:
        time.sleep(1)
    dist.all_reduce(torch.ones(2), group=group, async_op=True)
    del model, group
    leave()
    wait_until(lambda: _threads() <= before, seconds=10)
    return 0


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
@pytest.mark.parametrize("subgroup", [False, True])
def test_leaving_waits_for_gloos_threads_and_ends_them(subgroup, tmp_path):
    job = Job(2, _leave_a_busy_group, tmp_path, subgroup)
    assert job.codes() == [0, 0], job.text
