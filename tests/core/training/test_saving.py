"""Saving beside training, and the one way out: what was healthy is on the disk."""

import os
import shutil
import signal
import threading
import time

import pytest
from support import events, faults, ipumae, summary
from support.agreement import MIXED, assert_identical
from support.processes import Job, with_fault
from support.small_runs import refusal, small_argv, without_reports  # noqa: F401

from ipumae.core.backends.native.backend import NativeBackend
from ipumae.core.evaluation.classifier_validation import ClassifierValidation
from ipumae.core.training import saving
from ipumae.core.training.checkpoint import Checkpoint
from ipumae.util.data.batches.loader import LostWorker
from ipumae.util.errors import UserError
from ipumae.util.io.run_folder import checkpoints_in
from ipumae.util.tracking.recorder import FolderRecorder

FLAGS = "--epochs 3 --batch_size 8 --global_batch_size 16 --ema_decay 0.9 --num_workers 0 "
FLAGS += "--keep_checkpoints 9 " + " ".join(map(str, MIXED))


@pytest.fixture(scope="module")
def straight(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("straight")
    assert ipumae(*small_argv("finetune", data, run, FLAGS)) == 0
    return run


@pytest.fixture
def argv(data, tmp_path):
    return small_argv("finetune", data, tmp_path, FLAGS)


def saved(run):
    return [int(path.stem[5:]) for path in checkpoints_in(run)]


def around(patch, owner, name, action):
    """`action` gets the original call, and its arguments."""
    original = getattr(owner, name)
    patch(owner, name, lambda *given: action(lambda: original(*given), *given))


def raise_(error):
    raise error


def test_updates_go_on_during_a_write_and_do_not_reach_it(argv, straight, tmp_path, monkeypatch):
    later = threading.Event()
    faults.before_step(monkeypatch.setattr, lambda _, step: step == 7 and later.set())
    around(monkeypatch.setattr, Checkpoint, "save", lambda save, *_: later.wait(20) and save())
    assert ipumae(*argv, "--saveckp_freq", 1) == 0
    assert saved(tmp_path) == [4, 8, 12]
    for path in checkpoints_in(tmp_path)[1:]:
        path.unlink()
    (tmp_path / "summary.json").unlink()
    assert ipumae(*argv) == 0
    assert_identical(tmp_path, straight)


@pytest.mark.parametrize(("share", "steps"), [(0.04, [4, 12]), (100, [4, 8, 12])])
def test_dear_saves_are_spaced_out(share, steps, argv, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_FREE_S", 0)
    monkeypatch.setattr(saving, "_SHARE", share)
    around(monkeypatch.setattr, Checkpoint, "save", lambda save, *_: time.sleep(0.2) or save())
    assert ipumae(*argv) == 0
    assert saved(tmp_path) == steps


def _reading(patch, rank=None):
    faults.in_loader(patch, 7, lambda: raise_(UserError("the planted cause")), rank)


def _scoring(patch):
    def fail(evaluate, _, step, *__):
        evaluate()  # Its records are made by now.
        if step == 8:
            raise MemoryError

    around(patch, ClassifierValidation, "evaluate", fail)


def _reporting(patch):
    def fail(record, _, event, step, values):
        record()
        if (event, step) == ("train", 8):
            raise ValueError("the planted cause")

    around(patch, FolderRecorder, "record", fail)


def _recording(patch):
    """No record can be written from the end of an epoch on."""

    def fill(record, recorder, event, step, values):
        if (event, step) == ("train", 8):
            with open(recorder.folder / "metrics.jsonl", "rb") as unwritable:
                os.dup2(unwritable.fileno(), recorder.metrics)
        record()

    around(patch, FolderRecorder, "record", fill)


def _writing(patch):
    errors = [UserError("the planted cause")]
    around(patch, Checkpoint, "save", lambda save, *_: raise_(errors.pop()) if errors else save())


def _stalling(patch, rank=None):
    def stall():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    faults.in_loader(patch, 7, stall, rank)


@pytest.mark.parametrize(
    ("fault", "code", "step"),
    [
        (_reading, 2, 6),
        (_scoring, 2, 8),
        (_reporting, 1, 8),
        (_recording, 2, 8),
        (_writing, 2, 12),
        (_stalling, 143, 6),
    ],
)
def test_the_last_healthy_step_is_saved(fault, code, step, argv, straight, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fault(patch.setattr)
        assert ipumae(*argv, "--saveckp_freq", 0) == code
    assert saved(tmp_path) == [step]
    status = "interrupted" if code == 143 else "failed"
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == (status, step)
    assert ipumae(*argv) == 0
    assert_identical(tmp_path, straight)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "step"),
    [((_reading, 1), 2, 6), ((_reporting,), 1, 8), ((_stalling, 1), 143, 6)],
)
def test_one_ranks_trouble_makes_all_save(fault, code, step, argv, tmp_path):
    job = Job(2, with_fault, fault, [*argv, "--saveckp_freq=0", "--rts"])
    assert job.codes() == [code, code], job.text
    assert saved(tmp_path) == [step]
    assert job.text.count(": the planted cause") == (code != 143)


def test_half_an_update_is_not_saved(argv, tmp_path, monkeypatch):
    faults.raising(monkeypatch.setattr, 7, ValueError())
    assert ipumae(*argv) == 1
    assert saved(tmp_path) == [4]


def test_the_first_epoch_is_on_the_disk_before_it_is_scored(argv, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(saving, "_LEAST_SECURING_S", 60)
    monkeypatch.setattr(ClassifierValidation, "evaluate", lambda *_: seen.append(saved(tmp_path)))
    assert ipumae(*argv) == 0
    assert seen[0] == [4]


@pytest.mark.parametrize(
    ("owner", "name", "status"),
    [(Checkpoint, "save", "interrupted"), (ClassifierValidation, "finish", "finished")],
)
def test_a_signal_at_the_very_end_is_not_lost(owner, name, status, argv, tmp_path, monkeypatch):
    def signalled(call, *_):
        os.kill(os.getpid(), signal.SIGTERM)
        return call()

    around(monkeypatch.setattr, owner, name, signalled)
    assert ipumae(*argv, "--saveckp_freq", 0) == 143
    assert (summary(tmp_path)["status"], saved(tmp_path)) == (status, [12])


def test_a_loader_that_loses_a_worker_is_opened_again(argv, straight, tmp_path, monkeypatch):
    losses, opened = [LostWorker("gone")], []
    faults.in_loader(monkeypatch.setattr, 6, lambda: losses and raise_(losses.pop()))
    around(
        monkeypatch.setattr, NativeBackend, "loader", lambda open_, *_: opened.append(1) or open_()
    )
    assert ipumae(*argv) == 0
    assert len(opened) == 2
    assert_identical(tmp_path, straight)


def test_the_figures_of_too_many_bad_files_agree(data, tmp_path, capsys):
    images = shutil.copytree(data, tmp_path / "images")
    for path in images.glob("train/ant/00[0-3].png"):
        path.write_bytes(path.read_bytes()[:200])
    argv = small_argv("finetune", images, tmp_path / "run", f"{FLAGS} --max_bad_fraction 0.05")
    said = refusal(capsys, *argv)
    assert "4 of the 64 training images" in said and "0.05 allows 3." in said
    assert ipumae(*argv, "--max_bad_fraction", 4 / 64) == 0
    assert [record["step"] for record in events(tmp_path / "run")] == list(range(1, 13))
