"""Small defects: a model of good parts alone, and odd spots in any fit."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import ipumae, summary
from support.fits import dinov2, fit, fitting, save, short_trials
from support.ipu import cold, compiled, poptorch
from support.labelling import rows_of
from support.small_runs import refusal
from support.weights import close, images_for, logits, small, small_spec

from ipumae import api
from ipumae.core.features.banks import with_bank
from ipumae.core.features.sources import with_summary
from ipumae.core.fit import leaderboard, policy
from ipumae.core.models import build
from ipumae.core.weights.weights_file import with_plain_head

HEIGHT, WIDTH, SPOT = 96, 144, 16
SIZE = ("--input_size", 32, 48)


def part(rng, tint=0, spot=None):
    pixels = rng.normal(120, 12, (HEIGHT, WIDTH, 3)) + rng.normal([tint, 0, 0], 2)
    if spot:
        pixels[spot[1] : spot[1] + SPOT, spot[0] : spot[0] + SPOT] = (0, 255, 30)
    return pixels


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """A defect's name has the left and the top of its spot."""
    folder, rng = tmp_path_factory.mktemp("line"), np.random.default_rng(0)
    for n in range(60):
        save(folder / f"good/{n}.png", part(rng))
        save(folder / f"new/good/{n}.png", part(rng))
        save(folder / f"two/{('grey', 'red')[n % 2]}/{n}.png", part(rng, 25 * (n % 2)))
    for spot in zip(range(0, 120, 12), [0, 24, 48, 72, 36] * 2):
        save(folder / "new/stain/{}-{}.png".format(*spot), part(rng, spot=spot))
    return folder


def normal_only(data, output, start, *flags):
    words = ("fit", "--normal_only", "--data_path", data, "--output", output, "--weights", start)
    return (*words, "--precision", "fp32", *SIZE, *flags)


@pytest.fixture(scope="module")
def model(line, dinov2):
    assert ipumae(*normal_only(line / "good", line / "fit", dinov2, "--false_alarms", 5)) == 0
    return line / "fit"


def is_on_the_spot(path, x, y):
    left, top = map(int, str(path).rpartition("/")[2].partition(".")[0].split("-"))
    return left <= int(x) <= left + SPOT and top <= int(y) <= top + SPOT


def test_it_names_the_defects_and_says_where(model, line, tmp_path):
    flags = ["--heatmaps", tmp_path / "maps", "--sort_into", tmp_path / "sorted"]
    command = ["predict", "--weights", model, "--data_path", line / "new", *flags]
    assert ipumae(*command, "--output", tmp_path / "p.csv") == 0
    rows = rows_of(tmp_path / "p.csv")
    good, stained = rows[:60], rows[60:]
    assert all((float(x["anomaly_score"]) > 1) == (x["label"] == "anomaly") for x in rows)
    assert all((x["status"] == "ok") == (x["label"] == "normal") for x in rows)
    assert {x["label"] for x in stained} == {"anomaly"}
    assert sum(x["label"] == "anomaly" for x in good) <= 8
    assert all(is_on_the_spot(x["path"], x["anomaly_x"], x["anomaly_y"]) for x in stained)
    assert {x.name for x in tmp_path.glob("sorted/*/")} >= {"normal", "anomaly"}
    assert max(Image.open(next(tmp_path.glob("maps/*"))).size) >= 640
    drawn = api.load(model).heatmaps([x["path"] for x in stained])
    for path, heat in zip(drawn.paths, drawn.maps):
        y, x = np.unravel_index(heat.argmax(), heat.shape)
        assert is_on_the_spot(path, 3 * x + 1, 3 * y + 1)


def test_a_threshold_moves_the_status_and_count_takes_the_users_names(model, line, tmp_path):
    for threshold in (0.3, 0.7):
        said = api.load(model).predict(line / "new", threshold={"anomaly": threshold})
        assert [x == "ok" for x in said.status] == [x == "normal" for x in said.labels]
    api.count(model, line / "new", labels=line / "new", output=tmp_path)
    counted = {x["class"]: float(x["estimate"]) for x in rows_of(tmp_path / "counts.csv")}
    assert counted == {"normal": 60, "anomaly": 10}


def test_the_onnx_example_gives_the_place_in_the_upright_image(model, line, tmp_path):
    assert ipumae("export", "--weights", model, "--format", "onnx", "--output", tmp_path) == 0
    exif, turned = Image.Exif(), tmp_path / "108-36.jpg"
    exif[0x0112] = 6
    stored = Image.open(line / "new/stain/108-36.png").rotate(90, expand=True)
    stored.save(turned, exif=exif, quality=98, subsampling=0)
    files = [turned, line / "new/stain/24-48.png", line / "good/0.png"]
    said = api.load(model).predict(files)
    printed = subprocess.check_output([sys.executable, tmp_path / "example.py", *files], text=True)
    _, labels, _, _, scores, xs, ys = zip(*(x.split("\t") for x in printed.splitlines()))
    assert list(labels) == said.labels and labels[:2] == ("anomaly", "anomaly")
    assert np.array(scores, float) == pytest.approx(said.anomaly_score, rel=0.1)
    assert all(map(is_on_the_spot, files[:2], xs, ys))
    assert all(map(is_on_the_spot, files[:2], said.anomaly_x, said.anomaly_y))


