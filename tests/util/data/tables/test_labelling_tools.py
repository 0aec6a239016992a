"""The exports of labelling tools as they come, and our own tables as a spreadsheet saves them."""

import csv
import json
import os

import numpy as np
import pytest
from support import write_images
from support.fits import save, write_rows
from support.results import predict, weights_file

from ipumae.util.data.opening import open_data
from ipumae.util.errors import UserError

LABELS = {"a.png": "cat", "b.png": "café", "c.png": "cat"}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")


@pytest.fixture
def folder(tmp_path):
    for n, name in enumerate([*LABELS, "d.png", "e.png"]):
        save(tmp_path / "data" / name, np.full((4, 4), n))
    return tmp_path


def labels_of(path, **flags):
    data = open_data(str(path), labelled=True, **flags)
    names = (os.path.basename(x) for x in data.train.names)
    if data.train.labels.ndim == 2:
        found = ({data.classes[n] for n in np.flatnonzero(x)} for x in data.train.labels)
        return dict(zip(names, found))
    return dict(zip(names, (data.classes[n] for n in data.train.labels)))


def task(name, *notes):
    data = {"image": f"/data/upload/3/0a1b2c3d-{name}"}
    return {"id": 1, "annotations": notes, "data": data, "total_annotations": len(notes)}


def note(*choices, **more):
    result = {"value": {"choices": choices}, "from_name": "animal", "type": "choices"}
    return {"result": [result], "was_cancelled": False, **more}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_label_studios_choices_and_disagreements(folder, encoding, caplog):
    tasks = [
        task("a.png", note("cat"), note("cat")),
        task("b.png", note("cat", was_cancelled=True), note("café")),
        task("c.png", note("café"), note("cat", ground_truth=True)),
        task("d.png", note("cat"), note("café")),
        {**task("e.png"), "predictions": [note("cat")]},
    ]
    (folder / "export.json").write_text(json.dumps(tasks, ensure_ascii=False), encoding)
    assert labels_of(folder / "export.json") == labels_of(folder) == LABELS
    assert "disagree on 1 images" in caplog.text and "d.png" in caplog.text


def test_among_several_choices_an_open_or_disputed_task_is_no_negative(folder):
    tasks = [task("a.png", note("x", "y")), task("b.png", note("y"), note("x")), task("c.png")]
    (folder / "export.json").write_text(json.dumps(tasks))
    assert labels_of(folder / "export.json") == {"a.png": {"x", "y"}}


@pytest.mark.parametrize("delimiter", ",;\t")
def test_label_studios_csv(folder, delimiter):
    rows = [("annotation_id", "annotator", "animal", "created_at", "id", "image", "lead_time")]
    for n, (name, label) in enumerate(LABELS.items()):
        rows += [
            (n, 1, label, f"2024-01-0{n + 1}", n, f"/data/upload/3/0a1b2c3d-{name}", n / 3),
            (),
        ]
    with open(folder / "export.csv", "w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert labels_of(folder / "export.csv") == LABELS


@pytest.mark.parametrize("columns", ["total_annotations", "photographer,notes"])
def test_a_column_is_not_the_label_for_being_the_last(folder, columns):
    rows = "".join(f"data/{x},{n % 2}{',z' * columns.count(',')}\n" for n, x in enumerate(LABELS))
    (folder / "t.csv").write_text(f"path,{columns}\n{rows}")
    with pytest.raises(UserError, match=f"--label_column {columns[:5]}"):
        labels_of(folder / "t.csv")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_cvats_tags(folder, encoding):
    tags = "".join(f'<image name="{x}"><tag label="{y}"/></image>' for x, y in LABELS.items())
    text = f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{tags}<image name="d.png"/>'
    (folder / "annotations.xml").write_text(f"{text}</annotations>", encoding)
    assert labels_of(folder / "annotations.xml") == labels_of(folder) == LABELS
    (folder / "annotations.xml").write_text(
        f"{text}</annotations>".replace("<tag", "<box"), encoding
    )
    with pytest.raises(UserError, match="boxes and shapes are no labels"):
        labels_of(folder)


@pytest.mark.parametrize("name", ["no_label", "_unlabeled"])
def test_a_tools_folder_of_unlabelled_images_is_no_class(tmp_path, name):
    data = open_data(str(write_images(tmp_path, {"a": 2, "b": 2, name: 3})), labelled=True)
    assert (data.classes, len(data.train)) == (("a", "b"), 4)


@pytest.mark.parametrize("form", [lambda n, x: n, lambda n, x: x, lambda n, x: {"label": n}])
def test_fiftyones_labels(folder, form):
    classes = ["cat", "café"]
    labels = {x[0]: form(classes.index(y), y) for x, y in LABELS.items()}
    document = {"classes": classes, "labels": {**labels, "d": None}}
    (folder / "labels.json").write_text(json.dumps(document))
    assert labels_of(folder / "labels.json") == labels_of(folder) == LABELS


def test_cells_that_combine_known_labels_are_several(folder):
    table = write_rows(folder / "t.csv", [("path", "label"), *zip("abc", ("x", "y", "x;y"))])
    assert labels_of(table)["c.png"] == {"x", "y"}
    assert labels_of(table, multi_label=False)["c.png"] == "x;y"


def test_leading_zeros_are_remarked_on_as_decimals_are(folder, caplog):
    labels_of(write_rows(folder / "t.csv", [("path", "label"), ("a", "01"), ("b", "1")]))
    assert "'01' and '1' are two classes" in caplog.text


@pytest.mark.parametrize("cell", ["C:\\Users\\me\\pictures\\c.png", "Data/C.PNG"])
def test_one_path_in_another_form_is_found_and_a_namesake_is_not(folder, cell):
    save(folder / "other/f.png", np.ones((4, 4)))
    files = ["data/a.png", "data/b.png", "data/d.png", "data/e.png", cell, "f.png"]
    table = write_rows(folder / "t.csv", [("path", "label"), *zip(files, "xyxyxy")])
    assert list(open_data(str(table), labelled=True).train.names)[-2:] == ["data/c.png", "f.png"]


def test_a_class_of_photos_called_mask_is_kept(tmp_path):
    assert len(labels_of(write_images(tmp_path, {"mask": 3, "face": 4}))) == 4
    assert open_data(str(tmp_path), labelled=True).classes == ("face", "mask")


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("name", ["NA", "['z']", " pad ", "a\nb", "'=x", "=x", "a;b", "[x]"])
def test_predictions_read_back_the_same_after_a_spreadsheet(tmp_path, name, several, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = ["a\nb.png", "c\rd.png", "e.png", "=f.png"]
    for file in files:
        save(tmp_path / "data" / file, np.ones((8, 8)))
    weights = weights_file(tmp_path, classes=("other", name), multi_label=several)
    predict(weights, "data", "p.csv", "--threshold", 1e-9)
    with open("p.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    with open("saved.csv", "w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=";").writerows([*rows, [""] * len(rows[0])])
    wanted = dict.fromkeys(files, {"other", name} if several else name)
    for table in ("p.csv", "saved.csv"):
        assert labels_of(table, multi_label=several) == wanted
