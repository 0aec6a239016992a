"""`ipumae pack`, and reading packs."""

import contextlib
import json
import logging
import multiprocessing
import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import ROOT
from support.source_files import contents, make_table, make_tree, pixels_of, png_of

from ipumae.core.commands.pack import main
from ipumae.util.data.codecs.decoding import decode
from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.folders.storage import FileSamples
from ipumae.util.data.opening import list_source, open_data, open_images
from ipumae.util.data.pack import writer
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.errors import UserError

TABLE = """path,label,split,group,exclude
a.png,cat,train,p,dog
b.png,dog;cat,train,q,
é.png,odd,train,p,
d.png,,train,,
e.png,dog,val,r,cat
f.png,cat,test,s,
"""


def pack(source, output, *flags):
    assert main(["--data_path", str(source), "--output", str(output), *flags]) == 0
    return str(output)


def assert_same(packed, source):
    assert packed.classes == source.classes and contents(packed) == contents(source)
    for ours, theirs in zip(packed.splits.values(), source.splits.values()):
        assert np.array_equal(ours.excluded, theirs.excluded)
        assert np.array_equal(*(p.groups[:, None] == p.groups for p in (ours, theirs)))
        for row in range(len(ours)):
            assert np.array_equal(decode(ours.read(row)), decode(theirs.read(row)))


@pytest.mark.parametrize("flags", [[], ["--decoded"], ["--size", "64", "--num_workers", "0"]])
@pytest.mark.parametrize("multi_label", [False, True])
def test_a_pack_stands_in_for_its_source(tmp_path, flags, multi_label):
    table = make_table(tmp_path / "data", TABLE)
    options = {"labelled": True, "multi_label": multi_label, "ignore_labels": ["odd"]}
    source = open_data(table, **options)
    packed = open_data(pack(table, tmp_path / "pack", *flags), **options)
    assert_same(packed, source)
    assert (packed.train.fingerprint() == source.train.fingerprint()) == (not flags)
    assert len(open_data(str(tmp_path / "pack"), labelled=False).train) == 4

    write_pack(tmp_path / "again", source, decoded=bool(flags))
    assert_same(open_data(str(tmp_path / "again"), labelled=True, multi_label=multi_label), source)


def test_arrays_keep_their_class_order(tmp_path):
    images = pixels_of("all", (4, 5, 5))
    splits = {"train": (images[:3], np.array([2, 0, 1])), "test": (images[3:], np.array([2]))}
    write_pack(tmp_path / "pack", dataset_from_arrays(splits, ["z", "a", "m"]))
    data = open_data(str(tmp_path / "pack"), labelled=True)
    assert (data.classes, data.train.labels.tolist()) == (("z", "a", "m"), [2, 0, 1])
    assert np.array_equal(data.test.read(0), images[3, :, :, None])


@pytest.mark.parametrize("form", ["bytes", "decoded"])
def test_version_1_packs_still_open(tmp_path, form):
    path = str(ROOT / "tests" / "fixtures" / f"pack-v1-{form}")
    data = open_data(path, labelled=True, multi_label=True)
    assert contents(data) == {
        "train": {"a.png": {"cat"}, "é.png": {"cat", "dog"}},
        "val": {"deep.npy": {"dog"}},
    }
    assert data.train.excluded.tolist() == [[False, True], [False, False]]
    assert data.train.groups[0] == data.train.groups[1] != data.val.groups[0]
    assert decode(data.train.read(1)).ravel().tolist() == list(range(100, 118))
    assert decode(data.val.read(0)).ravel().tolist() == list(range(0, 60_000, 2000))


def test_decoded_reads_are_views_that_survive_pickling_and_fork(tmp_path):
    source = make_tree(tmp_path / "data", "a.png", shape=(100, 100, 3))
    samples = open_images(pack(source, tmp_path / "pack", "--decoded"))
    assert np.shares_memory(samples.read(0), samples.read(0))
    assert not samples.read(0).flags.writeable
    pickled, expected = pickle.dumps(samples), pixels_of("a.png", (100, 100, 3))
    assert len(pickled) < 2000 and np.array_equal(pickle.loads(pickled).read(0), expected)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(7 if np.array_equal(samples.read(0), expected) else 1)
    )
    child.start()
    child.join()
    assert child.exitcode == 7


def test_size_shrinks_the_shorter_side_at_any_depth(tmp_path):
    source = make_tree(tmp_path / "data", "a.png", shape=(40, 60, 3))
    make_tree(tmp_path / "data", "b.png", shape=(8, 30))
    ramp = np.arange(64)[:, None, None] * 500 + np.zeros((1, 40, 1)) + np.arange(13)
    np.save(tmp_path / "data/c.npy", ramp.astype(">u2"))
    samples = open_images(pack(source, tmp_path / "pack", "--size", "20"))
    photo, small, deep = map(samples.read, range(3))
    assert np.array_equal(photo, Image.open(f"{source}/a.png").resize((30, 20), Image.BICUBIC))
    assert np.array_equal(small[..., 0], pixels_of("b.png", (8, 30)))
    assert (deep.shape, deep.dtype) == ((32, 20, 13), np.uint16)
    assert np.array_equal(deep[2:-2], ((ramp[::2] + ramp[1::2]) / 2)[2:-2, :20])


