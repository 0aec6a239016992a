"""Labels that are numbers, and tables that are filled in and passed back."""

import csv
import json

import numpy as np
import pytest
from support.source_files import contents, make_tar, make_tree, png_of

from ipumae.core.commands import check
from ipumae.util.data.choices import Choices
from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.opening import list_source, open_data
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.data.samples import ArraySamples
from ipumae.util.data.splitting import hold_out, take_labels
from ipumae.util.errors import UserError
from ipumae.util.io.text import spreadsheet_safe

IMAGES = np.zeros((3, 4, 4), np.uint8)
VALUES = [-1.0, 0.25, 1e6]


def table(path, *rows):
    path.parent.mkdir(exist_ok=True)
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([[spreadsheet_safe(str(cell)) for cell in row] for row in rows])
    return str(path)


def column(folder, cells, heading="age"):
    names = [f"{n}.png" for n in range(len(cells))]
    make_tree(folder, *names)
    return table(folder / "t.csv", ("path", heading), *zip(names, cells))


def numbers(path, **flags):
    return open_data(str(path), labelled=True, regression=True, **flags)


@pytest.mark.parametrize(
    "cells, expected",
    [
        ("1|-2.5|+.5|3.|-1e-3|\u22124|\uff11\uff12|[7]", [1, -2.5, 0.5, 3, -0.001, -4, 12, 7]),
        ("1,5|1,250|1.250|2.000,75|1\xa0000", [1.5, 1.25, 1250, 2000.75, 1000]),
        ("1.5|1,250|1.250|2,000.75|1'000", [1.5, 1250, 1.25, 2000.75, 1000]),
        ("1.250|2.125", [1.25, 2.125]),
        ("0,125|2,125", [0.125, 2.125]),
        ("950|1,250", [950, 1250]),
        ("$1,250|-$3", [1250, -3]),
        ("(3.75)|2", [-3.75, 2]),
        ("12%|7.5 %", [12, 7.5]),
        ("1||NA|#DIV/0!|2", [1, 2]),
    ],
)
def test_numbers_as_people_save_them(tmp_path, cells, expected):
    data = numbers(column(tmp_path, cells.split("|")))
    assert data.classes == ("age",)
    assert data.train.labels.dtype == np.float64
    assert data.train.labels.tolist() == expected


