"""What a fit ships: a status for each prediction, a student, sorted links and an ONNX file."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import ROOT, ipumae, summary
from support.fits import (
    board,
    dinov2,
    faint,
    fit,
    save,
    scene,
    short_trials,
    write_faint,
    write_rows,
)
from support.labelling import rows_of
from support.small_runs import refusal
from support.weights import hub_folder

from ipumae import api
from ipumae.core.fit import policy
from ipumae.core.weights import load_weights
from ipumae.core.weights.formats import onnx_int8
from ipumae.core.weights.limits import STATUSES
from ipumae.util.data.selection import Selection

CLASSES = {"a": 40, "../b": 40, "_unsure": 40}
FOREIGN = 10


@pytest.fixture(scope="module", autouse=True)
def heads_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "train", lambda *_: None)
        patch.setattr(policy, "random_features", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Tables of each kind of label, a pool, and new images whose last few are foreign."""
    folder, rng = tmp_path_factory.mktemp("deployment"), np.random.default_rng(0)
    files = [save(folder / f"train/{n:03d}.png", faint(rng, n)) for n in range(120)]
    kinds = {
        "one": [list(CLASSES)[n % 3] for n in range(120)],
        "two": ["no" if n % 3 else "yes" for n in range(120)],
        "several": [('["a", "b"]', "[]", "b")[n % 3] for n in range(120)],
        "number": [1e3 + (n % 3 == 0) for n in range(120)],
    }
    for kind, labels in kinds.items():
        write_rows(folder / f"{kind}.csv", [("path", "label"), *zip(files, labels)])
    write_faint(folder / "pool", dict.fromkeys("abc", 30), seed=1)
    for n in range(90):
        save(folder / f"new/{n // 30}/{n % 30:03d}.png", faint(rng, n))
    for n in range(FOREIGN):
        save(folder / f"new/other/{n:03d}.png", 255 * (scene(rng, 16) > 128))
    return folder


@pytest.fixture(scope="module")
def fitted(work, dinov2):
    def fitted(kind):
        flags = ["--regression"] if kind == "number" else ["--target_accuracy", 90]
        fit(
            work / f"{kind}.csv",
            work / kind,
            "--weights",
            dinov2,
            "--unlabelled",
            work / "pool",
            *flags,
        )
        return work / kind

    return fitted


def test_each_prediction_has_a_status(fitted, work, tmp_path):
    table, weights = tmp_path / "predictions.csv", fitted("one")
    assert (
        ipumae(
            "predict",
            "--weights",
            weights,
            "--data_path",
            work / "new",
            "--output",
            table,
            "--top_k",
            2,
        )
        == 0
    )
    rows, taken = rows_of(table), summary(weights)["taken_alone"]
    assert list(rows[0])[-1] == "status" and all(row["label"] for row in rows)
    assert [x["status"] for x in rows] == api.load(weights).predict(work / "new").status
    assert [x["status"] for x in rows[-FOREIGN:]] == ["unfamiliar"] * FOREIGN
    own = [
        (x, list(CLASSES)[n % 3]) for n, x in enumerate(rows[:90]) if x["status"] != "unfamiliar"
    ]
    assert len(own) >= 84
    for row, _ in own:
        assert (
            row["status"] != "ok" or float(row["probability"]) >= taken["least_probability"] - 1e-3
        )
    assert np.mean([x["label"] == truth for x, truth in own if x["status"] == "ok"]) > 0.85
    assert "for you to check" in (weights / "report.html").read_text() and not taken["too_few"]


def test_another_size_has_no_status_and_a_fit_replaces_none_of_its_starts(fitted, work, capsys):
    weights = fitted("one")
    assert api.load(weights, input_size=56).predict(work / "new/0").status is None
    for flag in ("--student", "--weights"):
        flags = ["--data_path", work / "one.csv", flag, weights, "--output", weights]
        assert "would be replaced" in refusal(capsys, "fit", *flags)


