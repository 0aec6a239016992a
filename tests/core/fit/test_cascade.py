"""A quick student, and a cascade of it and its teacher."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import shutil

import numpy as np
import pytest
from support import ipumae, summary
from support.fits import board, dinov2, fit, fitting, write_faint
from support.labelling import rows_of
from support.processes import Job, commands
from support.small_runs import refusal

from ipumae import api
from ipumae.core.fit import policy
from ipumae.core.inference import cascade, resumable
from ipumae.core.weights import load_weights


@pytest.fixture(scope="module")
def work(tmp_path_factory, dinov2):
    folder = tmp_path_factory.mktemp("cascade")
    for seed, (name, count) in enumerate({"labels": 30, "pool": 60, "new": 50}.items()):
        write_faint(folder / name, dict.fromkeys("abc", count), seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "train", lambda *_: None)
        patch.setattr(policy, "random_features", lambda *_: None)
        flags = ("--weights", dinov2, "--unlabelled", folder / "pool", "--student", "quick")
        fit(folder / "labels", folder / "fit", *flags)
    return folder


def test_the_quick_student_is_a_head_at_half_the_size(work):
    found, student = summary(work / "fit"), load_weights(work / "fit")
    assert found["chosen"] == "student" and not (work / "fit/stages").exists()
    assert student.spec.preprocessing.input_size == (8, 8)
    said = api.load(work / "fit").predict(work / "new", cascade=True)
    tested = 100 * np.mean([f"/{x}/" in path for x, path in zip(said.labels, said.paths)])
    assert found["cascade"]["images"] == board(found)["student"]["images"] == 90
    assert found["cascade"]["score"] == pytest.approx(tested, abs=12)  # Three standard errors.
    assert "predict --cascade" in (work / "fit/report.html").read_text()


def test_each_image_gets_one_models_answer_whatever_its_batch(work, monkeypatch):
    files, model = sorted(work.glob("new/*/*")), api.load(work / "fit")
    student, teacher = (
        model.predict(files),
        api.load(work / "fit/teacher.safetensors").predict(files),
    )
    is_doubted = student.confidence < load_weights(work / "fit").limits.cascade_below
    assert 0.05 < is_doubted.mean() < 0.3
    wanted = np.where(is_doubted[:, None], teacher.probabilities, student.probabilities)
    monkeypatch.setattr(cascade, "_FIRST_TURN", 40)
    for images in (files, iter(files)):
        said = model.predict(images, cascade=True)
        assert said.probabilities == pytest.approx(wanted, abs=1e-4)
        assert said.status == np.where(is_doubted, teacher.status, student.status).tolist()
        assert said.indices.tolist() == list(range(150))


def test_two_ranks_predict_and_count_as_one_does(work, tmp_path):
    data = shutil.copytree(work / "new", tmp_path / "new")
    shutil.copytree(work / "labels", data / "labelled")
    (data / "a/000.png").write_text("damaged")

    def both(name):
        flags = ["--weights", work / "fit", "--data_path", data, "--cascade", "--batch_size", 16]
        predict = ["predict", *flags, "--output", tmp_path / f"{name}.csv"]
        count = ["count", *flags, "--labels", work / "labels", "--output", tmp_path / name]
        return [list(map(str, words)) for words in (predict, count)]

    assert commands(*both("one")) == 0
    Job(2, commands, *both("two")).succeed()
    one, two = (rows_of(tmp_path / f"{name}.csv") for name in ("one", "two"))
    assert [(x["path"], x["label"]) for x in one] == [(x["path"], x["label"]) for x in two]
    counts = rows_of(tmp_path / "one/counts.csv")
    assert len(one) == 239 and all(x["low"] for x in counts)
    assert [x["predicted"] for x in counts] == [
        x["predicted"] for x in rows_of(tmp_path / "two/counts.csv")
    ]


def test_a_cascade_needs_both_models_and_a_long_job_names_it(work, tmp_path, capsys, monkeypatch):
    flags = ["--data_path", work / "new", "--output", tmp_path / "p.csv"]
    teacher, alone = (
        work / "fit/teacher.safetensors",
        shutil.copy(work / "fit/model.safetensors", tmp_path),
    )
    for weights in (teacher, alone):
        assert "--student quick" in refusal(
            capsys, "predict", "--weights", weights, *flags, "--cascade"
        )
    assert "needs pre-trained" in refusal(
        capsys, *fitting(work / "labels", tmp_path / "fit", "--student", "quick")
    )
    monkeypatch.setattr(resumable, "_TIMED_S", 0)
    monkeypatch.setattr(resumable, "_LONG_S", 0)
    assert ipumae("predict", "--weights", teacher, *flags) == 0
    said = capsys.readouterr().out
    assert said.count("This will take about") == 1 and "predict --cascade" in said