def test_what_it_catches_is_unknown_until_evaluate_sees_defects(model, line, tmp_path, capsys):
    assert "The share of defects that it catches is unknown" in (model / "report.html").read_text()
    assert ipumae("report", model, "--output", tmp_path / "again.html") == 0
    command = ["evaluate", "--weights", model, "--output", tmp_path / "scores", "--data_path"]
    assert ipumae(*command, line / "new") == 0
    assert "It catches 100.0% " in capsys.readouterr().out
    assert [x["images"] for x in summary(tmp_path / "scores")["classes"]] == [60, 10]
    assert "says that an image is good" in refusal(capsys, *command, line / "two")


def test_what_cannot_work_is_refused(model, line, dinov2, tmp_path, capsys):
    def refused(data, *flags, start=dinov2, output=tmp_path / "fit"):
        return refusal(capsys, *normal_only(data, output, start, *flags))

    assert "needs 20 different good images" in refused(line / "new/stain")
    assert "would learn 'stain' as good" in refused(line / "new")
    assert "needs a pre-trained ViT" in refused(line / "good", start="none")
    assert "--unlabelled is refused" in refused(line / "good", "--unlabelled", line / "two")
    assert not (tmp_path / "fit/model.safetensors").exists()
    shutil.copytree(line / "good", tmp_path / "one/good")
    assert "--normal_only" in refusal(capsys, *fitting(tmp_path / "one", tmp_path / "labelled"))
    assert "holds a fit with --normal_only" in refusal(capsys, *fitting(line / "two", model))
    using = ["--weights", model, "--data_path", line / "new", "--output", tmp_path / "p.csv"]
    assert "its own size" in refusal(capsys, "predict", *using, "--input_size", 16)
    assert "one image's own" in refusal(capsys, "predict", *using, "--per", "folder")
    export = ["export", "--weights", model, "--format", "timm", "--output", tmp_path / "timm"]
    assert "Use --format onnx" in refusal(capsys, *export)
    only_good = normal_only(line / "new", tmp_path / "fit", dinov2, "--ignore_labels", "stain")
    assert ipumae(*only_good) == 0 and summary(tmp_path / "fit")["images"] == 60


def test_the_ipu_compiles_it_once_and_agrees(model, line, dinov2, tmp_path, compiled, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # Stored features would need no program.
    flags = ("--device", "ipu", "--ipus", 2, "--replica", 1, "--false_alarms", 5)
    command = normal_only(line / "good", tmp_path / "fit", dinov2, *flags)
    assert ipumae(*command, "--compile_only") == 0 and ipumae(*command) == 0
    assert (len(compiled), len(cold(compiled))) == (2, 1)
    wanted = api.load(model).predict(line / "new/stain")
    found = api.load(tmp_path / "fit", device="ipu", ipus=2).predict(line / "new/stain")
    assert found.anomaly_score == pytest.approx(wanted.anomaly_score, rel=0.01)
    assert (found.anomaly_x == wanted.anomaly_x).all()


@pytest.mark.parametrize("is_trained", [False, True])
def test_an_odd_spot_is_never_ok(is_trained, line, dinov2, tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "_needs_own_network", lambda _: False)
    monkeypatch.setattr(policy, "_is_solved", lambda _: not is_trained and bool(_.board.best))
    monkeypatch.setattr(leaderboard.Leaderboard, "replaces", lambda *_: True)
    found = fit(line / "two", tmp_path, "--weights", dinov2, *SIZE)
    assert found["chosen"].endswith("lora") == is_trained and found["has_patch_bank"]
    model = api.load(tmp_path)
    assert model.predict(line / "new/good").status.count("unfamiliar") <= 5
    drawn = model.heatmaps(line / "new/stain")
    assert set(drawn.predictions.status) == {"unfamiliar"}
    for path, heat in zip(drawn.paths, drawn.maps):
        y, x = np.unravel_index(heat.argmax(), heat.shape)
        assert is_on_the_spot(path, 3 * x + 1, 3 * y + 1)


def test_a_trained_vit_answers_as_before_with_a_bank():
    trained, images = small(global_pool=False, depth=4), images_for(small_spec())
    summarised = with_summary(trained)
    bank = build(summarised.spec.changed(patch_bank=2)).state_dict()
    banked = with_bank(summarised, {n: x for n, x in bank.items() if n.startswith("banks.")})
    for weights in (banked, with_plain_head(banked)):
        close(logits(weights, images), logits(trained, images))
    assert with_summary(small(global_pool=False, pool="grid")) is None


def test_a_start_with_no_patches_says_what_it_lacks(line, tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "train", lambda *_: None)
    assert not fit(line / "two", tmp_path)["has_patch_bank"]
    assert "It has no bank of patches" in (tmp_path / "report.html").read_text()
