"""`predict`, `embed` and `reconstruct` as commands."""

import csv
import itertools
import json
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, ipumae, summary, train, write_images
from support.images import picture, saved
from support.results import command, embed, predict, weights_file
from support.weights import CLASSES, close, hub_folder, pixel_values, same_tensors, timm_vit

from ipumae.api import load
from ipumae.core.weights import load_weights
from ipumae.util.io import result_files
from ipumae.util.tracking import counter

SUFFIXES = {"predict": "csv", "embed": "npz", "reconstruct": "png"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Seven of the small models' own size."""
    return write_images(tmp_path_factory.mktemp("images"), {"a": 4, "b": 3}, (16, 16))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return weights_file(tmp_path_factory.mktemp("weights"), global_pool=False)


@pytest.fixture(scope="module")
def mae(tmp_path_factory):
    return weights_file(tmp_path_factory.mktemp("weights"), "mae")


@pytest.fixture(params=SUFFIXES)
def each(request, classifier, mae, tmp_path):
    """A command, weights that suit it, and an output."""
    name = request.param
    return name, mae if name == "reconstruct" else classifier, tmp_path / f"out.{SUFFIXES[name]}"


@torch.no_grad()
def by_timm(path, files):
    """The logits, and the tokens after the final norm."""
    weights = load_weights(path)
    model = timm_vit(weights.spec)
    model.load_state_dict(weights.tensors)
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(file)) for file in files]))
    tokens = model.forward_features(pixel_values(pixels, weights.spec))
    return model.forward_head(tokens), tokens


def test_predictions_are_timms(classifier, images, tmp_path):
    rows = predict(classifier, images, tmp_path / "new" / "p.csv", "--batch_size", 3)
    files = sorted(map(str, images.glob("*/*.png")))
    assert list(rows[0]) == ["path", "label", "probability"]
    assert [row["path"] for row in rows] == files
    shares, ranked = by_timm(classifier, files)[0].softmax(1).sort(1, descending=True)
    assert [row["label"] for row in rows] == [CLASSES[best] for best in ranked[:, 0]]

    rows = predict(classifier, images, tmp_path / "p.csv", "--top_k", 5)
    assert list(rows[0])[3:] == ["label_2", "probability_2", "label_3", "probability_3"]
    cells = [list(row.values()) for row in rows]
    assert [row[1::2] for row in cells] == [[CLASSES[n] for n in best] for best in ranked]
    close(shares, [[float(cell) for cell in row[2::2]] for row in cells], 1e-5)


def test_several_labels(images, tmp_path, capsys):
    weights = weights_file(tmp_path, multi_label=True)
    shares = by_timm(weights, sorted(images.glob("*/*.png")))[0].sigmoid()
    threshold = shares.flatten().sort().values[9:11].mean().item()
    rows = predict(weights, images, tmp_path / "p.csv", "--threshold", threshold)
    close(shares, [[float(row[f"probability_{name}"]) for name in CLASSES] for row in rows], 1e-5)
    chosen = shares >= threshold
    assert [r["label"] for r in rows] == [";".join(itertools.compress(CLASSES, c)) for c in chosen]
    exact = torch.where(chosen, shares, 1 - shares).prod(1)
    close(exact, [float(row["probability"]) for row in rows], 1e-5)
    assert command("predict", weights, images, tmp_path / "p.csv", "--top_k", 2) == 2
    assert "--threshold chooses" in capsys.readouterr().err


def test_features_are_timms(classifier, images, tmp_path):
    paths, mean = embed(classifier, images, tmp_path / "f.npz")
    _, first = embed(classifier, images, tmp_path / "f.npz", "--pool", "cls")
    tokens = by_timm(classifier, paths)[1]
    assert len(paths) == 7 and mean.dtype == np.float32
    close(tokens[:, 1:].mean(1), mean, 1e-5)
    close(tokens[:, 0], first, 1e-5)