def test_other_weights_in_the_output_folder_are_a_start(work, dinov2, tmp_path):
    start = shutil.copytree(dinov2, tmp_path / "mine")
    assert fit(work / "two.csv", tmp_path, "--weights", start)["chosen"] == "mine-probe"


def test_few_labels_are_said_to_be_too_few(dinov2, tmp_path, capsys):
    data = write_faint(tmp_path / "data", {"a": 6, "b": 40, "c": 40})
    assert fit(data, tmp_path / "fit", "--weights", dinov2)["classes"][0]["labels"] == 6
    assert "Label about 14 more of a" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["one", "two", "several", "number"])
def test_the_onnx_file_and_its_example_decide_as_predict_does(kind, fitted, work, tmp_path):
    import onnxruntime

    weights, files = fitted(kind), sorted(work.glob("new/*/*"))
    assert ipumae("export", "--weights", weights, "--format", "onnx", "--output", tmp_path) == 0
    model = api.load(weights)
    ours, session = model.predict(files), onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    values = (model.preprocess(files).numpy() - model.spec.mean) / model.spec.std
    outputs = session.run(None, {"pixel_values": values.transpose(0, 3, 1, 2).astype(np.float32)})
    outputs = {declared.name: x for declared, x in zip(session.get_outputs(), outputs)}
    assert [STATUSES[n] for n in outputs["status"]] == ours.status and "unfamiliar" in ours.status
    assert api.load(tmp_path / "model.onnx").predict(files).status == ours.status
    lines = example(tmp_path, files)
    assert [x[0] for x in lines] == list(map(str, files))
    if kind == "number":
        assert [float(x[1]) for x in lines] == pytest.approx(ours.values, abs=0.03)
        assert outputs["value_low"][:, 0] == pytest.approx(ours.low, abs=0.03)
        return
    np.testing.assert_allclose(outputs["probabilities"], ours.probabilities, atol=1e-3)
    assert (outputs["label"] == (ours.given() if kind == "several" else ours.label_indices)).all()
    wanted = list(map(";".join, ours.above())) if kind == "several" else ours.labels
    assert np.mean([x[1] == label for x, label in zip(lines, wanted)]) >= 0.99


def example(folder, files):
    """With torch and ipumae out of its reach."""
    code = "import runpy, sys; sys.modules.update(torch=None, ipumae=None); del sys.argv[0]; "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", code, folder / "example.py", *files]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return list(csv.reader(done.stdout.splitlines(), delimiter="\t"))


@pytest.mark.parametrize(("size", "crop"), [((32, 32), 1.0), ((32, 32), 0.8), ((24, 40), 0.9)])
def test_the_example_reads_files_as_we_do(size, crop, fitted, tmp_path):
    from ipumae.core.weights.formats.onnx_example import pixel_values

    model, rng = api.load(fitted("one"), input_size=size, crop_pct=crop), np.random.default_rng(0)
    picture, turned = Image.fromarray(scene(rng, 300)[:200].astype(np.uint8)), Image.Exif()
    turned[0x0112] = 6
    picture.save(tmp_path / "turned.jpg", exif=turned)
    picture.convert("P").save(tmp_path / "palette.png")
    Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    picture.putalpha(picture.getchannel(1))
    picture.save(tmp_path / "clear.png")
    for file in tmp_path.iterdir():
        theirs = pixel_values(str(file), model.spec.to_dict())[0].transpose(1, 2, 0)
        apart = theirs * model.spec.std + model.spec.mean - model.preprocess(file)[0].numpy()
        assert np.abs(apart).mean() < 0.004, file.name


