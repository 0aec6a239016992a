"""A head that is solved on cached features, and the defaults that follow the start."""

import shutil

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import events, ipumae, losses, summary, tensors, write_images
from support.small_runs import config_of, refusal
from support.weights import small_dinov2, small_resnet

from ipumae.api import load
from ipumae.core.features.linear_probe import solve
from ipumae.util.config import auto_defaults


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    small_dinov2(folder := tmp_path_factory.mktemp("dinov2"))
    return folder


def finetune(start, data, output, *flags):
    argv = ("--finetune", start, "--data_path", data, "--output", output, "--device", "cpu")
    assert ipumae("finetune", *argv, "--precision", "fp32", *flags) == 0
    return output


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.6, 0.2, 0.1, 0.1)])
def test_the_heads_probabilities_are_as_good_as_tuned_logistic_regressions(shares):
    rng, classes = np.random.default_rng(0), tuple("abcd"[: len(shares)])
    y, centres = rng.choice(len(shares), 2200, p=shares), rng.normal(size=(len(shares), 30))
    x = (rng.normal(size=(2200, 30)) + 0.4 * centres[y]) * np.arange(1, 31) + 9
    ours = softmax(solve(x[:200], y[:200], None, classes, 3).head(x[200:]), 1)
    theirs = make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="neg_log_loss"))
    theirs = theirs.fit(x[:200], y[:200]).predict_proba(x[200:])
    assert log_loss(y[200:], ours) < log_loss(y[200:], theirs) + 0.03
    assert ours.mean(0) == pytest.approx(shares, abs=0.06)


def test_groups_rare_classes_and_several_labels():
    rng = np.random.default_rng(0)
    groups = np.arange(80) // 4
    x, y = rng.normal(size=(20, 40))[groups], rng.integers(2, size=20)[groups]
    right = [(solve(x, y, g, "abc", 0).held_out.argmax(1) == y).mean() for g in (None, groups)]
    assert right[0] == 1 and right[1] < 0.8  # Only a leak could tell these labels.
    assert solve(x[:2], np.arange(2), None, "ab", 0).held_out is None
    several = np.column_stack([x[:, 0] > 0, x[:, 1] > 0, np.zeros(80)]).astype(np.int8)
    found = solve(x, several, None, "abc", 0)
    assert ((found.head(x) > 0) == several).all()


@pytest.mark.parametrize("start", ["dinov2", "resnet"])
def test_the_default_probe_is_solved_and_is_an_ordinary_model(start, dinov2, data, tmp_path):
    small_resnet(tmp_path / "resnet")
    run = finetune(
        dinov2 if start == "dinov2" else tmp_path / start, data, tmp_path / "run", "--linear_probe"
    )
    result = summary(run)
    assert (result["status"], result["steps"], result["cross_validation"]["n"]) == (
        "finished",
        0,
        64,
    )
    assert (
        result["eval"]["acc1"] > 60  # Of four classes.
        and "Cross-validated accuracy" in (run / "report.html").read_text()
    )
    assert ipumae("finetune", "--eval", "--resume", run, "--data_path", data) == 0
    assert summary(run / "eval")["eval"]["loss"] == pytest.approx(result["eval"]["loss"], abs=1e-3)
    assert load(run).predict(data / "val" / "bee").labels.count("bee") >= 2


def test_features_are_cached_by_weights_preprocessing_and_content(
    dinov2, data, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    images, runs = shutil.copytree(data / "train", tmp_path / "images"), iter(range(9))

    def cached(start, *flags):
        finetune(start, images, tmp_path / str(next(runs)), "--linear_probe", *flags)
        return int(capsys.readouterr().out.split("Features of 64 images: ")[1].split()[0])

    assert cached(dinov2) == 0
    (images / "ant").rename(images / "emu")
    shutil.copy(data / "val" / "bee" / "000.png", images / "bee" / "000.png")
    assert (cached(dinov2), cached(dinov2, "--input_size", 24)) == (63, 0)
    small_dinov2(tmp_path / "other", layerscale_value=0.5)
    assert cached(tmp_path / "other") == 0
    for path in (tmp_path / "cache").rglob("*.features"):
        path.write_bytes(path.read_bytes()[:99])
    assert cached(dinov2) == 0


def test_a_second_command_does_nothing_or_is_refused(dinov2, data, tmp_path, capsys):
    before = (finetune(dinov2, data, tmp_path, "--linear_probe") / "model.safetensors").stat()
    assert ipumae("finetune", "--config", tmp_path) == 0
    assert "already finished" in capsys.readouterr().out
    argv = ("finetune", "--finetune", dinov2, "--data_path", data, "--output", tmp_path)
    assert "overwrite" in refusal(capsys, *argv, "--linear_probe", "--input_size", 24)
    assert "overwrite" in refusal(capsys, *argv)
    assert "no updates" in refusal(capsys, *argv, "--linear_probe", "--solve_head", "--lr", 1)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == before.st_mtime_ns


def test_a_large_set_or_an_optimizers_flag_trains_the_probe(dinov2, tmp_path, monkeypatch):
    images = write_images(tmp_path / "images", {"a": 2, "b": 2})
    assert summary(finetune(dinov2, images, tmp_path / "a", "--linear_probe", "--epochs", 1))[
        "steps"
    ]
    monkeypatch.setattr(auto_defaults, "FEW_LABELS", 3)
    monkeypatch.setattr("ipumae.core.planning.plan.default_epochs", lambda *_: 1)
    assert summary(finetune(dinov2, images, tmp_path / "b", "--linear_probe"))["steps"]


def test_a_published_start_needs_no_flag_and_begins_at_the_probe(dinov2, data, tmp_path):
    probe = finetune(dinov2, data / "train", tmp_path / "probe", "--linear_probe")
    still = finetune(dinov2, data / "train", tmp_path / "still", "--lr", 0, "--max_steps", 1)
    assert tensors(still)["head.weight"].equal(tensors(probe)["head.weight"])
    run = finetune(dinov2, data / "train", tmp_path / "run", "--max_steps", 3, "--print_freq", 1)
    finetune(dinov2, data / "train", run)
    config, result = config_of(run), summary(run)
    assert (config["input_size"], config["aa"], result["train_images"]) == ([16, 16], "none", 64)
    assert result["probe"]["step_0"] == summary(probe)["cross_validation"]
    assert losses(run)[0] < np.log(4) and (run / "best.safetensors").exists()


@pytest.mark.parametrize("flags", [(), ("--linear_probe",)])
def test_a_run_that_began_with_the_plain_defaults_keeps_them(flags, dinov2, tmp_path, monkeypatch):
    monkeypatch.setattr("ipumae.core.planning.plan.default_epochs", lambda *_: 2)
    images = write_images(tmp_path / "images", {"a": 6, "b": 6})
    run = finetune(dinov2, images, tmp_path / "run", *flags, "--no_auto_defaults", "--max_steps", 1)
    rate = config_of(run)["lr"]
    assert summary(finetune(dinov2, images, run, *flags))["status"] == "finished"
    assert (config_of(run)["lr"], config_of(run)["epochs"], len(events(run, "epoch"))) == (
        rate,
        2,
        2,
    )
