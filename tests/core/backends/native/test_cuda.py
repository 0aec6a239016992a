"""The CUDA path against the CPU's. Each test skips where there is no GPU."""

import gc
import re

import pytest
import torch
from support import events, ipumae, losses, summary
from support.agreement import TASKS, assert_close, needs_fsdp, needs_pipelining, twenty
from support.processes import Job, commands

from ipumae.core.backends.native import loss_scale, trainer
from ipumae.core.backends.native.runtime import Runtime

pytestmark = pytest.mark.cuda
CUDA = ("--device", "cuda")
COMMON = ("adamw", "adam", "sgd", "lamb", "lars", "lion", "muon", "rmsprop", "adadelta", "nadamw")


@pytest.fixture(scope="module")
def on_cpu(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    assert commands(*(twenty(task, data, folder / task) for task in TASKS)) == 0
    return folder


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (("--num_workers", 2), 1e-3),
        (("--precision", "auto"), 5e-2),
        (("--precision", "fp16", "--loss_scale", 256), 2e-2),
    ],
    ids=["fp32", "autocast", "fp16"],
)
def test_a_resumed_run_agrees_with_the_cpu(task, flags, tolerance, data, on_cpu, tmp_path):
    argv = twenty(task, data, tmp_path, *CUDA, *flags)
    assert commands([*argv, "--max_steps", "7"], argv) == 0
    assert (summary(tmp_path)["precision"] == "fp32") == ("--precision" not in flags)
    assert_close(tmp_path, on_cpu / task, tolerance)


def test_the_scaler_backs_off_until_updates_apply(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_FIRST_SCALE", 2.0**22)
    argv = twenty("finetune", data, tmp_path, *CUDA, "--precision", "fp16", "--max_skips", 1)
    assert ipumae(*argv) == 0
    assert 0 < summary(tmp_path)["skipped"] < 15
    assert [record["step"] for record in events(tmp_path)] == list(range(1, 21))


@pytest.mark.parametrize(
    ("task", "opt"), [("pretrain", "adamw"), *(("finetune", opt) for opt in COMMON)]
)
def test_a_step_never_waits_for_the_device(task, opt, data, tmp_path, monkeypatch):
    step = trainer.NativeTrainer.step

    def watched(self, batch, rate, number):
        torch.cuda.set_sync_debug_mode("error" if number > 2 else "default")
        try:
            return step(self, batch, rate, number)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(trainer.NativeTrainer, "step", watched)
    flags = ("--precision", "fp16", "--clip_grad", 1, "--ema_decay", 0.9, "--drop_path", 0.1)
    assert (
        ipumae(*twenty(task, data, tmp_path, *CUDA, *flags, "--batch_size", 8, "--opt", opt)) == 0
    )


@pytest.mark.parametrize("opt", ["adamw", "lamb"])
def test_an_update_that_is_not_finite_is_skipped(opt, data, tmp_path, monkeypatch):
    step = trainer.NativeTrainer.step

    def spoilt(self, batch, rate, number):
        factor = float("nan") if number in (1, 7) else 1
        return step(self, {**batch, "target": batch["target"] * factor}, rate, number)

    monkeypatch.setattr(trainer.NativeTrainer, "step", spoilt)
    for device in ("cpu", "cuda"):
        flags = ("--device", device, "--opt", opt, "--ema_decay", 0.9)
        assert ipumae(*twenty("finetune", data, tmp_path / device, *flags)) == 0
    assert summary(tmp_path / "cuda")["skipped"] == 2
    assert_close(tmp_path / "cuda", tmp_path / "cpu", 1e-3)


def test_the_micro_batch_follows_free_memory_at_one_global_batch(tmp_path, capsys):
    def run(name, gigabytes):
        total = torch.cuda.get_device_properties(0).total_memory
        flags = "--config mae_base_pretrain --generated_data --depth 2 --decoder_depth 2"
        flags += " --global_batch_size 256 --max_steps 3 --print_freq 1 --precision fp32"
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / total))
        try:
            assert ipumae("pretrain", *flags.split(), *CUDA, "--output", tmp_path / name) == 0
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        said = "".join(capsys.readouterr())
        return int(re.findall(r"micro-batches have (\d+) images", said)[-1])

    assert run("tight", 1.5) < 64 < run("ample", 1000)
    assert losses(tmp_path / "tight") == pytest.approx(losses(tmp_path / "ample"), abs=1e-4)


def test_float32_convolutions_are_exact_and_the_switch_is_put_back():
    images, weight = torch.randn(8, 64, 32, 32).cuda(), torch.randn(64, 64, 3, 3).cuda()
    exact = torch.conv2d(images.double(), weight.double())
    with Runtime(images.device, "fp32").true_float32():
        assert (torch.conv2d(images, weight) - exact).norm() < 1e-5 * exact.norm()
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch cannot compile")
def test_compiled_blocks_agree_with_the_cpu(data, on_cpu, tmp_path):
    flags = ("--compile", "--cache_dir", tmp_path / "cache")
    Job(1, commands, twenty("pretrain", data, tmp_path / "run", *CUDA, *flags)).succeed()
    assert_close(tmp_path / "run", on_cpu / "pretrain", 1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--rts",),
        pytest.param(("--fsdp",), marks=needs_fsdp),
        pytest.param(("--pipeline_ranks", 2), marks=needs_pipelining),
    ],
)
def test_two_ranks_over_nccl_agree_with_the_cpu(flags, data, on_cpu, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    argvs = [twenty(x, data, tmp_path / x, *CUDA, "--batch_size", 4, *flags) for x in TASKS]
    Job(2, commands, *argvs).succeed()
    for task in TASKS:
        assert_close(tmp_path / task, on_cpu / task, 1e-3)