def test_the_example_answers_or_names_the_remedy_and_goes_on(fitted, work, tmp_path):
    assert (
        ipumae("export", "--weights", fitted("one"), "--format", "onnx", "--output", tmp_path) == 0
    )
    files = [
        tmp_path / name for name in ("a.heic", "huge.jpg", "cut.jpg", "floats.tif", "last.png")
    ]
    files[0].write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    Image.new("L", (16_000, 12_500), 128).save(files[1])
    Image.fromarray(scene(np.random.default_rng(0)).astype(np.uint8)).save(files[2])
    files[2].write_bytes(files[2].read_bytes()[:-40])
    Image.fromarray(np.full((16, 16), 200, np.float32)).save(files[3])
    shutil.copy(work / "new/0/000.png", files[4])
    done = subprocess.run(
        [sys.executable, tmp_path / "example.py", *files], capture_output=True, text=True
    )
    assert [x.split("\t")[0] for x in done.stdout.splitlines()] == [str(files[1]), str(files[4])]
    remedies = ("save it again", "save it again", "Scale them as in training")
    assert all(x in line for x, line in zip(remedies, done.stderr.splitlines()[-3:]))
    assert done.returncode == 1 and "Traceback" not in done.stderr


def test_a_kill_while_sorting_leaves_each_image_in_one_place(fitted, work, tmp_path, monkeypatch):
    def sort(kind):
        flags = ["--data_path", work / "new", "--output", tmp_path / f"{kind}.csv"]
        return ipumae(
            "predict", "--weights", fitted(kind), *flags, "--sort_into", tmp_path / "sorted"
        )

    def link(path, target, real=Path.symlink_to):
        if len(list(tmp_path.glob("sorted/*/*"))) == 30:
            shutil.copytree(tmp_path / "sorted", tmp_path / "killed", symlinks=True)
        real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "symlink_to", link)
        assert sort("one") == 0
    shutil.rmtree(tmp_path / "sorted")
    (tmp_path / "killed").rename(tmp_path / "sorted")
    assert sort("two") == 0
    assert sorted(map(os.readlink, tmp_path.glob("sorted/*/*"))) == sorted(
        map(str, work.glob("new/*/*"))
    )


def test_int8_is_checked_and_refused_where_it_goes_wrong(
    fitted, work, tmp_path, capsys, monkeypatch
):
    weights, files = fitted("one"), sorted(work.glob("new/*/*"))
    command = ["export", "--weights", weights, "--format", "onnx", "--int8"]
    assert "give both" in refusal(capsys, *command, "--output", tmp_path / "no")
    command += ["--data_path", work / "new", "--output"]
    assert ipumae(*command, tmp_path / "int8") == 0
    assert (tmp_path / "int8/model.onnx").stat().st_size < (
        weights / "model.safetensors"
    ).stat().st_size
    labels = api.load(weights).predict(files).labels
    assert np.mean([x[1] == y for x, y in zip(example(tmp_path / "int8", files), labels)]) >= 0.97

    def spoiling(model, *rest, save=onnx.save_model, **options):
        if not model.metadata_props:  # It is quantised.
            head = next(x for x in model.graph.initializer if "head.weight" in x.name)
            head.raw_data = bytes(len(head.raw_data))
        save(model, *rest, **options)

    monkeypatch.setattr(onnx, "save_model", spoiling)
    assert "the label changes" in refusal(capsys, *command, tmp_path / "bad")
    assert not (tmp_path / "bad").exists()


def test_sorting_links_each_file_and_replaces_nothing(fitted, work, tmp_path, capsys):
    folder, table, files = tmp_path / "sorted", tmp_path / "p.csv", sorted(work.glob("new/*/*"))
    own = save(folder / "a/000.png", np.zeros((4, 4)))
    before = [x.read_bytes() for x in (own, *files)]
    record = (ROOT / "tests/fixtures/sorted-v1.json").read_text().replace("FILE", str(files[0]))
    (folder / ".sorted.json").write_text(record)
    (folder / "a/old.png").symlink_to(files[0])
    for kind, names in (
        ("several", {"": "_none"}),
        ("one", {"../b": "_._b", "_unsure": "_unsure-1"}),
    ):
        command = [
            "predict",
            "--weights",
            fitted(kind),
            "--data_path",
            work / "new",
            "--output",
            table,
        ]
        assert ipumae(*command, "--sort_into", folder) == 0
        wanted = [
            (row["path"], names.get(name, name))
            for row in rows_of(table)
            for name in (
                row["label"].split(";") if row["status"] == "ok" else [f"?{row['status']}"]
            )
        ]
        links = [(os.readlink(x), x.parent.name) for x in folder.glob("*/*") if x.is_symlink()]
        assert sorted(links) == sorted((x, name.replace("?", "_")) for x, name in wanted)
    assert [x.read_bytes() for x in (own, *files)] == before and not own.is_symlink()
    assert "lies among the images" in refusal(capsys, *command, "--sort_into", work / "new/sorted")
    command[2] = fitted("number")
    assert "predict a number" in refusal(capsys, *command, "--sort_into", folder)


