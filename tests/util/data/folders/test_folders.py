"""Folders of images: their splits, classes, links and stray files."""

import logging
import mmap
import os
from pathlib import Path

import pytest
from support.source_files import contents, make_tree, png_of

from ipumae.util.data.folders import storage
from ipumae.util.data.opening import open_data, open_images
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