@pytest.mark.parametrize(
    ("dtype", "marker"), [("f4", np.nan), ("f4", -9999), ("f4", -3.4e38), ("i2", -9999), ("u1", 0)]
)
def test_no_data_survives_shrinking(tmp_path, dtype, marker):
    tile = np.full((32, 32, 3), 100, dtype)
    tile[:8, :8] = marker
    np.save(tmp_path / "tile.npy", tile)
    flags = [] if np.isnan(marker) else [f"--nodata={marker}"]
    path = pack(tmp_path / "tile.npy", tmp_path / "pack", "--size", "8", *flags)
    np.testing.assert_allclose(open_images(path).read(0), tile[::4, ::4], rtol=1e-6)
    again = pack(path, tmp_path / "again")
    assert len(open_images(again, nodata=marker if flags else None)) == 1
    with pytest.raises(UserError, match="shrunk without --nodata 7"):
        open_data(again, labelled=False, nodata=7)
    if marker < 0:
        with pytest.raises(UserError, match="Pass --nodata=-"):
            pack(tmp_path / "tile.npy", tmp_path / "other", "--size", "8")


def test_alpha_can_be_kept_as_a_band(tmp_path):
    source = make_tree(tmp_path / "data", "a.png", shape=(6, 8, 4))
    assert open_images(pack(source, tmp_path / "p", "--decoded")).read(0).shape == (6, 8, 3)
    kept = open_images(pack(source, tmp_path / "q", "--decoded", "--keep_alpha")).read(0)
    assert np.array_equal(kept, pixels_of("a.png", (6, 8, 4)))


def test_bad_files_are_left_out_and_listed(tmp_path, caplog):
    names = [f"{label}/{n}.png" for label in "ab" for n in range(9)]
    source = make_tree(tmp_path / "data", *names)
    (tmp_path / "data/a/3.png").write_bytes(png_of("x")[:90])
    (tmp_path / "data/b/0.png").write_bytes(b"")
    data = open_data(pack(source, tmp_path / "pack", "--num_workers", "3"), labelled=True)
    good = [name for name in names if name not in ("a/3.png", "b/0.png")]
    assert contents(data) == {"train": {name: name[0] for name in good}}
    assert [bytes(data.train.read(row)) for row in range(16)] == [png_of(name) for name in good]
    for text in ((tmp_path / "pack/unreadable.txt").read_text(), caplog.text):
        assert "a/3.png" in text and "b/0.png" in text
    with pytest.raises(UserError, match="none of the files"):
        pack(source, tmp_path / "none", "--max_pixels", "4")
    assert sorted(os.listdir(tmp_path)) == ["data", "pack"]


def test_only_a_pack_is_ever_replaced(tmp_path, monkeypatch):
    source, output = make_tree(tmp_path / "data", "a.png"), tmp_path / "pack"
    with pytest.raises(UserError, match="other than a pack"):
        pack(source, source, "--overwrite")
    output.mkdir()
    pack(source, output)
    make_tree(tmp_path / "data", "b.png")
    with pytest.raises(UserError, match="--overwrite"):
        pack(source, output)

    def full_disk(path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(writer, "sync", full_disk)
        pack(source, output, "--overwrite")
    assert len(open_images(str(output))) == 1
    assert len(open_images(pack(source, output, "--overwrite"))) == 2
    assert sorted(os.listdir(tmp_path)) == ["data", "pack"]
    (output / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="other than a pack"):
        pack(source, output, "--overwrite")


def test_the_size_is_stated_and_checked_first(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "ipumae")
    np.save(tmp_path / "a.npy", np.zeros((500, 500), np.float32))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500_000))
    with pytest.raises(UserError, match=r"needs about 1\.0 MB.* 0\.5 MB free"):
        pack(tmp_path / "a.npy", tmp_path / "pack")
    pack(tmp_path / "a.npy", tmp_path / "pack", "--size", "280")
    assert "about 0.3 MB" in caplog.text
    assert (tmp_path / "pack/data.bin").stat().st_size == 280 * 280 * 4


