"""No command replaces a file that it reads, nor unasked one that is the user's."""

import csv
import os

import numpy as np
import pytest
from support import ipumae, pasted, tiny, write_images
from support.fits import write_rows
from support.results import command, weights_file
from support.small_runs import refusal

from ipumae import api


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", {"a": 12, "b": 12}, (16, 16))
    weights_file(tmp_path)
    weights_file(tmp_path, "mae")


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("source", ["d/{train,valid}.csv", "d/*.csv", "link.csv", "."])
def test_a_table_that_is_read_is_not_replaced_even_when_asked(source, tmp_path, capsys):
    os.mkdir("d")
    os.symlink("d/valid.csv", "link.csv")
    for n, name in enumerate(("train", "valid")):
        write_rows(f"d/{name}.csv", [("path", "label"), (tmp_path / f"photos/a/00{n}.png", "a")])
    before = rows_of("d/valid.csv")
    assert command("predict", "classifier.safetensors", source, "d/valid.csv", "--overwrite") == 2
    assert "--data_path reads" in capsys.readouterr().err and rows_of("d/valid.csv") == before


@pytest.mark.parametrize(
    "words",
    [
        "predict --weights classifier.safetensors --data_path photos --output out.csv",
        "embed --weights mae.safetensors --data_path photos --output out.npz",
        "reconstruct --weights mae.safetensors --data_path photos --output out.png",
        "check --data_path photos --json out.json",
        "report run --output out.html",
    ],
    ids=lambda words: words.split()[0],
)
def test_only_our_own_unedited_file_is_replaced(words, tmp_path, capsys):
    argv, output = words.split(), tmp_path / words.split()[-1]
    if argv[0] == "report":
        assert ipumae(*tiny("pretrain", "photos", "run", "--max_steps", 1)) == 0
    output.write_text("mine")
    assert "--overwrite" in refusal(capsys, *argv) and output.read_text() == "mine"
    assert ipumae(*argv, "--overwrite") == ipumae(*argv) == 0
    output.write_bytes(edited := output.read_bytes() + b"\n")
    assert "edited" in refusal(capsys, *argv) and output.read_bytes() == edited


def test_a_picture_among_the_heat_maps_is_kept(tmp_path):
    argv = ("predict", "classifier.safetensors", "photos/a/000.png", "p.csv", "--heatmaps", "maps")
    assert command(*argv) == command(*argv) == 0
    (picture,) = tmp_path.glob("maps/*")
    picture.write_text("mine")
    assert command(*argv) == 2 and picture.read_text() == "mine"


def test_a_run_leaves_a_projects_own_config_alone(tmp_path, capsys):
    (tmp_path / "config.yml").write_text("epochs: 1  # Mine.\n")
    flags = ("--config", "config.yml", "--data_path", "photos", "--output", ".")
    assert "config.yml is not a run's" in refusal(capsys, "pretrain", *flags)


def test_write_pack_replaces_a_pack_only_when_told_to():
    data = api.open_data("photos", labelled=True)
    api.write_pack("pack", data)
    with pytest.raises(api.UserError, match="already a pack"):
        api.write_pack("pack", data)
    assert api.write_pack("pack", data, overwrite=True)["images"]["train"] == 24


def reviewing(data, *flags):
    words = ("review", "--weights", "mae.safetensors", "--output", "out", "--count", 3)
    return (*words, "--data_path", data, *flags)


def test_a_reviews_pictures_keep_their_content_and_its_typed_labels_stay(tmp_path, capsys):
    seen = {}
    for seed in range(2):
        pixels = np.random.default_rng(seed).integers(0, 256, (6, 16, 16, 3), np.uint8)
        np.savez("pool.npz", images=pixels)
        assert ipumae(*(argv := reviewing("photos", "--unlabelled", "pool.npz"))) == 0
        for path in tmp_path.glob("out/images/*"):
            assert seen.setdefault(path, path.read_bytes()) == path.read_bytes()
    assert len(seen) == 6
    filled = [[cell or "a" for cell in row] for row in rows_of("out/label_next_all.csv")]
    write_rows("out/label_next_all.csv", filled)
    os.utime("out/label_next.csv", (2e9, 2e9))
    assert "edited" in refusal(capsys, *argv) and rows_of("out/label_next_all.csv") == filled


def test_the_next_table_is_the_users_own_with_more_rows(tmp_path):
    files = sorted(map(str, tmp_path.glob("photos/*/*")))
    rows = [[x, f"p{n // 2}", str(n % 2), str(n % 3 - 1), ""] for n, x in enumerate(files[:16])]
    header = ["image", "patient_id", "rust", "mould", "exclude"]
    rows[0][-1] = "rust"
    write_rows("t.csv", [header, *rows])
    assert ipumae(*reviewing("t.csv", "--unlabelled", "photos")) == 0
    found = rows_of("out/label_next_all.csv")
    assert found[:17] == [[*header, "picked", "suggested"], *([*x, "", ""] for x in rows)]
    assert [x[1:5] for x in found[17:]] == [[""] * 4] * 3
    before, after = (api.open_data(x, labelled=True) for x in ("t.csv", "out/label_next_all.csv"))
    assert np.array_equal(before.train.labels, after.train.labels)


def test_the_command_of_a_review_works_as_pasted(tmp_path, capsys):
    files = sorted(tmp_path.glob("photos/*/*"))[::2]
    write_rows("t.csv", [("path", "mass", "age"), *((x, n / 3, n) for n, x in enumerate(files))])
    flags = ("--regression", "--label_column", "mass", "--unlabelled", "photos")
    assert ipumae(*reviewing("t.csv", *flags)) == 0
    words = pasted(capsys.readouterr().out, "fit")
    assert ipumae(*words, "--weights", "none", "--time_limit", "0.01s") == 0
    assert "--unlabelled" in words and api.load("out/fit").spec.regression
