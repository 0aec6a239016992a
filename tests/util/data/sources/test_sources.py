"""Folders, and what every Samples and DataSet promises."""

import logging
import mmap
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT
from support.source_files import contents, make_table, make_tree, png_of

from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.folders import storage
from ipumae.util.data.folders.storage import FileSamples
from ipumae.util.data.opening import open_data, open_images
from ipumae.util.data.strings import Names, under_one_folder
from ipumae.util.errors import UserError


@pytest.mark.parametrize("val", ["val", "validation", "valid", "Val"])
@pytest.mark.parametrize("wrapper", ["", "download/set/"])
def test_split_folders_share_classes_by_name(tmp_path, val, wrapper):
    names = ["train/dog/1.png", "train/cat/x/2.png", f"{val}/dog/3.png", "test/ant/4.png"]
    names = [wrapper + name for name in names]
    data = open_data(make_tree(tmp_path, *names), labelled=True)
    assert data.classes == ("ant", "cat", "dog")
    assert contents(data) == {
        "train": {names[0]: "dog", names[1]: "cat"},
        "val": {names[2]: "dog"},
        "test": {names[3]: "ant"},
    }
    assert data.val.read(0) == Path(data.val.name(0)).read_bytes() == png_of(names[2])
    assert len(open_images(str(tmp_path))) == 4
    unlabelled = open_data(str(tmp_path), labelled=False)
    assert (len(unlabelled.train), unlabelled.train.labels, unlabelled.classes) == (2, None, ())


def test_only_a_validation_folder_leaves_train_empty(tmp_path):
    data = open_data(make_tree(tmp_path, "val/a/1.png", "val/b/1.png"), labelled=True)
    assert (len(data.train), len(data.val), data.test) == (0, 2, None)
    assert data.with_classes(["b", "a"]).val.labels.tolist() == [1, 0]


def test_litter_is_ignored_and_the_order_is_stable(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ipumae")
    images = ["B.JPG", "a.jpg", "no_suffix", "é 猫.png", "sub/c.png", "sub/deep/d.TIFF"]
    litter = [".DS_Store", "._a.jpg", "Thumbs.db", "__MACOSX/x.png", ".ipynb_checkpoints/a.png"]
    make_tree(tmp_path, *reversed(images), *litter)
    for name in ("notes.txt", "labels.csv", "README"):
        (tmp_path / name).write_text("path,label\na.jpg,cat\n")
    os.mkfifo(tmp_path / "pipe.png")
    assert list(open_data(str(tmp_path), labelled=False).train.names) == images
    assert "Found 6 images" in caplog.text and "ignored 9 other" in caplog.text


def test_undecodable_and_decomposed_names(tmp_path):
    odd = os.fsdecode(b"train/caf\xc3\xa9/\xff.png")
    data = open_data(make_tree(tmp_path, odd, "val/cafe\u0301/1.png"), labelled=True)
    assert data.classes == ("café",)
    assert data.train.read(0) == png_of(odd)


def test_links_are_followed_but_not_in_circles(tmp_path):
    make_tree(tmp_path, "data/a/1.png", "elsewhere/2.png", "private/3.png")
    root = tmp_path / "data"
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a/again").symlink_to(root)
    (root / "a/up").symlink_to(tmp_path)
    (root / "a/self").symlink_to(root / "a/self")
    (root / "a/gone.png").symlink_to(tmp_path / "gone.png")
    data = open_data(str(root), labelled=True)
    assert contents(data) == {"train": {"a/1.png": "a", "a/gone.png": "a", "b/2.png": "b"}}
    with pytest.raises(OSError):
        data.train.read(1)


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("invalid", "valid")])
def test_a_class_may_be_named_like_a_split(tmp_path, classes, caplog):
    data = open_data(make_tree(tmp_path, *(f"{c}/1.png" for c in classes)), labelled=True)
    assert (data.classes, data.val) == (classes, None)
    assert "not as a split" in caplog.text


