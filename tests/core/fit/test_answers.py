"""Acting on a fit: its operating point, its report's commands, a month later, and a refit."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
import os
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support import ROOT, ipumae, pasted, summary
from support.fits import (
    board,
    dinov2,
    faint,
    fit,
    fitting,
    save,
    scene,
    short_trials,
    write_faint,
    write_rows,
)
from support.labelling import rows_of
from support.small_runs import refusal

from ipumae import api
from ipumae.core.fit import policy, starts
from ipumae.core.fit.student import Student
from ipumae.core.weights import load_weights
from ipumae.util.report import checkup_words, fit_words


@pytest.fixture(scope="module", autouse=True)
def heads_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "train", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def line(tmp_path_factory, dinov2):
    """A production line's labels, pool and new parts, and a fit that must catch its defects."""
    folder = tmp_path_factory.mktemp("line")
    for seed, (name, defects) in enumerate({"labels": 12, "pool": 20, "new": 60}.items()):
        write_faint(folder / name, {"defect": defects, "good": 80}, seed)
    flags = ("--weights", dinov2, "--unlabelled", folder / "pool", "--best_metric", "balanced_acc")
    fit(folder / "labels", folder / "fit", *flags, "--catch", "defect=90", "--false_alarms", 10)
    return folder


def predicted(weights, images, table, *flags):
    assert (
        ipumae("predict", "--weights", weights, "--data_path", images, "--output", table, *flags)
        == 0
    )
    return rows_of(table)


def evaluated(weights, images, output, *flags):
    assert (
        ipumae("evaluate", "--weights", weights, "--data_path", images, "--output", output, *flags)
        == 0
    )
    return summary(output)


def test_catch_is_stored_obeyed_and_reported(line, tmp_path):
    rows, found = predicted(line / "fit", line / "new", tmp_path / "p.csv"), summary(line / "fit")
    defects = [x for x in rows if "/defect/" in x["path"]]
    assert np.mean([x["label"] == "defect" for x in defects]) >= 0.85
    assert np.mean([(x["label"], x["status"]) == ("good", "ok") for x in defects]) <= 0.05
    assert 0.02 < np.mean([x["status"] == "unfamiliar" for x in rows]) < 0.2
    defect = found["classes"][0]
    assert (defect["name"], defect["labels"], found["catch"]) == ("defect", 12, {"defect": 90})
    assert defect["recall_interval"][0] < defect["recall"] and defect["slips_interval"][1] > 20
    page = (line / "fit/report.html").read_text()
    assert "Misses against false alarms" in page and "You asked for 90%" in page
    assert "timm" not in page[: page.index("Compared with what?")]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--catch", "defects"), "Did you mean"),
        (("--catch", "defect=0.9"), "percentage"),
        (("--catch", "defect", "--catch", "good"), "names every class"),
        (("--catch", "defect", "--max_labels", 4), "Label more of that class"),
    ],
)
def test_a_catch_that_cannot_be_met_is_refused(flags, words, line, tmp_path, capsys):
    assert words in refusal(capsys, *fitting(line / "labels", tmp_path, *flags))


def test_a_named_threshold_is_obeyed_everywhere(line, tmp_path, capsys):
    flags = ("--threshold", "defect=0.6")
    sorting = ("--all_classes", "--sort_into", tmp_path / "sorted")
    rows = predicted(line / "fit", line / "new", tmp_path / "p.csv", *flags, *sorting)
    chances = api.load(line / "fit").predict(line / "new").probabilities[:, 0]
    assert [x["label"] == "defect" for x in rows] == (chances >= 0.6).tolist()
    filed = len(list(tmp_path.glob("sorted/defect/*")))
    assert filed == sum((x["label"], x["status"]) == ("defect", "ok") for x in rows)
    found = evaluated(line / "fit", line / "new", tmp_path / "e", *flags)
    assert found["classes"][0]["recall"] == pytest.approx(100 * np.mean(chances[:60] >= 0.6))
    assert found["status_counts"]["ok"] == sum(x["status"] == "ok" for x in rows)
    export = ("export", "--weights", line / "fit", "--format", "onnx", "--output", tmp_path / "x")
    assert "no class 'crack'" in refusal(capsys, *export, "--threshold", "crack=0.6")
    assert ipumae(*export, *flags) == 0
    assert api.load(tmp_path / "x/model.onnx").predict(line / "new").labels == [
        x["label"] for x in rows
    ]


def test_the_reports_commands_run_from_any_folder_and_keep_what_was_asked(
    line, dinov2, tmp_path, monkeypatch, capsys
):
    commands = summary(line / "fit")["commands"]
    done = subprocess.run(shlex.split(commands["predict"]), cwd=tmp_path, check=False)
    assert done.returncode == 0 and len(rows_of(line / "fit/predictions.csv")) == 100
    monkeypatch.chdir(tmp_path)
    more = write_faint(tmp_path / "more", {"defect": 5, "good": 5}, seed=7)
    assert ipumae(*pasted(commands["review"], "review"), "--unlabelled", more) == 0
    assert ipumae(*pasted(capsys.readouterr().out, "fit")) == 0
    again = summary(line / "fit/review/fit")
    assert (again["metric"], again["catch"]) == ("balanced_acc", {"defect": 90})
    assert again["flags"]["weights"] == [str(dinov2)]
    assert len(rows_of(again["flags"]["unlabelled"])) == 110


