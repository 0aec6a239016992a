"""Commands with no recipe on a Pod: the programs that they compile, and the time that takes."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
import time

import pytest
import torch
from support import ipumae, summary
from support.fits import board, dinov2, short_trials, write_faint, write_rows
from support.ipu import cold, compiled, pod_clock, poptorch, run
from support.small_runs import refusal
from support.weights import small

from ipumae.core.fit import recipes, starts
from ipumae.core.weights import export_weights

NO_WORKERS = ["--num_workers", 0]


@pytest.fixture(autouse=True)
def four_ipus(monkeypatch, tmp_path):
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "4")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "store"))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A fold of these 34 has half the default batch of them all."""
    folder = tmp_path_factory.mktemp("pod")
    write_faint(folder / "data/train", {"a": 17, "b": 17})
    write_faint(folder / "data/test", {"a": 3, "b": 3}, seed=1)
    write_faint(folder / "pool", {"a": 6, "b": 6}, seed=2)
    return folder


@pytest.fixture
def two_starts(dinov2, tmp_path, monkeypatch):
    weights = small(attention_pool=True, global_pool=False, classes=(), depth=2)
    export_weights(weights, "timm", siglip := tmp_path / "siglip")
    config = siglip / "config.json"
    config.write_text(config.read_text().replace('"ipumae"', '"unread"'))
    monkeypatch.setattr(starts, "PUBLISHED", (str(dinov2), str(siglip)))


def fit(images, output, *flags):
    data = ["--data_path", images / "data", "--unlabelled", images / "pool", "--output", output]
    assert ipumae("fit", *data, "--device", "ipu", "--epochs", 1, *NO_WORKERS, *flags) == 0


def test_the_double_refuses_merged_collectives_on_the_serial_schedule(poptorch, compiled):
    options = poptorch.Options().replicationFactor(2)
    options._Popart.set("replicatedCollectivesSettings.prepareScheduleForMergingCollectives", True)
    with pytest.raises(poptorch.Error, match="Serial"):
        poptorch.trainingModel(Summed(poptorch), options).compile(torch.ones(2, 1))


def test_the_double_refuses_a_float_gradient_in_a_half_accumulator(poptorch, compiled):
    options, model = poptorch.Options(), Summed(poptorch)
    options.Training.gradientAccumulation(2)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.1, accum_type=torch.float16)
    with pytest.raises(poptorch.Error, match="half accumulator"):
        poptorch.trainingModel(model, options, optimizer).compile(torch.ones(2, 1))


class Summed(torch.nn.Linear):
    def __init__(self, poptorch):
        super().__init__(1, 1)
        self.loss = poptorch.identity_loss

    def forward(self, x):
        return self.loss(super().forward(x), "sum")


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_no_recipe_takes_the_pod_at_the_cpus_batch_and_rate(
    task, data, dinov2, tmp_path, compiled, capsys
):
    flags = ["--finetune", dinov2] if task == "finetune" else ["--depth", 2, "--decoder_depth", 1]
    flags += ["--data_path", data, "--max_steps", 1, *NO_WORKERS]
    assert ipumae(task, *flags, "--output", tmp_path / "ipu", "--device", "ipu", "--half") == 0
    assert "x replicas 4" in capsys.readouterr().out
    assert ipumae(task, *flags, "--output", tmp_path / "cpu", "--device", "cpu", "--dry_run") == 0
    ipu, cpu = (json.loads((tmp_path / x / "plan.json").read_text()) for x in ("ipu", "cpu"))
    assert (ipu["global_batch_size"], ipu["lr"]) == (cpu["global_batch_size"], cpu["lr"])
    assert {record.ipus for record in compiled} == {4}


def test_layer_scale_trains_in_half_with_accumulation(data, dinov2, tmp_path, compiled):
    flags = ["--finetune", dinov2, "--data_path", data, "--device", "ipu", "--half", *NO_WORKERS]
    flags += ["--batch_size", 2, "--accum_iter", 2, "--max_steps", 1, "--output", tmp_path / "run"]
    assert ipumae("finetune", *flags) == 0
    assert not compiled[-1].optimizer["accumType"]


