"""What is decided about a GPU, tested without one."""

import math
import os
from types import SimpleNamespace

import pytest
import torch
from support import events, faults, losses, summary
from support.agreement import assert_identical
from support.processes import Job, commands
from support.small_runs import refusal, small, small_argv, without_reports  # noqa: F401

from ipumae.core.backends import gpus
from ipumae.core.backends.native import backend, compiling, passes
from ipumae.core.backends.native.evaluator import NativeEvaluator
from ipumae.core.backends.native.gpu_memory import fitting_size
from ipumae.core.backends.native.mesh import Mesh
from ipumae.core.backends.native.runtime import Runtime
from ipumae.core.backends.native.updater import Updater
from ipumae.core.backends.protocol import Trainable
from ipumae.core.models.program import Program
from ipumae.core.planning.plan import make_plan
from ipumae.util.config import batch
from ipumae.util.config.architecture import DataFacts
from ipumae.util.config.request import read_request
from ipumae.util.errors import UserError
from ipumae.util.process.launch import Launch
from ipumae.util.process.ranks import joined

GPU = Runtime(torch.device("cuda", 0), "bf16")
EIGHT = "--epochs 2 --batch_size 16 --num_workers 0"


def planned(flags="", ranks=1, images=2000, task="pretrain"):
    facts = DataFacts(images, ("a", "b"), (224, 224), 3, 3, False, lambda *_: ((0.5,) * 3,) * 2)
    return make_plan(read_request(task, flags.split()), "cuda", ranks, data=facts)


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """A machine whose nvidia-smi lists a card, which torch does not see."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100, 535.1'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_auto_refuses_to_leave_a_gpu_idle(smi, data, tmp_path, capsys, monkeypatch):
    message = refusal(capsys, *small_argv("pretrain", data, tmp_path / "run", "--device auto"))
    assert "NVIDIA H100, driver 535.1" in message
    assert "--device cpu" in message
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.unusable_gpu() is None


@pytest.mark.parametrize(
    ("built", "card", "works"),
    [
        ("sm_75 sm_80 sm_90 sm_100 compute_120", (7, 0), False),
        ("sm_75 sm_80 sm_90a", (8, 9), True),
        ("sm_75 sm_80 sm_90", (12, 0), False),
        ("sm_75 compute_90", (12, 0), True),
        ("gfx90a", (9, 0), True),
    ],
)
def test_a_card_needs_kernels_in_the_build(built, card, works, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    assert (gpus.unusable_gpu() is None) == works


@pytest.mark.parametrize("count", [1, 2])
def test_more_ranks_than_gpus_are_refused_by_the_first_too(count, monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    with pytest.raises(UserError, match=f"3 processes on this host and {count} GPU"):
        Runtime.of(planned().request, 0)


@pytest.mark.parametrize(("images", "total"), [(2000, 64), (300, 32), (1_281_167, 64)])
def test_the_default_batch_and_learning_rate_ignore_the_ranks(images, total):
    plans = [planned("", ranks, images) for ranks in (1, 2, 16)]
    assert {plan.batch.total for plan in plans} == {total}
    assert len({(plan.settings.lr, plan.schedule.total_steps) for plan in plans}) == 1
    assert 0 < planned("", 3, images).batch.total - total < 6
    assert planned("--batch_size 8", 16, images).batch.total == 128
    assert planned("--global_batch_size 1024", 16, images).batch.micro == total


@pytest.mark.parametrize(
    ("files", "allowed", "workers"),
    [
        ({}, 64, 16),
        ({}, 8, 8),  # The launcher has bound each rank to its own.
        ({"cpu.max": "max 100000"}, 64, 16),
        ({"cpu.max": "1200000 100000"}, 64, 3),
        ({"cpu/cpu.cfs_quota_us": "750000", "cpu/cpu.cfs_period_us": "100000"}, 64, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32, 8),
    ],
)
def test_four_ranks_of_mpirun_share_the_hosts_quota(files, allowed, workers, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "SIZE": 8, "LOCAL_SIZE": 4}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    monkeypatch.setattr(batch, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    assert planned(ranks=8).settings.num_workers == workers


@pytest.mark.parametrize(
    ("limit", "room", "size"),
    [(1e9, 1e9, 256), (1e9, 150, 128), (100, 1e9, 64), (100, 50, 64), (50, 45, 32), (50, 35, 16)],
)
def test_a_pass_grows_into_free_memory_and_backs_off_with_a_margin(limit, room, size):
    def cost(rows):
        return 10 + rows if 10 + rows <= limit else math.inf

    assert fitting_size(cost, batch.divisors(256), 64, room) == size


def short_of_memory(monkeypatch, most):
    forward = Program.forward

    def limited(self, inputs):
        if len(inputs["images"]) > most:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return forward(self, inputs)

    monkeypatch.setattr(Program, "forward", limited)


def test_running_out_of_memory_changes_no_result(data, tmp_path, monkeypatch):
    flags = f"{EIGHT} --drop_path 0.2 --mixup 0.8"
    calm = small("finetune", data, tmp_path / "calm", flags)
    faults.before_step(monkeypatch.setattr, lambda _, n: n == 3 and short_of_memory(monkeypatch, 5))
    tight = small("finetune", data, tmp_path / "tight", flags)
    assert losses(tight) == pytest.approx(losses(calm), abs=1e-5)
    scores = [[record["loss"] for record in events(run, "eval")] for run in (tight, calm)]
    assert scores[1]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_batch_statistics_are_never_taken_over_less(data, tmp_path, monkeypatch, capsys):
    short_of_memory(monkeypatch, 8)
    argv = small_argv("finetune", data, tmp_path, f"{EIGHT} --linear_probe --no_solve_head")
    assert "--batch_size 8 --global_batch_size 16" in refusal(capsys, *argv)


@pytest.mark.parametrize(
    ("owner", "method", "words"),
    [(Updater, "step", "optimizer's state"), (NativeEvaluator, "_outputs", "in evaluation")],
)
def test_the_advice_suits_what_ran_out(owner, method, words, data, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr(owner, method, fail)
    message = refusal(capsys, *small_argv("finetune", data, tmp_path, EIGHT))
    assert words in message
    assert "--grad_checkpointing" not in message


@pytest.mark.parametrize("opt", ["sgd", "lamb", "lars", "lion", "muon", "rmsprop", "nadamw"])
def test_undoing_a_bad_update_equals_never_making_it(opt, data, tmp_path, monkeypatch):
    flags = f"{EIGHT} --opt {opt} --ema_decay 0.9 --clip_grad 1 --eval_freq 2"
    faults.nan_loss(monkeypatch.setattr, {1, 4, 5})
    skipped = small("finetune", data, tmp_path / "skipped", flags)
    faults.late_outcomes(monkeypatch.setattr)
    undone = small("finetune", data, tmp_path / "undone", flags)
    assert summary(undone)["skipped"] == 3
    assert_identical(undone, skipped)


def test_a_skipped_update_leaves_the_average(data, tmp_path, monkeypatch):
    averages = {}
    faults.nan_loss(monkeypatch.setattr, {4})
    faults.before_step(monkeypatch.setattr, lambda x, n: averages.update({n: x.averaged_weights()}))
    small("finetune", data, tmp_path, f"{EIGHT} --ema_decay 0.9")
    moved = [not torch.equal(*(averages[n + k]["head.bias"] for k in (0, 1))) for n in (3, 4, 5)]
    assert moved == [True, False, True]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch cannot compile")
@pytest.mark.parametrize(
    ("flags", "compiles"),
    [
        ("--epochs 100", True),
        ("--epochs 100 --max_steps 50", False),
        ("--epochs 100 --time_limit 2m", False),
        ("--epochs 100 --no_compile", False),
        ("--epochs 1", False),
        ("--epochs 1 --compile", True),
    ],
)
def test_only_a_long_run_compiles_unasked(flags, compiles, monkeypatch):
    card = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    plan = planned(f"--config mae_base_pretrain {flags}", images=100_000)
    assert compiling.is_worth_compiling(plan, GPU) == compiles
    assert compiling.is_worth_compiling(plan, Runtime(torch.device("cpu"), "fp32")) == (
        "--compile" in flags
    )


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch cannot compile")
def test_a_missing_compiler_stops_only_a_run_that_asked(data, tmp_path, monkeypatch, capsys):
    def missing(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", missing)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "mine")
    monkeypatch.chdir(tmp_path)
    argv = small_argv("pretrain", data, tmp_path / "asked", "--compile --cache_dir other")
    assert "--compile needs a C++ compiler" in refusal(capsys, *argv)
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == "mine"
    monkeypatch.setattr(backend, "is_worth_compiling", lambda *_: True)
    assert len(losses(small("pretrain", data, tmp_path / "unasked", EIGHT))) == 8
    assert "Training without torch.compile" in "".join(capsys.readouterr())


def test_tf32_is_off_in_float32_and_then_put_back():
    torch.set_float32_matmul_precision("medium")
    try:
        with Runtime(GPU.device, "fp32").true_float32():
            assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        assert torch.backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def sized_for(rooms, argv):
    """Each rank sizes its passes as on a GPU, on which an image takes a gigabyte."""
    seen, forward, distribute = [], Program.forward, passes.Passes.distribute

    def watched(self, inputs):
        seen.extend([len(inputs["images"])] * isinstance(self, Trainable))
        return forward(self, inputs)

    def sizing(self):
        self.rows = 4
        self._fit_to_memory()
        return distribute(self)

    def peak(work, *_):
        work()
        return seen[-1] * 1e9

    Program.forward, passes.Passes.distribute, passes.peak_bytes = watched, sizing, peak
    passes.usable_bytes = lambda _: rooms[Launch.detect().rank] * 1e9
    torch.cuda.reset_peak_memory_stats = lambda _: None
    assert commands(argv) == 0
    assert seen[-1] == 8
    return 0


@pytest.mark.slow
def test_ranks_grow_their_passes_as_far_as_the_fullest_gpu_lets_them(data, tmp_path):
    flags = "--epochs 4 --global_batch_size 32 --drop_path 0.2 --num_workers 0"
    argv = small_argv("finetune", data, tmp_path / "two", flags)
    Job(2, sized_for, (100, 9), argv).succeed()
    one = small("finetune", data, tmp_path / "one", flags)
    assert losses(tmp_path / "two") == pytest.approx(losses(one), abs=1e-5)


def test_a_compiler_that_fails_is_found_although_errors_are_suppressed(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=broken))
    with compiling.compiler_settings(planned()):
        assert not compiling.compiler_works(torch.device("cpu"), required=False)


def _meshes_and_shards():
    with joined(Launch.detect(), None, 60) as ranks:
        first, second = (Mesh(ranks, 1, torch.device("cpu"), 60) for _ in range(2))
        assert first.data_parallel is second.data_parallel
        settings = planned("--rts", ranks=2).settings
        for compiled in (False, True):
            held = {name: torch.nn.Parameter(torch.ones(3, 3)) for name in "abcd"}
            spec = SimpleNamespace(
                settings=settings,
                groups=lambda held: [{"params": list(held.values()), "matrices": True}],
            )
            Updater(spec, held, Runtime(torch.device("cpu"), "fp32"), first, compiled)
            assert all(x.data_ptr() % 16 == 0 for x in held.values()) == compiled
    return 0


@pytest.mark.slow
def test_ranks_keep_one_group_and_compiled_parameters_stay_aligned():
    Job(2, _meshes_and_shards).succeed()
