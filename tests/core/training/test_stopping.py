"""Signals, kills, locks and disks: a run ends in order, or at least harms nothing."""

import os
import resource
import signal
import sys
import time

import pytest
from support import events, faults, ipumae, summary, tiny, train
from support.agreement import MIXED, assert_identical
from support.processes import Job, commands, wait_until, with_fault

from ipumae.core.evaluation.runner import Runner
from ipumae.core.training import job
from ipumae.util.io import files
from ipumae.util.io.run_folder import checkpoint_path, checkpoints_in, claimed
from ipumae.util.process.signals import StopRequest

FLAGS = ("--epochs", 3, "--depth", 1, "--batch_size", 8, "--global_batch_size", 16, *MIXED)


@pytest.fixture(scope="module")
def straight(data, tmp_path_factory):
    return train("finetune", data, tmp_path_factory.mktemp("straight"), *FLAGS)


@pytest.fixture
def argv(data, tmp_path):
    return tiny("finetune", data, tmp_path, *FLAGS)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGHUP, 143)]
)
def test_a_signal_to_the_group_saves_and_the_same_command_goes_on(
    number, code, argv, straight, tmp_path
):
    argv += ["--num_workers", "2"]
    job = Job(1, with_fault, (faults.signalled, 6, number), argv)
    assert job.codes() == [code]
    assert "Interrupted at step 6" in job.text and "Traceback" not in job.text
    assert checkpoints_in(tmp_path)[-1] == checkpoint_path(tmp_path, 6)
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == ("interrupted", 6)
    assert ipumae(*argv) == 0
    assert_identical(tmp_path, straight)


def test_a_signal_to_one_rank_stops_all_at_the_same_update(argv, tmp_path):
    job = Job(2, with_fault, (faults.signalled, 3, signal.SIGTERM, 1), [*argv, "--num_workers=1"])
    assert job.codes() == [143, 143]
    assert checkpoints_in(tmp_path) == [checkpoint_path(tmp_path, 3)]


def test_an_evaluation_that_a_signal_cuts_is_made_up(argv, straight, tmp_path, monkeypatch):
    stream = Runner.stream

    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return stream(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "stream", signalled)
        assert ipumae(*argv) == 143
    assert (summary(tmp_path)["steps"], events(tmp_path, "eval")) == (4, [])
    assert ipumae(*argv) == 0
    assert_identical(tmp_path, straight)


def test_nohup_is_respected():
    stop, earlier = StopRequest(), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop.listening():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert stop.exit_code == 0


def test_only_a_later_second_interrupt_does_not_wait(monkeypatch):
    stop, later = StopRequest(), time.monotonic() + 60
    with stop.listening():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert stop.exit_code == 130
        monkeypatch.setattr(time, "monotonic", lambda: later)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def _killed_saving(patch, step):
    sync = files.sync

    def cut_and_die(path):
        if f"step-{step:08d}.safetensors" in path.name:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        sync(path)

    patch(files, "sync", cut_and_die)


@pytest.mark.parametrize(("step", "said"), [(8, "after step 4"), (4, "has no checkpoint yet")])
def test_a_kill_during_a_save(step, said, argv, straight, tmp_path, capsys):
    argv += ["--keep_checkpoints", "1", "--num_workers", "2"]
    assert Job(1, with_fault, (_killed_saving, step), argv).codes() == [-signal.SIGKILL]
    assert list(tmp_path.glob("checkpoints/.*.partial")) and (tmp_path / ".lock").exists()
    assert ipumae(*argv) == 0
    assert said in capsys.readouterr().out
    assert not list(tmp_path.rglob(".*"))
    assert_identical(tmp_path, straight)


def _holding(folder):
    with claimed(folder):
        print("held", flush=True)
        time.sleep(600)


