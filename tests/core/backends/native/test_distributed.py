"""The result does not depend on how many processes make it, or on how they share the work."""

import re
import signal
import sys

import pytest
import torch
from support import events, faults, ipumae, summary, tiny, write_images
from support.agreement import (
    TASKS,
    assert_close,
    assert_identical,
    needs_fsdp,
    needs_pipelining,
    twenty,
)
from support.processes import Job, commands, with_fault
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ipumae.core.backends.native.sharding import own_part

PIPELINED = ("--pipeline_ranks", 2, "--batch_size", 4)
FSDP = ("--fsdp", "--batch_size", 4)
SLOW_FSDP = [needs_fsdp, pytest.mark.slow]
SHARDED = ("--batch_size", 4, "--rts")


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert commands(*(twenty(task, data, folder / task) for task in TASKS)) == 0
    return folder


@pytest.mark.parametrize("task", TASKS)
def test_accumulation_and_recomputation_change_nothing(task, data, alone, tmp_path):
    assert ipumae(*twenty(task, data, tmp_path, "--batch_size", 4, "--grad_checkpointing")) == 0
    assert_close(tmp_path, alone / task)


@pytest.mark.parametrize(
    ("size", "launcher", "flags"),
    [
        pytest.param(2, "srun", ("--batch_size", 8), id="srun"),
        pytest.param(2, "torchrun", (*SHARDED, "--local-rank=0"), id="sharded"),
        pytest.param(2, "torchrun", (*FSDP, "--grad_checkpointing"), id="fsdp", marks=SLOW_FSDP),
        pytest.param(2, "torchrun", PIPELINED, id="pipelined", marks=needs_pipelining),
        pytest.param(
            4,
            "srun",
            (*PIPELINED, "--rts", "--grad_checkpointing"),
            id="pipelined-data-parallel",
            marks=[needs_pipelining, pytest.mark.slow],
        ),
    ],
)
def test_ranks_agree_with_one_process(size, launcher, flags, data, alone, tmp_path):
    argvs = [twenty(task, data, tmp_path / task, *flags) for task in TASKS]
    job = Job(size, commands, *argvs, launcher=launcher).succeed()
    assert job.text.count("Finished at step 20") == len(TASKS)  # Only one rank speaks.
    for task in TASKS:
        assert_close(tmp_path / task, alone / task)
        rates = [[x["lr"] for x in events(run / task)] for run in (tmp_path, alone)]
        assert rates[0] == rates[1]


@needs_pipelining
@pytest.mark.slow
def test_encoder_and_decoder_loop_over_the_same_ranks(data, alone, tmp_path):
    flags = ("--pipeline_ranks", 2, "--pipeline", 1, 1, 1, 1, "--batch_size", 2)
    job = Job(2, commands, twenty("pretrain", data, tmp_path, *flags)).succeed()
    assert "Stage 2 on rank 0" in job.text
    assert_close(tmp_path, alone / "pretrain")


@pytest.mark.skipif(torch.__version__ >= "2.8", reason="this torch has pipelining")
@pytest.mark.parametrize("flags", [PIPELINED, FSDP])
def test_the_old_stack_refuses_to_split_a_model(flags, data, tmp_path):
    job = Job(2, commands, twenty("finetune", data, tmp_path, *flags))
    assert job.codes() == [2, 2]
    assert f"{flags[0]} needs torch" in job.text
    assert "Traceback" not in job.text


def _watching(argv):
    """Prints each rank's share of the model, and what DDP does in which order."""
    seen, shares, wrap = [], set(), DistributedDataParallel.__init__

    def exchange(group, bucket):
        seen.append("x")
        return allreduce_hook(group, bucket)

    def wrapping(self, module, **options):
        wrap(self, module, **options, bucket_cap_mb=0.2)
        self.register_comm_hook(self.process_group, exchange)
        first = next(parameter for parameter in module.parameters() if parameter.requires_grad)
        first.register_hook(lambda _: seen.append("|"))

    def note(trainer, step):
        own = trainer.updaters[0].own
        weights = sum(own_part(x).numel() for x in trainer.held.values())
        shares.add((weights, sum(own_part(x["exp_avg"]).numel() for x in own.state.values())))
        seen.clear()

    DistributedDataParallel.__init__ = wrapping
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 200_000
    faults.before_step(setattr, note)
    code = commands(argv)
    sys.stdout.write("RANK {} {} .{}\n".format(*max(shares), "".join(seen)))
    return code


