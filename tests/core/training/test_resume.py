"""Stopping, and going on: the result is the straight run's, and nothing is lost."""

import dataclasses
import json
import shutil

import pytest
import torch
from support import ROOT, events, faults, ipumae, losses, summary, tensors, tiny, train
from support.agreement import MIXED, TASKS, assert_identical

from ipumae.core.training.checkpoint import Checkpoint
from ipumae.util.io.run_folder import checkpoint_path, checkpoints_in

FIXTURE = ROOT / "tests" / "fixtures" / "run-v1"
FLAGS = {
    "pretrain": ("--epochs", 4, "--depth", 2),
    "finetune": ("--epochs", 4, "--depth", 2, *MIXED, "--drop_path", 0.2, "--ema_decay", 0.9),
}


@pytest.fixture(scope="module")
def straight(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    for task in TASKS:
        train(task, data, folder / task, *FLAGS[task], "--num_workers", 2, "--keep_checkpoints", 4)
    return folder


@pytest.fixture
def halfway(straight, tmp_path):
    """The fine-tuning run as a kill at its very end leaves it, with checkpoints to step 8."""
    run = shutil.copytree(straight / "finetune", tmp_path / "run")
    for path in checkpoints_in(run)[2:]:
        path.unlink()
    return run


def steps_of(run):
    return [int(path.stem[5:]) for path in checkpoints_in(run)]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.mark.parametrize("task", TASKS)
def test_a_stop_after_two_epochs_changes_nothing(task, data, straight, tmp_path):
    train(task, data, tmp_path, *FLAGS[task], "--num_workers", 2, "--max_steps", 8)
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == ("stopped", 8)
    train(task, data, tmp_path, *FLAGS[task], "--num_workers", 2)
    assert_identical(tmp_path, straight / task)
    assert summary(tmp_path).get("best") == summary(straight / task).get("best")


@pytest.mark.parametrize("task", TASKS)
def test_a_stop_inside_an_epoch_with_other_workers_changes_nothing(task, data, tmp_path):
    flags = (*FLAGS[task], "--epochs", 1, "--batch_size", 8)
    train(task, data, tmp_path / "whole", *flags, "--num_workers", 2)
    train(task, data, tmp_path / "cut", *flags, "--num_workers", 2, "--max_steps", 5)
    train(task, data, tmp_path / "cut", *flags, "--num_workers", 0)
    assert [record["step"] for record in events(tmp_path / "cut")] == list(range(1, 9))
    assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    "opt", ["adam", "sgd", "rmsprop", "lamb", "lars", "lion", "adadelta", "nadam", "madgrad"]
)
def test_every_optimizer_resumes_to_the_bit(opt, data, tmp_path):
    flags = ("--opt", opt, "--epochs", 1, "--depth", 1, "--betas", "none")
    train("pretrain", data, tmp_path / "whole", *flags)
    train("pretrain", data, tmp_path / "cut", *flags, "--max_steps", 2)
    train("pretrain", data, tmp_path / "cut", *flags)
    assert_identical(tmp_path / "cut", tmp_path / "whole")


def test_outcomes_that_come_one_update_late_change_nothing(data, straight, tmp_path, monkeypatch):
    faults.late_outcomes(monkeypatch.setattr)
    behind = []
    faults.before_step(monkeypatch.setattr, lambda x, _: behind.append(len(x.under_way)))
    train("finetune", data, tmp_path, *FLAGS["finetune"], "--max_steps", 6)
    train("finetune", data, tmp_path, *FLAGS["finetune"])
    assert behind[:7] == [0, 1, 1, 1, 0, 1, 0]
    assert_identical(tmp_path, straight / "finetune")


def test_a_finished_run_does_nothing(data, straight, capsys):
    run = straight / "finetune"
    before = contents(run)
    train("finetune", data, run, *FLAGS["finetune"])
    assert "already finished" in capsys.readouterr().out
    assert contents(run) == before


def cut(content):
    return content[: len(content) // 2]


def flipped(place):
    return lambda content: content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]


@pytest.mark.parametrize("damage", [cut, flipped(600), flipped(-1000), lambda _: b""])
def test_a_damaged_checkpoint_is_named_and_passed_over(damage, data, straight, halfway, capsys):
    newest = checkpoint_path(halfway, 8)
    newest.write_bytes(damage(newest.read_bytes()))
    train("finetune", data, halfway, *FLAGS["finetune"])
    said = capsys.readouterr()
    assert f"{newest} is damaged" in said.err
    assert "after step 4" in said.out
    assert newest.with_suffix(".damaged").exists()
    assert_identical(halfway, straight / "finetune")