def test_predict_counts_its_answers_and_notices_drift(line, tmp_path, capsys):
    rows = predicted(line / "fit", line / "pool", tmp_path / "p.csv")
    said = capsys.readouterr()
    counts = [sum(x["status"] == y for x in rows) for y in ("ok", "unsure", "unfamiliar")]
    assert ["All", "100", *map(str, counts)] in map(str.split, said.out.splitlines())
    assert "differ from the fit's" not in said.err and "100 images are stored" in said.out
    rng = np.random.default_rng(0)
    for n in range(30):
        save(tmp_path / f"night/{n}.png", 255 * (scene(rng, 16) > 128))
    predicted(line / "fit", tmp_path / "night", tmp_path / "q.csv")
    assert "100% are unfamiliar, where the fit had 10%" in capsys.readouterr().err


def test_stored_features_give_the_answers_of_a_pass(line, monkeypatch, tmp_path):
    files = sorted(line.glob("[np]*/*/*"), key=lambda file: file.name)
    stored = api.load(line / "fit").predict(files)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    computed = api.load(line / "fit").predict(files)
    assert stored.paths == computed.paths
    assert stored.probabilities == pytest.approx(computed.probabilities, abs=0.01)


def test_evaluate_counts_a_new_class_as_mistakes(line, tmp_path):
    data, rng = shutil.copytree(line / "new", tmp_path / "data"), np.random.default_rng(0)
    for n in range(70):
        save(data / f"<stain>/{n}.png", 255 * (scene(rng, 16) > 128))
    found, before = (
        evaluated(line / "fit", x, tmp_path / x.name / "e") for x in (data, line / "new")
    )
    assert found["eval"]["acc1"] == pytest.approx(before["eval"]["acc1"] * 140 / 210)
    assert found["unknown_classes"] == {"<stain>": 70} and before["unknown_classes"] == {}
    assert found["status_counts"]["unfamiliar"] == before["status_counts"]["unfamiliar"] + 70
    rows = [
        x for x in predicted(line / "fit", line / "new", tmp_path / "p.csv") if x["status"] == "ok"
    ]
    right = 100 * np.mean([f"/{x['label']}/" in x["path"] for x in rows])
    assert found["ok_accuracy"] == pytest.approx(right)
    page = (tmp_path / "data/e/report.html").read_text()
    assert "It caught 70 as" in page and "Claimed" in page
    sure = {**found["claimed"], "score": 90, "interval": [80, 95]}
    assert "is clearly worse than" in checkup_words.findings({**found, "claimed": sure})[0]
    unsure = {**sure, "interval": [50, 99]}
    assert "is not clearly worse" in checkup_words.findings({**found, "claimed": unsure})[0]
    assert not any(words in page for words in ("fine-tuning", "Curves", "<stain>"))


