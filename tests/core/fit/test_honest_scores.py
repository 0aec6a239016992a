"""A fit's score does not flatter, and its advice does not mislead. Coin tosses score 50%."""

import shutil
from collections import Counter

import numpy as np
import pytest
from support import ipumae, summary, tensors, train, write_images
from support.fits import board, fit, fitting, save, scene, write_faint, write_rows
from support.small_runs import refusal

from ipumae.core.weights import Weights, load_weights, save_weights
from ipumae.util.data.selection import Selection


@pytest.fixture(autouse=True)
def _heads_alone(monkeypatch):
    monkeypatch.setattr("ipumae.core.fit.policy.train", lambda *_: None)


def is_honest(found):
    return found["leaderboard"][0]["interval"][0] < 50 and "majority" in found["unbeaten"]


@pytest.mark.parametrize(("clips", "frames"), [(12, 8), (80, 3), (14, 70)])
def test_frames_that_differ_by_noise_stay_in_one_fold(clips, frames, tmp_path):
    rng = np.random.default_rng(0)
    for clip in range(clips):
        still = scene(rng)
        for _ in range(frames):
            name = f"{'ab'[clip % 2]}/{rng.integers(1e9)}.png"
            save(tmp_path / "data" / name, rng.normal(still, 8))
    found = fit(tmp_path / "data", tmp_path / "run")
    assert is_honest(found) and f"form {clips} groups" in found["grouping"]
    assert found["grouping"] in (tmp_path / "run/report.html").read_text()


def test_turns_and_mirrors_of_a_photo_are_a_group_unless_their_labels_differ(tmp_path):
    rng = np.random.default_rng(0)
    for photo in range(14):
        still = scene(rng, 48)[:32]
        for turns in rng.permutation(8)[:4]:
            turned = np.rot90(still if turns < 4 else still[:, ::-1], turns)
            save(
                tmp_path / f"data/{'ab'[photo % 2]}/{rng.integers(1e9)}.png", rng.normal(turned, 2)
            )
        for name, pixels in (("left", still), ("right", still[:, ::-1])):
            save(tmp_path / f"handed/{name}/{photo}.png", pixels)
    found = fit(tmp_path / "data", tmp_path / "run")
    assert is_honest(found) and "form 14 groups" in found["grouping"]
    assert not fit(tmp_path / "handed", tmp_path / "other")["grouping"]


def test_a_trained_route_is_not_scored_on_copies_of_what_it_learnt(tmp_path, monkeypatch):
    monkeypatch.undo()
    rng = np.random.default_rng(0)
    for clip in range(20):
        still = scene(rng, 16)
        for frame in range(5):
            save(tmp_path / f"data/{'ab'[clip % 2]}/{clip}-{frame}.png", rng.normal(still, 4))
    assert "cnn" in board(fit(tmp_path / "data", tmp_path / "run"))
    selections = sorted(tmp_path.glob("run/stages/cnn-fold-*.npz"))
    for path in selections:
        clips = Counter(name.partition("-")[0] for name in Selection.load(path).train)
        assert set(clips.values()) == {5} and len(clips) < 20
    assert selections


def test_roboflows_variants_of_a_photo_are_a_group(tmp_path):
    rng = np.random.default_rng(0)
    for photo in range(40):
        pixels = scene(rng) / 2 + rng.uniform(0, 120, 3)
        for turn in range(3):
            name = f"{'ab'[photo % 2]}/img{photo}_jpg.rf.{rng.bytes(16).hex()}.jpg"
            save(tmp_path / "data" / name, np.rot90(pixels, turn))
    found = fit(tmp_path / "data", tmp_path / "run")
    assert is_honest(found) and "form 40 groups" in found["grouping"]


def test_a_patient_column_is_the_group_unless_the_user_says_otherwise(tmp_path):
    rng, rows = np.random.default_rng(0), [("path", "label", "patient_id")]
    for patient in range(20):
        skin = rng.uniform(40, 215, 3)
        for n in range(6):
            path = save(tmp_path / f"{patient}-{n}.png", rng.normal(skin, 10, (16, 16, 3)))
            rows.append((path.name, "ab"[patient % 2], f"p{patient}"))
    table = write_rows(tmp_path / "labels.csv", rows)
    assert is_honest(fit(table, tmp_path / "run"))
    assert "form 20 groups" in (tmp_path / "run/report.html").read_text()
    assert fit(table, tmp_path / "alone", "--group_column", "none")["leaderboard"][0]["score"] > 80


