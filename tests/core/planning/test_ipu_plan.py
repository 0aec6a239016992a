"""Planning for the IPU, and refusing what it cannot do. None of this needs the SDK."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, ipumae

from ipumae.core.backends.installed import is_installed
from ipumae.core.models import build
from ipumae.core.objectives import objective_for
from ipumae.core.planning.costs import input_bytes, segment_costs
from ipumae.core.planning.plan import make_plan
from ipumae.core.planning.stages import balanced, feeds, stages_for, stages_of
from ipumae.core.training import preflight
from ipumae.core.training.splits import generated_splits
from ipumae.util.config.request import read_request
from ipumae.util.config.spec import MODELS, ModelSpec

BASE_MAE = segment_costs(ModelSpec.of("mae"))


@pytest.fixture
def dry_run(tmp_path):
    def plan(task, flags):
        assert ipumae(task, *flags.split(), "--dry_run", "--output", tmp_path) == 0
        return json.loads((tmp_path / "plan.json").read_text())

    return plan


@pytest.mark.parametrize(
    ("task", "flags", "batch", "rate", "least"),
    [
        ("pretrain", "--config vit_base_pod16", 4128, 1.5e-4 * 4128 / 256, 15),
        ("pretrain", "--config vit_base_pod64", 4128, 1.5e-4 * 4128 / 256, 15),
        ("finetune", "--config vit_base_finetune", 8192, 5e-4 * 32, 7),
        # Graphcore's ViT example.
        (
            "finetune",
            "--config vit_base_finetune --opt sgd --batch_size 17 --accum_iter 128 "
            "--memory_proportion 0.3",
            8704,
            5e-4 * 34,
            7,
        ),
        ("pretrain", "--config vit_large_pod64", 4096, 1.5e-4 * 16, 31),
        ("pretrain", "--config vit_huge_pod64", 4096, 1.5e-4 * 16, 47),
        ("finetune", "--config vit_large_finetune", 1024, 1e-3 * 4, 15),
        ("finetune", "--config vit_huge_finetune", 1024, 1e-3 * 4, 31),
        ("finetune", "--config vit_base_linprobe", 4096, 0.01 * 16, 7),
    ],
)
def test_the_pod_recipes_fit_and_keep_their_maths_on_a_cpu(
    dry_run, capsys, task, flags, batch, rate, least
):
    plan = dry_run(task, flags)
    assert (plan["global_batch_size"], plan["least_accumulation"]) == (batch, least)
    assert plan["lr"] == pytest.approx(rate)
    assert all(ipu["total_mb"] <= 900 for ipu in plan["ipus"])
    said = capsys.readouterr()
    assert "estimate" in said.out and "of 900" in said.out and "does not fit" not in said.err
    if "--memory_proportion" not in flags:
        moved = dry_run(task, f"{flags} --device cpu")
        assert (moved["global_batch_size"], moved["lr"]) == (batch, plan["lr"])


@pytest.mark.parametrize("recipe", ["vit_large_pod64", "vit_huge_pod64"])
def test_the_planned_recipes_fit_with_four_instances_too(dry_run, monkeypatch, recipe):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")  # State is sharded only within an instance.
    assert all(ipu["total_mb"] <= 900 for ipu in dry_run("pretrain", f"--config {recipe}")["ipus"])


def test_the_estimate_can_say_no_and_the_planner_then_takes_more_ipus(dry_run, capsys):
    flags = "--device ipu --half --model mae_vit_large_patch16"
    assert max(x["total_mb"] for x in dry_run("pretrain", f"{flags} --ipus 2")["ipus"]) > 900
    assert "does not fit" in capsys.readouterr().err
    ipus = dry_run("pretrain", flags)["ipus"]
    assert len(ipus) > 4 and all(ipu["total_mb"] <= 0.75 * 900 for ipu in ipus)


@pytest.mark.parametrize("kind", ["mae", "classifier"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("devices", [1, 2, 3, 4, 8])
def test_any_model_is_split_whole_and_evenly(kind, name, devices):
    spec = ModelSpec.of(kind, **MODELS[name])
    costs = segment_costs(spec)
    stages = stages_of(costs, balanced(costs, devices, most_stages=100), devices)
    flops = {cost.name: cost.flops for cost in segment_costs(spec)}
    assert [segment for stage in stages for segment in stage.segments] == list(flops)
    loads = [
        sum(flops[n] for stage in stages if stage.device == device for n in stage.segments)
        for device in range(devices)
    ]
    assert min(loads) > 0 and max(loads) <= sum(loads) / devices + 1.5 * max(flops.values())


@pytest.mark.parametrize("kind", ["mae", "classifier"])
def test_the_parameter_counts_are_the_networks(kind):
    sizes = {"embed_dim": 32, "depth": 3, "num_heads": 2, "decoder_embed_dim": 64}
    spec = ModelSpec.of(
        kind, input_size=(32, 48), patch_size=8, classes=("a", "b", "c") * (kind != "mae"), **sizes
    )
    counted = sum(parameter.numel() for parameter in build(spec).parameters())
    assert sum(cost.parameters for cost in segment_costs(spec)) == counted


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_the_plan_knows_an_objectives_segments_and_what_each_reads(task):
    flags = f"--config tiny_{task} --drop_path 0.1" + " --loss bce" * (task == "finetune")
    plan = make_plan(read_request(task, flags.split()), "cpu", 1)
    objective = objective_for(plan.request)(build(plan.spec), plan, generated_splits(plan).data)
    costs = segment_costs(plan.spec)
    assert [(x.name, x.reads) for x in objective.chain] == [(x.name, x.reads) for x in costs]
    sizes = input_bytes(plan.spec, plan.settings)
    for name, field in objective.fields.items():
        assert sizes[name] == np.empty(field.shape, field.dtype).nbytes


def test_images_are_sent_once_unless_the_loss_shares_the_embeddings_ipu(dry_run):
    image, order = 224 * 224 * 3, 196 * 4
    assert dry_run("pretrain", "--config vit_base_pod16")["bytes_per_image"] == image + 3 * order
    shared = dry_run("pretrain", "--config vit_base_pod16 --pipeline 6 6 8")
    assert shared["bytes_per_image"] == 2 * image + 2 * order
    target, drop_path = 1000 * 4, 12 * 2 * 4
    plan = dry_run("finetune", "--config vit_base_finetune")
    assert plan["bytes_per_image"] == image + target + 4 * drop_path


@pytest.mark.parametrize(("pipeline", "devices"), [((3,) * 4 + (2,) * 4, 4), ((6, 6, 8), 2)])
def test_no_tensor_is_read_by_two_stages_of_one_ipu(pipeline, devices):
    stages = stages_of(BASE_MAE, pipeline, devices)
    for _, readers in feeds(
        stages, ("images", "order", "drop_path"), {x.name: x.reads for x in BASE_MAE}
    ):
        assert len({stages[index].device for index in readers}) == len(readers)


def test_an_encoder_alone_spans_every_ipu():
    segments = ["embed", *(f"blocks.{index}" for index in range(12)), "head"]
    stages = stages_for(stages_of(BASE_MAE, (12, 2, 3, 3), 4), segments)
    assert [(stage.device, stage.blocks) for stage in stages] == [(n, 3) for n in range(4)]
    assert [name for stage in stages for name in stage.segments] == segments


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--pipeline 3 3 3", "does not add up to the model's 12 blocks"),
        ("--model vit_large_patch16 --pipeline 3 3 3 3", "does not add up to the model's 24"),
        ("--pipeline 6 6 --ipus 4", "too few for 4 devices"),
        ("--gradient_accumulation_count 6", "at least 7"),
        ("--ipus 16", "cannot be spread"),
        ("--replica 32", "more instances with poprun"),
        ("--replica 3 --compile_only", "power of two"),
        ("--memory_proportion 0.1 0.2", "one for each IPU"),
        ("--opt lars", "PopTorch has no lars"),
        ("--opt lamb --clip_grad 1", "cannot clip"),
        ("--opt sgd --clip_grad 1", "velocity"),
        ("--precision bf16", "no bfloat16"),
        ("--debug", "--device cpu"),
        ("", "the IPU needs PopTorch"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(
    tmp_path, monkeypatch, capsys, flags, words
):
    monkeypatch.setattr(preflight, "has_poptorch", lambda: False)
    monkeypatch.setitem(sys.modules, "ipumae.core.training.job", None)  # Imports torch.
    argv = ["finetune", "--config", "vit_base_finetune", "--generated_data", *flags.split()]
    assert ipumae(*argv, "--output", tmp_path / "run") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_plain_folder_is_not_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "a_git_clone").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert is_installed("json") and is_installed("wave") and not is_installed("a_git_clone")
    __import__("a_git_clone")
    assert not is_installed("a_git_clone")
    del sys.modules["a_git_clone"]


@pytest.fixture
def script(tmp_path):
    """Runs a launch script beside a `run` and a `poprun` that only print their arguments."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("run", "poprun"):
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / name).chmod(0o755)

    def launch(name, *argv, **variables):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "POPLAR_SDK_ENABLED": "sdk", **variables}
        command = [tmp_path / "scripts" / name, *argv]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.returncode, (done.stdout or done.stderr).splitlines()

    return launch


