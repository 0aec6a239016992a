"""PopTorch's loader gives the CPU's batches in every mode, and its failures have a cause."""

# ruff: noqa: F401  (fixtures are imported by name)

import os
import shutil
import signal

import pytest
import torch
from support.ipu import poptorch, run

from ipumae.core.backends.ipu import loader
from ipumae.core.backends.ipu.trainer import IpuTrainer
from ipumae.core.backends.native.trainer import NativeTrainer
from ipumae.util.data.collate import TrainingCollater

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


def test_a_killed_worker_ends_the_run_with_the_cause(data, tmp_path, monkeypatch, capsys):
    fill, ours = TrainingCollater.fill, os.getpid()

    def fatal(self, keys, batch):
        if keys[0].step == 3 and os.getpid() != ours:
            os.kill(os.getpid(), signal.SIGKILL)
        fill(self, keys, batch)

    monkeypatch.setattr(TrainingCollater, "fill", fatal)
    flags = "--device ipu --async_type normal --num_workers 1 --timeout 20"
    run("pretrain", data, tmp_path / "run", flags, code=1)
    assert "error: the loader failed" in (said := capsys.readouterr().err) and "workers" in said
