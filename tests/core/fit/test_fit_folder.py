"""A fit's folder: stopping, moving, damage, more labels, and the fits of earlier releases."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
import os
import shutil
import signal
import threading

import numpy as np
import pytest
from PIL import Image
from support import ROOT, ipumae, summary, train
from support.fits import HEADS_ONLY, board, dinov2, fit, fitting, short_trials, write_faint
from support.small_runs import refusal

from ipumae import api
from ipumae.core.evaluation.runner import Runner
from ipumae.core.fit import policy
from ipumae.core.fit.devices import Devices
from ipumae.core.weights import load_weights
from ipumae.util.io.run_folder import claimed


@pytest.fixture
def data(tmp_path):
    write_faint(tmp_path / "pool", {"a": 12, "b": 12}, seed=1)
    return write_faint(tmp_path / "data", {"a": 12, "b": 12})


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """How many images each pass of a network has had."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    counts, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda s, x, look: counts.append(len(x)) or run(s, x, look))
    return counts


@pytest.fixture
def heads_alone(monkeypatch):
    monkeypatch.setattr(policy, "train", lambda *_: None)


def model_of(run):
    return (run / "model.safetensors").read_bytes()


def test_more_labels_read_no_image_twice_and_the_earlier_model_stays_meanwhile(
    data, dinov2, tmp_path, computed, heads_alone, monkeypatch
):
    run, flags = tmp_path / "run", ("--weights", dinov2, "--unlabelled", tmp_path / "pool")
    fit(data, run, *flags)
    before = model_of(run)
    assert sum(computed) == 2 * 48 + 32  # By the start, by the random features, and for a bank.
    for path in tmp_path.glob("pool/*/00[01].png"):
        shutil.copy(path, data / path.parent.name / f"new-{path.name}")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(policy.Probing, "read_pool", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        ipumae(*fitting(data, run, *flags))
    assert model_of(run) == before and summary(run)["labels"] == 24
    assert fit(data, run, *flags)["trained_on"]["labelled"] == 28
    assert sum(computed) == 2 * 48 + 32 and model_of(run) != before


@pytest.mark.parametrize("change", ["class", "pool", "pixels", "model", "report", "time", None])
def test_a_change_is_seen_by_content(change, tmp_path, heads_alone, capsys):
    data, pool, run = tmp_path / "data", tmp_path / "pool", tmp_path / "run"
    for folder, seed in ((data, 0), (pool, 1), (tmp_path / "other", 2)):
        for path in list(write_faint(folder, {"a": 8, "b": 8}, seed).glob("*/*")):
            Image.open(path).save(path.with_suffix(".bmp"))  # All of one size.
            path.unlink()
    fit(data, run, "--unlabelled", pool)
    if change == "class":
        (data / "b").rename(data / "c")
    elif change == "pixels":
        shutil.copy(tmp_path / "other/a/000.bmp", data / "a/000.bmp")
    elif change in ("model", "report"):
        next(run.glob(f"{change}.*")).unlink()
    capsys.readouterr()
    flags = ["--unlabelled", tmp_path / "other" if change == "pool" else pool]
    fit(data, run, *flags, *["--time_limit", "10h"] * (change == "time"))
    assert ("already finished" in capsys.readouterr().out) == (change is None)
    assert api.load(run).classes == ("a", "c" if change == "class" else "b")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A whole fit, and one that is stopped in the second of its CNN's runs."""
    folder = tmp_path_factory.mktemp("stopped")
    data, run = write_faint(folder / "data", {"a": 12, "b": 12}), Devices.run
    fit(data, folder / "whole", "--epochs", 2)

    def stopping(self, task, flags, seconds):
        if flags["output"].endswith("fold-2"):
            run(self, task, {**flags, "max_steps": 1}, seconds)
            os.kill(os.getpid(), signal.SIGTERM)
        return run(self, task, flags, seconds)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Devices, "run", stopping)
        ipumae(*fitting(data, folder / "run", "--epochs", 2))
    return folder


@pytest.mark.parametrize("damage", [None, "held_out", "stages", "model", "checkpoint"])
def test_a_stopped_fit_is_usable_and_goes_on_elsewhere_to_the_same_end(
    damage, stopped, tmp_path, capsys
):
    moved = shutil.copytree(stopped, tmp_path / "moved")
    run = moved / "run"
    assert summary(run)["status"] == "interrupted" and len(api.load(run).classes) == 2
    assert str(stopped) not in (run / "fit.json").read_text()
    if damage == "stages":
        shutil.rmtree(run / "stages")
    elif damage == "model":
        (run / "model.safetensors").unlink()
    elif damage:
        path = next(run.glob("held_out/*" if damage == "held_out" else "stages/*-2/checkpoints/*"))
        path.write_bytes(path.read_bytes()[:100])
    capsys.readouterr()
    found, said = fit(moved / "data", run, "--epochs", 2), capsys.readouterr().out
    assert ("cnn-fold-1" in said) == (damage == "held_out")
    assert ("Going on with" in said) == (damage not in ("stages", "checkpoint"))
    assert model_of(run) == model_of(moved / "whole")
    losses = [
        [x["loss"] for x in each["leaderboard"]] for each in (found, summary(moved / "whole"))
    ]
    assert losses[0] == losses[1]