def test_with_every_checkpoint_damaged_the_run_does_not_start_again(data, halfway, capsys):
    for path in checkpoints_in(halfway):
        path.write_bytes(cut(path.read_bytes()))
    before = contents(halfway)
    assert ipumae(*tiny("finetune", data, halfway, *FLAGS["finetune"])) == 2
    assert "every checkpoint" in capsys.readouterr().err
    assert contents(halfway) == before


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (("--seed", 1), "seed: 0 -> 1"),
        (("--epochs", 5), "epochs: 4 -> 5"),
        (("--global_batch_size", 32), "global_batch_size: 16 -> 32"),
        (("--opt", "sgd"), "opt: adamw -> sgd"),
        (("--lr", 0.5), "lr: 0.001 -> 0.5"),
        (("--hflip", 0), "hflip: 0.5 -> 0"),
        (("--depth", 3), "depth"),
    ],
)
def test_a_change_to_the_maths_is_refused(flags, shown, data, halfway, capsys):
    before = contents(halfway)
    assert ipumae(*tiny("finetune", data, halfway, *FLAGS["finetune"], *flags)) == 2
    said = capsys.readouterr().err
    assert shown in said and f"--finetune {halfway}" in said
    assert contents(halfway) == before


def test_the_data_may_move_but_not_change(data, straight, halfway, tmp_path, capsys):
    moved = shutil.copytree(data, tmp_path / "moved")
    train("finetune", moved, halfway, *FLAGS["finetune"])
    assert "Changed for this resume: " in capsys.readouterr().out
    assert_identical(halfway, straight / "finetune")
    (moved / "train" / "ant" / "000.png").unlink()
    assert ipumae(*tiny("finetune", moved, halfway, *FLAGS["finetune"])) == 2
    assert "64 -> 63 images" in capsys.readouterr().err


def test_a_runs_own_config_resumes_it(straight, halfway):
    assert ipumae("finetune", "--config", halfway / "config.yml", "--output", halfway) == 0
    assert_identical(halfway, straight / "finetune")


def test_resuming_into_a_new_folder_branches(data, straight, tmp_path):
    source = straight / "pretrain"
    before, flags = contents(source), (*FLAGS["pretrain"], "--resume", checkpoint_path(source, 4))
    train("pretrain", data, tmp_path, *flags, "--max_steps", 9)
    train("pretrain", data, tmp_path, *flags)
    assert_identical(tmp_path, source)
    assert ipumae(*tiny("pretrain", data, source, *flags)) == 2  # It would overwrite later steps.
    assert contents(source) == before


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ((), [4, 8]),
        (("--saveckp_freq", 0), [8]),
        (("--save_steps", 3, "--keep_checkpoints", 9), [3, 4, 6, 8]),
        (("--save_minutes", 1e-9, "--keep_checkpoints", 2), [7, 8]),
    ],
)
def test_checkpoints_by_epoch_step_and_time(flags, kept, data, tmp_path):
    assert steps_of(train("pretrain", data, tmp_path, "--depth", 1, *flags)) == kept


def test_a_very_long_epoch_fits_in_a_checkpoint(halfway):
    checkpoint = Checkpoint.load(checkpoint_path(halfway, 8))
    many = torch.rand(1_000_000, dtype=torch.double).tolist()
    tally = dataclasses.replace(checkpoint.record.tally, epoch_losses=many)
    record = dataclasses.replace(checkpoint.record, tally=tally)
    path = dataclasses.replace(checkpoint, record=record).save(halfway, keep=3)
    assert Checkpoint.load(path).record.tally == tally


def test_a_version_1_run_folder_resumes(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    stored, begun = tensors(run), losses(run)
    assert (
        ipumae("finetune", "--config", run / "config.yml", "--output", run, "--max_steps", 8) == 0
    )
    assert [record["step"] for record in events(run)] == list(range(1, 9))
    assert losses(run)[:4] == begun
    went_on = json.loads((run / "expected-losses.json").read_text())
    assert losses(run)[4:] == pytest.approx(went_on, abs=1e-4)
    assert not torch.equal(tensors(run)["head.weight"], stored["head.weight"])
