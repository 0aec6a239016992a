"""`fit` from images to a model, for each kind of label and with each of its flags."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
import os
import shlex

import numpy as np
import pytest
import torch
from support import ipumae, pasted, summary, tensors, train
from support.fits import (
    HEADS_ONLY,
    board,
    dinov2,
    fit,
    fitting,
    save,
    short_trials,
    write_arrows,
    write_faint,
    write_rows,
)
from support.processes import Job, commands
from support.small_runs import refusal
from support.weights import close, logits, pixel_values

from ipumae import api
from ipumae.core.weights import load_weights, remote
from ipumae.core.weights.weights_file import with_plain_head
from ipumae.util.config.fitting import fit_fields


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Two classes of uneven size, a test split, and a pool."""
    folder = tmp_path_factory.mktemp("fit")
    write_faint(folder / "data/train", {"ant": 28, "<b>bee": 12})
    write_faint(folder / "data/test", {"ant": 10, "<b>bee": 10}, seed=1)
    write_faint(folder / "pool", {"a": 20, "b": 20}, seed=2)
    return folder


@pytest.fixture(scope="module")
def fitted(images, dinov2):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote, "hub_files", lambda name: pytest.fail(f"{name} was asked for"))
        patch.setenv("XDG_CACHE_HOME", str(images / "cache"))  # Else it takes another test's bank.
        fit(images / "data", images / "run", "--weights", dinov2, "--unlabelled", images / "pool")
    return images / "run"


def test_the_folder_has_a_leaderboard_a_page_and_the_model_that_was_scored(fitted, images):
    found = summary(fitted)
    entries = board(found)
    assert {"majority", "pixels", "dinov2-probe", "dinov2-pool", "dinov2-lora"} <= entries.keys()
    assert entries["majority"]["score"] == 70 and entries[found["chosen"]]["score"] > 70
    assert all(x["interval"][0] <= x["score"] <= x["interval"][1] for x in entries.values())
    assert entries["dinov2-pool"]["basis"] == "10-fold cross-validation"
    assert [point["labels"] for point in found["curve"]["points"]] == [9, 18, 36]
    size = (fitted / "model.safetensors").stat().st_size
    assert entries[found["chosen"]]["megabytes"] == pytest.approx(size / 1e6, rel=0.05)
    assert entries["dinov2-probe"]["milliseconds"] > 0
    assert [x.name for x in fitted.rglob("*.safetensors")] == ["model.safetensors"]

    model = api.load(fitted)
    assert list(model.spec.thresholds) == found["thresholds"] and model.spec.crop_pct == 1
    said = model.predict(images / "data/test")
    truth = np.array([model.classes.index(x.split(os.sep)[-2]) for x in said.paths])
    assert found["test"]["score"] == pytest.approx(100 * np.mean(said.label_indices == truth))
    loss = -np.log(said.probabilities[np.arange(20), truth]).mean()
    assert found["test"]["loss"] == pytest.approx(loss, abs=0.02)

    page = (fitted / "report.html").read_text()
    assert "How good is it?" in page and "all the 40 labelled" in page and "<b>bee" not in page
    assert ipumae("report", fitted, "--output", images / "again.html") == 0
    assert "Confusion matrix" in (images / "again.html").read_text()


def test_a_run_sees_neither_the_test_split_nor_its_fold_and_its_command_repeats_it(
    fitted, tmp_path
):
    stage = fitted / "stages/dinov2-lora-fold-1"
    assert summary(stage)["train_images"] == 32 and not {"test", "eval"} & summary(stage).keys()
    line = next(x for x in (fitted / "log.txt").read_text().splitlines() if x.endswith(stage.name))
    assert ipumae(*pasted(line, "finetune"), "--output", tmp_path) == 0
    assert summary(tmp_path)["loss"] == summary(stage)["loss"]
    with np.load(stage.with_suffix(".npz")) as selection:
        assert selection["targets"].shape == (40, 2) and 0 < selection["targets"].min() < 0.1