def test_evaluates_intervals_respect_groups(line, tmp_path):
    files = sorted(line.glob("new/*/*"))
    rows = [("path", "label", "group"), *((x, x.parent.name, n // 20) for n, x in enumerate(files))]
    grouped = evaluated(line / "fit", write_rows(tmp_path / "t.csv", rows), tmp_path / "a")
    alone = evaluated(line / "fit", line / "new", tmp_path / "b")
    assert grouped["eval"]["acc1_low"] < alone["eval"]["acc1_low"] - 3
    assert (
        grouped["classes"][0]["recall_interval"][0] < alone["classes"][0]["recall_interval"][0] - 5
    )


def test_a_training_image_is_known_by_its_pixels_too(line, tmp_path, capsys):
    data, rating = shutil.copytree(line / "labels", tmp_path / "data"), Image.Exif()
    rating[0x4746] = 5
    for file in data.glob("*/*"):
        Image.open(file).copy().save(file, exif=rating)
    command = (
        "evaluate",
        "--weights",
        line / "fit",
        "--data_path",
        data,
        "--output",
        tmp_path / "e",
    )
    assert "trained on all 92" in refusal(capsys, *command)


def test_a_refit_says_how_it_compares_and_keeps_a_better_model(dinov2, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_faint(data / "test", dict.fromkeys("abc", 40), seed=1)
    write_faint(data / "train", dict.fromkeys("abc", 40))
    assert "earlier" not in fit(data, run, "--weights", dinov2)
    good = (run / "model.safetensors").read_bytes()
    for n, file in enumerate(sorted(data.glob("train/*/*"))):
        file.rename(data / f"train/{'abc'[n % 3]}/moved-{n}.png")
    worse = fit(data, run, "--weights", dinov2)["earlier"]
    assert (worse["finding"], worse["images"]) == ("worse", 120)
    assert (run / "replaced.safetensors").read_bytes() == good
    shutil.rmtree(data / "train")
    write_faint(data / "train", dict.fromkeys("abc", 40))
    better = fit(data, run, "--weights", dinov2)["earlier"]
    assert (better["finding"], better["score"]) == ("better", pytest.approx(worse["before"], abs=1))
    assert "better than the earlier model" in (run / "report.html").read_text()


@pytest.mark.parametrize("named", [True, False])
def test_weights_that_cannot_be_had_never_replace_a_model(
    named, line, tmp_path, capsys, monkeypatch
):
    run = shutil.copytree(line / "fit", tmp_path / "run")
    before = {x: (run / x).read_bytes() for x in ("model.safetensors", "summary.json")}
    monkeypatch.setattr("urllib.request.OpenerDirector.open", lambda *_, **__: open("/no/such"))  # noqa: SIM115
    monkeypatch.setattr(starts, "PUBLISHED", (address := "http://127.0.0.1:9/weights",))
    flags = ("--data_path", line / "labels", "--output", run, *("--weights", address) * named)
    assert ("cannot download" if named else "That one stays") in refusal(capsys, "fit", *flags)
    assert {x: (run / x).read_bytes() for x in before} == before


def test_a_stopped_refit_leaves_the_earlier_model_and_a_weak_student_is_not_shipped(
    line, dinov2, tmp_path, monkeypatch
):
    run = shutil.copytree(line / "fit", tmp_path / "run")
    before = (run / "model.safetensors").read_bytes()
    flags = ("--weights", dinov2, "--student", dinov2, "--unlabelled", line / "pool")
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", lambda *_: exit(143))
        with pytest.raises(SystemExit):
            ipumae(*fitting(line / "new", run, *flags))
    assert (run / "model.safetensors").read_bytes() == before

    def guessing(self, weights, samples):
        return np.random.default_rng(0).normal(size=(len(samples), 2))

    monkeypatch.setattr("ipumae.core.fit.devices.Devices.logits", guessing)
    found = fit(line / "new", run, *flags)
    assert "student" in board(found) and found["chosen"] != "student"
    assert "far behind its teacher" in found["notes"][-1]
    assert (run / "model.safetensors").read_bytes() != before and not (
        run / "teacher.safetensors"
    ).exists()


def test_a_student_sees_the_images_in_their_own_proportions(dinov2, tmp_path, monkeypatch):
    from support.weights import small_resnet

    small_resnet(tmp_path / "resnet")
    rng, sizes = np.random.default_rng(0), []
    for n in range(24):
        save(tmp_path / f"data/{'ab'[n % 2]}/{n}.png", faint(rng, n % 2, 280)[:, :70])
    monkeypatch.setattr(
        Student, "learn", lambda self, *_: sizes.append(self.source.spec.flat.input_size)
    )
    fit(tmp_path / "data", tmp_path / "run", "--weights", dinov2, "--student", tmp_path / "resnet")
    assert sizes[0][0] == pytest.approx(4 * sizes[0][1], rel=0.2)


def test_test_labels_change_nothing(tmp_path):
    rng, found = np.random.default_rng(0), []
    stills = [scene(rng) for _ in range(12)]
    files = [save(tmp_path / f"{n}.png", rng.normal(stills[n // 4], 5)) for n in range(48)]
    for swapped in (False, True):
        rows = [
            (x, "ab"[(n // 4 + (swapped and n in (2, 3))) % 2], "test" if n in (2, 3) else "train")
            for n, x in enumerate(files)
        ]
        table = write_rows(tmp_path / "t.csv", [("path", "label", "split"), *rows])
        found.append(fit(table, tmp_path / f"run-{swapped}"))
    assert "form 12 groups" in found[0]["grouping"] == found[1]["grouping"]
    assert found[0]["held_out"] == found[1]["held_out"]


def told(line, **changes):
    return {**summary(line / "fit"), **changes}


def test_advice_needs_evidence_and_words_agree_with_their_figures(line):
    found = told(line, labels=500)
    for entry in found["classes"]:
        entry.update(labels=250, holds_back=0)
    points = [{"labels": n, "score": x} for n, x in ((20, 67), (40, 70), (80, 75))]
    for lead, words in ((1.0, "Use it on"), (2.5, "from 67.0% to 75.0%")):
        step = fit_words.next_step({**found, "curve": {"points": points, "lead": lead}})
        assert words in step.text and step.command
    found["classes"][0].update(labels=6, holds_back=40)
    assert "Label about 14 more of defect" in fit_words.next_step(found).text
    assert "is ahead of the majority class (50.0%)" in fit_words.comparison(
        told(line, unbeaten=["majority"])
    )
    found["leaderboard"][0]["score"] = 3.0
    assert "The headline, 3.0%" in fit_words.why_it_differs(found)


def test_a_summary_of_version_1_still_gives_its_page(tmp_path):
    for name in ("fit-v1-model/run", "fit-v2"):
        for path in (ROOT / "tests/fixtures" / name).glob("**/summary.json"):
            if json.loads(path.read_text())["task"] == "fit":
                assert ipumae("report", path.parent, "--output", tmp_path / f"{name[:6]}.html") == 0
    assert ["How good is it?" in x.read_text() for x in tmp_path.glob("*.html")] == [True, True]