def test_evaluate_is_finetune_with_eval(fitted, work, tmp_path):
    rows = [(x, list(CLASSES)[n % 3]) for n, x in enumerate(sorted(work.glob("new/[012]/*")))]
    data = ["--data_path", write_rows(tmp_path / "new.csv", [("path", "label"), *rows]), "--output"]
    assert ipumae("evaluate", "--weights", fitted("one"), *data, tmp_path / "a") == 0
    assert ipumae("finetune", "--eval", "--resume", fitted("one"), *data, tmp_path / "b") == 0
    assert summary(tmp_path / "a")["eval"] == summary(tmp_path / "b")["eval"]
    labels = api.load(fitted("one")).predict([x for x, _ in rows]).labels
    wanted = 100 * np.mean([x == y for x, (_, y) in zip(labels, rows)])
    assert summary(tmp_path / "a")["eval"]["acc1"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("kind", "student"),
    [
        pytest.param("one", "small", marks=pytest.mark.hub),
        ("several", "a ViT"),
        ("number", "a ViT"),
    ],
)
def test_the_student_is_shipped_with_its_own_score_and_status(
    kind, student, work, dinov2, tmp_path, monkeypatch
):
    monkeypatch.setattr("ipumae.core.fit.leaderboard._FAR", np.inf)  # It has one epoch.
    if student == "small":
        hub_folder("timm/mobilenetv3_small_100.lamb_in1k")
    flags = ["--weights", dinov2, "--unlabelled", work / "pool", "--input_size", 32]
    flags += [
        "--student",
        dinov2 if student != "small" else student,
        *["--regression"] * (kind == "number"),
    ]
    found = fit(work / f"{kind}.csv", tmp_path, *flags)
    shipped, teacher = (
        load_weights(str(tmp_path / f"{x}.safetensors")) for x in ("model", "teacher")
    )
    assert (
        found["chosen"] == "student" and teacher.spec.has_summary and not shipped.spec.has_summary
    )
    assert bool(shipped.spec.flat.timm_model) == (student == "small")
    entry = board(found)["student"]
    assert entry["images"] == 40 and entry["megabytes"] > 0 < entry["milliseconds"]
    lessons = Selection.load(tmp_path / "stages/student-fold-1.npz")
    assert (len(lessons.train), len(lessons.pool)) == (80, 90 * (kind != "number"))
    assert found["trained_on"]["labelled"] == 80 and not (tmp_path / "stages/student").exists()
    ours = api.load(tmp_path).predict(files := sorted(work.glob("new/*/*")))
    assert ours.status[:90].count("unfamiliar") < 10 and "unfamiliar" in ours.status[90:]
    if student == "small":
        assert (
            ipumae("export", "--weights", tmp_path, "--format", "onnx", "--output", tmp_path / "x")
            == 0
        )
        assert (
            np.mean([x[-1] == y for x, y in zip(example(tmp_path / "x", files), ours.status)])
            > 0.95
        )


@pytest.mark.slow
def test_the_notebook_runs(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "docs/from_folder_to_predictions.ipynb", 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code[0].source += f"""
import sys; sys.path.insert(0, {json.dumps(str(ROOT))})
SETTINGS.update(weights="none", epochs=1)"""
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    pictures = [x for cell in code for x in cell.outputs if "image/png" in x.get("data", ())]
    assert len(pictures) == 3 and len(rows_of(tmp_path / "predictions.csv")) == 60
