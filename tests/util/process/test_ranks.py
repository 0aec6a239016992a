"""Leaving a job."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.processes import Job, wait_until

from ipumae.util.process import exits, network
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


DUPLICATE = """NCCL error in: NCCLUtils.hpp:275, invalid usage
ncclInvalidUsage: This usually reflects invalid usage of NCCL library.
Last error:
Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 3b000
Exception raised from create at NCCLUtils.cpp:77 (most recent call first):
frame #0: c10::Error::Error()"""


def test_a_lone_failure_keeps_its_cause_and_exits_without_closing_the_group(
    tmp_path, monkeypatch, capsys
):
    def command():
        with joined(Launch(0, 2), tmp_path, 60):
            raise RuntimeError(DUPLICATE)

    hooks = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(exits, "_hurry", False)
    monkeypatch.setattr(exits.atexit, "register", lambda *hook: hooks.append(hook))
    assert exits.exit_code_of(command) == 1
    assert hooks == [(os._exit, 1)]
    said = capsys.readouterr().err
    assert "Duplicate GPU detected" in said
    assert "lost contact" not in said and "frame #" not in said


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("own", "master", "local_size", "expected"),
    [
        ("127.0.1.1", "far", 2, "towards"),
        ("127.0.1.1", "here", 2, "eth7"),
        ("127.0.1.1", "far", 4, None),
        ("127.0.1.1", "localhost", 2, None),
        ("192.0.2.2", "far", 2, None),
    ],
)
def test_gloo_is_steered_off_loopback(own, master, local_size, expected, tmp_path, monkeypatch):
    assert network.interface_towards("127.0.0.1") == "lo"
    (tmp_path / "route").write_text("Iface Destination\nib0 000200C0\neth7 00000000\n")
    monkeypatch.setattr(network, "_own_address", lambda: own)
    monkeypatch.setattr(network, "_ROUTES", tmp_path / "route")
    monkeypatch.setattr(network, "_address", lambda name: "192.0.2.1" if name == "far" else own)
    monkeypatch.setattr(network, "interface_towards", {"192.0.2.1": "towards"}.get)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("MASTER_ADDR", master)
    assert network.gloo_interface(Launch(0, 4, 0, local_size)) == expected