def test_features_depend_on_nothing_but_the_image(mae, images, tmp_path):
    paths, whole = embed(mae, images, tmp_path / "f.npz", "--crop_pct", 0.8)
    for size in (1, 3):
        _, again = embed(mae, images, tmp_path / "f.npz", "--crop_pct", 0.8, "--batch_size", size)
        np.testing.assert_allclose(again, whole, atol=1e-5)
    np.save(tmp_path / "deep.npy", np.ones((9, 9), np.uint16))
    (tmp_path / "t.csv").write_text(f"path\ndeep.npy\n{paths[5]}\n")
    for data in (paths[5], tmp_path / "t.csv"):
        _, apart = embed(mae, data, tmp_path / "f.npz", "--crop_pct", 0.8)
        np.testing.assert_allclose(apart[-1], whole[5], atol=1e-5)
    assert len(apart) == 2
    assert abs(embed(mae, images, tmp_path / "f.npz")[1] - whole).max() > 1e-2


def test_workers_change_nothing(classifier, tmp_path):
    data = write_images(tmp_path / "data", {"a": 520}, (16, 16))
    (data / "a" / "300.png").write_bytes(b"")
    alone, helped = (
        embed(classifier, data, tmp_path / "f.npz", "--num_workers", count) for count in (0, 2)
    )
    assert alone[0] == helped[0] and len(alone[0]) == 519
    assert np.array_equal(alone[1], helped[1])


def test_flags_of_reading_and_precision_take_effect(classifier, tmp_path, capsys):
    file = tmp_path / "a.jpg"
    file.write_bytes(saved(picture(80, 80), "JPEG"))
    _, usual = embed(classifier, file, tmp_path / "f.npz")
    for flags in ("--no_fast_decode", "--pixel_type float32", "--precision bf16"):
        assert (
            1e-4
            < abs(embed(classifier, file, tmp_path / "f.npz", *flags.split())[1] - usual).max()
            < 0.3
        )
    assert command("embed", classifier, file, tmp_path / "f.npz", "--max_pixels", 6000) == 2
    assert "a.jpg: it has 80x80 pixels" in capsys.readouterr().err


def test_predictions_score_as_eval_does(data, tmp_path):
    run = train("finetune", data, tmp_path / "run", "--max_steps", 6)
    counts = {x.name: len(list(x.iterdir())) for x in sorted((data / "train").iterdir())}
    val = write_images(tmp_path / "mixed" / "val", counts, seed=7)
    for file in sorted((val / "ant").iterdir())[:5]:  # So that neither 0 nor 100 could pass.
        file.rename(val / "bee" / f"ant{file.name}")
    flags = ("--data_path", val.parent, "--output", tmp_path / "eval", "--device", "cpu")
    assert ipumae("finetune", "--eval", "--resume", run, *flags, "--crop_pct", 0.8) == 0
    rows = predict(run, val, tmp_path / "p.csv", "--crop_pct", 0.8, "--top_k", 4)
    right = np.mean([Path(row["path"]).parent.name == row["label"] for row in rows])
    assert 0.3 < right < 1
    assert summary(tmp_path / "eval")["eval"]["acc1"] == pytest.approx(100 * right, abs=1e-3)
    ranked = [list(row.values()) for row in rows]
    true = [float(row[row.index(Path(row[0]).parent.name) + 1]) for row in ranked]
    loss = summary(tmp_path / "eval")["eval"]["loss"]
    assert loss == pytest.approx(-np.log(true).mean(), abs=2e-6)


def test_names_stay_text(tmp_path, monkeypatch, capsys):
    weights = weights_file(tmp_path, classes=("=1+1", "@SUM(A1)", '-a,"b"'))
    names = ["+x.png", "=cmd.png", 'a,"b".png', "a;=1.png", "b\rc.png", "c\nd.png", "猫.png"]
    for name in [*names, os.fsdecode(b"\xff.png")]:
        (tmp_path / name).write_bytes(saved(picture(), "PNG"))
    monkeypatch.chdir(tmp_path)
    rows = predict(weights, "*.png", "p.csv", "--top_k", 3)
    assert "--bom" in capsys.readouterr().out
    assert [row["path"] for row in rows] == ["'+x.png", "'=cmd.png", *names[2:], r"\udcff.png"]
    assert set(list(rows[0].values())[1::2]) == {"'=1+1", "'@SUM(A1)", '\'-a,"b"'}
    with open("p.csv", newline="", encoding="utf-8") as file:  # As a German spreadsheet splits it.
        assert not [c for row in csv.reader(file, delimiter=";") for c in row if c[:1] == "="]

    assert command("predict", weights, "猫.png", "p.tsv", "--bom") == 0
    assert Path("p.tsv").read_text("utf-8").startswith("\ufeffpath\tlabel\tprobability\n猫.png\t")
    assert all(map(os.path.isfile, embed(weights, "*.png", "f.npz")[0]))


