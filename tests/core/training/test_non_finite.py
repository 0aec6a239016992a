"""Updates that are not finite are skipped, counted and, if they persist, explained."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from PIL import Image
from support import events, faults, ipumae, losses, summary, tensors, tiny, train
from support.agreement import assert_close, assert_identical, needs_pipelining
from support.processes import Job, with_fault

from ipumae.core.backends.native import loss_scale
from ipumae.core.models import build
from ipumae.core.training.checkpoint import Checkpoint
from ipumae.core.weights import load_weights, save_weights
from ipumae.util.data.batches.collate import TrainingCollater
from ipumae.util.io.run_folder import checkpoint_path, checkpoints_in

FLAGS = ("--depth", 2, "--batch_size", 4, "--global_batch_size", 16, "--num_workers", 0)
needs_fp16 = pytest.mark.skipif(torch.__version__ < "2.5", reason="no fp16 on this torch's CPU")


def assert_all_finite(run):
    for path in run.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in tensors(path).values()), path


@pytest.mark.parametrize(
    "flags",
    [("--rts",), pytest.param(("--pipeline_ranks", 2), marks=needs_pipelining)],
    ids=["sharded", "pipelined"],
)
def test_one_ranks_nan_makes_all_skip_that_update(flags, data, tmp_path, monkeypatch):
    argv = tiny("finetune", data, tmp_path / "two", *FLAGS, *flags)
    job = Job(2, with_fault, (faults.nan_loss, {7}, 1), argv).succeed()
    assert "Step 7 was not finite and was skipped (1 so far)" in job.text
    assert summary(tmp_path / "two")["skipped"] == 1
    assert [record["skipped"] for record in events(tmp_path / "two")] == [0] * 6 + [1, 1]
    assert_all_finite(tmp_path / "two")
    faults.nan_loss(monkeypatch.setattr, {7})
    assert_close(tmp_path / "two", train("finetune", data, tmp_path / "one", *FLAGS))


@pytest.mark.parametrize("opt", ["adamw", "sgd"])
def test_a_skipped_update_moves_neither_weights_nor_moments(opt, data, tmp_path, monkeypatch):
    faults.nan_loss(monkeypatch.setattr, {3})
    for stop in (2, 3):
        train("finetune", data, tmp_path, *FLAGS, "--opt", opt, "--max_steps", stop)
    before, after = map(tensors, checkpoints_in(tmp_path))
    assert any("optimizer" in name for name in before)
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_nan_at_every_step_ends_all_ranks_with_an_explanation(data, tmp_path):
    argv = tiny("finetune", data, tmp_path, *FLAGS, "--epochs", 4, "--max_skips", 4)
    job = Job(2, with_fault, (faults.nan_loss, range(7, 99), 1), argv)
    assert job.codes() == [3, 3]
    assert job.text.count("4 updates in a row") == 1
    last_good = f"Last good checkpoint: {checkpoint_path(tmp_path, 4)}"
    for words in (
        *("At step 10:", "input: finite", "target: finite", "output: not finite", last_good),
        *("parameters: finite", "recent gradient norms", "layers with the largest, at step 6: "),
    ):
        assert words in job.text
    assert job.text.count(f"{data}/train/") == 16
    assert last_good in (tmp_path / "log.txt").read_text()
    assert summary(tmp_path)["status"] == "diverged"
    assert_all_finite(tmp_path)


def test_a_bad_input_is_named_also_when_outcomes_come_late(data, tmp_path, monkeypatch, capsys):
    fill, poisoned = TrainingCollater.fill, []

    def poisoning(self, keys, batch):
        fill(self, keys, batch)
        if keys[0].step == 2:
            batch["images"][5] = np.nan
            poisoned.append(self.samples.name(keys[5].sample))

    monkeypatch.setattr(TrainingCollater, "fill", poisoning)
    faults.late_outcomes(monkeypatch.setattr)
    flags = (*FLAGS, "--pixel_type", "float32", "--max_skips", 1)
    assert ipumae(*tiny("finetune", data, tmp_path, *flags)) == 3
    assert f"At step 2:\n  input: not finite in {poisoned[0]}\n" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_an_absurd_rate_exits_3_and_saves_no_nan(task, data, tmp_path, capsys):
    assert ipumae(*tiny(task, data, tmp_path, "--depth", 1, "--epochs", 4, "--lr", 1e20)) == 3
    said = capsys.readouterr().err
    assert "Last good checkpoint" in said and "Traceback" not in said
    assert_all_finite(tmp_path)


@pytest.mark.parametrize("where", ["weights", "moments"])
def test_what_an_update_overflows_is_never_saved(where, data, tmp_path, monkeypatch, capsys):
    def overflow(self, step):
        bias = self.trained["head.bias"]
        if step == 8:
            tensor = (
                bias.data if where == "weights" else self.updaters[0].own.state[bias]["exp_avg_sq"]
            )
            tensor.fill_(math.inf)

    faults.before_step(monkeypatch.setattr, overflow)
    assert ipumae(*tiny("finetune", data, tmp_path, "--depth", 1)) == 3
    said = capsys.readouterr().err
    assert "head.bias" in said and f"Last good checkpoint: {checkpoint_path(tmp_path, 4)}" in said
    assert_all_finite(tmp_path)


def test_a_run_with_no_finite_update_has_not_finished(data, tmp_path, monkeypatch):
    faults.nan_loss(monkeypatch.setattr, range(99))
    assert ipumae(*tiny("pretrain", data, tmp_path, "--depth", 1, "--epochs", 1)) == 3
    assert not checkpoints_in(tmp_path)


@pytest.mark.filterwarnings("ignore:.*[aA]nomaly", "ignore:Error detected")
def test_debug_names_the_operator(data, tmp_path, monkeypatch, capsys):
    faults.nan_loss(monkeypatch.setattr, {2})
    assert ipumae(*tiny("finetune", data, tmp_path, *FLAGS, "--debug")) == 3
    assert "--debug stopped at step 2: Function 'MulBackward0'" in capsys.readouterr().err
    assert summary(tmp_path)["status"] == "diverged"
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize("precision", ["auto", "bf16", pytest.param("fp16", marks=needs_fp16)])
def test_huge_attention_logits_and_flat_images_give_a_finite_loss(precision, data, tmp_path):
    start = load_weights(
        str(train("pretrain", data, tmp_path / "a", "--depth", 1, "--max_steps", 1))
    )
    qkv = start.tensors["blocks.0.attn.qkv.weight"].clone()
    qkv[:128] *= 500
    start = dataclasses.replace(start, tensors={**start.tensors, "blocks.0.attn.qkv.weight": qkv})
    network = build(start.spec, start.tensors)
    tokens = network.embed(None, {"images": torch.zeros(1, 32, 32, 3)})
    q, k, _ = network.blocks[0].attn.qkv(network.blocks[0].norm1(tokens))[0].chunk(3, -1)
    assert (q[:, :16] @ k[:, :16].T / 4).abs().max() > 65_504
    save_weights(tmp_path / "hot.safetensors", start)

    (tmp_path / "flat").mkdir()
    for index in range(16):
        Image.new("RGB", (32, 32), (index % 2 * 255,) * 3).save(tmp_path / "flat" / f"{index}.png")
    flags = ("--finetune", tmp_path / "hot.safetensors", "--depth", 1, "--precision", precision)
    run = train("pretrain", tmp_path / "flat", tmp_path / "b", *flags, "--max_steps", 1)
    assert math.isfinite(losses(run)[0])


@needs_fp16
def test_the_dynamic_scale_mends_itself_and_survives_a_resume(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loss_scale, "_FIRST_SCALE", 2.0**22)
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 3)
    flags = ("--depth", 1, "--epochs", 4, "--precision", "fp16", "--max_skips", 1)
    whole = train("finetune", data, tmp_path / "whole", *flags)
    overflows = capsys.readouterr().out.count("overflowed fp16")
    assert 0 < overflows == summary(whole)["skipped"] < 12
    scale, _ = Checkpoint.load(checkpoints_in(whole)[-1]).trainer_state.facts["loss_scale"]
    assert 2.0**22 > scale > 2.0 ** (22 - overflows)  # It fell, and also grew.
    train("finetune", data, tmp_path / "cut", *flags, "--max_steps", 10)
    assert_identical(train("finetune", data, tmp_path / "cut", *flags), whole)


@needs_fp16
@pytest.mark.parametrize("opt", ["adamw", "sgd"])
def test_fp16_is_unscaled_before_clipping_and_resumes_as_fp32(opt, data, tmp_path, capsys):
    flags = ("--depth", 1, "--opt", opt, "--clip_grad", 0.2, "--lr", 0.003, "--betas", "none")
    half = ("--precision", "fp16", "--loss_scale", 256, "--max_steps", 5)
    train("pretrain", data, tmp_path / "half", *flags, *half)
    train("pretrain", data, tmp_path / "half", *flags)
    assert "precision: fp16 -> fp32" in capsys.readouterr().out
    assert_close(tmp_path / "half", train("pretrain", data, tmp_path / "full", *flags), 1e-2)