def test_two_jobs_cannot_share_a_folder_and_a_dead_ones_lock_is_free(argv, tmp_path, capsys):
    holder = Job(1, _holding, tmp_path)
    try:
        wait_until(lambda: "held" in holder.text)
        for _ in range(2):  # A refused job must leave the lock as it was.
            assert ipumae(*argv) == 2
            assert f"another job (process {holder.ranks[0].pid} on" in capsys.readouterr().err
    finally:
        holder.ranks[0].kill()
        holder.codes()
    assert ipumae(*argv, "--max_steps", 1) == 0


def _with_little_room(argv):
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
    return commands(argv)


def test_a_write_that_runs_out_of_room_harms_no_checkpoint(argv, straight, tmp_path):
    argv += ["--keep_checkpoints", "1"]
    assert ipumae(*argv, "--max_steps", 2) == 0
    before = checkpoint_path(tmp_path, 2).read_bytes()
    job = Job(1, _with_little_room, argv)
    assert job.codes() == [2]
    assert f"cannot write {checkpoint_path(tmp_path, 4)}" in job.text
    assert "Traceback" not in job.text
    assert [path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()] == [before]
    assert ipumae(*argv) == 0
    assert_identical(tmp_path, straight)


def _as_an_ordinary_user(patch, folder):
    def claiming(output):
        if os.geteuid() == 0:  # Root may write anywhere.
            os.seteuid(65534)
        return claimed(output)

    os.chdir(folder)
    patch(job, "claimed", claiming)


def test_a_read_only_folder_is_named(data, tmp_path):
    (tmp_path / "run").mkdir(mode=0o555)
    tmp_path.chmod(0o755)
    job = Job(1, with_fault, (_as_an_ordinary_user, tmp_path), tiny("pretrain", data, "run"))
    assert job.codes() == [2]
    assert "cannot write run: Permission denied" in job.text


def test_a_checkpoint_is_synced_before_the_old_one_goes(argv, tmp_path, monkeypatch):
    seen, sync = [], files.sync

    def watching(path):
        if "checkpoints" in path.parts:
            seen.append((path.is_dir(), [int(x.stem[5:]) for x in checkpoints_in(tmp_path)]))
        sync(path)

    monkeypatch.setattr(files, "sync", watching)
    assert ipumae(*argv, "--keep_checkpoints", 1, "--max_steps", 5) == 0
    assert seen == [(False, []), (True, [4]), (False, [4]), (True, [4, 5])]


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _stall():
    time.sleep(600)


def _fail():
    raise ValueError("the planted cause")


@pytest.mark.parametrize(
    ("action", "flags", "said"),
    [
        (_die, ("--async_type", "normal"), "was killed by SIGKILL, and 3 before it"),
        (_fail, ("--async_type", "async"), "ValueError: the planted cause"),
        (_stall, ("--timeout", "0.5"), "sent nothing for 0.5 seconds"),
    ],
)
def test_a_batch_that_no_worker_can_load_saves_and_ends(action, flags, said, argv, tmp_path):
    job = Job(1, with_fault, (faults.in_loader, 2, action), [*argv, "--num_workers=2", *flags])
    assert job.codes() == [1]
    assert "loader worker" in job.text and said in job.text
    assert checkpoints_in(tmp_path) == [checkpoint_path(tmp_path, 1)]


@pytest.mark.parametrize(
    "error", [RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), MemoryError()]
)
def test_running_out_of_memory_names_flags_that_work(error, argv, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("ipumae.core.models.program.Program.forward", fail)
        assert ipumae(*argv) == 2
    advice = "--batch_size 4 --global_batch_size 16"
    assert advice in capsys.readouterr().err
    assert ipumae(*argv, *advice.split(), "--max_steps", 5) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs /proc and prlimit")
def test_the_short_soak(capsys):
    from ipumae.benchmarks import soak

    assert soak.main(["--faults", "7", "--tasks", "finetune", "predict", "--ranks", "1"]) == 0
    assert capsys.readouterr().out.count("ok: ") == 2