def test_a_version_1_fit_with_no_model_starts_again(tmp_path, monkeypatch, heads_alone):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/fit-v1", tmp_path / "copy"))
    assert fit("data.npz", tmp_path / "copy/run")["chosen"] == "random-cnn-probe"
    assert (tmp_path / "copy/run/earlier/held_out/pixels.npy").exists()


def test_a_version_1_fit_opens_and_its_model_is_a_candidate(tmp_path, heads_alone):
    copy = shutil.copytree(ROOT / "tests/fixtures/fit-v1-model", tmp_path / "copy")
    run, before = copy / "run", model_of(copy / "run")
    claimed_then = summary(run)["leaderboard"][0]["score"]
    assert ipumae("report", run) == 0 and "Confusion matrix" in (run / "report.html").read_text()
    assert (
        ipumae("review", "--weights", run, "--data_path", copy / "data.npz", "--output", copy / "r")
        == 0
    )
    assert board(fit(copy / "data.npz", run))["earlier"]["score"] == pytest.approx(
        claimed_then, abs=5
    )
    assert model_of(run / "earlier") == before


def test_a_version_2_fit_resumes(tmp_path, capsys):
    copy = shutil.copytree(ROOT / "tests/fixtures/fit-v2", tmp_path / "copy")
    assert fit(copy / "data.npz", copy / "run", "--unlabelled", copy / "pool.npz")["chosen"]
    said = capsys.readouterr().out
    assert "stages/cnn-self-fold-1\n" not in said and "stages/cnn-self-fold-2\n" in said
    flags = (
        "--selection",
        copy / "run/stages/cnn-self-fold-1.npz",
        "--unlabelled",
        copy / "pool.npz",
    )
    assert (
        summary(train("finetune", copy / "data.npz", copy / "again", *flags))["train_images"] == 19
    )


def test_another_runs_folder_is_left_alone(data, tmp_path, capsys):
    before = (
        train("pretrain", data, tmp_path / "r", "--max_steps", 1) / "summary.json"
    ).read_text()
    assert "holds another run" in refusal(capsys, *fitting(data, tmp_path / "r"))
    assert (tmp_path / "r/summary.json").read_text() == before


def test_an_export_does_not_replace_a_fits_model(data, dinov2, tmp_path, capsys):
    fit(data, tmp_path / "run", "--weights", dinov2, *HEADS_ONLY)
    flags = ("--format", "timm", "--overwrite", "--output", tmp_path / "run")
    assert "a run's folder" in refusal(capsys, "export", "--weights", tmp_path / "run", *flags)
    assert load_weights(tmp_path / "run").spec.has_summary


def test_a_second_thread_in_the_same_folder_is_refused(data, tmp_path):
    errors = []

    def second():
        with pytest.raises(api.UserError) as caught:
            api.fit(data, weights="none", output=tmp_path / "run")
        errors.append(str(caught.value))

    with claimed(tmp_path / "run"):
        (thread := threading.Thread(target=second)).start()
        thread.join()
    assert "in use by another job in this process" in errors[0]


def test_stored_limits_open_whole():
    limits = load_weights(ROOT / "tests/fixtures/fit-v2/run").limits
    found = limits.most_distance, limits.centre.sum(), abs(limits.directions).sum()
    assert found == pytest.approx((0.11370, 18.4947, 226.072), rel=1e-4)
    assert (limits.least_probability, limits.directions.shape) == (2, (12, 864))


def test_weights_of_version_4_and_their_held_out_outputs_still_open(tmp_path):
    folder = ROOT / "tests/fixtures/weights-v4"
    wanted = json.loads((folder / "answers.json").read_text())
    said = api.load(folder / "fit").predict(folder / "new.npz", cascade=True)
    assert said.probabilities[:, 1] == pytest.approx(wanted["probabilities"], abs=1e-3)
    assert said.status == wanted["status"]
    said = api.load(folder / "normal.safetensors").predict(folder / "new.npz")
    assert said.anomaly_score == pytest.approx(wanted["anomaly_score"], rel=1e-3)
    assert (said.labels, said.anomaly_x.tolist()) == (wanted["labels"], wanted["anomaly_x"])
    labelled = folder / "labelled.npz"
    assert api.count(folder / "fit", labelled, labels=labelled, output=tmp_path).checks == 40
