"""PopTorch's loader gives the CPU's batches in every mode, and its failures have a cause."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import os
import shutil
import signal
from multiprocessing.resource_sharer import DupFd

import pytest
import torch
from support.ipu import compiled, poptorch, run
from support.processes import living

from ipumae.core.backends.ipu import loader
from ipumae.core.backends.ipu.trainer import IpuTrainer
from ipumae.core.backends.native.trainer import NativeTrainer
from ipumae.util.data.batches.collate import TrainingCollater
from ipumae.util.errors import Outage

pytestmark = pytest.mark.usefixtures("poptorch")
MIXING = "--mixup 0.8 --cutmix 1 --mixup_mode pair --reprob 0.5 --drop_path 0.1"


@pytest.fixture
def batches(monkeypatch):
    """Gives the rows that the trainers have been handed since it was last asked."""
    seen = []
    for trainer in (IpuTrainer, NativeTrainer):

        def step(self, batch, *rest, step=trainer.step):
            seen.append({name: tensor.clone() for name, tensor in batch.items()})
            return step(self, batch, *rest)

        monkeypatch.setattr(trainer, "step", step)

    def take():
        rows = {name: torch.cat([batch[name] for batch in seen]) for name in seen[0]}
        seen.clear()
        return rows

    return take


@pytest.mark.parametrize(
    ("task", "maths", "mode"),
    [
        ("finetune", f"{MIXING} --batch_size 12", "normal --num_workers 2"),
        ("finetune", f"{MIXING} --batch_size 12", "async --num_workers 2"),
        (
            "finetune",
            f"{MIXING} --batch_size 12",
            "rebatch --num_workers 2 --rebatched_worker_size 8",
        ),
        ("finetune", f"{MIXING} --batch_size 13", "rebatch"),
        ("finetune", f"{MIXING} --batch_size 13", "async"),
        ("pretrain", "--batch_size 12", "rebatch --num_workers 2"),
    ],
)
def test_batches_are_the_cpus_also_after_a_mid_epoch_resume(
    data, tmp_path, batches, task, maths, mode
):
    maths += " --optimizer_step 2 --eval_freq 2 --saveckp_freq 0"
    run(task, data, tmp_path / "cpu", f"{maths} --max_steps 8")
    wanted = batches()
    flags = f"{maths} --device ipu --device_iterations 2 --async_type {mode}"
    run(task, data, tmp_path / "ipu", f"{flags} --max_steps 2")
    run(task, data, tmp_path / "ipu", f"{flags} --max_steps 8")
    torch.testing.assert_close(batches(), wanted, atol=0, rtol=0)


def test_the_ring_is_checked_against_free_shared_memory(data, tmp_path, monkeypatch, capsys):
    ring, usage = 3 * 16 * (16 * 16 * 3 + 16 * 4), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(loader, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=ring - 1))
    run("pretrain", data, tmp_path / "run", "--device ipu --max_steps 1", code=2)
    assert "shared memory" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=ring))
    run("pretrain", data, tmp_path / "run", "--device ipu --max_steps 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "number"), [("normal", signal.SIGKILL), ("rebatch", signal.SIGSTOP)]
)
def test_a_lost_worker_changes_no_batch(
    data, tmp_path, compiled, batches, monkeypatch, mode, number
):
    fill, ours, struck = TrainingCollater.fill, os.getpid(), tmp_path / "struck"

    def fatal(self, keys, batch):
        if keys[0].step == 3 and os.getpid() != ours and not struck.exists():
            struck.write_text(str(os.getpid()))
            os.kill(os.getpid(), number)
        fill(self, keys, batch)

    run("pretrain", data, tmp_path / "cpu", "--batch_size 4 --max_steps 4")
    wanted = batches()
    monkeypatch.setattr(TrainingCollater, "fill", fatal)
    flags = f"--device ipu --async_type {mode} --num_workers 1 --timeout 2"
    run("pretrain", data, tmp_path / "ipu", f"{flags} --batch_size 4 --max_steps 4")
    torch.testing.assert_close(batches(), wanted, atol=0, rtol=0)
    assert int(struck.read_text()) not in living()


@pytest.mark.parametrize("error", [ConnectionResetError, EOFError])
def test_a_worker_that_is_lost_while_it_hands_over_changes_no_batch(
    data, tmp_path, compiled, batches, monkeypatch, error
):
    detach = DupFd.detach

    def cut_off(_):
        monkeypatch.setattr(DupFd, "detach", detach)
        raise error

    run("pretrain", data, tmp_path / "cpu", "--batch_size 4 --max_steps 4")
    wanted = batches()
    monkeypatch.setattr(DupFd, "detach", cut_off)
    flags = "--device ipu --async_type normal --num_workers 1"
    run("pretrain", data, tmp_path / "ipu", f"{flags} --batch_size 4 --max_steps 4")
    torch.testing.assert_close(batches(), wanted, atol=0, rtol=0)
    assert DupFd.detach is detach


@pytest.mark.parametrize(("mode", "step"), [("normal", 2), ("rebatch", 1), ("rebatch", 2)])
def test_a_readers_failure_keeps_its_words(
    data, tmp_path, compiled, monkeypatch, capsys, mode, step
):
    fill = TrainingCollater.fill

    def away(self, keys, batch):
        if keys[0].step == step:
            raise Outage("the disk is away.")
        fill(self, keys, batch)

    monkeypatch.setattr(TrainingCollater, "fill", away)
    run("pretrain", data, tmp_path / "run", f"--device ipu --async_type {mode} --num_workers 1", 2)
    assert "error: the disk is away.\n" in capsys.readouterr().err