def test_what_has_no_label_or_split_is_left_out_with_a_note(tmp_path, caplog):
    names = ["train/a/1.png", "train/loose.png", "val/a/1.png", "test/1.png", "extra/1.png"]
    data = open_data(make_tree(tmp_path, *names), labelled=True)
    assert contents(data) == {"train": {"train/a/1.png": "a"}, "val": {"val/a/1.png": "a"}}
    assert "outside the split folders" in caplog.text and "no label" in caplog.text
    assert len(open_data(str(tmp_path), labelled=False).train) == 2
    assert len(open_images(str(tmp_path))) == 5


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png"], "not in class folders"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "val/ and valid/"),
        (["train/a/1.png", "holdout/a/1.png"], "splits or classes"),
        (["train/a/1.png", "val/1.png"], "no image of the val split"),
        (["a/train/1.png", "a/val/1.png", "b/train/1.png"], "split folders inside a/"),
        (["set/a/1.png", "set/b/1.png"], "only class .* 'set'"),
        (["labels.csv"], "pass .*labels.csv itself"),
        (["scan.nii"], "no images.*scan.nii.*slices"),
        (["all.7z"], "Unpack it"),
        (["all.zip"], "damaged or misnamed"),
        ([], "no images"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_the_cause(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        open_data(make_tree(tmp_path, *names), labelled=True)


def test_any_nested_folder_serves_for_unlabelled_work(tmp_path):
    root = make_tree(tmp_path, "2019/may/1.png", "test/shots/1.png")
    assert len(open_data(root, labelled=False).train) == 2
    with pytest.raises(UserError, match="splits or classes"):
        open_data(root, labelled=True)


def test_a_wrong_path_is_refused(tmp_path):
    make_tree(tmp_path, "photos/1.png")
    with pytest.raises(UserError, match=r"does not exist.*Did you mean .*photos"):
        open_images(str(tmp_path / "fotos"))
    with pytest.raises(UserError, match="does not exist"):
        open_images("")


def test_a_relative_file_or_pattern_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make_tree(tmp_path, "a[1].png", "b.png", "c.jpg"))
    one, two = open_images("a[1].png"), open_images("*.png")
    monkeypatch.chdir("/")
    assert (one.name(0), one.read(0)) == ("a[1].png", png_of("a[1].png"))
    assert list(two.names) == ["a[1].png", "b.png"]


def test_a_large_file_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAP_ABOVE_BYTES", 10)
    payload = open_images(make_tree(tmp_path, "a.png")).read(0)
    assert isinstance(payload, mmap.mmap) and payload[:] == png_of("a.png")


def test_the_fingerprint_survives_a_move_and_notices_a_change(tmp_path):
    def fingerprint(text, name):
        return open_data(make_table(tmp_path / name, text), labelled=True).train.fingerprint()

    text = "path,label,group\na.png,x,p\nb.png,y,p\nc.png,y,q\n"
    first = fingerprint(text, "first")
    moved = shutil.copytree(tmp_path / "first", tmp_path / "moved", copy_function=shutil.copy)
    assert open_data(str(moved / "table.csv"), labelled=True).train.fingerprint() == first
    edits = [("b.png,y", "b.png,x"), ("c.png", "d.png"), ("y,p", "y,q"), ("c.png,y,q\n", "")]
    changed = {fingerprint(text.replace(*edit), f"edit{n}") for n, edit in enumerate(edits)}
    (moved / "a.png").write_bytes(b"shorter")
    changed.add(open_data(str(moved / "table.csv"), labelled=True).train.fingerprint())
    assert len(changed - {first}) == 5


def test_subset_and_pickle_keep_rows_together(tmp_path):
    text = "path,label,group,exclude\na.png,x,p,y\nb.png,y,q,\nc.png,y,p,x\n"
    data = pickle.loads(pickle.dumps(open_data(make_table(tmp_path, text), labelled=True)))
    part = data.train.subset([2, 0])
    assert [part.read(i) for i in range(2)] == [png_of("c.png"), png_of("a.png")]
    assert part.labels.tolist() == [1, 0] and part.groups[0] == part.groups[1]
    assert part.excluded.tolist() == [[True, False], [False, True]]


def test_a_file_costs_its_name_and_a_few_numbers():
    count = 20_000
    names = [f"train/n{i // 1000:08d}/n{i // 1000:08d}_{i:06d}.JPEG" for i in range(count)]
    samples = FileSamples("data", Names.of(names), np.zeros(count, np.int64))
    samples.labels = np.zeros(count, np.int32)
    assert len(pickle.dumps(samples)) / count < len(names[0]) + 21 < 100


def test_with_classes_maps_labels_and_exclusions_by_name(tmp_path):
    table = make_table(tmp_path, "path,label,exclude\n1.png,a,b\n2.png,b,\n3.png,odd,\n")
    for multi_label in (False, True):
        data = open_data(table, labelled=True, multi_label=multi_label, ignore_labels=["odd"])
        mapped = data.with_classes(["z", "b", "a"])
        assert contents(mapped) == contents(data)
        assert mapped.train.excluded[0].tolist() == [False, True, False]
        assert np.all(mapped.train.labels[2] == -1)
    with pytest.raises(UserError, match="lacks: 'b'"):
        data.with_classes(["a", "c"])


def test_the_common_folder_is_a_whole_folder():
    assert under_one_folder(["/d/ab/1", "/d/abc/2"]) == ("/d", ["ab/1", "abc/2"])
    assert under_one_folder(["/a/1", "/b/2"]) == ("/", ["a/1", "b/2"])
    assert under_one_folder(["a/1", "b"]) == ("", ["a/1", "b"])


def test_the_demo_sample_is_balanced_and_needs_no_pickle():
    path = ROOT / "assets" / "fashion-mnist.npz"
    assert path.stat().st_size < 5_000_000
    with np.load(path, allow_pickle=False) as file:
        splits = {s: (file[f"{s}_images"], file[f"{s}_labels"]) for s in ("train", "test")}
        data = dataset_from_arrays(splits, file["classes"])
    assert np.bincount(data.train.labels).tolist() == [800] * 10
    assert np.bincount(data.test.labels).tolist() == [200] * 10
    assert data.train.read(0).shape == (28, 28, 1)
    assert data.classes[data.train.labels[0]] == "ankle_boot"