@pytest.mark.parametrize("name", ["pack.json", "index.npz", "data.bin"])
@pytest.mark.parametrize("harm", ["remove", "cut", "flip"])
def test_damage_is_noticed(tmp_path, name, harm):
    path = pack(make_tree(tmp_path / "data", "a.png"), tmp_path / "pack", "--decoded")
    file = tmp_path / "pack" / name
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data[: len(data) // 3] if harm == "cut" else data)
    if harm == "remove":
        file.unlink()
    with pytest.raises(OSError if (name, harm) == ("data.bin", "flip") else UserError) as caught:
        open_images(path).verify(0)
    assert "damaged" in str(caught.value).replace(path, "")


def test_a_newer_pack_is_refused(tmp_path):
    path = pack(make_tree(tmp_path / "data", "a.png"), tmp_path / "pack")
    manifest = tmp_path / "pack/pack.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 3}))
    with pytest.raises(UserError, match=r"version 3.*Upgrade"):
        open_images(path)


@pytest.mark.parametrize("flags", ["--nodata 0", "--keep_alpha", "--no_decoded --size 8"])
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        pack(make_tree(tmp_path / "data", "a.png"), tmp_path / "pack", *flags.split())


MANY = [f"{label}/{n}.png" for label in "ab" for n in range(10)]


def killed_at(row, source, output, *flags):
    """Pack in a process that dies, with nothing flushed, as it comes to that image."""

    def work():
        FileSamples.verify = lambda _, index: index == row and os._exit(9)
        pack(source, output, "--num_workers", "0", *flags)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 9


@pytest.mark.parametrize(
    ("change", "kept"),
    [("none", 15), ("edit", 7), ("rename", 9), ("mend", 2), ("damage", 0), ("flags", 0)],
)
def test_a_killed_pack_goes_on_and_equals_a_calm_one(tmp_path, monkeypatch, change, kept):
    source = make_tree(tmp_path / "data", *MANY, shape=(64, 64, 3))
    bad, good = tmp_path / "data" / MANY[2], png_of(MANY[2], (64, 64, 3))
    bad.write_bytes(bytes(len(good)))
    killed_at(15, source, tmp_path / "pack")
    assert not (tmp_path / "pack").exists()
    if change == "edit":
        os.utime(tmp_path / "data" / MANY[7], (0, 0))
    elif change == "rename":
        (tmp_path / "data" / MANY[9]).rename(tmp_path / "data/a/99.png")
    elif change == "mend":
        bad.write_bytes(good)
    elif change == "damage":
        with open(tmp_path / ".pack.partial/data.bin", "r+b") as file:
            file.write(b"x")
    flags = ["--size", "8"] if change == "flags" else []
    pack(source, tmp_path / "calm", *flags)
    done = set()  # Packing verifies each image just before it reads it.
    monkeypatch.setattr(FileSamples, "verify", lambda _, index: done.add(index))
    pack(source, tmp_path / "pack", *flags)
    assert done == {2, *range(kept, 20)}
    assert sorted(os.listdir(tmp_path)) == ["calm", "data", "pack"]
    files = [
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("calm", "pack")
    ]
    assert files[0] == files[1]


@pytest.mark.parametrize("harm", ["unreadable", "gone"])
def test_a_good_pack_is_not_replaced_by_a_much_worse_one(tmp_path, harm):
    source, output = make_tree(tmp_path / "data", *MANY), tmp_path / "pack"
    pack(source, output)
    for file in (tmp_path / "data" / name for name in MANY[5:]):
        file.unlink() if harm == "gone" else file.write_bytes(b"")
    with pytest.raises(UserError, match=r"is kept, since it has 20 images.*--max_bad_fraction 1"):
        pack(source, output, "--overwrite")
    assert len(open_images(str(output))) == 20
    assert len(open_images(pack(source, output, "--overwrite", "--max_bad_fraction", "1"))) == 5


def test_a_pack_that_was_set_aside_by_a_killed_process_comes_back(tmp_path):
    source, output = make_tree(tmp_path / "data", "a.png"), tmp_path / "pack"
    pack(source, output)
    output.rename(tmp_path / ".pack.old")
    with pytest.raises(UserError, match="already a pack"):
        pack(source, output)
    with writer.scratch_for(output), pytest.raises(UserError, match="in use by another job"):
        pack(source, output, "--overwrite")
    assert len(open_images(str(output))) == 1


def test_a_stored_pack_of_numbers_and_a_stored_journal_still_open(tmp_path):
    data = open_data(str(ROOT / "tests/fixtures/pack-v2-numbers"), labelled=True, regression=True)
    assert data.classes == ("age",) and data.train.read(2).ravel().tolist() == [8, 9, 10, 11]
    np.testing.assert_array_equal(data.train.labels, [-0.5, np.nan, 1e6])
    folder = shutil.copytree(ROOT / "tests/fixtures/pack-journal-v1", tmp_path / "partial")
    with contextlib.closing(writer.PackJournal(folder, "key")) as journal:
        first, reason, second = journal.earlier(lambda row, entry: True)
    assert (first.shape, reason, second.offset, journal.end) == ([2, 2, 1], "it is cut", 64, 68)


def test_a_version_2_pack_still_opens():
    path = str(ROOT / "tests/fixtures/pack-v2")
    data = open_data(path, labelled=True)
    assert (data.classes, data.train.labels.tolist()) == (("b", "a"), [[1, 1], [-1, 0]])
    assert list_source(path).flags == {"label_column": ["b", "a"]}