@pytest.mark.parametrize("format", ["timm", "transformers", "onnx"])
def test_every_export_of_a_head_computes_what_was_scored(format, images, dinov2, tmp_path):
    wide = tmp_path / "wide"
    rng = np.random.default_rng(0)
    for n in range(20):
        save(wide / "ab"[n % 2] / f"{n}.png", rng.normal(100 + 30 * (n % 2), 40, (16, 40, 3)))
    found = fit(wide, tmp_path / "run", "--weights", dinov2, "--input_size", 12, 24, *HEADS_ONLY)
    assert found["plain_head"]["score"] > 70
    out = tmp_path / "out"
    assert ipumae("export", "--weights", tmp_path / "run", "--format", format, "--output", out) == 0
    weights = load_weights(tmp_path / "run")
    pixels = (255 * api.load(tmp_path / "run").preprocess(wide)).round().byte()
    values = pixel_values(pixels, weights.spec)
    with torch.no_grad():
        if format == "onnx":
            import onnxruntime

            session = onnxruntime.InferenceSession(str(out / "model.onnx"))
            theirs = session.run(["logits"], {"pixel_values": values.numpy()})[0]
        elif format == "timm":
            import timm

            theirs = timm.create_model(f"local-dir:{out}", pretrained=True).eval()(values)
        else:
            from transformers import AutoModelForImageClassification

            theirs = AutoModelForImageClassification.from_pretrained(out)(values).logits
    close(logits(weights if format == "onnx" else with_plain_head(weights), pixels), theirs, 2e-3)
    assert (torch.as_tensor(theirs).argmax(1) == torch.arange(20) // 10).float().mean() > 0.7


def test_a_fits_model_is_a_start_and_a_teacher_and_has_heat_maps(images, dinov2, tmp_path):
    run, data = tmp_path / "run", images / "data"
    fit(data, run, "--weights", dinov2, *HEADS_ONLY)
    still = ["--data_path", data, "--lr", 0, "--max_steps", 1, "--device", "cpu", "--teacher", run]
    assert ipumae("finetune", "--finetune", run, *still, "--output", tmp_path / "more") == 0
    assert tensors(tmp_path / "more")["head.weight"].equal(tensors(run)["plain_head.weight"])
    assert api.load(run, input_size=24).heatmaps(data / "test/ant").maps.max() == 1
    assert api.load(run).embed(data / "test").features.shape == (20, 32)


def test_a_defect_at_the_end_of_a_strip_is_seen(dinov2, tmp_path):
    rng = np.random.default_rng(0)
    for n in range(40):
        pixels = rng.normal(100, 10, (20, 80, 3))
        pixels[6:14, 73:] += 120 * (n % 2)
        save(tmp_path / "data" / ("good", "bad")[n % 2] / f"{n}.png", pixels)
    found = fit(tmp_path / "data", tmp_path / "run", "--weights", dinov2)
    assert found["leaderboard"][0]["score"] == 100 and not (tmp_path / "run/stages").exists()
    assert api.load(tmp_path / "run").spec.input_size == (8, 32)


def test_numbers_from_a_users_own_start_with_a_validation_split(data, tmp_path):
    rng = np.random.default_rng(0)
    levels = rng.uniform(30, 200, 160)
    pixels = (levels[:, None, None] + rng.integers(0, 50, (160, 32, 32))).astype(np.uint8)
    values = 1e9 + levels + rng.normal(0, 15, 160)
    arrays = {"train_images": pixels[:50], "val_images": pixels[50:]}
    np.savez(tmp_path / "d.npz", **arrays, train_labels=values[:50], val_labels=values[50:])
    np.savez(tmp_path / "pool.npz", images=pixels[:60, ::-1])
    start = train("pretrain", data, tmp_path / "start", "--max_steps", 1)
    flags = {"weights": start, "epochs": 1, "time_limit": "9h", "unlabelled": tmp_path / "pool.npz"}
    model = api.fit(tmp_path / "d.npz", regression=True, output=tmp_path / "run", **flags)
    found = summary(tmp_path / "run")
    entries = board(found)
    assert {"start-probe", "start-pool", "start-finetune", "cnn"} <= entries.keys()
    assert {(x["basis"], x["images"]) for x in entries.values()} == {("the validation split", 110)}
    errors = model.predict(list(pixels[50:])).values - values[50:]
    assert np.sqrt(np.square(errors).mean()) == pytest.approx(found["held_out"]["rmse"], rel=0.02)
    assert found["held_out"]["rmse"] <= found["leaderboard"][0]["score"] < 20


def test_several_labels_get_a_threshold_each(tmp_path):
    rng, rows = np.random.default_rng(0), [("path", "label")]
    for n in range(100):
        marks = rng.random(3) < (0.5, 0.5, 0.2)
        save(
            tmp_path / ("pool" if n < 40 else ".") / f"{n}.png",
            rng.normal(80 + 60 * marks, 40, (8, 8, 3)),
        )
        rows += [(f"{n}.png", json.dumps([x for x, on in zip("rgb", marks) if on]))] * (n >= 40)
    table = write_rows(tmp_path / "labels.csv", rows)
    found = fit(table, tmp_path / "run", "--unlabelled", tmp_path / "pool")
    assert (found["metric"], len(api.load(tmp_path / "run").spec.thresholds)) == ("map", 3)
    assert min(board(found)[f"random-cnn-{x}"]["score"] for x in ("probe", "pool")) > 95
    assert found["held_out"]["macro_f1"] > 90


def test_decisions_follow_the_metric_among_six_uneven_classes(tmp_path):
    rng, shares = np.random.default_rng(0), np.array([50, 22, 12, 7, 5, 4]) / 100
    labels = rng.choice(6, 3000, p=shares)
    tints = 9 * np.vstack([np.eye(3), -np.eye(3)])[labels] + rng.normal(0, 7, (3000, 3))
    pixels = (rng.normal(128, 10, (3000, 8, 8, 3)) + tints[:, None, None]).astype(np.uint8)
    arrays = {"train_images": pixels[:400], "test_images": pixels[400:]}
    np.savez(tmp_path / "d.npz", **arrays, train_labels=labels[:400], test_labels=labels[400:])
    tested = {}
    for metric in ("acc1", "balanced_acc"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ipumae.core.fit.policy.train", lambda *_: None)
            fit(tmp_path / "d.npz", tmp_path / metric, "--best_metric", metric)
        right = (
            api.load(tmp_path / metric).predict(list(pixels[400:])).label_indices == labels[400:]
        )
        tested[metric] = right.mean(), np.mean([right[labels[400:] == n].mean() for n in range(6)])
    assert tested["acc1"][0] > tested["balanced_acc"][0] + 0.03
    assert tested["balanced_acc"][1] > tested["acc1"][1] + 0.03


def test_left_and_right_arrows_give_a_model(tmp_path):
    fit(write_arrows(tmp_path / "data", 40), tmp_path / "run")
    said = api.load(tmp_path / "run").predict(write_arrows(tmp_path / "new", 20, seed=1))
    assert said.labels == ["left"] * 10 + ["right"] * 10


#: Each flag of `fit`, with what shows that it did its work. Those of the IPU have their own tests.
FLAGS = {
    "--hflip 0 --vflip 0.5 --rot90": lambda found, config, spec: (
        (config["hflip"], config["vflip"], config["rot90"]) == (0, 0.5, True)
    ),
    "--seed 3 --max_labels 20 --num_workers 0 --timeout 99 --no_half": lambda found, config, spec: (
        (config["seed"], found["labels"], config["timeout"]) == (3, 20, 99)
    ),
    "--input_size 12 --bands 0 1 --nodata 0 --pages_as_bands": lambda found, config, spec: (
        (spec.input_size, spec.bands, spec.nodata, spec.pages_as_bands)
        == ((12, 12), (0, 1), 0, True)
        and config["input_size"] == [12, 12]
    ),
    "--ignore_labels c --ignore_files 000.png --best_metric auroc": lambda found, config, spec: (
        (spec.classes, found["trained_on"]["labelled"], found["metric"])
        == (("a", "b"), 18, "auroc")
    ),
    "--multi_label --label_separator ; --max_pixels 999": lambda found, config, spec: (
        spec.multi_label and config["max_pixels"] == 999
    ),
    "--group_column lot --split_column use --retry_seconds 1": lambda found, config, spec: (
        "form 12 groups" in found["grouping"] and found["test"]["n"] == 6
    ),
    "--regression --label_column lot --max_bad_fraction 0": lambda found, config, spec: (
        spec.regression and spec.classes == ("lot",)
    ),
}
TABLE = "--path_column where --label_column kind --image_root {root}"


@pytest.mark.parametrize("flags", FLAGS)
def test_each_flag_reaches_the_model_or_its_runs(flags, tmp_path):
    from support.small_runs import config_of

    files = sorted(write_faint(tmp_path / "images", dict.fromkeys("abc", 10)).glob("*/*"))
    rows = [
        (f"{x.parent.name}/{x.name}", x.parent.name, n // 2, "test" if n % 10 < 2 else "train")
        for n, x in enumerate(files)
    ]
    header = ("where", "kind", "lot", "use") if "use" in flags else ("where", "kind", "lot")
    table = write_rows(tmp_path / "t.csv", [header, *(row[: len(header)] for row in rows)])
    words = f"{TABLE} {flags}".format(root=tmp_path / "images").split()
    found = fit(table, tmp_path / "run", *words)
    config = config_of(tmp_path / "run/stages/cnn-fold-1")
    assert FLAGS[flags](found, config, api.load(tmp_path / "run").spec)


def test_no_flag_is_left_untried():
    elsewhere = "data_path output unlabelled time_limit weights epochs device precision half"
    elsewhere += " ipus replica ipu_model cache_dir pod compile_only student target_accuracy"
    elsewhere += " catch false_alarms normal_only"
    tried = {word[2:] for text in (*FLAGS, TABLE) for word in text.split()} | set(elsewhere.split())
    assert {field.name for field in fit_fields()} <= tried


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--time_limit 15", "with its unit"),
        ("--weights none other", "stands alone"),
        ("--weights ./missing.safetensors", "no file or folder"),
        ("--best_metric rmse", "not a score for"),
        ("--lr 1", "unknown flag"),
        ("--unlabelled nowhere", "does not exist"),
        ("--ipus 2", "applies to the IPU"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, words, images, tmp_path, capsys):
    assert words in refusal(capsys, *fitting(images / "data", tmp_path, *flags.split()))
    assert not (tmp_path / "fit.json").exists()


def test_too_short_a_limit_is_said_first_and_every_class_is_still_learnt(tmp_path, capsys):
    rng = np.random.default_rng(0)
    labels = np.arange(1500) % 300
    pixels = rng.normal(rng.uniform(40, 215, (300, 8, 8))[labels], 45).clip(0, 255).astype(np.uint8)
    np.savez(tmp_path / "d.npz", train_images=pixels, train_labels=labels)
    found = fit(tmp_path / "d.npz", tmp_path / "run", *HEADS_ONLY)
    assert capsys.readouterr().out.startswith("The least that a fit can take is about")
    count = found["trained_on"]["labelled"]
    assert (
        300 < count < 1500
        and f"{count:,} of the 1,500" in (tmp_path / "run/report.html").read_text()
    )
    assert len(set(api.load(tmp_path / "run").predict(list(pixels)).labels)) == 300


@pytest.mark.slow
def test_two_ranks_share_the_pass_and_give_the_heads_of_one(
    fitted, images, dinov2, tmp_path, monkeypatch
):
    flags = ("--weights", dinov2, "--unlabelled", images / "pool")
    argv = fitting(images / "data", tmp_path / "run", *flags)
    Job(2, with_cache, tmp_path / "cache", argv).succeed()
    ours, theirs = (board(summary(x)) for x in (tmp_path / "run", fitted))
    assert ours.keys() == theirs.keys()
    assert ours["dinov2-pool"]["loss"] == pytest.approx(theirs["dinov2-pool"]["loss"], abs=1e-3)
    job = Job(2, commands, fitting(images / "data", tmp_path / "other", "--best_metric", "rmse"))
    assert job.codes() == [2, 2] and "not a score for" in job.text


def with_cache(folder, argv):
    os.environ["XDG_CACHE_HOME"] = str(folder)
    return commands(argv)
