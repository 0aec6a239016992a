"""`fit`, with ample time and one epoch, so that no choice depends on the clock."""

import csv
import json
import os
import shlex
import shutil
import signal

import numpy as np
import pytest
from PIL import Image
from support import ROOT, ipumae, summary, tensors, train, write_images
from support.small_runs import refusal

from ipumae import api
from ipumae.core.training import pace
from ipumae.core.weights import remote
from ipumae.core.workflows.fit import policy, search, stages
from ipumae.util.config.request import read_request

BRIEF = ("--time_limit", "9h", "--epochs", "1", "--device", "cpu", "--precision", "fp32")


def fitting(data, output, *flags):
    return [str(x) for x in ("fit", "--data_path", data, "--output", output, *BRIEF, *flags)]


def board(folder):
    return {entry["name"]: entry for entry in summary(folder)["leaderboard"]}


def hurry(patch):
    patch.setattr(pace, "_MOST_TRIAL_UPDATES", 2)
    patch.setattr(search, "ENOUGH_SCORED", 1)  # One fold.


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    hurry(monkeypatch)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Two classes of uneven size, a test split, and a pool."""
    folder = tmp_path_factory.mktemp("fit")
    write_images(folder / "data/train", {"ant": 28, "<b>bee": 12}, size=(12, 12))
    write_images(folder / "data/test", {"ant": 6, "<b>bee": 6}, size=(12, 12), seed=1)
    write_images(folder / "pool", {"a": 8, "b": 8}, size=(12, 12), seed=2)
    return folder


def usual(images, output):
    return fitting(images / "data", output, "--weights", "none", "--unlabelled", images / "pool")


@pytest.fixture(scope="module")
def fitted(images):
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        patch.setattr(remote, "hub_files", lambda name: pytest.fail(f"{name} was asked for"))
        assert ipumae(*usual(images, images / "run")) == 0
    return images / "run"


def test_the_folder_has_a_leaderboard_a_page_and_a_calibrated_model(fitted, images):
    found, entries = summary(fitted), board(fitted)
    assert {"majority", "pixels", "random-cnn-probe", "cnn-self", "cnn"} <= entries.keys()
    assert entries["majority"]["score"] == 70 and entries["pixels"]["score"] > 95
    assert all(x["interval"][0] <= x["score"] <= x["interval"][1] for x in entries.values())
    assert (entries["pixels"]["basis"], entries["pixels"]["images"]) == (
        "5-fold cross-validation",
        40,
    )
    assert (entries["cnn"]["basis"], entries["cnn"]["images"]) == ("1 of 5 folds", 8)
    assert found["status"] == "finished" and found["unbeaten"] in ([], ["pixels"])
    assert [point["labels"] for point in found["curve"]["points"]] == [8, 16, 32]

    model, raw = api.load(fitted), api.load(fitted / entries[found["chosen"]]["folder"])
    assert list(model.spec.thresholds) == found["thresholds"]
    pixels = model.preprocess(images / "data/test")
    wanted = raw.logits(pixels).detach().numpy() / found["temperature"]
    assert model.logits(pixels).detach().numpy() == pytest.approx(wanted, abs=1e-3)
    said = model.predict(images / "data/test")
    right = [os.path.basename(os.path.dirname(x)) == y for x, y in zip(said.paths, said.labels)]
    assert found["test"]["score"] == pytest.approx(100 * np.mean(right))

    page = (fitted / "report.html").read_text()
    assert "How good is it?" in page and "What would help most?" in page and "<b>bee" not in page
    assert ipumae("report", fitted, "--output", images / "again.html") == 0
    assert "Compared with what?" in (images / "again.html").read_text()


def test_no_stage_sees_the_test_split_and_its_logged_command_repeats_it(fitted, tmp_path):
    assert all("test" not in summary(stage) for stage in (fitted / "stages").iterdir())
    lines = (fitted / "log.txt").read_text().splitlines()
    line = next(x for x in lines if x.endswith("cnn-self-fold-1"))
    words = shlex.split(line.partition(" ipumae ")[2])
    assert ipumae(*words, "--output", tmp_path) == 0
    wanted = tensors(fitted / "stages/cnn-self-fold-1")
    assert all(x.equal(wanted[name]) for name, x in tensors(tmp_path).items())


def test_a_stopped_fit_is_usable_and_goes_on_to_the_same_end(
    fitted, images, tmp_path, monkeypatch, capsys
):
    run, stage = tmp_path / "run", stages.Stages.run

    def stopping(self, task, name, *more):
        if name == "cnn-fold-1":
            os.kill(os.getpid(), signal.SIGTERM)
        return stage(self, task, name, *more)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(stages.Stages, "run", stopping)
        ipumae(*usual(images, run))
    assert summary(run)["status"] == "interrupted" and len(api.load(run).classes) == 2
    assert "--seed" in refusal(capsys, *usual(images, run), "--seed", "1")
    capsys.readouterr()
    assert ipumae(*usual(images, run)) == 0
    assert "stages/cnn-self-fold-1" not in capsys.readouterr().out
    assert (run / "model.safetensors").read_bytes() == (fitted / "model.safetensors").read_bytes()
    assert [x["loss"] for x in board(run).values()] == [x["loss"] for x in board(fitted).values()]
    assert ipumae(*usual(images, run)) == 0 and "already finished" in capsys.readouterr().out


def test_a_version_1_fit_folder_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/fit-v1", tmp_path / "copy"))
    assert ipumae(*fitting("data.npz", "run", "--weights", "none")) == 0
    entries = board(tmp_path / "copy/run")
    assert {"random-cnn-probe", "cnn"} <= entries.keys()
    assert entries["pixels"]["seconds"] == pytest.approx(0.9515, abs=1e-4)  # It was not run again.


def test_a_route_that_helps_is_trained_on_all_the_labels(images, tmp_path, monkeypatch):
    monkeypatch.setattr("ipumae.core.evaluation.held_out.Judge.lead", lambda *_: 0.5)
    assert ipumae(*fitting(images / "data", tmp_path, "--weights", "none")) == 0
    assert summary(tmp_path)["chosen"] == "cnn"  # Its gentle rival leads by too little.
    assert board(tmp_path)["cnn"]["folder"] == "stages/cnn"
    assert summary(tmp_path / "stages/cnn")["train_images"] == 40
    assert not (tmp_path / "stages/cnn-gentle").exists()


@pytest.mark.parametrize("harms", [False, True])
def test_a_short_check_is_trained_on_and_scored_again(harms, images, tmp_path, monkeypatch):
    leads = iter([0.5, -3 if harms else 0.5])
    monkeypatch.setattr(policy, "_learn_anew", lambda found, *_: short_check(found, leads))
    monkeypatch.setattr(search.Search, "_plan", lambda *_: {"epochs": 1, "most": 5, "fixed": 1})
    assert ipumae(*fitting(images / "data", tmp_path, "--weights", "none")) == 0
    entry, last = board(tmp_path)["cnn"], tmp_path / "stages/cnn"
    scored = "stages/cnn-fold-1" + "-longer" * (not harms)
    assert (entry["folder"], entry["scored_in"]) == ("stages/cnn", scored)
    assert entry["images"] == 8 and summary(tmp_path / scored)["train_images"] == 32
    assert summary(last)["train_images"] == 40
    runs = (tmp_path / "stages/cnn-fold-1-longer", last)
    longer, final = (read_request("finetune", [f"--config={x}"]).settings for x in runs)
    assert (longer.epochs, final.epochs) == (3, 1 if harms else 2)
    assert longer.finetune.endswith("cnn-fold-1/model.safetensors")
    assert final.finetune == (None if harms else str(tmp_path / scored / "model.safetensors"))


def short_check(found, leads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(found, "on_change", lambda: None)
        patch.setattr(found.judge, "lead", lambda *_: next(leads))
        found.train(search.Route("cnn", "A small CNN", {"model": "cnn"}, policy._LEARN))


def test_noise_beats_no_baseline_a_silent_hub_is_passed_over_and_time_runs_out(
    tmp_path, monkeypatch, capsys
):
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 256, (60, 8, 8), np.uint8)
    np.savez(tmp_path / "noise.npz", train_images=noise, train_labels=np.arange(60) % 3)
    monkeypatch.setattr(remote, "_hub_problem", lambda *_: "no answer in 10 s")
    monkeypatch.setattr(policy, "_PUBLISHED", "facebook/not-in-any-cache")
    assert ipumae(*fitting(tmp_path / "noise.npz", tmp_path / "run", "--time_limit", "0.01s")) == 0
    said, found = capsys.readouterr(), summary(tmp_path / "run")
    assert "Going on without facebook/not-in-any-cache" in said.err
    assert "Nothing beats a baseline" in said.out and "majority" in found["unbeaten"]
    assert found["chosen"] == "random-cnn-probe" and "A small CNN" in found["unaffordable"]
    assert "Nothing beats a baseline" in (tmp_path / "run/report.html").read_text()


def test_numbers_from_a_users_own_start_with_a_validation_split(data, tmp_path):
    rng = np.random.default_rng(0)
    levels = rng.uniform(30, 200, 160)
    pixels = (levels[:, None, None] + rng.integers(0, 50, (160, 32, 32))).astype(np.uint8)
    arrays = {"train_images": pixels[:50], "val_images": pixels[50:]}
    values = 1e9 + levels
    np.savez(tmp_path / "d.npz", **arrays, train_labels=values[:50], val_labels=values[50:])
    start = train("pretrain", data, tmp_path / "start", "--max_steps", 1)
    model = api.fit(
        tmp_path / "d.npz",
        regression=True,
        weights=start,
        epochs=1,
        time_limit="9h",
        output=tmp_path / "run",
    )
    entries = board(tmp_path / "run")
    assert {"start-probe", "start-finetune", "cnn"} <= entries.keys()
    assert {(x["basis"], x["images"]) for x in entries.values()} == {("the validation split", 110)}
    errors = model.predict(list(pixels[50:])).values - values[50:]
    claimed = entries[summary(tmp_path / "run")["chosen"]]["score"]
    assert np.sqrt(np.square(errors).mean()) == pytest.approx(claimed, rel=0.02)
    assert claimed < entries["majority"]["score"] / 5


def test_several_labels_get_a_threshold_each_and_copies_are_not_scored(tmp_path):
    rng, rows = np.random.default_rng(0), [("path", "label")]
    for n in range(43):
        if n < 40:
            marks = rng.random(3) < 0.5
            pixels = (rng.integers(0, 120, (8, 8, 3)) + 100 * marks).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{n}.png")
        rows.append((f"{n}.png", json.dumps([x for x, on in zip("rgb", marks) if on])))
    with open(tmp_path / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    flags = ("--weights", "none", "--time_limit", "0.01s")
    assert ipumae(*fitting(tmp_path / "labels.csv", tmp_path / "run", *flags)) == 0
    found = summary(tmp_path / "run")
    assert (found["metric"], len(api.load(tmp_path / "run").spec.thresholds)) == ("map", 3)
    assert (
        board(tmp_path / "run")["pixels"]["images"] == 39 and "Near-duplicates" in found["notes"][0]
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--time_limit 15", "with its unit"),
        ("--weights none other", "stands alone"),
        ("--weights ./missing.safetensors", "no file or folder"),
        ("--best_metric rmse", "not a score for"),
        ("--lr 1", "unknown flag"),
        ("--unlabelled nowhere", "does not exist"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, words, images, tmp_path, capsys):
    assert words in refusal(capsys, *fitting(images / "data", tmp_path, *flags.split()))
    assert not (tmp_path / "fit.json").exists()


def test_another_runs_folder_is_left_alone(data, images, tmp_path, capsys):
    before = (train("pretrain", data, tmp_path, "--max_steps", 1) / "summary.json").read_text()
    assert "holds another run" in refusal(capsys, *usual(images, tmp_path))
    assert (tmp_path / "summary.json").read_text() == before


def test_a_file_that_is_gone_is_named(fitted, images, tmp_path, capsys):
    copy = shutil.copytree(images, tmp_path / "copy")
    (copy / "data/train/ant/003.png").unlink()
    assert "1 gone: train/ant/003.png" in refusal(capsys, *usual(copy, copy / "run"))
