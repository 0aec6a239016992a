"""Parquet, .npz and zip files."""

import json
import pickle
import zipfile

import numpy as np
import pytest
from support.source_files import contents, make_tar, make_tree, png_of

from ipumae.util.data.archives import npz, parquet
from ipumae.util.data.opening import list_source, open_data, open_images
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.errors import UserError


def write_parquet(path, labels, **options):
    import pyarrow
    import pyarrow.parquet

    images = [{"bytes": png_of(f"{path.name}{n}"), "path": None} for n in range(len(labels))]
    features = {"label": {"names": ["tench, Tinca", "cat"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    table = pyarrow.table({"image": images, "label": labels}, metadata=metadata)
    pyarrow.parquet.write_table(table, path, **options)


def test_parquet_is_read_in_place_with_its_classes_and_splits(tmp_path):
    name = "train-00000-of-00001.parquet"
    write_parquet(tmp_path / "data" / name, [0, 1] * 75, row_group_size=100)
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", [1])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [-1])
    data = open_data(str(tmp_path), labelled=True)
    assert data.classes == ("tench, Tinca", "cat") and data.test is None
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == ([0, 1] * 75, [1])
    for train in (data.train, pickle.loads(pickle.dumps(data.train))):
        assert all(train.read(n) == png_of(f"{name}{n}") for n in (149, 70, 3, 100, 99))
    (tmp_path / "data" / name).write_bytes(b"version https://git-lfs")
    with pytest.raises(UserError, match="git lfs pull"):
        open_images(str(tmp_path))


def test_parquet_of_paths_is_a_table(tmp_path):
    import pyarrow
    import pyarrow.parquet

    make_tree(tmp_path, "im/a.png", "im/b.png")
    table = pyarrow.table({"id": ["a", "b"], "tags": [["x", "y"], ["y"]]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    expected = {"train": {"im/a.png": {"x", "y"}, "im/b.png": {"y"}}}
    assert contents(open_data(str(tmp_path / "t.parquet"), labelled=True)) == expected


PIXELS = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), np.uint8)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("keys", [("{}_images", "{}_labels"), ("x_{}", "y_{}")])
def test_arrays(tmp_path, save, keys):
    arrays = {}
    for split, images in (("train", PIXELS), ("val", PIXELS.transpose(0, 3, 1, 2))):
        arrays.update({keys[0].format(split): images, keys[1].format(split): [[10], [2], [10]]})
    save(tmp_path / "d.npz", **arrays)
    data = pickle.loads(pickle.dumps(open_data(str(tmp_path / "d.npz"), labelled=True)))
    assert (data.classes, data.val.labels.tolist()) == (("2", "10"), [1, 0, 1])
    for part in (data.train, data.val):
        assert np.array_equal([part.read(n) for n in (2, 0, 1)], PIXELS[[2, 0, 1]])


def test_arrays_with_class_names_marks_or_pickles(tmp_path):
    path = str(tmp_path / "d.npz")
    np.savez(path, x=PIXELS[..., 0], y=[[1, 1], [0, 1], [0, 0]], classes=["b", "a"])
    data = open_data(path, labelled=True)
    assert list(contents(data)["train"].values()) == [{"a", "b"}, {"a"}, set()]
    np.savez(path, x=PIXELS, y=np.array(["a", None, "b"], object))
    with pytest.raises(UserError, match="pickled"):
        open_images(path)


@pytest.mark.parametrize("name", ["d.npz", "d.parquet", "d.tar.gz"])
def test_what_has_no_random_access_is_packed(tmp_path, monkeypatch, name):
    monkeypatch.setattr(npz, "HELD_BYTES", 1)
    monkeypatch.setattr(parquet, "KEPT_BYTES", 1)
    np.savez_compressed(tmp_path / "d.npz", images=PIXELS, labels=[0, 1, 1])
    write_parquet(tmp_path / "d.parquet", [0, 1, 1])
    files = {f"{min(n, 1)}/{n}.png": png_of(f"d.parquet{n}") for n in range(3)}
    make_tar(tmp_path / "d.tar.gz", files, "w:gz")
    with pytest.raises(UserError, match=f"ipumae pack --data_path {tmp_path / name} --output"):
        open_data(str(tmp_path / name), labelled=True)
    write_pack(tmp_path / "pack", list_source(str(tmp_path / name)), workers=2)
    train = open_data(str(tmp_path / "pack"), labelled=True).train
    assert train.labels.tolist() == [0, 1, 1]
    assert bytes(train.read(2)) == (PIXELS[2].tobytes() if "npz" in name else files["1/2.png"])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zip_of_class_folders(tmp_path, method):
    path, names = tmp_path / "d.zip", ["set/cat/1.png", "set/café/2.png"]
    with zipfile.ZipFile(path, "w", method) as archive:
        for name in [*names, "__MACOSX/set/cat/._1.png"]:
            archive.writestr(name, png_of(name))
    data = pickle.loads(pickle.dumps(open_data(str(path), labelled=True)))
    assert contents(data) == {"train": {f"d.zip/{name}": name.split("/")[1] for name in names}}
    assert [data.train.read(1), data.train.read(0)] == [png_of(name) for name in names]
    damaged = bytearray(path.read_bytes())
    damaged[120] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(OSError, match=r"damaged|Invalid"):
        data.train.read(1)
