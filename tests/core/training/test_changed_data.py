"""Resuming after files have changed: they are named, and a flag goes on from the same step."""

import json
import shutil

import pytest
from support import events, summary
from support.agreement import assert_identical
from support.small_runs import refusal, small, small_argv, without_reports  # noqa: F401

ACCEPT = "--accept_changed_data"


@pytest.fixture
def images(data, tmp_path):
    return shutil.copytree(data, tmp_path / "images")


def test_changed_files_are_named_and_the_schedule_stands(images, tmp_path, capsys):
    flags, train = "--epochs 3 --batch_size 8 --num_workers 0", images / "train"
    straight = small("finetune", images, tmp_path / "straight", flags)
    run = small("finetune", images, tmp_path / "run", f"{flags} --max_steps 5")
    for name in ("new", "newer"):  # 65 images would make an epoch one update longer.
        shutil.copy(train / "cat/000.png", train / f"cat/{name}.png")
    (train / "ant/003.png").unlink()
    (train / "bee/001.png").write_bytes((train / "bee/001.png").read_bytes() + b"\0")
    said = refusal(capsys, *small_argv("finetune", images, run, flags))
    for words in ("1 gone: train/ant/003.png\n", "2 new: train/cat/new.png, train/cat/newer.png"):
        assert words in said
    assert "1 of another size: train/bee/001.png" in said
    assert f"{ACCEPT} to continue from step 5" in said

    small("finetune", images, run, f"{flags} {ACCEPT} --max_steps 9")
    small("finetune", images, run, flags)  # The change is accepted once.
    rates = [[(x["step"], x["lr"]) for x in events(folder)] for folder in (run, straight)]
    assert rates[0] == rates[1] and summary(run)["train_images"] == 65


def test_no_image_changes_sides_of_a_held_out_split(images, tmp_path, capsys):
    flags, train = "--val_split 0.25 --num_workers 0", images / "train"
    run = small("finetune", train, tmp_path / "run", f"{flags} --max_steps 2")
    held = json.loads((run / "split.json").read_text())["val"]
    trained = next(x for x in sorted(train.glob("ant/*")) if f"ant/{x.name}" not in held)
    trained.unlink()
    said = refusal(capsys, *small_argv("finetune", train, run, flags))
    assert f"1 gone: ant/{trained.name}\n" in said and "validation file" not in said
    for more in (f"{ACCEPT} --max_steps 3", ""):
        small("finetune", train, run, f"{flags} {more}")
        assert json.loads((run / "split.json").read_text())["val"] == held
    assert summary(run)["train_images"] == 47


def test_a_file_that_the_run_does_not_use_may_come(images, tmp_path):
    flags = "--max_labels 16 --epochs 4 --num_workers 0"
    straight = small("finetune", images, tmp_path / "straight", flags)
    run = small("finetune", images, tmp_path / "run", f"{flags} --max_steps 2")
    shutil.copy(images / "train/cat/000.png", images / "train/ant/0.png")
    assert_identical(small("finetune", images, run, flags), straight)


def test_a_changed_pool_is_labelled_anew(data, images, tmp_path):
    flags = f"--unlabelled {images}/train --pseudo_warmup 0 --num_workers 0"
    run = small("finetune", data, tmp_path / "run", f"{flags} --max_steps 3")
    (images / "train/ant/000.png").unlink()
    small("finetune", data, run, f"{flags} {ACCEPT}")
    assert [(x["step"], x["images"]) for x in events(run, "pool")] == [(0, 64), (3, 63)]
