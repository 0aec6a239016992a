"""The Pod recipes and the commands that run several programs, on just enough IPUs."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import numpy as np
import pytest
from PIL import Image
from support import ipumae, summary, write_images
from support.fits import fit, write_faint
from support.ipu import compiled, poptorch, run
from support.weights import small

from ipumae.core.fit import policy
from ipumae.core.planning import ipu_memory
from ipumae.core.planning.plan import make_plan
from ipumae.core.training import timing
from ipumae.core.weights import export_weights
from ipumae.util.config.request import read_request
from ipumae.util.config.spec import ModelSpec

DINOV2 = {"layer_scale": True, "global_pool": False, "classes": ()}


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start") / "dinov2"
    export_weights(small(**DINOV2, registers=2, depth=4), "timm", folder)
    return folder


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ("--config dinov2_base_lora", {**DINOV2, "patch_size": 14}),
        ("--config vit_base_self_training --unlabelled pool", {}),
    ],
)
def test_the_few_label_recipes_fit_a_pod16(flags, start):
    source = ModelSpec.of("classifier", **start)  # ViT-B.
    plan = make_plan(read_request("finetune", flags.split()), "ipu", 1, source)
    ipus = ipu_memory.estimate(plan.spec, plan.stages, plan.settings, plan.batch.micro, 1)
    assert (plan.reserved_ipus, plan.batch.total, plan.spec.flat.embed_dim) == (16, 128, 768)
    assert ipu_memory.overflow_mb(ipus) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["dinov2_base_lora", "vit_base_self_training --model none --unlabelled {data}"]
)
def test_compile_only_warms_every_program_of_a_recipe(
    data, dinov2, tmp_path, compiled, monkeypatch, recipe
):
    programs = 3  # Training, validation, and features for the solved head or the pseudo-labels.

    def command(data):
        flags = f"--config {recipe.format(data=data)} --finetune {dinov2} --input_size 16"
        flags += " --nb_classes 4 --replica 2 --batch_size 1 --accum_iter 7 --num_workers 0"
        return ["finetune", *flags.split(), "--data_path", data, "--output", tmp_path / "run"]

    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    assert ipumae(*command(tmp_path / "absent"), "--compile_only") == 0
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "8")
    assert ipumae(*command(data), "--max_steps", 1) == 0
    assert [record.cache_hit for record in compiled] == [False] * programs + [True] * programs
    assert not any(record.travelling for record in compiled)


def test_heat_maps_beside_the_ipu_are_the_cpus(data, tmp_path, compiled):
    weights = run("finetune", data, tmp_path / "run", "--max_steps 3")
    for device in ("cpu", "ipu"):
        flags = ["--weights", weights, "--data_path", data / "val" / "ant", "--device", device]
        flags += ["--heatmaps", tmp_path / device, "--output", tmp_path / f"{device}.csv"]
        assert ipumae("predict", *flags) == 0
    cpu, ipu = (
        np.stack([Image.open(path) for path in sorted((tmp_path / device).rglob("*.png"))])
        for device in ("cpu", "ipu")
    )
    assert len(compiled) == 1 and len(cpu) == 4
    np.testing.assert_array_equal(ipu, cpu)


@pytest.mark.parametrize("siglip", [False, True])
def test_fit_compiles_one_pipelined_program_for_a_start(
    siglip, dinov2, tmp_path, compiled, monkeypatch
):
    monkeypatch.setattr(policy, "train", lambda *_: None)
    monkeypatch.setattr(policy, "random_features", lambda *_: None)  # Only a host tries those.
    if siglip:
        weights = small(attention_pool=True, global_pool=False, classes=(), depth=4)
        export_weights(weights, "timm", dinov2 := tmp_path / "siglip")
    data = write_faint(tmp_path / "data/train", {"a": 10, "b": 10}).parent
    write_faint(data / "test", {"a": 4, "b": 4}, seed=1)
    pool = write_faint(tmp_path / "pool", {"a": 10, "b": 10}, seed=2)
    flags = ["--weights", dinov2, "--unlabelled", pool, "--num_workers", 0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ipu cache"))
    found = fit(data, tmp_path / "ipu", *flags, "--device", "ipu", "--ipus", 2, "--replica", 2)
    assert len(compiled) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cpu cache"))
    assert found["test"]["loss"] == pytest.approx(
        fit(data, tmp_path / "cpu", *flags)["test"]["loss"], abs=0.02
    )


@pytest.mark.parametrize("command", ["fit", "finetune"])
def test_a_plan_that_does_not_fit_is_tried_on_twice_the_ipus(
    command, data, dinov2, tmp_path, poptorch, compiled, monkeypatch, capsys
):
    def compile(self, *arguments, real=poptorch.PoplarExecutor.compile):
        if len(self.model.stages) < 2:
            raise poptorch.Error("'graph_memory_allocation_error': Out of memory on tile 0")
        return real(self, *arguments)

    monkeypatch.setattr(poptorch.PoplarExecutor, "compile", compile)
    monkeypatch.setattr(policy, "train", lambda *_: None)
    monkeypatch.setattr(policy, "random_features", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "store"))
    if command == "fit":
        fit(data, tmp_path / "run", "--weights", dinov2, "--device", "ipu", "--num_workers", 0)
    else:
        flags = f"--finetune {dinov2} --data_path {data} --device ipu --pod 2 --max_steps 1"
        assert (
            ipumae("finetune", *flags.split(), "--num_workers", 0, "--output", tmp_path / "run")
            == 0
        )
    assert (tmp_path / "run/model.safetensors").exists()
    assert capsys.readouterr().err.count("so 2 IPUs a replica are tried") == 1


@pytest.mark.slow
def test_fit_hands_one_ipu_from_run_to_run(dinov2, tmp_path, compiled, monkeypatch):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "1")
    monkeypatch.setattr(timing, "_MOST_TRIAL_UPDATES", 2)
    data = write_faint(tmp_path / "data", {"a": 10, "b": 10})
    pool = write_faint(tmp_path / "pool", {"a": 10, "b": 10}, seed=2)
    flags = ["--weights", dinov2, "--unlabelled", pool, "--device", "ipu", "--num_workers", 0]
    fit(data, tmp_path / "fit", *flags, "--precision", "auto", "--cache_dir", tmp_path / "programs")
    runs = [summary(path.parent) for path in tmp_path.glob("fit/stages/*/summary.json")]
    assert {run["device"] for run in runs} == {"ipu"} and any((tmp_path / "programs").iterdir())


def test_several_labels_compile_with_no_data(compiled, tmp_path):
    flags = (
        "--config tiny_finetune --device ipu --ipus 2 --accum_iter 4 --multi_label --nb_classes 3"
    )
    assert ipumae("finetune", *flags.split(), "--compile_only", "--output", tmp_path / "run") == 0
    assert len(compiled) == 2  # Training and validation.