def test_copies_of_training_images_are_left_out_of_the_test_score(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(40):
        pixels, name = scene(rng), "ab"[n % 2]
        save(tmp_path / f"data/train/{name}/{n}.png", pixels)
        ending = "png" if n < 16 else "jpg"
        save(tmp_path / f"data/test/{name}/{n}.{ending}", pixels if n < 30 else scene(rng))
    found = fit(tmp_path / "data", tmp_path / "run")
    assert found["test"]["n"] == 10 and "test split: 30 of its 40" in found["notes"][0]


def test_only_images_that_a_start_never_learnt_score_it(tmp_path, capsys):
    data = write_faint(tmp_path / "data", {"a": 20, "b": 20})
    start = train("finetune", data, tmp_path / "start", "--max_steps", 1, "--val_split", 0.25)
    later = train(
        "finetune",
        data,
        tmp_path / "later",
        "--max_steps",
        1,
        "--val_split",
        0.9,
        "--finetune",
        start,
    )
    assert set(load_weights(start).trained_on) <= set(load_weights(later).trained_on)
    moved = shutil.copy(start / "model.safetensors", tmp_path / "moved.safetensors")
    (data / "a").rename(data / "renamed")
    found = fit(data, tmp_path / "run", "--weights", moved)
    assert (
        board(found)["moved-safetensors-probe"]["images"] == 10
        and "learnt from 30 of the 40" in found["notes"][0]
    )

    command = fitting(data, tmp_path / "again", "--weights", tmp_path / "run")
    assert "has learnt all of these labels" in refusal(capsys, *command)


def test_a_start_with_no_record_is_scored_only_on_what_its_run_held_out(tmp_path):
    data = write_faint(tmp_path / "data", {"a": 20, "b": 20})
    start = train("finetune", data, tmp_path / "start", "--max_steps", 1, "--val_split", 0.25)
    save_weights(start / "best.safetensors", Weights(load_weights(start).spec, tensors(start)))
    assert board(fit(data, tmp_path / "run", "--weights", start))["start-probe"]["images"] == 10


def test_eval_scores_only_what_a_fit_did_not_train_on(tmp_path, capsys):
    data, run = write_faint(tmp_path / "data", {"a": 10, "b": 10}), tmp_path / "run"
    fit(data, run)
    argv = ("finetune", "--eval", "--resume", run, "--data_path", data, "--device", "cpu")
    assert "trained on all 20 of these images" in refusal(capsys, *argv)
    for path in write_faint(tmp_path / "new", {"a": 3, "b": 3}, seed=1).glob("*/*"):
        path.rename(data / path.parent.name / f"new-{path.name}")
    assert ipumae(*argv) == 0 and "trained on 20 of these 26" in capsys.readouterr().err
    assert (summary(run / "eval")["eval"]["n"], summary(run / "eval")["trained_on"]) == (6, 20)


def test_a_class_of_one_image_is_named_and_not_judged(tmp_path, capsys):
    data = write_images(tmp_path / "data", {"ant": 6, "bee": 5, "cat": 5, "emu": 1})
    found, said = fit(data, tmp_path / "run"), capsys.readouterr().out
    assert found["leaderboard"][0]["images"] == 16 and "majority" not in found["unbeaten"]
    assert (
        "emu" in found["small_classes"]
        and "label more of it" in said
        and "predict them" not in said
    )
    review = (
        "review",
        "--weights",
        tmp_path / "run",
        "--data_path",
        data,
        "--output",
        tmp_path / "r",
    )
    assert ipumae(*review) == 0 and "cannot be judged: emu" in capsys.readouterr().err
    assert "emu/000" not in (tmp_path / "r/suspect_labels.csv").read_text()


def test_an_image_in_two_class_folders_is_a_conflict_and_does_not_train(tmp_path):
    data = write_faint(tmp_path / "data", {"a": 10, "b": 10})
    shutil.copy(data / "a/003.png", data / "b/same.png")
    found = fit(data, tmp_path / "run")
    assert found["trained_on"]["labelled"] == 19
    assert len(load_weights(tmp_path / "run").trained_on) == 2 * 19  # Files, and pixels.
    assert all(x in found["notes"][0] for x in ("Conflicts", "a/003.png", "b/same.png"))


def test_parts_that_all_look_alike_are_no_copies(tmp_path):
    rng = np.random.default_rng(0)
    parts = [scene(rng), scene(rng)]
    for n in range(60):
        pixels = rng.normal(parts[n % 2], 2)
        pixels[12:17, 12:17] += 50 * (n < 16)
        save(tmp_path / "data" / ("good", "scratched")[n < 16] / f"{n}.png", pixels)
    found = fit(tmp_path / "data", tmp_path / "run")
    assert found["leaderboard"][0]["score"] > 95