def test_the_pod16_script_names_a_recipe_of_16_ipus(script, dry_run):
    for task in ("pretrain", "finetune"):
        code, words = script("pod16.sh", task, "--data_path", "my images")
        assert (code, words[0], words[-1]) == (0, task, "my images")
        plan = dry_run(task, " ".join(words[1:-2]))
        assert plan["replicas"] * len(plan["ipus"]) == 16
    assert script("pod16.sh")[0] == script("pod16.sh", "pretrain", POPLAR_SDK_ENABLED="")[0] == 2


@pytest.mark.parametrize(("task", "batch"), [("pretrain", 4128), ("finetune", 8192)])
def test_the_pod64_script_keeps_the_recipes_batch(script, dry_run, tmp_path, task, batch):
    pod = {"HOSTS": "a,b", "IPUOF_VIPU_API_HOST": "a", "IPUOF_VIPU_API_PARTITION_ID": "p"}
    code, words = script("pod64.sh", task, **pod)
    assert code == 0 and {"--num-replicas=16", "--ipus-per-replica=4", "--host=a,b"} <= set(words)
    flags = " ".join(words[words.index(task) + 1 :])
    assert dry_run(task, f"{flags} --replica 16")["global_batch_size"] == batch
    assert script("pod64.sh", task)[0] == 2
    assert "--offline-mode=yes" in script("pod64.sh", task, "--compile_only")[1]


def test_the_pod64_script_keeps_quoted_flags_whole_and_runs_none_of_them(script):
    flags = """--mpi-global-args="--mca btl_tcp_if_include eno1" -v '$(echo ran) *'"""
    _, words = script("pod64.sh", "pretrain", "--compile_only", POPRUN_FLAGS=flags)
    at = words.index("--mpi-global-args=--mca btl_tcp_if_include eno1")
    assert words[at + 1 : at + 3] == ["-v", "$(echo ran) *"]
    assert "" not in script("pod64.sh", "pretrain", "--compile_only")[1]
    assert script("pod64.sh", "pretrain", "--compile_only", POPRUN_FLAGS='"open')[0] == 2