def test_the_picture_follows_count_seed_and_mask_ratio(mae, images, tmp_path):
    def drawn(*flags):
        assert command("reconstruct", mae, images, tmp_path / "r.png", *flags) == 0
        return np.asarray(Image.open(tmp_path / "r.png"))

    def grey(sheet):
        return (sheet == 128).all(2).sum() / (128 * 128)  # In tiles.

    usual = drawn("--count", 2)
    assert grey(usual) == pytest.approx(2 * 0.75, abs=0.01)
    assert grey(drawn("--mask_ratio", 0.5)) == pytest.approx(7 * 0.5, abs=0.01)
    assert np.array_equal(drawn("--count", 2), usual)
    assert not np.array_equal(drawn("--count", 2, "--seed", 1), usual)


@pytest.mark.parametrize(
    ("name", "kind", "flags", "message"),
    [
        ("predict", "mae", "", "ipumae finetune --finetune"),
        ("reconstruct", "classifier", "", "no decoder"),
        ("predict", "classifier", "--threshold 0.3", "one label an image"),
        ("reconstruct", "mae", "--mask_ratio 0.99", "leaves 0 of 16"),
        ("embed", "mae", "--bands 0 1", "these weights take 3"),
        ("embed", "mae", "--replica 2", "applies to the IPU"),
        ("embed", "mae", "--device ipu", "PopTorch"),
    ],
)
def test_refusals(request, images, tmp_path, capsys, name, kind, flags, message):
    output = tmp_path / f"out.{SUFFIXES[name]}"
    assert command(name, request.getfixturevalue(kind), images, output, *flags.split()) == 2
    assert message in capsys.readouterr().err and not os.listdir(tmp_path)


