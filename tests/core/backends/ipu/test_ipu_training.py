"""Training on the IPU backend gives the CPU's numbers, through stops, moves and bad updates."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json

import numpy as np
import pytest
import torch
from support import events, ipumae, losses, summary, tensors
from support.ipu import (
    TWENTY,
    assert_identical,
    assert_same_run,
    compiled,
    poison,
    poptorch,
    run,
    small,
)

from ipumae.util.tracking import recorder

pytestmark = pytest.mark.usefixtures("poptorch")
RICH = "--layer_decay 0.7 --clip_grad 0.5 --drop_path 0.2 --opt_eps 1e-6 --optimizer_step 2"
ONE_IPU = "--device ipu --ipus 1 --async_type normal"
TWO_IPUS = "--device ipu --pipeline 1 1 --batch_size 4 --gradient_accumulation_count 4"


@pytest.mark.parametrize(
    ("task", "maths", "placement"),
    [
        (
            "pretrain",
            "--global_batch_size 14 --batch_size 1 --mask_ratio 0.6",
            "--pipeline 1 1 1 1 --rts",
        ),
        ("finetune", "--global_batch_size 12 --batch_size 2 --mixup 0.8 --cutmix 1", "--ipus 2"),
    ],
)
def test_a_replicated_pipeline_matches_the_cpu(data, tmp_path, task, maths, placement):
    flags = f"{TWENTY} {RICH} {maths}"
    cpu = run(task, data, tmp_path / "cpu", flags)
    placement += " --device ipu --replica 2 --device_iterations 2"
    assert_same_run(run(task, data, tmp_path / "ipu", f"{flags} {placement}"), cpu)


@pytest.mark.parametrize(
    "flags",
    [
        "--opt adam --opt_eps 1e-6 --loss bce --pos_weight 2",
        "--opt sgd --nesterov --lr 0.05 --loss_weight sqrt --cls_token",
        "--opt sgd --momentum 0 --lr 0.01 --loss baikal --freeze_blocks 1",
        "--opt rmsprop --opt_eps 1e-4 --lr 2e-4 --gelu_type tanh",
        "--opt lamb --layer_decay 0.7",
    ],
)
def test_each_optimizer_and_loss_matches_the_cpu(data, tmp_path, flags):
    flags = f"{TWENTY} --batch_size 8 {flags}"
    cpu = run("finetune", data, tmp_path / "cpu", flags)
    assert_same_run(run("finetune", data, tmp_path / "ipu", f"{flags} {ONE_IPU}"), cpu)


def test_a_linear_probe_matches_the_cpu(data, tmp_path):
    flags = f"{TWENTY} --linear_probe --opt sgd --mixup 0.5 --batch_size 4 --global_batch_size 24"
    cpu = run("finetune", data, tmp_path / "cpu", flags)
    ipu = run("finetune", data, tmp_path / "ipu", f"{flags} --device ipu --ipus 2 --replica 2")
    assert_same_run(ipu, cpu)


def test_validation_and_the_probe_take_turns_on_just_enough_ipus(
    data, tmp_path, compiled, monkeypatch
):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "2")
    flags = f"--epochs 2 --batch_size 8 --global_batch_size 32 --probe_data {data} --opt_eps 1e-6"
    cpu = run("pretrain", data, tmp_path / "cpu", flags)
    # The planner gives the encoder one IPU and the decoder the other.
    ipu = run("pretrain", data, tmp_path / "ipu", f"{flags} --device ipu --ipus 2")
    assert_same_run(ipu, cpu, steps=4)
    assert [r["n"] for r in events(ipu, "eval")] == [13, 13, 13]
    assert [r["acc1"] for r in events(ipu, "probe")] == [r["acc1"] for r in events(cpu, "probe")]
    assert [(c.training, c.ipus) for c in compiled] == [(False, 2), (False, 2), (True, 2)]


def test_the_settings_reach_the_compiler(data, tmp_path, compiled):
    flags = "--pipeline 1 1 1 1 --batch_size 1 --gradient_accumulation_count 7 --replica 2 --rts"
    flags += " --offload_optimizer --memory_proportion 0.1 0.2 --loss_scale 256 --use_als --seed 5"
    flags += " --device ipu --precision fp16 --max_steps 2"
    folder = run("pretrain", data, tmp_path / "run", flags)
    assert summary(folder)["precision"] == "fp16" and np.isfinite(losses(folder)).all()
    assert {tensor.dtype for tensor in tensors(folder).values()} == {torch.float32}

    evaluation, training = compiled
    assert training.blocks == evaluation.blocks == [(1, 0), (2, 1), (3, 0), (4, 1)]
    assert training.checkpoints and not evaluation.checkpoints
    options = training.options
    assert options["enableStochasticRounding"] and options["partialsTypeMatMuls"] == "half"
    assert not evaluation.options["enableStochasticRounding"]
    assert options["automaticLossScalingSettings.enabled"] and options["random_seed"] == 5
    assert options["available_memory_proportion"] == {0: 0.1, 1: 0.2}
    assert options["location_optimizer"] == {"onChip": 0, "useReplicatedTensorSharding": 1}
    assert training.optimizer["defaults"]["lossScaling"][0] == 256
    assert training.optimizer["accumType"]


def test_weights_are_not_read_back_in_the_step_loop(data, tmp_path, compiled, monkeypatch):
    # Only the first instance writes the summary, so a read for it would hang the others.
    monkeypatch.setattr(recorder, "_REPORT_EVERY_S", -1)
    run("finetune", data, tmp_path / "run", f"{TWENTY} {ONE_IPU} --batch_size 2 --max_steps 8")
    programs = compiled[-1].programs
    steps = [index for index, name in enumerate(programs) if name == "Step"]
    assert len(steps) == 8  # The first one's weights are checked.
    assert set(programs[steps[1] : steps[-1]]) == {"Step", "OptimizerFromHost"}


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_a_run_hits_the_cache_that_was_warmed_with_no_ipu_and_no_data(
    data, tmp_path, compiled, monkeypatch, capsys, task
):
    flags = "--device ipu --ipus 2 --replica 2 --batch_size 1 --global_batch_size 6 --max_steps 1"
    flags += f" --cache_dir {tmp_path / 'warm'} --precision fp16" + " --nb_classes 4" * (
        task != "pretrain"
    )
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    run(task, tmp_path / "absent", tmp_path / "run", f"{flags} --compile_only")
    said = capsys.readouterr().out
    assert "Compiled in" in said and str(tmp_path / "warm") in said
    assert [(c.training, c.cache_hit) for c in compiled] == [(False, False), (True, False)]

    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "4")
    run(task, data, tmp_path / "run", f"{flags} --lr 0.01 --seed 3")
    assert [(c.training, c.cache_hit) for c in compiled[2:]] == [(False, True), (True, True)]


def test_the_cache_never_serves_another_runs_constants(data, tmp_path):
    for smoothing in (0.1, 0.3):
        flags = f"--max_steps 3 --smoothing {smoothing}"
        flags += " --loss bce --lr 0.1 --warmup_steps 0 --opt_eps 1e-6 --batch_size 8"
        ipu = run("finetune", data, tmp_path / f"ipu{smoothing}", f"{flags} {ONE_IPU}")
    assert losses(ipu) == pytest.approx(
        losses(run("finetune", data, tmp_path / "cpu", flags)), abs=1e-5
    )


def test_a_frozen_weight_stays_on_its_stages_ipu(data, tmp_path, compiled):
    run("finetune", data, tmp_path / "run", f"{TWO_IPUS} --freeze blocks.1.mlp --compile_only")
    assert compiled[-1].training and compiled[-1].travelling == set()


def test_the_ipu_model_folds_replicas_and_needs_no_hardware(data, tmp_path, compiled, monkeypatch):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    flags = f"{TWO_IPUS} --device auto --ipu_model --replica 2 --max_steps 1"
    assert summary(run("finetune", data, tmp_path / "run", flags))["global_batch_size"] == 32
    options = compiled[-1].options
    assert options["use_model"] and options["gradient_accumulation"] == 8


def test_a_resume_keeps_the_moments_on_any_topology(data, tmp_path, capsys):
    flags = "--epochs 2 --opt_eps 1e-6 --mixup 0.8 --drop_path 0.1 --lr 2e-3"
    straight = run("finetune", data, tmp_path / "straight", f"{flags} {TWO_IPUS}")
    other = "--device ipu --ipus 1 --replica 4 --rts --batch_size 2 --gradient_accumulation_count 2"
    for name, first in (("same", TWO_IPUS), ("other", other)):
        run("finetune", data, tmp_path / name, f"{flags} {first} --max_steps 5")
        run("finetune", data, tmp_path / name, f"{flags} {TWO_IPUS}")
    assert "start again" not in capsys.readouterr().err
    assert_identical(tmp_path / "same", straight)
    assert_same_run(tmp_path / "other", straight, steps=8)


@pytest.mark.parametrize(
    ("first", "second"), [("", ONE_IPU), (ONE_IPU, ""), (ONE_IPU, f"{ONE_IPU} --precision fp16")]
)
def test_a_checkpoint_moves_with_its_step_and_data_position(data, tmp_path, capsys, first, second):
    straight = run("pretrain", data, tmp_path / "straight", "--max_steps 4")
    moved = run("pretrain", data, tmp_path / "moved", f"{first} --max_steps 3")
    capsys.readouterr()
    run("pretrain", data, moved, f"{second} --max_steps 4")
    assert "moments start again" in capsys.readouterr().err
    # The fourth loss comes before the first update that lacks its moments.
    assert losses(moved) == pytest.approx(losses(straight), abs=1e-3 if "fp16" in second else 1e-5)


def test_weights_score_and_embed_alike_on_both_devices(data, tmp_path):
    weights = run("finetune", data, tmp_path / "run", f"{ONE_IPU} --max_steps 3")
    scores, features = [], []
    for name, placement in (("cpu", []), ("ipu", ["--ipus", 2, "--replica", 2])):
        flags = ["--data_path", data, "--device", name, "--precision", "fp32", *placement]
        flags += ["--batch_size", 3, "--num_workers", 0, "--output"]
        assert ipumae("finetune", "--eval", "--resume", weights, *flags, tmp_path / name) == 0
        assert ipumae("embed", "--weights", weights, *flags, tmp_path / f"{name}.npz") == 0
        scores.append(summary(tmp_path / name)["eval"])
        features.append(np.load(tmp_path / f"{name}.npz")["features"])
    assert (scores[1]["n"], scores[1]["acc1"]) == (13, scores[0]["acc1"])
    assert scores[1]["loss"] == pytest.approx(scores[0]["loss"], abs=1e-5)
    np.testing.assert_allclose(*features, atol=1e-4)


@pytest.mark.parametrize(
    ("fault", "steps"), [("loss", {1, 6}), ("gradient", {1, 4, 5, 8}), ("gradient", {9})]
)
def test_a_bad_update_is_undone_as_the_cpu_skips_it(data, tmp_path, monkeypatch, fault, steps):
    poison(monkeypatch, fault, steps)
    flags = f"{TWENTY} --batch_size 4 --max_steps 9 --opt_eps 1e-6"
    cpu = run("finetune", data, tmp_path / "cpu", flags)
    ipu = run("finetune", data, tmp_path / "ipu", f"{flags} {ONE_IPU} --snapshot_steps 3")
    assert summary(ipu)["skipped"] == summary(cpu)["skipped"] == len(steps)
    assert_same_run(ipu, cpu, steps=9)


def test_a_bad_call_takes_all_its_updates_back_and_is_one_skip(data, tmp_path, monkeypatch):
    flags = f"{TWENTY} --batch_size 4 --max_steps 8 --opt_eps 1e-6 --optimizer_step 2"
    with monkeypatch.context() as patch:
        poison(patch, "loss", {5, 6})
        cpu = run("finetune", data, tmp_path / "cpu", flags)
    poison(monkeypatch, "loss", {6})
    ipu = run(
        "finetune", data, tmp_path / "ipu", f"{flags} {ONE_IPU} --device_iterations 2 --max_skips 2"
    )
    assert losses(ipu)[6:] == pytest.approx(losses(cpu)[6:], abs=1e-5)


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_bad_updates_in_a_row_end_the_run(data, tmp_path, monkeypatch, capsys, fault):
    poison(monkeypatch, fault, range(4, 100))
    flags = f"{TWENTY} {ONE_IPU} --batch_size 4 --max_skips 3 --save_steps 2"
    folder = run("finetune", data, tmp_path / "run", flags, code=3)
    assert "Last good checkpoint" in capsys.readouterr().err
    for path in (folder / "checkpoints").iterdir():
        assert all(tensor.isfinite().all() for tensor in tensors(path).values())


@pytest.mark.parametrize(("present", "words"), [("2", "sees 2"), ("0", "sees none")])
def test_too_few_ipus_names_the_need(data, tmp_path, compiled, monkeypatch, capsys, present, words):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", present)
    run("finetune", data, tmp_path / "run", f"{TWO_IPUS} --replica 2", code=2)
    said = capsys.readouterr().err
    assert "needs 4 IPUs" in said and words in said and not compiled


def test_busy_ipus_are_told_from_absent_ones(
    data, tmp_path, poptorch, compiled, monkeypatch, capsys
):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "2")
    holder = poptorch.inferenceModel(torch.nn.Linear(1, 1))
    holder.compile(torch.zeros(1, 1))
    run("finetune", data, tmp_path / "run", TWO_IPUS, code=2)
    assert "needs 2 IPUs" in (said := capsys.readouterr().err) and "too few are free" in said
    holder.destroy()


def test_a_model_too_large_gets_the_flags_that_keep_the_batch(
    data, tmp_path, poptorch, compiled, monkeypatch, capsys
):
    def refuse(*_):
        raise poptorch.Error("'graph_memory_allocation_error': Out of memory on tile 0")

    monkeypatch.setattr(poptorch.PoplarExecutor, "compile", refuse)
    run("finetune", data, tmp_path / "run", TWO_IPUS, code=2)
    assert "--global_batch_size 16" in capsys.readouterr().err


@pytest.mark.parametrize(("present", "device"), [("1", "ipu"), ("0", "cpu")])
def test_auto_takes_the_ipu_where_there_is_one(
    data, tmp_path, compiled, monkeypatch, present, device
):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", present)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder = run("pretrain", data, tmp_path / "run", "--device auto --max_steps 1")
    assert json.loads((folder / "plan.json").read_text())["device"] == device


@pytest.mark.parametrize(
    ("variables", "flags", "words"),
    [
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "", "without poprun"),
        ({"POPDIST_NUM_TOTAL_REPLICAS": "2"}, "--ipus 2", "--ipus-per-replica 2"),
        ({"POPDIST_NUM_TOTAL_REPLICAS": "2"}, "--ipu_model", "one process"),
    ],
)
def test_a_wrong_launch_is_refused(
    data, tmp_path, compiled, monkeypatch, capsys, variables, flags, words
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    flags += " --device ipu --batch_size 2 --gradient_accumulation_count 4"
    assert ipumae(*small("finetune", data, tmp_path / "run", flags)) == 2
    assert words in capsys.readouterr().err
