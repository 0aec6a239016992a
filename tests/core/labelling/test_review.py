"""`review`: planted wrong labels, a table that can be passed back, and copies across splits."""

import csv
import os
import shutil

import numpy as np
import pytest
from support import ipumae, train, write_images
from support.small_runs import refusal

from ipumae.util.data.opening import open_data

CLASSES = ("=ant", "<i>bee", "cat", "dog")


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """200 labels of which ten are wrong, and 40 images with none."""
    folder = tmp_path_factory.mktemp("review")
    write_images(folder / "photos", dict.fromkeys(CLASSES, 60))
    files = [x for x in sorted(folder.glob("photos/*/*")) if int(x.stem) < 50]
    wrong = set(files[::20])
    labels = [CLASSES[CLASSES.index(x.parent.name) - (x in wrong)] for x in files]
    write(folder / "labels.csv", [("path", "label"), *zip(files, labels)])
    return folder, {str(x) for x in wrong}


@pytest.fixture(scope="module")
def mae(spoilt):
    return train("pretrain", spoilt[0] / "photos", spoilt[0] / "mae", "--max_steps", 2)


def reviewing(weights, data, output, *flags):
    return ["review", "--weights", weights, "--data_path", data, "--output", output, *flags]


@pytest.mark.parametrize("kind", ["mae", "fine-tuned", "from nothing"])
def test_planted_wrong_labels_come_first(kind, spoilt, mae, tmp_path, capsys):
    (folder, wrong), weights = spoilt, mae
    if kind != "mae":
        flags = ("--max_steps", 3, *["--finetune", mae] * (kind == "fine-tuned"))
        weights = train("finetune", folder / "labels.csv", tmp_path / "run", *flags)
    capsys.readouterr()
    assert ipumae(*reviewing(weights, folder / "labels.csv", tmp_path / "out")) == 0
    assert ("may have learnt the wrong labels" in capsys.readouterr().err) == (
        kind == "from nothing"
    )
    rows = rows_of(tmp_path / "out/suspect_labels.csv")
    assert list(rows[0]) == ["path", "label", "suggested", "score"] and len(rows) == 200
    assert {row["path"] for row in rows[:10]} == wrong
    for row in rows[:10]:
        assert row["suggested"].lstrip("'") == os.path.basename(os.path.dirname(row["path"]))
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert "'=ant" in {row["label"] for row in rows}
    assert rows_of(tmp_path / "out/label_next.csv") == []


def test_the_images_to_label_are_new_and_their_table_can_be_passed_back(
    spoilt, mae, tmp_path, capsys
):
    folder = spoilt[0]
    argv = reviewing(
        mae, folder / "labels.csv", tmp_path, "--unlabelled", folder / "photos", "--count", 8
    )
    assert ipumae(*argv) == ipumae(*argv) == 0
    rows = rows_of(tmp_path / "label_next.csv")
    assert len({row["path"] for row in rows}) == 8 and {row["label"] for row in rows} == {""}
    assert all(int(os.path.basename(row["path"])[:3]) >= 50 for row in rows)
    page = (tmp_path / "review.html").read_text()
    assert page.count("<img") == 16 and "<i>bee" not in page

    for name, count in (("label_next_all.csv", 208), ("label_next.csv", 8)):
        table = rows_of(tmp_path / name)
        filled = [{**row, "label": row["label"] or "cat"}.values() for row in table]
        write(tmp_path / name, [table[0], *filled])
        data = open_data(str(tmp_path / name), labelled=True)
        assert len(data.train) == count and set(data.classes) <= set(CLASSES)
        assert "it has been edited" in refusal(capsys, *argv)


def test_a_copy_across_splits_is_named_and_a_packs_images_are_written_out(
    data, mae, tmp_path, capsys
):
    copy = shutil.copytree(data, tmp_path / "data")
    shutil.copy(copy / "train/cat/003.png", copy / "val/cat/copy.png")
    np.savez(
        tmp_path / "pool.npz",
        images=np.random.default_rng(0).integers(0, 255, (9, 32, 32, 3), np.uint8),
    )
    flags = ("--unlabelled", tmp_path / "pool.npz", "--count", 2)
    assert ipumae(*reviewing(mae, copy, tmp_path / "out", *flags)) == 0
    warning = capsys.readouterr().err
    assert "val split: 1 of its" in warning and "cat/003.png" in warning and "copy.png" in warning
    assert [os.path.isfile(x["path"]) for x in rows_of(tmp_path / "out/label_next.csv")] == [
        True
    ] * 2


def test_a_wrong_number_comes_first(spoilt, mae, tmp_path):
    files = sorted(spoilt[0].glob("photos/*/00*"))
    values = [1e-6 * CLASSES.index(x.parent.name) for x in files]
    values[7] += 4e-6
    write(
        tmp_path / "t.csv",
        [("path", "label"), *zip(files, values), (next(spoilt[0].glob("photos/*/059*")), "")],
    )
    assert ipumae(*reviewing(mae, tmp_path / "t.csv", tmp_path / "out", "--regression")) == 0
    first = rows_of(tmp_path / "out/suspect_labels.csv")[0]
    assert first["path"] == str(files[7])
    assert float(first["suggested"]) == pytest.approx(values[7] - 4e-6, abs=1e-6)
    assert len(rows_of(tmp_path / "out/label_next.csv")) == 1
