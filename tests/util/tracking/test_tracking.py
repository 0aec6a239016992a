"""What a run tells people: records, diagnostics, the bar, TensorBoard and W&B."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import sys
import termios
import threading
import time
from unittest import mock

import numpy as np
import pytest
from support import events, faults, losses, summary, tensors, tiny, train
from support.processes import Job, commands

from ipumae.util.config.batch import usable_cores
from ipumae.util.data.augment.augmenter import Augmenter
from ipumae.util.data.batches import loader
from ipumae.util.data.batches.collate import TrainingCollater
from ipumae.util.errors import Diverged
from ipumae.util.tracking import sinks

FLAGS = ("--depth", 1, "--num_workers", 0)


def test_the_records_and_the_summary_add_up(data, tmp_path, monkeypatch, capsys):
    lines = []
    faults.before_step(monkeypatch.setattr, lambda *_: lines.append(len(events(tmp_path))))
    run = train("finetune", data, tmp_path, *FLAGS, "--freeze", "pos_embed")
    assert lines == list(range(8))  # Each record is on disk before the next update.
    for epoch in events(run, "epoch"):
        updates = [x for x in events(run) if x["epoch"] == epoch["epoch"]]
        norms = [x["grad_norm"] for x in updates]
        assert epoch["loss"] == pytest.approx(np.mean([x["loss"] for x in updates]))
        found = [epoch[f"grad_norm_{name}"] for name in ("mean", "max", "p50", "p90")]
        assert found == pytest.approx([np.mean(norms), max(norms), *np.percentile(norms, [50, 90])])
    assert [epoch["step"] for epoch in events(run, "epoch")] == [4, 8]

    facts, weights = summary(run), tensors(run)
    assert facts["parameters"] == sum(tensor.numel() for tensor in weights.values())
    assert facts["parameters"] - facts["trainable_parameters"] == weights["pos_embed"].numel()
    assert (facts["status"], facts["steps"], facts["train_images"]) == ("finished", 8, 64)
    assert min(facts["seconds"].values()) > 0 and facts["peak_memory_mb"] > 50
    busy = facts["seconds"]["train"] + facts["seconds"]["data_wait"]
    assert facts["images_per_s"] == pytest.approx(8 * 16 / busy)
    said, logged = capsys.readouterr(), (run / "log.txt").read_text().splitlines()
    assert [x[20:] for x in logged if x[20:] not in said.err] == said.out.splitlines()


def test_a_fraction_of_each_epoch_and_a_new_order_for_each(data, tmp_path, monkeypatch):
    seen, fill = [], TrainingCollater.fill

    def noting(self, keys, batch):
        seen.extend(key.sample for key in keys)
        fill(self, keys, batch)

    monkeypatch.setattr(TrainingCollater, "fill", noting)
    assert summary(train("pretrain", data, tmp_path, *FLAGS, "--epoch_fraction", 0.5))["steps"] == 4
    assert len(set(seen[:32])) == len(set(seen[32:])) == 32
    assert set(seen[:32]) != set(seen[32:])


def test_slow_reading_shows_as_waiting(data, tmp_path, monkeypatch, capsys):
    augment = Augmenter.__call__
    monkeypatch.setattr(Augmenter, "__call__", lambda *x: time.sleep(0.02) or augment(*x))
    run = train("pretrain", data, tmp_path, *FLAGS, "--max_steps", 2)
    assert re.search(r"images/s, data wait \d+%, \d\d:\d\d left\n", capsys.readouterr().out)
    waits = [x["data_wait"] * 16 / x["images_per_s"] for x in events(run)]
    assert min(waits) >= 16 * 0.02
    assert sum(waits) == pytest.approx(summary(run)["seconds"]["data_wait"])


def test_more_workers_than_cores_get_a_warning(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    assert usable_cores() == 2
    train("pretrain", data, tmp_path, *FLAGS, "--max_steps", 1, "--num_workers", 16)
    assert re.search("warning: --num_workers 16 .* 2 cores", capsys.readouterr().err)


class _Numbers:
    layout = {"n": ((), "int32")}

    def fill(self, keys, batch):
        batch["n"][:] = keys


@pytest.mark.parametrize("ahead", [False, True])
def test_more_chunks_than_a_pipe_holds_arrive_in_order(ahead):
    batches = np.arange(6 * 2048).reshape(6, -1).tolist()
    with loader.load(_Numbers(), batches, 2048, workers=1, chunk=2, ahead=ahead) as loaded:
        assert [batch["n"].tolist() for batch in loaded] == batches


def _on_a_terminal(argv):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    faults.before_step(setattr, lambda *_: time.sleep(0.11))  # The bar redraws ten times a second.
    sys.stdout = sys.stderr = os.fdopen(terminal, "w")
    code, shown = commands(argv), b""
    os.set_blocking(screen, False)
    time.sleep(0.1)
    with contextlib.suppress(BlockingIOError):
        while True:
            shown += os.read(screen, 4096)
    os.write(1, shown)
    return code


def test_a_terminal_gets_a_bar_and_the_log_keeps_the_lines(data, tmp_path):
    job = Job(1, _on_a_terminal, tiny("pretrain", data, tmp_path, *FLAGS, "--epochs", 1)).succeed()
    assert re.search(r"epoch 1/1 .* 3/4, loss .* images/s, data wait \d+%, [\d:]+ left", job.text)
    assert "step 3/4" not in job.text
    assert "step 3/4" in (tmp_path / "log.txt").read_text()


def board(run):
    """The events as TensorBoard shows them: a start hides earlier ones from its step on."""
    from tensorboardX.proto.event_pb2 import Event

    shown = []
    for path in sorted((run / "tensorboard").iterdir()):
        content = path.read_bytes()
        while content:
            length = int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            if event.HasField("session_log"):
                shown = [x for x in shown if x[0] < event.step]
            shown += [(event.step, value) for value in event.summary.value]
    return shown


def test_tensorboard_has_each_step_once_after_a_crash(data, tmp_path, monkeypatch):
    flags = (*FLAGS, "--tensorboard", "--tags", "<b>first</b>")
    with monkeypatch.context() as patch:
        faults.raising(patch.setattr, 7, ValueError())
        assert commands(tiny("pretrain", data, tmp_path, *flags)) == 1
    shown = board(train("pretrain", data, tmp_path, *flags))
    curve = [(step, x.simple_value) for step, x in shown if x.tag == "train/loss"]
    assert curve == [(n, pytest.approx(loss)) for n, loss in enumerate(losses(tmp_path), 1)]
    assert [step for step, x in shown if x.image.width] == [4, 8]
    assert any(x.tensor.string_val == [b"    <b>first</b>"] for _, x in shown)


@pytest.mark.parametrize("method", ["__init__", "scalars", "image", "close"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_sink_that_fails_or_hangs_does_not_stop_training(
    method, hangs, data, tmp_path, monkeypatch, capsys
):
    released = threading.Event()

    def broken(*_):
        if hangs:
            released.wait()
        raise OSError("the planted cause")

    methods = dict.fromkeys(("__init__", "scalars", "image", "close"), lambda *_: None)
    monkeypatch.setattr(sinks, "WandbSink", type("Broken", (), {**methods, method: broken}))
    if hangs:
        monkeypatch.setattr(sinks, "_OPENING_S", 0.1)
        monkeypatch.setattr(sinks, "_CLOSING_S", 0.1)
    # The command's own exit hook would end this process with the command's code.
    hooks = []
    monkeypatch.setattr("ipumae.__main__.atexit.register", lambda *hook: hooks.append(hook))
    try:
        train("pretrain", data, tmp_path, *FLAGS, "--wandb", "--max_steps", 2)
    finally:
        released.set()
        for thread in threading.enumerate():
            if thread.name == "W&B":
                thread.join()
    assert len(events(tmp_path)) == 2
    assert capsys.readouterr().err.count("W&B failed, and the run goes on without it") == 1
    assert ((os._exit, 0) in hooks) == hangs


@pytest.mark.parametrize(("error", "code"), [(ValueError(), 1), (Diverged("NaN"), 3)])
def test_wandb_goes_on_offline_and_gets_the_exit_code(error, code, data, tmp_path, monkeypatch):
    wandb = mock.MagicMock()
    wandb.init.side_effect = [TimeoutError("timed out"), run := mock.MagicMock()]
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    faults.raising(monkeypatch.setattr, 2, error)
    assert commands(tiny("pretrain", data, tmp_path, *FLAGS, "--wandb")) == code
    assert wandb.init.call_args.kwargs["mode"] == "offline"
    assert "train/loss" in run.log.call_args.args[0]
    run.finish.assert_called_once_with(exit_code=code)


def test_wandb_waits_only_so_long_for_a_key(data, tmp_path, monkeypatch):
    wandb = mock.MagicMock()
    wandb.setup().settings.mode, wandb.login.return_value = "online", False
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    assert commands(tiny("pretrain", data, tmp_path, *FLAGS, "--wandb", "--max_steps", 1)) == 0
    assert wandb.login.call_args.kwargs["timeout"] > 0
    assert [call.kwargs["mode"] for call in wandb.init.call_args_list] == ["offline"]


def _offline(home, *argvs):
    for kind in ("CONFIG", "CACHE", "DATA"):
        os.environ[f"WANDB_{kind}_DIR"] = str(home)
    os.environ["WANDB_MODE"] = "offline"
    code = commands(*argvs)
    sys.modules["wandb"].teardown()
    return code


@pytest.mark.slow
def test_wandb_resumes_its_own_run(data, tmp_path):
    run = tmp_path / "run"
    argv = tiny("pretrain", data, run, *FLAGS, "--wandb", "--tags", "my-tag")
    job = Job(1, _offline, tmp_path / "home", [*argv, "--max_steps", "3"], argv).succeed()
    assert "W&B failed" not in job.text
    logs = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in logs} == {f"run-{(run / 'wandb/run-id.txt').read_text()}.wandb"}
    content = b"".join(path.read_bytes() for path in logs)
    assert all(x in content for x in (b"my-tag", b"train/loss", b"reconstructions", b"mask_ratio"))
