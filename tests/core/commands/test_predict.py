"""`predict`: all classes, thresholds, regression and heat maps."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import marks, write_images
from support.results import command, embed, predict, weights_file

from ipumae.api import UserError, load
from ipumae.core.backends.native import evaluator, zen
from ipumae.core.weights import Weights, load_weights, save_weights


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), {"a": 4, "b": 4}, (16, 16))


def logits(weights, images):
    """From the bare network, which other tests hold to timm's."""
    model = load(weights, device="cpu")
    with torch.no_grad():
        return model.network.logits()({"images": model.preprocess(images)}).double()


def column(rows, name):
    return [float(row[name]) for row in rows]


def test_all_classes(images, tmp_path, capsys):
    weights = weights_file(tmp_path, classes=("b", "2", "a"))
    rows = predict(weights, images, tmp_path / "p.csv", "--all_classes")
    assert list(rows[0])[3:] == ["probability_b", "probability_2", "probability_a"]
    shares = [column(rows, name) for name in list(rows[0])[3:]]
    np.testing.assert_allclose(shares, logits(weights, images).softmax(1).T, atol=1e-5)
    assert all(row["probability"] == row[f"probability_{row['label']}"] for row in rows)
    assert command("predict", weights, images, tmp_path / "p.csv", "--all_classes", "--top_k", 2)
    assert "both write a column probability_2" in capsys.readouterr().err


def test_a_threshold_for_two_classes(images, tmp_path, capsys):
    weights = weights_file(tmp_path, classes=("fine", "cracked"))
    shares = logits(weights, images).softmax(1)[:, 1].numpy()
    low, high = (float(np.sort(shares)[n : n + 2].mean()) for n in (0, 6))

    def labels(threshold):
        return np.where(shares >= threshold, "cracked", "fine").tolist()

    for threshold in (low, high):
        rows = predict(weights, images, tmp_path / "p.csv", "--threshold", threshold, "--top_k", 2)
        assert [row["label"] for row in rows] == labels(threshold)
        assert all(row["label"] != row["label_2"] for row in rows)
        own = np.where(shares >= threshold, shares, 1 - shares)
        np.testing.assert_allclose(column(rows, "probability"), own, atol=1e-5)
    assert f"'cracked' where its probability is at least {low:.6g}" in capsys.readouterr().out

    assert load(weights, device="cpu").predict(images).labels == labels(0.5)
    weights = weights_file(tmp_path, classes=("fine", "cracked"), thresholds=(low,))
    for flags, threshold in (((), low), (("--threshold", high), high)):
        rows = predict(weights, images, tmp_path / "p.csv", *flags)
        assert [row["label"] for row in rows] == labels(threshold)
    model = load(weights, device="cpu", batch_size=3)
    assert model.predict(images).labels == labels(low)
    assert model.predict(images, high).above() == [[label] for label in labels(high)]
    with pytest.raises(UserError, match="threshold must be in"):
        model.predict(images, 50)


def test_each_of_several_labels_has_its_stored_threshold(images, tmp_path):
    head = {"classes": ("x", "y", "z"), "multi_label": True}
    shares = logits(weights_file(tmp_path, **head), images).sigmoid().numpy()
    least = [float(np.sort(shares[:, c])[n : n + 2].mean()) for c, n in enumerate((0, 3, 6))]
    weights = weights_file(tmp_path, **head, thresholds=tuple(least))
    for flags, thresholds in (((), least), (("--threshold", least[1]), least[1])):
        expected = [np.compress(row, head["classes"]).tolist() for row in shares >= thresholds]
        rows = predict(weights, images, tmp_path / "p.csv", *flags)
        assert [row["label"] for row in rows] == list(map(";".join, expected))
        assert load(weights, device="cpu").predict(images, *flags[1:]).above() == expected


@pytest.mark.parametrize(("mean", "std"), [(-1e9, 0.5), (0.0, 1e-9)])
def test_regression_keeps_every_digit(images, tmp_path, capsys, mean, std):
    weights = weights_file(tmp_path, classes=("depth",), regression=True, target_scale=(mean, std))
    assert load_weights(weights).spec.regression
    expected = logits(weights, images)[:, 0].numpy() * std + mean
    rows, model = predict(weights, images, tmp_path / "p.csv"), load(weights, device="cpu")
    assert list(rows[0]) == ["path", "value"] and np.ptp(expected) > 0.01 * std
    by_torch = model.logits(model.preprocess(images)).detach()[:, 0]
    for values in (column(rows, "value"), model.predict(images).values, by_torch):
        np.testing.assert_allclose(values, expected, rtol=0, atol=1e-4 * std)
    for flags in ("--top_k 2", "--all_classes", "--threshold 0.3"):
        assert command("predict", weights, images, tmp_path / "q.csv", *flags.split()) == 2
        assert f"{flags.split()[0]} is refused: these weights predict" in capsys.readouterr().err


