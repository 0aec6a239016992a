"""What every Samples and DataSet promises."""

import pickle
import shutil

import numpy as np
import pytest
from support import ROOT
from support.source_files import contents, make_table, png_of

from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.folders.storage import FileSamples
from ipumae.util.data.opening import open_data
from ipumae.util.data.strings import Names, under_one_folder
from ipumae.util.errors import UserError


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