def _watched(data, folder, *flags):
    argv = twenty(
        "finetune", data, folder, "--batch_size", 2, "--max_steps", 3, "--depth", 4, *flags
    )
    found = re.findall(r"RANK (\d+) (\d+) \.(\S*)", Job(2, _watching, argv).succeed().text)
    whole = summary(folder)["trainable_parameters"]
    assert len(found) == 2
    return [(int(weights) / whole, int(state) / whole, order) for weights, state, order in found]


def test_gradients_travel_during_the_last_backward_pass_and_rts_halves_the_state(data, tmp_path):
    for weights, state, order in _watched(data, tmp_path, "--rts"):
        assert (weights, state) == (1, pytest.approx(0.5, abs=0.005))
        assert re.fullmatch(r"\|{3}x{2,}\|x*", order)  # "|" is the end of a backward pass.


@needs_fsdp
def test_fsdp_halves_the_weights_and_the_state(data, tmp_path):
    for weights, state, _ in _watched(data, tmp_path, "--fsdp"):
        assert (weights, state) == pytest.approx((0.5, 0.5), abs=0.01)


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (3, ()),
        (3, ("--rts",)),
        pytest.param(3, ("--fsdp",), marks=SLOW_FSDP),
        pytest.param(6, ("--pipeline_ranks", 2), marks=[needs_pipelining, pytest.mark.slow]),
    ],
    ids=["three", "three-rts", "three-fsdp", "three-pipelines"],
)
def test_a_resume_on_several_ranks_is_bit_identical(size, flags, data, tmp_path):
    flags += ("--global_batch_size", 12, "--batch_size", 2, "--epochs", 1, "--ema_decay", 0.9)
    whole, cut = (twenty("pretrain", data, tmp_path / name, *flags) for name in ("whole", "cut"))
    Job(size, commands, whole, [*cut, "--max_steps", "3"], cut).succeed()
    assert_identical(tmp_path / "cut", tmp_path / "whole")


def _hop(size, argvs):
    assert commands(*argvs) == 0 if size == 1 else Job(size, commands, *argvs).succeed()


@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_topology(data, alone, tmp_path):
    hops = [(2, SHARDED), (1, ("--batch_size", 8)), (2, ("--batch_size", 8))]
    hops += [(2, PIPELINED), (2, FSDP)] * (torch.__version__ >= "2.8") + [(4, SHARDED)]
    for (size, flags), stop in zip(hops, [3, 7, 10, 14, 17][: len(hops) - 1] + [20]):
        _hop(size, [twenty("pretrain", data, tmp_path, *flags, "--max_steps", stop)])
        assert summary(tmp_path)["steps"] == stop
    assert_close(tmp_path, alone / "pretrain")


def test_a_resume_keeps_the_global_batch_or_names_the_counts_that_would(data, tmp_path):
    argv = tiny("pretrain", data, tmp_path, "--batch_size", 4, "--num_workers", 0)
    assert ipumae(*argv, "--accum_iter", 4, "--max_steps", 1) == 0
    job = Job(3, commands, argv)
    assert job.codes() == [2, 2, 2]
    assert "these numbers of processes work: 1, 2, 4." in job.text
    job = Job(2, commands, [*argv, "--accum_iter", "4", "--max_steps", "2"]).succeed()
    assert "Global batch: 16 = micro-batch 4 x accumulation 2 x replicas 2" in job.text


def _toolbox(teacher):
    return {
        "ema": ("--ema_decay", 0.9, "--loss_weight", "sqrt", "--teacher", teacher),
        "probe": ("--linear_probe", "--finetune", teacher, "--opt", "lars", "--lr", 1),
        "lamb": ("--opt", "lamb", "--clip_grad", 0.5, "--layer_decay", 0.7, "--drop_path", 0.3),
        "frozen": ("--freeze_blocks", 1, "--opt", "sgd", "--nesterov", "--ema_decay", 0.5),
    }