@pytest.mark.parametrize(
    "cells, message",
    [
        *(
            (f"1|{odd}|2", f"age of .*1.png is '{odd}', which is not a number")
            for odd in ("old", "inf", "1e999", "3 kg", "1_0", "1;2", "-", "1.2.3")
        ),
        ("1,250|2,125", "'1,250', which could be 1250 or 1.25"),
        ("12%|0.3", "same unit"),
        ("cat|dog", "no column of numbers"),
    ],
)
def test_a_cell_that_is_no_number_is_named(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        numbers(column(tmp_path, cells.split("|")))


def test_ignored_and_repeated_numbers(tmp_path, caplog):
    make_tree(tmp_path, *(f"{name}.png" for name in "abcde"))
    rows = zip((f"{name}.png" for name in "aabbcde"), ("1", "1.0", "2", "3", "-999.0", "?", "5"))
    data = numbers(table(tmp_path / "t.csv", ("path", "label"), *rows), ignore_labels=["-999", "?"])
    np.testing.assert_array_equal(data.train.labels, [1, np.nan, np.nan, 5])
    assert "conflict" in caplog.text and "b.png" in caplog.text


def test_the_column_of_numbers_is_found_or_offered(tmp_path):
    make_tree(tmp_path, "a.png", "b.png")
    rows = [
        ("path", "id", "kind", "mass", "age"),
        ("a.png", 7, "x", 1.5, 3),
        ("b.png", 9, "z", 2, 4),
    ]
    assert numbers(table(tmp_path / "t.csv", *(row[:4] for row in rows))).classes == ("mass",)
    with pytest.raises(UserError, match=r"(?s)--label_column mass.*--label_column age"):
        numbers(table(tmp_path / "t.csv", *rows))
    with pytest.raises(UserError, match="takes one column"):
        numbers(tmp_path / "t.csv", label_column=["mass", "age"])


@pytest.mark.parametrize("form", ["npz", "shards", "folders", "parquet", "arrays", "pack"])
def test_every_source_holds_numbers(tmp_path, form):
    path, name = tmp_path / f"data.{form}", "value"
    if form == "npz":
        np.savez(path, x=IMAGES, y=np.array(VALUES, np.float32)[:, None])
    elif form == "shards":
        labels = {"0.cls": b"-1", "1.txt": b"0.25\n", "2.json": b'{"value": 1e6}'}
        path = make_tar(
            tmp_path / "a.tar", {**{f"{n}.png": png_of("") for n in range(3)}, **labels}
        )
    elif form == "folders":
        make_tree(path, *(f"{value}/a.png" for value in VALUES))
    elif form == "parquet":
        arrow, name = pytest.importorskip("pyarrow"), "mass"
        content = arrow.table({"image": [png_of("")] * 3, "mass": VALUES})
        pytest.importorskip("pyarrow.parquet").write_table(content, path)
    elif form == "arrays":
        write_pack(path, dataset_from_arrays({"train": (IMAGES, np.array(VALUES))}))
    else:
        write_pack(path, list_source(column(tmp_path, VALUES), Choices(regression=True)))
        name = "age"
    data = numbers(path)
    assert (data.classes, data.train.labels.tolist()) == ((name,), VALUES)


def test_arrays_of_floats_index_several_classes_and_else_are_numbers(tmp_path):
    def made(labels, classes):
        return dataset_from_arrays({"train": (IMAGES, np.array(labels))}, classes)

    for labels, classes in (([0.0, 1.0, -1.0], ["a", "b"]), ([0.0, 0.0, 0.0], ["a"])):
        found = made(labels, classes).train.labels
        assert (found.dtype, found.tolist()) == (np.int32, labels)
    with pytest.raises(ValueError, match="regression"):
        made([0, 0.5, 1], ["a", "b"])
    write_pack(tmp_path / "p", made([3, np.nan, 0.1], ["age"]))
    data = numbers(tmp_path / "p")
    assert data.classes == ("age",)
    np.testing.assert_array_equal(data.train.labels, [3, np.nan, 0.1])


@pytest.mark.parametrize("seed", range(3))
def test_splits_of_numbers_cover_every_quantile(seed):
    labels = np.append(np.random.default_rng(seed).permutation(100) ** 3.0, [np.nan] * 5)
    samples = ArraySamples(np.zeros((105, 1, 1)), labels)
    for chosen in (hold_out(samples, 0.1, seed)[1], take_labels(samples, 10, seed)):
        assert sorted(np.cbrt(labels[chosen]).round() // 10) == list(range(10))
    assert len(hold_out(samples.subset(range(2)), 0.1, seed)[1]) == 1


def test_check_describes_numbers_and_suggests_the_flag(tmp_path, capsys):
    path = column(tmp_path, [0.5, 1, 3], "label")
    assert check.main(["--data_path", path, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "--regression" in report["commands"]["finetune"]
    assert "--regression" in report["warnings"][0]
    assert check.main(["--data_path", path, "--regression", "--json", f"{tmp_path}/a.json"]) == 0
    found = json.loads((tmp_path / "a.json").read_text())["numbers"]["train"]
    assert (found["count"], found["median"], found["mean"]) == (3, 1, 1.5)
    assert "median" in capsys.readouterr().out


@pytest.mark.parametrize("multi_label", [None, True])
def test_a_table_that_is_half_filled_in_joins_the_earlier_one(tmp_path, multi_label):
    make_tree(tmp_path, "a.png", "b.png", "new/-c.png", "new/d.png", "new/e.png")
    old = ("image", "dx", "split"), ("a.png", "=x", "train"), ("b.png", "=x", "val")
    new = (tmp_path / "new/-c.png", "=x"), ("../new/d.png", "y"), ("../new/e.png", "")
    table(tmp_path / "train.csv", *old)
    alone = table(tmp_path / "review/label_next.csv", ("path", "label"), *new)
    both = f"{tmp_path}/{{train.csv,review/label_next.csv}}"
    for path, expected in ((alone, ["=x", "y"]), (both, ["=x", "=x", "y"])):
        data = open_data(path, labelled=True, multi_label=multi_label)
        found = list(contents(data)["train"].values())
        assert found == [{name} if multi_label else name for name in expected]
        assert all(data.train.read(index) for index in range(len(found)))


def test_predictions_inside_the_data_are_not_its_labels(tmp_path):
    column(tmp_path, [1.5, 2.5])
    table(tmp_path / "out/p.csv", ("path", "value"), ("../0.png", 7), ("../1.png", 8))
    heads = ("path", "label", "suggested", "score")
    table(tmp_path / "out/suspect_labels.csv", heads, ("../0.png", 1.5, 7, 0.5))
    assert numbers(tmp_path).train.labels.tolist() == [1.5, 2.5]