def test_reconstruct_refuses_several_ranks(mae, images, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert command("reconstruct", mae, images, tmp_path / "r.png") == 2
    assert "runs in one process" in capsys.readouterr().err


def test_a_bad_output_is_noticed_before_the_weights_are_read(each, images, tmp_path, capsys):
    name, _, output = each
    output.mkdir()
    (tmp_path / "file").touch()
    for path in (output, tmp_path / "file" / output.name, tmp_path / "out.safetensors"):
        assert command(name, tmp_path / "absent", images, path) == 2
        assert str(path) in capsys.readouterr().err


def test_with_nothing_readable_an_earlier_result_stands(each, tmp_path, capsys):
    name, weights, output = each
    output.write_text("earlier")
    (tmp_path / "bad").mkdir()
    for file in ("a.png", "b.jpg"):
        (tmp_path / "bad" / file).write_text("text")
    assert command(name, weights, tmp_path / "bad", output, "--overwrite") == 2
    assert "none of the 2 images" in capsys.readouterr().err
    assert output.read_text() == "earlier" and sorted(os.listdir(tmp_path)) == ["bad", output.name]


def test_the_data_is_never_replaced(classifier, mae, images, tmp_path, capsys):
    data, table = shutil.copytree(images, tmp_path / "data"), tmp_path / "t.csv"
    table.write_text("path\ndata/a/000.png\n")
    (tmp_path / "link.csv").symlink_to(table)
    assert ipumae("pack", "--data_path", data, "--output", tmp_path / "pack") == 0
    for name, weights, source, output in (
        ("predict", classifier, table, data / ".." / "t.csv"),
        ("predict", classifier, tmp_path / "link.csv", table),
        ("embed", mae, tmp_path / "pack", tmp_path / "pack" / "index.npz"),
        ("reconstruct", mae, data, data / "b" / "001.png"),
    ):
        before = output.read_bytes()
        assert command(name, weights, source, output) == 2
        assert "would replace" in capsys.readouterr().err and output.read_bytes() == before
    for _ in range(2):
        assert command("reconstruct", mae, data, data / "r.png") == 0
        assert "of 7 images" in capsys.readouterr().out


def test_an_output_that_is_not_finite_is_no_prediction(classifier, images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    np.save(data / "huge.npy", np.pad(np.full((2, 2), 3e38, np.float32), 7))
    assert len(predict(classifier, data, tmp_path / "p.csv")) == 7
    assert "huge.npy: the model's output for it is not finite" in capsys.readouterr().err


def test_progress_is_shown_without_a_terminal(classifier, images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(counter, "monotonic", itertools.count(0, 6).__next__)
    embed(classifier, images, tmp_path / "f.npz", "--batch_size", 2)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.endswith("left")]
    assert lines == ["4/7 images, 0.3 images/s, 00:09 left"]


def test_results_are_streamed_and_whole_or_absent(tmp_path):
    def batches():
        for number in range(200):
            yield [f"{'x' * 200}{number}"] * 50, np.full((50, 512), number, np.float32)

    rows = ([path, 0.5] for paths, _ in batches() for path in paths)
    tracemalloc.start()
    assert result_files.write_features(tmp_path / "f.npz", batches) == 10_000
    assert result_files.write_table(tmp_path / "p.csv", ["path", "probability"], rows) == 10_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 < min(file.stat().st_size for file in tmp_path.iterdir()) / 2

    def interrupted():
        yield next(batches())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        result_files.write_features(tmp_path / "f.npz", iter([batches(), interrupted()]).__next__)
    assert sorted(os.listdir(tmp_path)) == ["f.npz", "p.csv"]
    with np.load(tmp_path / "f.npz") as arrays:
        assert arrays["paths"][-1] == f"{'x' * 200}199"
        assert np.array_equal(arrays["features"][:, 7], np.arange(200).repeat(50))


def test_check_prints_only_json(images, capsys):
    assert ipumae("check", "--data_path", images, "--json") == 0
    assert json.loads(capsys.readouterr().out)["images"] == 7


@pytest.fixture
def double(monkeypatch, tmp_path):
    """The flags that choose the PopTorch double, which no later test may find."""
    monkeypatch.syspath_prepend(ROOT / "tests" / "doubles")
    yield ("--device", "ipu", "--cache_dir", tmp_path / "cache", "--batch_size", 2)
    for name in [name for name in sys.modules if name.split(".")[0] in ("poptorch", "popdist")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("flags", "tolerance"), [("", 1e-5), ("--ipus 2 --replica 2", 1e-5), ("--precision fp16", 0.03)]
)
def test_the_ipu_backend_agrees(
    classifier, mae, images, tmp_path, double, capsys, flags, tolerance
):
    def results(*flags):
        rows = predict(classifier, images, tmp_path / "p.csv", "--heatmaps", tmp_path / "m", *flags)
        maps = [np.asarray(Image.open(file), int) for file in sorted((tmp_path / "m").iterdir())]
        assert command("reconstruct", mae, images, tmp_path / "r.png", *flags) == 0
        sheet = np.asarray(Image.open(tmp_path / "r.png"), int)
        features = embed(mae, images, tmp_path / "f.npz", *flags)[1]
        return [float(row["probability"]) for row in rows], features, sheet, maps

    ours, theirs = results(*double, *flags.split()), results()
    assert capsys.readouterr().out.count("Device: ipu") == 3
    for got, expected, limit in zip(ours, theirs, (tolerance, tolerance, 1, 1)):
        assert abs(np.subtract(got, expected)).max() <= limit


def test_a_model_on_the_ipu_serves_many_calls_and_keeps_its_network(mae, images, double):
    model = load(mae, device="ipu", precision="fp16", cache_dir=double[3])
    first = model.embed(images).features
    assert len(model.reconstruct(images)) == 7
    assert np.array_equal(model.embed(images).features, first)
    assert same_tensors(model.network.state_dict(), load_weights(mae).tensors)


@pytest.mark.hub
def test_predict_agrees_with_the_pipeline_of_transformers(tmp_path):
    import transformers

    name, file = "google/vit-base-patch16-224", tmp_path / "a.png"
    hub_folder(name)
    file.write_bytes(saved(picture(300, 410), "PNG"))
    pipeline = transformers.pipeline("image-classification", name, device="cpu")
    theirs = pipeline(str(file), top_k=3)
    (row,) = predict(name, file, tmp_path / "p.csv", "--top_k", 3)
    cells, scores = list(row.values()), [each["score"] for each in theirs]
    assert cells[1::2] == [each["label"] for each in theirs]
    assert list(map(float, cells[2::2])) == pytest.approx(scores, abs=1e-3)