@pytest.fixture(scope="module")
def toolbox(alone, tmp_path_factory):
    """A function that gives each option's command, and a folder with each run in one process."""
    folder = tmp_path_factory.mktemp("toolbox")
    data = write_images(folder / "data" / "train", {"ant": 30, "bee": 18, "cat": 10, "dog": 6})
    write_images(folder / "data" / "val", {"ant": 2, "bee": 1, "cat": 1, "dog": 1}, seed=1)

    def argvs(place, *more):
        shared = ("--batch_size", 4, "--epochs", 2, *more)
        return [
            twenty("finetune", data.parent, place / name, *flags, *shared)
            for name, flags in _toolbox(alone / "finetune").items()
        ]

    assert commands(*argvs(folder)) == 0
    return argvs, folder


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        pytest.param(1, (), id="alone"),
        pytest.param(2, SHARDED, id="sharded"),
        pytest.param(2, FSDP, id="fsdp", marks=SLOW_FSDP),
        pytest.param(2, PIPELINED, id="pipelined", marks=[needs_pipelining, pytest.mark.slow]),
    ],
)
def test_the_toolbox_survives_a_resume_and_several_ranks(size, flags, toolbox, tmp_path):
    argvs, reference = toolbox
    _hop(size, argvs(tmp_path, *flags, "--max_steps", 3) + argvs(tmp_path, *flags))
    for name in _toolbox(None):
        (assert_identical if size == 1 else assert_close)(tmp_path / name, reference / name)


def test_evaluation_counts_do_not_depend_on_the_ranks(data, alone, tmp_path):
    few = write_images(tmp_path / "few" / "val", {"ant": 1, "cat": 1}, seed=7).parent
    for size in (1, 2, 3):
        scoring = ("finetune", "--eval", "--resume", alone / "finetune", "--device", "cpu")
        scoring += ("--precision", "fp32", "--batch_size", 2)
        argvs = [
            [*map(str, scoring), "--data_path", str(x), "--output", f"{tmp_path}/{name}{size}"]
            for name, x in (("all", data), ("few", few))
        ]
        _hop(size, argvs)
    for name, count in (("all", 13), ("few", 2)):
        first, *others = (summary(tmp_path / f"{name}{size}")["eval"] for size in (1, 2, 3))
        assert first["n"] == count
        assert others == [first, first]


def test_uneven_data_finishes_and_a_raising_rank_ends_the_job(tmp_path):
    write_images(tmp_path / "data" / "train", {"ant": 17, "bee": 16})
    write_images(tmp_path / "data" / "val", {"ant": 1})
    argv = tiny("finetune", tmp_path / "data", tmp_path / "whole", "--batch_size", 8)
    Job(2, commands, argv).succeed()
    assert (summary(tmp_path / "whole")["steps"], summary(tmp_path / "whole")["eval"]["n"]) == (
        6,
        1,
    )

    fault = (faults.raising, 3, ValueError("the planted cause"), 1)
    job = Job(2, with_fault, fault, [*argv, "--output", str(tmp_path / "cut")])
    assert job.codes() == [1, 1]
    assert "[rank 1] ValueError: the planted cause" in job.text
    assert "[rank 0] error: lost contact with another rank" in job.text
    assert summary(tmp_path / "cut")["status"] == "failed"


@pytest.mark.parametrize(
    "flags",
    [SHARDED, pytest.param(PIPELINED, marks=needs_pipelining)],
    ids=["sharded", "pipelined"],
)
def test_a_killed_first_rank_ends_the_job(flags, data, tmp_path):
    argv = twenty("pretrain", data, tmp_path, *flags, "--num_workers", 1)
    job = Job(2, with_fault, (faults.killed, 2), argv)
    assert job.codes() == [-signal.SIGKILL, 1]
    assert "[rank 1] error: lost contact" in job.text


@pytest.mark.slow
def test_a_silent_rank_ends_the_job_after_the_timeout(data, tmp_path):
    argv = twenty("pretrain", data, tmp_path, "--batch_size", 8, "--timeout", 8)
    job = Job(2, with_fault, (faults.silent, 2, 10, 1), argv)
    assert job.codes() == [1, 1]
    assert "silent for 8 seconds (--timeout)" in job.text


def test_an_error_of_all_ranks_is_shown_once(tmp_path):
    (tmp_path / "empty").mkdir()
    job = Job(2, commands, tiny("pretrain", tmp_path / "empty", tmp_path / "run"))
    assert job.codes() == [2, 2]
    assert job.text.count("error:") == 1