def test_a_time_limit_does_not_count_compiling(data, tmp_path, compiled, pod_clock, capsys):
    flags = "--device ipu --async_type normal --time_limit 5m --epochs 3"
    folder = run("finetune", data, tmp_path / "run", flags)
    assert summary(folder)["total_steps"] == 12 and len(cold(compiled)) == 2
    assert "Compiling is not counted" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--linear_probe", "--lora_rank 2 --max_steps 1"])
def test_compiling_with_the_data_gives_exactly_the_runs_programs(
    flags, data, dinov2, tmp_path, compiled, monkeypatch
):
    files = sorted((data / "train").glob("*/*"))
    rows = [(x, x.parent.name, "dog" * (x.parent.name == "ant")) for x in files]
    table = write_rows(tmp_path / "labels.csv", [("path", "label", "exclude"), *rows])
    command = ["finetune", "--data_path", table, "--finetune", dinov2, *flags.split(), *NO_WORKERS]
    command += ["--device", "ipu", "--output", tmp_path / "run"]
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    assert ipumae(*command, "--compile_only", "--pod", 4) == 0
    warmed = len(compiled)
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "4")
    assert ipumae(*command) == 0
    assert [record.cache_hit for record in compiled] == [False] * warmed + [True] * warmed


def test_a_miss_says_why(data, tmp_path, compiled, monkeypatch, capsys):
    def said(flags=""):
        run("pretrain", data, tmp_path / "run", f"--device ipu --compile_only {flags}")
        return capsys.readouterr().out

    assert "has no such program" in said()
    assert "Compiling for" not in said()
    assert "batch_size 16 (now 8)" in said("--batch_size 8")
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "{}")
    assert "POPLAR_ENGINE_OPTIONS None (now {})" in said() and not compiled[-1].cache_hit


def test_a_default_fit_compiles_three_programs_within_its_limit(
    images, two_starts, tmp_path, compiled, pod_clock, capsys
):
    began = time.monotonic()
    fit(images, tmp_path / "fit")
    said, found = capsys.readouterr().out, summary(tmp_path / "fit")
    assert said.partition("Wrote ")[0].count("Compiling for") == 1
    assert [record.training for record in cold(compiled)] == [False, False, True]
    assert any(name.endswith("-lora") for name in board(found))
    assert 3 * 180 < found["seconds"] <= time.monotonic() - began < 900
    assert "Features: 4 IPUs" in said and "Training: 4 IPUs" in said


def test_a_short_fit_compiles_only_what_it_has_time_for(
    images, two_starts, tmp_path, compiled, pod_clock
):
    fit(images, tmp_path / "fit", "--time_limit", "2m")
    found = summary(tmp_path / "fit")
    assert len(cold(compiled)) == 1 and board(found)["dinov2-pool"]["images"] == 34


@pytest.mark.slow
@pytest.mark.parametrize("case", ["published", "from nothing", "an MAE"])
def test_fit_compile_only_leaves_nothing_to_compile(
    case, images, dinov2, tmp_path, compiled, monkeypatch
):
    flags = ["--weights", dinov2 if case == "published" else "none"]
    monkeypatch.setattr(recipes, "LEAST_MAE_IMAGES", 10 if case == "an MAE" else 1000)
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "0")
    fit(images, tmp_path / "out/fit", *flags, "--compile_only", "--pod", 2)
    assert not any((tmp_path / "out").iterdir())
    warmed = len(cold(compiled))
    compiled.clear()
    monkeypatch.setenv("POPTORCH_DOUBLE_IPUS", "2")
    fit(images, tmp_path / "out/fit", *flags)
    assert warmed == (3 if case == "an MAE" else 2) and not cold(compiled)
    assert any(record.training for record in compiled)


def test_fit_compile_only_is_refused_off_the_ipu(images, tmp_path, capsys):
    flags = ["--data_path", images / "data", "--device", "cpu", "--output", tmp_path]
    assert ipumae("fit", *flags, "--compile_only") == 2
    assert "only on the IPU" in capsys.readouterr().err
