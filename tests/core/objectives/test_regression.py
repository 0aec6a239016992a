"""--regression from a table to scores, on labels of any scale."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import ipumae, losses, summary, tensors
from support.ipu import poptorch
from support.small_runs import refusal, small, small_argv, without_reports

from ipumae.core.objectives.regression import _squared_error
from ipumae.core.weights import load_weights
from ipumae.util.report import write_report

STILL = "--regression --crop_scale 1 1 --aa none --drop_path 0 --batch_size 16"
LEARN = f"{STILL} --epochs 8 --eval_freq 8 --saveckp_freq 0 --lr 5e-3"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Makes a table of 48 training and 16 validation images, whose label is their brightness."""
    folder, rng = tmp_path_factory.mktemp("numbers"), np.random.default_rng(0)
    levels = rng.uniform(0, 1, 64).round(2)
    for index, level in enumerate(levels):
        pixels = rng.integers(0, 60, (16, 16, 3)) + [190 * level, 90, 190 * (1 - level)]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")

    def write(offset=0.0, unit=1.0):
        lines = [
            f"{index}.png,{value!r},{'train' if index < 48 else 'val'}"
            for index, value in enumerate((offset + unit * levels).tolist())
        ]
        path = folder / f"{offset}-{unit}.csv"
        path.write_text("\n".join(["path,label,split", *lines]))
        return path

    return write


@pytest.fixture(scope="module")
def plain(table, tmp_path_factory):
    return small("finetune", table(), tmp_path_factory.mktemp("plain"), LEARN)


def evaluated(weights, data, output):
    flags = ("--resume", weights, "--data_path", data, "--output", output, "--device", "cpu")
    assert ipumae("finetune", "--eval", *flags) == 0
    return summary(output)["eval"]


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-6), (1e9, 1)])
def test_the_scale_of_the_labels_changes_only_the_units(table, plain, tmp_path, offset, unit):
    run = small("finetune", table(offset, unit), tmp_path / "run", LEARN)
    wanted = summary(plain)["best"]
    assert wanted["r2"] > 0.7 and wanted["metric"] == "rmse"
    assert losses(run) == pytest.approx(losses(plain), abs=1e-3)
    for scores in (summary(run)["best"], evaluated(run, table(offset, unit), tmp_path / "eval")):
        assert scores["rmse"] / unit == pytest.approx(wanted["rmse"], rel=0.01)

    write_report([run], run / "report.html")
    page, worst = (run / "report.html").read_text(), json.loads((run / "scores.json").read_text())
    assert "Validation RMSE" in page and "Largest errors" in page and "Heat map of" in page
    assert page.count(", predicted ") == len(worst["points"]) == 16
    assert ("count from 1,000,000,000" in page) == bool(offset)


@pytest.mark.parametrize(
    "flags",
    [
        "--regression --linear_probe --config default_linprobe --solve_head",
        f"{LEARN} --linear_probe --opt sgd --lr 0.02",
        f"{LEARN} --lora_rank 2 --lr 2e-2 --mixup 0.5 --ema_decay 0.5",
        f"{STILL} --solve_head --epochs 1 --lr 1e-6",
    ],
)
def test_each_way_of_adapting_learns_a_number(table, plain, tmp_path, flags):
    data = table(1e9, 1)
    run = small("finetune", data, tmp_path / "run", f"--finetune {plain} {flags}")
    scores = evaluated(run, data, tmp_path / "eval")
    assert scores["r2"] > 0.7
    assert scores["rmse"] == pytest.approx(summary(run)["best"]["rmse"], rel=0.01)


def test_a_stopped_run_resumes_exactly(table, plain, tmp_path):
    for stop in ("--max_steps 7", ""):
        small("finetune", table(), tmp_path, f"{LEARN} {stop}")
    torch.testing.assert_close(tensors(tmp_path), tensors(plain), atol=0, rtol=0)


def test_a_head_is_kept_only_for_numbers_of_its_own_size(table, plain, tmp_path):
    def first_loss(data, name):
        flags = f"{STILL} --finetune {plain} --max_steps 1"
        return losses(small("finetune", data, tmp_path / name, flags))[0]

    assert first_loss(table(0.02, 1), "near") < 0.25 < 0.5 < first_loss(table(50, 1), "far")


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("--precision fp32", 1e-3), ("--precision fp16", 0.1)]
)
def test_the_ipu_learns_what_the_cpu_does(table, plain, tmp_path, poptorch, precision, tolerance):
    flags = f"{LEARN} --device ipu --ipus 1 --async_type normal --num_workers 0 {precision}"
    run = small("finetune", table(1e9, 1), tmp_path, flags)
    assert summary(run)["best"]["rmse"] == pytest.approx(
        summary(plain)["best"]["rmse"], rel=tolerance + 0.01
    )
    assert losses(run)[:5] == pytest.approx(losses(plain)[:5], rel=tolerance / 10 + 1e-3)


def test_the_loss_is_torchs_and_leaves_out_unknown_labels():
    outputs, target = torch.tensor([[1.0], [-2], [7]]), torch.tensor([[0.5], [1], [0]])
    loss = _squared_error(outputs, {"target": target, "allowed": torch.tensor([[1.0], [1], [0]])})
    assert loss[0] == torch.nn.functional.mse_loss(outputs[:2], target[:2], reduction="sum") / 3


def test_what_needs_classes_is_refused(table, plain, data, tmp_path, capsys):
    def message(source, flags):
        return refusal(capsys, *small_argv("finetune", source, tmp_path, flags))

    assert "rmse, mae" in message(table(), "--regression --best_metric auroc")
    assert "needs --regression" in message(data, "--best_metric rmse")
    assert "no classes to teach" in message(data, f"--teacher {plain}")
    assert "all are 3" in message(table(3, 0), "--regression")
