"""Folders with tables, masks and other formats in them."""

import logging

import pytest
from support.source_files import contents, make_tar, make_tree, png_of

from ipumae.util.data.opening import open_data, open_images
from ipumae.util.errors import UserError


@pytest.fixture(autouse=True)
def every_message(caplog):
    caplog.set_level(logging.INFO, "ipumae")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "filename, cat, dog\n1.png, 1, 0\n2.png, 0, 1\n"),
        ("metadata.csv", "file_name,label\n2.png,dog\n1.png,cat\n"),
        (
            "metadata.jsonl",
            '{"file_name":"1.png","kind":"cat"}\n{"file_name":"2.png","kind":"dog"}',
        ),
    ],
)
def test_a_table_in_each_split_folder_gives_the_labels(tmp_path, name, text):
    folders = {"train": "train", "val": "valid", "test": "test"}
    for folder in folders.values():
        make_tree(tmp_path / folder, "1.png", "2.png", "unlisted.png")
        (tmp_path / folder / name).write_text(text)
    expected = {s: {f"{f}/1.png": "cat", f"{f}/2.png": "dog"} for s, f in folders.items()}
    assert contents(open_data(str(tmp_path), labelled=True)) == expected
    assert contents(open_data(f"{tmp_path}/*/{name}", labelled=True)) == expected
    assert len(open_data(str(tmp_path), labelled=False).train) == 3


def test_a_table_beside_folders_that_may_not_be_classes_is_named(tmp_path, caplog):
    names = [f"train/patient{n}/study1/view1.jpg" for n in range(3)]
    root = make_tree(tmp_path / "my set", *names)
    rows = "".join(f"set/{name},{n % 2}\n" for n, name in enumerate(names))
    (tmp_path / "my set/train.csv").write_text("Path,Edema\n" + rows)
    assert len(open_data(root, labelled=True).classes) == 3
    assert f"ipumae check --data_path '{root}/train.csv'" in caplog.text
    for data in (
        open_data(f"{root}/train.csv", labelled=True),
        open_data(root, labelled=True, label_column="Edema"),
    ):
        assert contents(data) == {"train": dict(zip(names, "010"))}


def test_a_competitions_folder(tmp_path):
    root = make_tree(tmp_path, "train_images/a.png", "train_images/b.png", "test_images/c.png")
    (tmp_path / "train.csv").write_text("id_code,diagnosis\na,0\nb,1\n")
    (tmp_path / "test.csv").write_text("id_code\nc\n")
    (tmp_path / "sample_submission.csv").write_text("id_code,diagnosis\nc,0\n")
    expected = {"train": {"train_images/a.png": "0", "train_images/b.png": "1"}}
    assert contents(open_data(root, labelled=True)) == expected


@pytest.mark.parametrize(
    ("image", "mask", "pattern"),
    [
        ("{}.png", "{}_mask.png", "*_mask.png"),
        ("{}.jpg", "{}.png", "*.png"),
        ("images/{}.png", "masks/{}.png", "masks/"),
    ],
)
def test_masks_are_left_out_unless_the_user_says_otherwise(tmp_path, caplog, image, mask, pattern):
    images = [image.format(name) for name in "ab"]
    root = make_tree(tmp_path, *images, *(mask.format(name) for name in "ab"))
    assert len(open_images(root)) == (4 if pattern == "*.png" else 2) and pattern in caplog.text
    assert len(open_data(root, labelled=False, ignore_files="none").train) == 4
    caplog.clear()
    assert list(open_data(root, labelled=False, ignore_files=pattern).train.names) == images
    assert "leaves out 2 images" in caplog.text and "WARNING" not in caplog.text


def test_every_readable_format_counts_and_the_rest_are_counted(tmp_path, caplog):
    root = make_tree(tmp_path, "a/1.jpg", "b/1.HEIC", "b/2.avif", "b/3.dcm", "c/1.cr2", "c/2.CR2")
    (tmp_path / "a/1.2.840.1").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    assert len(open_images(root)) == 5
    assert "ignored 3 other files: 2 .cr2, 1 no ending" in caplog.text
    assert "Left out 2 .cr2 images, which cannot be read: develop" in caplog.text


@pytest.mark.parametrize(
    "bin", ["#recycle", "@Recycle", "#snapshot", "@Recently-Snapshot", "$Recycle.Bin", "~snapshot"]
)
@pytest.mark.parametrize("form", ["folder", "tar"])
def test_a_file_servers_own_folders_are_no_data(tmp_path, bin, form):
    kept = ["cat/1.png", "dog/2.png", "recycle/3.png"]
    names = [*kept, f"{bin}/cat/4.png", f"dog/{bin}/5.png"]
    path = make_tree(tmp_path / "share", *names)
    if form == "tar":
        path = make_tar(tmp_path / "share.tar", {name: png_of(name) for name in names})
    data = open_data(path, labelled=True)
    assert (data.classes, len(data.train)) == (("cat", "dog", "recycle"), 3)


def test_what_predict_could_not_sort_has_no_label(tmp_path):
    path = make_tree(tmp_path, "a/1.png", "b/2.png", "_unsure/3.png", "_unfamiliar/4.png")
    data = open_data(path, labelled=True, has_pool=True)
    assert data.classes == ("a", "b") and (data.train.labels >= 0).sum() == 2


@pytest.mark.parametrize("above", ["Takeout", "Takeout/Google Photos", "a/b/c"])
def test_any_number_of_lone_folders_above_the_classes_get_advice(tmp_path, above):
    stray = above.partition("/")[0] + "/logo.png"
    path = make_tree(tmp_path, f"{above}/cats/1.png", f"{above}/dogs/2.png", stray)
    with pytest.raises(UserError, match=f"holds the folders cats, dogs.*/{above}$"):
        open_data(path, labelled=True)