def marked_files(folder, name, task):
    network = marks.trained(name, task)
    save_weights(folder / "w.safetensors", Weights(network.spec, network.state_dict()))
    pixels, places, labels = marks.marked(24, task, seed=1000)
    (folder / "data").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / "data" / f"{number:02d}.png")
    return folder / "w.safetensors", places, labels.reshape(24, -1) != 0


@pytest.mark.parametrize(("name", "task"), [("mean", "one"), ("cnn", "several"), ("cnn", "number")])
def test_the_picture_is_brightest_on_the_mark(tmp_path, name, task):
    weights, places, present = marked_files(tmp_path, name, task)
    data, maps = tmp_path / "data", tmp_path / "new" / "maps"
    rows = predict(weights, data, tmp_path / "p.csv", "--heatmaps", maps, "--batch_size", 10)
    assert rows == predict(weights, data, tmp_path / "p.csv", "--batch_size", 10)
    pictures = [Image.open(file).resize(marks.SIZE[::-1], 0) for file in sorted(maps.iterdir())]
    # Red less blue, in which the grey image under the map cancels out.
    warmth = np.stack([np.asarray(picture) @ np.array([1, 0, -1]) for picture in pictures])
    for mark in range(present.shape[1]):
        alone = present[:, mark] & (present.sum(1) == 1)
        assert marks.peaks_on(warmth[alone], places[alone, mark]) >= 0.8


def test_heatmaps_from_python(tmp_path):
    weights, places, present = marked_files(tmp_path, "cnn", "several")
    model, both = load(weights, device="cpu", batch_size=10), present.all(1)
    predicted = model.heatmaps(tmp_path / "data")
    assert predicted.predictions.given().tolist() == present.tolist()
    each = [model.heatmaps(tmp_path / "data", label).maps[both] for label in model.classes]
    assert [marks.peaks_on(maps, places[both, n]) for n, maps in enumerate(each)] == [1, 1]
    np.testing.assert_allclose(predicted.maps[both], np.maximum(*each), atol=1e-4)
    with pytest.raises(UserError, match="no class 'bleu'"):
        model.heatmaps(tmp_path / "data", "bleu")


def test_each_picture_has_a_safe_name_of_its_own(tmp_path, monkeypatch, capsys):
    weights = weights_file(tmp_path)
    names = [
        "a/x.png",
        "a_x.png",
        "a/x.bmp",
        "A/X.png",
        "-rf $(x).png",
        "猫" * 80 + ".png",
        "../up.png",
    ]
    (tmp_path / "data" / "a").mkdir(parents=True)
    (tmp_path / "data" / "A").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / "data")
    for name in names:
        Image.new("RGB", (16, 16)).save(name)
    Path("t.csv").write_text("path\n" + "".join(f'"./{name}"\n' for name in names), "utf-8")
    assert len(predict(weights, "t.csv", "p.csv", "--heatmaps", "maps")) == len(names)
    made = sorted(os.listdir("maps"))
    assert len({name.lower() for name in made}) == len(names) and made[0].endswith("a_x.png")
    assert all(name[:-4].replace("-", "").replace("_", "").isalnum() for name in made)

    for data, folder, message in (
        ("t.csv", "a", "among the images"),
        ("a", "a/maps", "among the images"),
        ("t.csv", "p.csv", "must name a folder"),
    ):
        assert command("predict", weights, data, "q.csv", "--heatmaps", folder) == 2
        assert message in capsys.readouterr().err
    assert sorted(os.listdir("a")) == ["x.bmp", "x.png"]


@pytest.mark.slow
def test_a_long_job_takes_the_zen_kernels(images, tmp_path, monkeypatch, capsys):
    if zen.obstacle():
        pytest.skip(zen.obstacle())
    weights = weights_file(tmp_path, embed_dim=192, num_heads=3, input_size=(64, 64))
    data = shutil.copytree(images, tmp_path / "data")
    np.save(data / "a" / "huge.npy", np.full((16, 16, 3), 3e38, np.float32))
    monkeypatch.setattr(zen, "suits_processor", lambda precision: True)
    short = embed(weights, data, tmp_path / "f.npz")
    monkeypatch.setattr(evaluator, "_LEAST_ZEN_JOB_FLOPS", 1e9)
    declined = embed(weights, data, tmp_path / "f.npz", "--kernels", "torch")
    assert "Zen" not in capsys.readouterr().out and np.array_equal(short[1], declined[1])
    paths, features = embed(weights, data, tmp_path / "f.npz")
    assert "Using the Zen kernels" in capsys.readouterr().out
    assert paths == short[0] and len(paths) == 8
    assert 0 < abs(features - short[1]).max() < 1e-4
