"""Where PopTorch and PopART differ from torch in ways that only a Pod would show."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import math
import os
import threading

import pytest
import torch
from support import losses, summary, tensors
from support.ipu import TWENTY, compiled, poptorch, run
from support.weights import small

from ipumae.core.models.losses import Criterion
from ipumae.core.weights import load_weights, save_weights
from ipumae.util.data.batches.collate import TrainingCollater

pytestmark = pytest.mark.usefixtures("poptorch")
ONE_IPU = "--device ipu --ipus 1 --async_type normal --batch_size 4"
PIPELINE = "--device ipu --ipus 2 --batch_size 2 --gradient_accumulation_count 7 --compile_only"
HALF = f"{ONE_IPU} --precision fp16"


def test_bce_is_finite_for_any_logit(data, tmp_path):
    start = load_weights(str(run("finetune", data, tmp_path / "start", "--max_steps 1")))
    start.tensors["head.bias"] = torch.tensor([-200.0, 200.0, 0.0, 0.0])
    save_weights(tmp_path / "sure.safetensors", start)
    flags = f"--finetune {tmp_path / 'sure.safetensors'} --loss bce --batch_size 4 --max_steps 2"
    cpu = run("finetune", data, tmp_path / "cpu", flags)
    ipu = run("finetune", data, tmp_path / "ipu", f"{flags} {ONE_IPU}")
    assert losses(cpu)[0] > 50 and losses(ipu) == pytest.approx(losses(cpu), rel=1e-5)


def test_mask_tokens_are_not_piled_onto_the_same_tiles(data, tmp_path, compiled):
    run("pretrain", data, tmp_path / "run", PIPELINE)
    assert [record.copies for record in compiled] == [2, 2]  # One for each image.


@pytest.mark.parametrize(
    ("flags", "schedule", "merged"),
    [("--replica 2", 3, True), ("", 3, None), ("--replica 2 --clip_grad 1", None, True)],
)
def test_the_ipus_update_their_weights_at_the_same_time(
    data, tmp_path, compiled, flags, schedule, merged
):
    run("finetune", data, tmp_path / "run", f"{PIPELINE} {flags}")
    options = compiled[-1].options
    assert options.get("accumulateOuterFragmentSettings.schedule") == schedule
    assert options.get("replicatedCollectivesSettings.mergeAllReduceCollectives") == merged
    assert "disableGradAccumulationTensorStreams" not in options  # An undo must clear them.


@pytest.mark.parametrize(
    ("task", "flags", "scale"),
    [
        ("pretrain", "--input_size 224 --patch_size 16", 2**18),
        ("pretrain", "--input_size 64 --patch_size 4", 2**15),
        ("pretrain", "--input_size 64 --patch_size 4 --contrast_weight 0.1", 2**15),
        ("pretrain", "--input_size 64 --patch_size 4 --use_als", 1024),
        ("finetune", "--input_size 64 --patch_size 4", 1024),
    ],
)
def test_the_loss_scale_grows_with_the_pixels_that_a_loss_averages(
    data, tmp_path, compiled, task, flags, scale
):
    run(task, data, tmp_path / "run", f"{HALF} --batch_size 2 --compile_only {flags}")
    assert compiled[-1].optimizer["defaults"]["lossScaling"][0] == scale


@pytest.mark.parametrize("opt", ["adamw", "sgd --lr 0.1"])
def test_another_loss_scale_or_accumulator_keeps_the_moments(data, tmp_path, compiled, opt):
    flags = f"{HALF} --opt {opt} --warmup_steps 0 --gradient_accumulation_count 2 --replica 1"
    straight = run("pretrain", data, tmp_path / "straight", f"{flags} --max_steps 4")
    run("pretrain", data, tmp_path / "moved", f"{flags} --max_steps 2 --loss_scale 64")
    assert compiled[-1].optimizer["accumType"]  # It is fp16.
    moved = run(
        "pretrain", data, tmp_path / "moved", f"{flags} --max_steps 4 --float32_accumulators"
    )
    assert not compiled[-1].optimizer["accumType"]
    torch.testing.assert_close(tensors(moved), tensors(straight), atol=1e-6, rtol=0)


def test_with_no_accumulation_no_gradient_is_unscaled_in_half(data, tmp_path, compiled):
    flags = f"{HALF} --max_steps 2 --warmup_steps 0 --opt_eps 1e-12"
    half = run("pretrain", data, tmp_path / "half", flags)
    wide = run("pretrain", data, tmp_path / "wide", f"{flags} --float32_accumulators")
    assert compiled[-1].options["gradient_accumulation"] == 1
    torch.testing.assert_close(tensors(wide), tensors(half), atol=0, rtol=0)


def test_a_loss_spike_in_fp16_is_blamed_on_the_loss_scale(data, tmp_path, monkeypatch, capsys):
    fill = TrainingCollater.fill

    def spiked(self, keys, batch):
        fill(self, keys, batch)
        batch["target"][:] *= 5 if keys[0].step == 23 else 1

    monkeypatch.setattr(TrainingCollater, "fill", spiked)
    flags = f"{TWENTY} {HALF} --batch_size 2"
    run("finetune", data, tmp_path / "run", f"{flags} --max_steps 24")
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "--loss_scale" in line)
    assert "step 23" in warning


def test_it_waits_for_ipus_that_another_job_took_between_turns(
    data, tmp_path, poptorch, compiled, monkeypatch
):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "1")
    detach, intruders = poptorch.PoplarExecutor.detachFromDevice, []

    def and_lose_them(self):
        detach(self)
        intruder = poptorch.inferenceModel(torch.nn.Linear(1, 1))
        intruder.compile(torch.zeros(1, 1))
        intruders.append(threading.Timer(0.5, intruder.destroy))
        intruders[-1].start()

    monkeypatch.setattr(poptorch.PoplarExecutor, "detachFromDevice", and_lose_them)
    folder = run("finetune", data, tmp_path / "run", f"{ONE_IPU} --max_steps 1")
    assert summary(folder)["steps"] == 1 and len(intruders) >= 2
    assert "POPTORCH_WAIT_FOR_IPU" not in os.environ


def test_compiling_offline_under_poprun_fills_the_real_runs_cache(
    data, tmp_path, compiled, monkeypatch
):
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "2")
    flags = "--device ipu --batch_size 2 --async_type normal --max_steps 1"
    run("pretrain", data, tmp_path / "run", f"{flags} --compile_only")
    run("pretrain", data, tmp_path / "run", flags)
    assert [record.cache_hit for record in compiled] == [False, False, True, True]


def test_the_cache_never_serves_another_teachers_class_order(data, tmp_path):
    for name, classes in (("first", "ant bee cat dog"), ("second", "dog cat bee ant")):
        save_weights(tmp_path / f"{name}.safetensors", small(classes=tuple(classes.split())))
        flags = f"--teacher {tmp_path / name}.safetensors --batch_size 4 --max_steps 3 --lr 0.01"
        flags += " --warmup_steps 0 --opt_eps 1e-6"
        ipu = run("finetune", data, tmp_path / name, f"{flags} {ONE_IPU}")
    cpu = run("finetune", data, tmp_path / "cpu", flags)
    assert losses(ipu) == pytest.approx(losses(cpu), abs=1e-5)


def test_a_buffer_with_other_strides_reaches_the_ipu_in_order(
    data, tmp_path, compiled, monkeypatch
):
    begin = Criterion.__init__

    def strided(self, *args):
        begin(self, *args)
        self.weights = torch.ones(4, 2)[:, 0]

    monkeypatch.setattr(Criterion, "__init__", strided)
    folder = run("finetune", data, tmp_path / "run", f"{ONE_IPU} --max_steps 1")
    assert losses(folder) == pytest.approx([math.log(4)], abs=0.01)
