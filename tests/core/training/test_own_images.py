"""Images as people have them, from the files through training to the results."""

import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import ipumae, losses, summary, tiny, train, write_images
from support.images import LOSSLESS, picture, saved
from support.results import command, embed, predict, weights_file

from ipumae.api import load
from ipumae.core.models.vit.patches import Patches
from ipumae.util.data.codecs.decoding import read_header
from ipumae.util.data.folders.storage import FileSamples
from ipumae.util.data.strings import Names

BRIEF = ("--max_steps", 2, "--batch_size", 4)


def write_tiles(folder, tile, count=8):
    """Two class folders of TIFFs."""
    for index in range(count):
        (folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        path = folder / "ab"[index % 2] / f"{index}.tif"
        tifffile.imwrite(path, tile(index), photometric="minisblack", planarconfig="contig")
    return folder


def test_every_lossless_form_gives_the_same_features(tmp_path):
    (tmp_path / "forms").mkdir()
    for name, content in {**LOSSLESS, "z other": saved(picture(seed=1), "PNG")}.items():
        (tmp_path / "forms" / f"{name}.PNG").write_bytes(content)
    weights = weights_file(tmp_path, "mae", crop_pct=0.875)
    paths, features = embed(weights, tmp_path / "forms", tmp_path / "f.npz")
    assert len(paths) == len(LOSSLESS) + 1
    plain = [read_header(Path(path).read_bytes()).dtype == np.uint8 for path in paths[:-1]]
    assert np.ptp(features[:-1][plain], axis=0).max() < 1e-5 < sum(plain) < len(plain)
    rounding = np.ptp(features[:-1], axis=0).max()  # Only 8-bit files are rounded when resized.
    assert rounding < 5e-3 and abs(features[-1] - features[0]).max() > 20 * rounding
    _, unrounded = embed(weights, tmp_path / "forms", tmp_path / "f.npz", "--pixel_type", "float32")
    assert np.ptp(unrounded[:-1], axis=0).max() < 1e-5


def test_a_deep_ramp_reaches_the_model_alike_in_training_evaluation_and_prediction(
    tmp_path, monkeypatch
):
    ramp = np.linspace(0, 4095, 1024).round().astype(np.uint16).reshape(32, 32)
    for split in ("train", "val"):
        for name in "ab":
            folder = tmp_path / "data" / split / name
            folder.mkdir(parents=True)
            Image.fromarray(ramp).save(folder / "0.png")
            tifffile.imwrite(folder / "1.tif", ramp, byteorder=">")
    seen, forward = [], Patches.forward

    def watched(self, images, *rest):
        if not images.requires_grad:  # The report's heat maps also run a faded copy.
            seen.append((self.training, images.numpy().copy()))
        return forward(self, images, *rest)

    monkeypatch.setattr(Patches, "forward", watched)
    whole = ("--crop_scale", 1, 1, "--crop_ratio", 1, 1, "--hflip", 0, "--in_chans", 1)
    run = train("finetune", tmp_path / "data", tmp_path / "run", *BRIEF, *whole)
    assert {training for training, _ in seen} == {True, False}
    calls = len(seen)
    assert len(predict(run, tmp_path / "data" / "val", tmp_path / "p.csv", "--batch_size", 4)) == 4
    assert len(seen) > calls
    for _, images in seen:
        assert abs(images[..., 0] * 65535 - ramp).max() < 0.01
    assert load(run, device="cpu").spec.mean == pytest.approx([ramp.mean() / 65535], 1e-3)


def test_bands_are_chosen_stored_and_checked(tmp_path, capsys):
    rng, levels = np.random.default_rng(0), 1000 * np.arange(1, 14)
    tiles = (levels + rng.integers(-500, 500, (8, 32, 32, 13))).astype(np.uint16)
    data = write_tiles(tmp_path / "data", tiles.__getitem__)
    first = train("pretrain", data, tmp_path / "first", *BRIEF, "--bands", 3, 2, 1)
    run = train("finetune", data, tmp_path / "run", *BRIEF, "--finetune", first)
    model = load(run, device="cpu")
    assert model.spec.bands == (3, 2, 1)
    chosen = tiles[..., [3, 2, 1]] / 65535
    assert model.spec.mean == pytest.approx(chosen.mean((0, 1, 2)), 1e-3)
    assert model.spec.std == pytest.approx(chosen.std((0, 1, 2)), 1e-2)

    four = write_tiles(tmp_path / "four", lambda _: tiles[0, :, :, :4], 1) / "a" / "0.tif"
    assert command("predict", run, four, tmp_path / "p.csv") == 2
    assert "0.tif: expected 13 bands, found 4" in capsys.readouterr().err
    four = four.rename(data / "four.tif")
    rows = predict(run, data, tmp_path / "p.csv")
    assert len(rows) == 8 and "four.tif: expected 13 bands, found 4" in capsys.readouterr().err
    (row,) = predict(run, four, tmp_path / "p.csv", "--bands", 3, 2, 1)
    assert float(row["probability"]) == pytest.approx(float(rows[0]["probability"]), abs=2e-6)
    assert command("reconstruct", first, data, tmp_path / "r.png") == 0


def test_a_wide_input_is_not_transposed(tmp_path, capsys):
    data = write_images(tmp_path / "data", {"a": 6, "b": 6}, (32, 64))
    wide = (*BRIEF, "--input_size", 32, 64)
    first = train("pretrain", data, tmp_path / "first", *wide)
    run = train("finetune", data, tmp_path / "run", *wide, "--finetune", first)
    assert load(run, device="cpu").spec.grid == (4, 8)
    assert len(predict(run, data, tmp_path / "p.csv")) == 12

    file = data / "a" / "000.png"
    result = load(first, device="cpu").reconstruct(file)
    original = np.asarray(Image.open(file))
    assert np.array_equal(np.rint(result.original[0] * 255), original)
    cells = result.masked[0].reshape(4, 8, 8, 8).mean((1, 3))
    assert sorted(cells.flat) == [0] * 8 + [1] * 24
    assert np.array_equal((result.rebuilt != result.original).any(3), result.masked)
    assert command("reconstruct", first, file, tmp_path / "r.png") == 0
    sheet = np.asarray(Image.open(tmp_path / "r.png"))
    assert original[0].repeat(2, 0).tobytes() in sheet.tobytes()

    assert ipumae(*tiny("pretrain", data, tmp_path / "odd", "--input_size", 30, 64)) == 2
    assert "24x64 and 32x64" in capsys.readouterr().err


def test_litter_is_ignored_and_bad_files_are_reported(tmp_path, capsys):
    data = tmp_path / "data"
    good = [data / "ab"[n % 2] / ("deep/" * (n % 3)) / f"{n:02d}.JPG" for n in range(50)]
    for seed, path in enumerate(good):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(saved(picture(seed=seed), "JPEG"))
    (data / "a" / "cut.jpg").write_bytes(good[0].read_bytes()[:-300])
    for name in ("b/empty.jpg", ".DS_Store", "a/._a.jpg", "notes.txt"):
        (data / name).touch()

    run = train("pretrain", data, tmp_path / "run", "--epochs", 1)
    log = (run / "log.txt").read_text()
    assert "Found 52 images" in log and "ignored 3 other files" in log
    assert log.count("cut.jpg") == log.count("empty.jpg") == 1
    capsys.readouterr()

    paths, features = embed(run, data, tmp_path / "f.npz")
    warnings = capsys.readouterr().err
    assert "cut.jpg: the JPEG is cut short" in warnings and "empty.jpg: the file is" in warnings
    assert "2 of 52 images were left out" in warnings
    assert sorted(paths) == sorted(map(str, good))
    np.testing.assert_allclose(features, load(run, device="cpu").embed(paths).features, atol=1e-5)

    weights = weights_file(tmp_path, classes=("a", "b"))
    flags = ("--data_path", data, "--output", tmp_path / "eval", "--device", "cpu")
    assert ipumae("finetune", "--eval", "--resume", weights, *flags) == 0
    assert summary(tmp_path / "eval")["eval"]["n"] == 50
    assert len(json.loads((tmp_path / "eval" / "scores.json").read_text())["unreadable"]) == 2

    for path in good:
        path.write_bytes(b"")
    assert ipumae(*tiny("pretrain", data, tmp_path / "none")) == 2


def test_no_data_is_filled_by_the_stated_rule(tmp_path, capsys):
    tiles = np.random.default_rng(0).uniform(2, 4, (8, 32, 32, 3)).astype(np.float32)
    tiles[1] = tiles[0]
    tiles[0, :4, :4], tiles[1, :4, :4] = np.nan, -9999
    data = write_tiles(tmp_path / "data", tiles.__getitem__)
    run = train("pretrain", data, tmp_path / "run", *BRIEF, "--nodata", -9999)
    model = load(run, device="cpu")
    assert np.isfinite(losses(run)).all() and model.spec.nodata == -9999
    valid = np.where(tiles == -9999, np.nan, tiles)
    assert model.spec.mean == pytest.approx(np.nanmean(valid, (0, 1, 2)), 1e-4)
    assert model.spec.std == pytest.approx(np.nanstd(valid, (0, 1, 2)), 1e-3)

    filled = np.where(np.isnan(tiles[0]), np.float32(model.spec.mean), tiles[0])
    paths, features = embed(run, data, tmp_path / "f.npz")
    for name in ("a/0.tif", "b/1.tif"):
        row = features[paths.index(str(data / name))]
        np.testing.assert_allclose(row, model.embed(filled).features[0], atol=1e-5)
    assert "far outside" not in capsys.readouterr().err

    unaware = weights_file(tmp_path)
    predict(unaware, data, tmp_path / "p.csv")
    assert "1.tif has values from" in capsys.readouterr().err
    rows = predict(unaware, data, tmp_path / "p.csv", "--nodata", -9999)
    assert not capsys.readouterr().err
    assert float(rows[0]["probability"]) == pytest.approx(float(rows[4]["probability"]), abs=2e-6)

    pack = tmp_path / "pack"
    assert ipumae("pack", "--data_path", data / "a", "--output", pack, "--size", 16) == 0
    assert command("embed", run, pack, tmp_path / "f.npz") == 2
    assert "shrunk without --nodata -9999" in capsys.readouterr().err


def test_a_million_files_cost_a_worker_under_100_mb():
    count = 1_000_000
    names = Names.of(f"train/n{n // 1000:08d}/n{n // 1000:08d}_{n:07d}.JPEG" for n in range(count))
    samples = FileSamples("/data/imagenet", names, np.zeros(count, np.int64))
    samples.labels, samples.groups = np.zeros((2, count), np.int32)
    sent = pickle.dumps(samples)  # What a spawned worker gets. A forked one shares the pages.
    tracemalloc.start()
    received = pickle.loads(sent)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(names.blob) < held < 100e6
    assert received.name(count - 1) == "/data/imagenet/train/n00000999/n00000999_0999999.JPEG"
