"""One reading of the data in every command, and the first release's for its runs."""

import json
import shlex
from unittest import mock

import numpy as np
import tifffile
from PIL import Image
from support import ipumae
from support.small_runs import config_of, refusal, small, small_argv, without_reports  # noqa: F401
from support.source_files import make_table, make_tree, pixels_of

from ipumae.api import load
from ipumae.util.data.migrations import EDITION, RULES
from ipumae.util.data.opening import open_images

SHORT = "--batch_size 4 --epochs 1 --num_workers 0"


def document(path):
    return json.loads(path.read_text())


def check(tmp_path, *flags):
    assert ipumae("check", "--json", tmp_path / "check.json", *flags) == 0
    return document(tmp_path / "check.json")


def test_the_flags_reach_every_command_and_stay_with_the_run(tmp_path):
    root = make_tree(tmp_path / "the images", *(f"x/I{n}.png" for n in range(12)))
    (tmp_path / "notes").mkdir()
    table = tmp_path / "notes/t.csv"
    rows = "".join(f"P{n // 2},I{n},{'ab'[n % 2]},{30 + n}\n" for n in range(12))
    table.write_text("patient_id,image_id,dx,age\n" + rows)
    where = ["--data_path", table, "--image_root", root]
    assert "--label_column dx" in check(tmp_path, *where)["label_problem"]
    command = check(tmp_path, *where, "--label_column", "dx")["commands"]["finetune"]
    flags = f"--label_column dx --image_root {shlex.quote(root)}"
    assert flags in command

    run = small("finetune", table, tmp_path / "run", f"{SHORT} {flags} --val_split 0.3")
    assert config_of(run)["label_column"] == ["dx"]
    assert ipumae("finetune", "--eval", "--resume", run, "--data_path", table) == 0
    assert document(run / "eval/summary.json")["eval"]["n"] == len(
        document(run / "split.json")["val"]
    )
    assert ipumae("predict", "--weights", run, *where, "--output", tmp_path / "out.csv") == 0
    assert f"{root}/x/I11.png" in (tmp_path / "out.csv").read_text()
    assert len(load(run, image_root=root).predict(table).labels) == 12
    probe = f"{SHORT} {flags} --probe_data {table}"
    assert (
        "probe" in (small("pretrain", root, tmp_path / "mae", probe) / "metrics.jsonl").read_text()
    )
    assert ipumae("pack", *where[:2], *shlex.split(flags), "--output", tmp_path / "pack") == 0
    assert list(check(tmp_path, "--data_path", tmp_path / "pack")["classes"]) == ["a", "b"]


def test_class_columns_train_as_multi_label_with_no_flag(tmp_path):
    rows = "".join(f"{n}.png,{n % 2},{n % 3 - 1}\n" for n in range(12))
    table = make_table(tmp_path, "path,a,b\n" + rows)
    run = small("finetune", table, tmp_path / "run", f"{SHORT} --solve_head")
    assert (config_of(run)["multi_label"], config_of(run)["loss"]) == (True, "bce")
    assert "Solved the head on 12 images" in (run / "log.txt").read_text()
    small("finetune", table, run, f"{SHORT} --solve_head")


def test_a_run_of_the_first_release_keeps_its_files_and_its_order(tmp_path):
    root = make_tree(tmp_path / "data", *(f"{c}/{n}.png" for c in (2, 10) for n in range(6)))
    Image.fromarray(pixels_of("new")).save(tmp_path / "data/2/new.ppm")
    flags = f"{SHORT} --epochs 2 --val_split 0.25"
    with mock.patch.dict(RULES, {EDITION: RULES[1]}):
        run = small("finetune", root, tmp_path / "run", f"{flags} --max_steps 1")
    small("finetune", root, run, flags)
    assert (
        load(run).classes == ("10", "2") and document(run / "summary.json")["status"] == "finished"
    )
    assert ipumae("finetune", "--eval", "--resume", run, "--data_path", root) == 0
    assert document(run / "eval/summary.json")["eval"]["n"] == 3
    assert load(small("finetune", root, tmp_path / "new", SHORT)).classes == ("2", "10")


def test_a_validation_split_of_other_classes_is_refused(tmp_path, capsys):
    root = make_tree(tmp_path / "data", "train/a/1.png", "train/b/1.png", "val/images/1.png")
    message = refusal(capsys, *small_argv("finetune", root, tmp_path / "run"))
    assert "no class of the validation split" in message
    assert check(tmp_path, "--data_path", root)["label_problem"] in message


def test_check_names_conflicts_and_unread_formats(tmp_path, capsys):
    table = make_table(tmp_path / "t", "path,label\n1.png,a\n2.png,b\n1.png,b\n")
    found = check(tmp_path, "--data_path", table)["label_conflicts"]
    assert found == [{"path": f"{tmp_path}/t/1.png", "labels": ["a", "b"]}]
    report = check(tmp_path, "--data_path", make_tree(tmp_path / "f", "a/1.png", "b/1.nef"))
    assert report["ignored_by_ending"] == {".nef": 1} and ".nef" in report["warnings"][0]
    assert "Every file is readable" not in capsys.readouterr().out


def test_pages_are_warned_of_or_taken_as_bands(tmp_path):
    (root := tmp_path / "data").mkdir()
    for n in range(4):
        pages = [Image.fromarray(pixels_of(f"{n}{page}", (16, 16))) for page in range(5)]
        pages[0].save(root / f"{n}.tif", save_all=True, append_images=pages[1:])
    assert "--pages_as_bands" in check(tmp_path, "--data_path", root)["warnings"][0]
    command = check(tmp_path, "--data_path", root, "--pages_as_bands")["commands"]["pretrain"]
    assert "--pages_as_bands --in_chans 5" in command
    first = small("pretrain", root, tmp_path / "first", SHORT)
    assert "--pages_as_bands" in (first / "log.txt").read_text()
    run = small("pretrain", root, tmp_path / "run", f"{SHORT} --pages_as_bands --in_chans 5")
    more = small("pretrain", root, tmp_path / "more", f"{SHORT} --finetune {run} --in_chans 5")
    assert load(more).preprocess(root).shape == (4, 16, 16, 5)
    pack = ["pack", "--data_path", root, "--output", tmp_path / "pack", "--pages_as_bands"]
    assert ipumae(*pack, "--decoded") == 0
    assert open_images(str(tmp_path / "pack")).read(0).shape == (16, 16, 5)


def test_a_decoded_pack_keeps_declared_no_data(tmp_path):
    pixels = np.full((8, 8), 2000, np.uint16)
    pixels[:4] = 65535
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, "65535", True)])
    assert (
        ipumae("pack", "--data_path", tmp_path / "a.tif", "--output", tmp_path / "p", "--size", 4)
        == 0
    )
    stored = open_images(str(tmp_path / "p")).read(0)
    assert np.isnan(stored[:2]).all() and np.allclose(stored[2:], 2000 / 65535)
