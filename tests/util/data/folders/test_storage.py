"""Storage outages, and files that are deleted or replaced while they are in use."""

import errno
import os
import pickle
import shutil
import time
import zipfile

import numpy as np
import pytest
from support.source_files import make_table, make_tar, make_tree, pixels_of, png_of

from ipumae.util.data import opening
from ipumae.util.data.codecs.decoding import decode
from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.folders import storage
from ipumae.util.data.opening import open_data, open_images
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.data.python_inputs import given_images
from ipumae.util.errors import Outage, UserError

NAMES = [f"{label}/{n}.png" for label in "ab" for n in range(10)]


class Clock:
    """Time that passes only in sleep. `mend` is called when `mend_after` seconds have passed."""

    slept, mend_after, mend = 0.0, None, None

    def time(self):
        return time.time() + self.slept

    monotonic = time

    def sleep(self, seconds):
        self.slept += seconds
        if self.mend and self.slept >= self.mend_after:
            mend, self.mend = self.mend, None
            mend()

    def hide(self, path, seconds):
        path.rename(away := path.with_name(".away"))
        self.mend_after, self.mend = self.slept + seconds, lambda: away.rename(path)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (storage, opening):
        monkeypatch.setattr(module, "time", clock)
    return clock


def source(folder, form):
    """Samples in that form under `folder`, as a newly started worker has them."""
    files, path = {name: png_of(name) for name in NAMES}, folder / f"data.{form}"
    make_tree(folder, *NAMES)
    if form == "tar":
        make_tar(path, files)
    elif form == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    elif form == "npz":
        np.savez(path, x=np.stack(list(map(pixels_of, NAMES))))
    elif form == "parquet":
        content = pytest.importorskip("pyarrow").table({"image": list(files.values())})
        pytest.importorskip("pyarrow.parquet").write_table(content, path)
    elif form == "pack":
        write_pack(path, open_data(str(folder), labelled=False))
    elif form == "table":
        path = make_table(folder, "\n".join(["path", *NAMES]))
    elif form == "list":
        return given_images([folder / name for name in NAMES])
    return pickle.loads(pickle.dumps(open_images(str(folder if form == "folder" else path))))


@pytest.mark.parametrize(
    "form", ["folder", "table", "list", "tar", "zip", "npz", "parquet", "pack"]
)
def test_a_read_outlasts_an_outage_or_names_it(tmp_path, clock, form):
    samples = source(tmp_path / "data", form)
    clock.hide(tmp_path / "data", 100)
    with pytest.raises(Outage, match=r"data.* could not be read for 60 seconds") as caught:
        samples.read(3)
    assert 59 < clock.slept < 61
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(Outage):
        samples.without_retry().read(3)
    assert np.array_equal(decode(samples.read(3)), pixels_of(NAMES[3]))
    assert 100 <= clock.slept < 101


@pytest.mark.parametrize("part, seconds", [("a/3.png", 1), ("a", 30)])
def test_a_part_that_blinks_is_waited_for(tmp_path, clock, part, seconds):
    samples = source(tmp_path, "folder")
    clock.hide(tmp_path / part, seconds)
    assert samples.read(3) == png_of(NAMES[3])


@pytest.mark.parametrize("whole_folder, wait", [(False, storage.GRACE_S), (True, 60)])
def test_files_that_are_gone_share_one_wait(tmp_path, clock, whole_folder, wait):
    samples = source(tmp_path, "folder")
    worker = pickle.loads(pickle.dumps(samples))
    for name in NAMES[:10]:
        (tmp_path / name).unlink()
    if whole_folder:
        (tmp_path / "a").rmdir()
    for reader in (samples, worker):
        for index in range(10):
            with pytest.raises(FileNotFoundError):
                reader.read(index)
    assert wait - 1 < clock.slept / 2 < wait + 1  # Once for each process.
    clock.hide(tmp_path / "b", 20)  # A later outage still gets its wait.
    assert samples.read(15) == png_of(NAMES[15])


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_a_failing_file_is_told_from_failing_storage(tmp_path, clock, monkeypatch, code):
    samples, real, broken = source(tmp_path, "folder"), storage.open_regular, {"a/3"}

    def failing(path):
        if any(part in path for part in broken):
            raise OSError(code, os.strerror(code))
        return real(path)

    monkeypatch.setattr(storage, "open_regular", failing)
    clock.mend_after, clock.mend = 30, broken.clear
    assert samples.read(3) == png_of(NAMES[3])
    broken.add("/a/")
    for index in range(10):
        with pytest.raises(OSError, match=os.strerror(code)):
            samples.read(index)
    assert 89 < clock.slept < 92
    broken.add("/b/")
    with pytest.raises(Outage, match=os.strerror(code)):
        samples.read(15)


def test_a_forbidden_file_does_not_use_up_the_wait_of_another(tmp_path, clock, monkeypatch):
    samples, real = source(tmp_path, "folder"), storage.open_regular
    faults = {NAMES[1]: errno.EACCES, NAMES[3]: errno.EIO}

    def failing(path):
        if code := faults.get(os.path.relpath(path, tmp_path)):
            raise OSError(code, os.strerror(code))
        return real(path)

    monkeypatch.setattr(storage, "open_regular", failing)
    with pytest.raises(PermissionError):
        samples.read(1)
    assert clock.slept == 0
    clock.mend_after, clock.mend = 30, faults.clear
    assert samples.read(3) == png_of(NAMES[3])


@pytest.mark.parametrize("fault", ["renamed", "stale"])
def test_a_blink_while_listing_loses_no_file(tmp_path, clock, monkeypatch, fault):
    folder, real, calls = make_tree(tmp_path / "data", *NAMES), os.scandir, []

    def blinking(*args):
        calls.append(args)
        if len(calls) == 2 and fault == "stale":
            raise OSError(errno.ESTALE, "Stale file handle")
        if len(calls) == 2:
            clock.hide(tmp_path / "data", 5)
        return real(*args)

    monkeypatch.setattr(os, "scandir", blinking)
    assert list(open_images(folder).names) == NAMES
    before = clock.slept
    with pytest.raises(UserError, match="does not exist"):
        open_images(folder + "-typo")
    assert clock.slept == before > 0


def test_a_pipe_or_a_device_is_a_bad_file(tmp_path):
    table = make_table(tmp_path, "path\na.png\nb.png\nc.png\nd.png")
    with open(table, "a") as file:
        file.write("\npipe.png\n/dev/zero")
    for name in ("pipe.png", "labels.csv", "shard.tar"):
        os.mkfifo(tmp_path / name)
    samples = open_images(table)
    (tmp_path / "d.png").unlink()
    os.mkfifo(tmp_path / "d.png")
    for index in (3, 4, 5):
        with pytest.raises(OSError, match="pipe or a device"):
            samples.read(index)
    assert len(open_images(str(tmp_path))) == 3
    with pytest.raises(UserError, match="pipe or a device"):
        open_images(str(tmp_path / "shard.tar"))


def test_a_pack_that_is_replaced_gives_the_old_data_or_a_refusal(tmp_path):
    def packed(name, value):
        images = np.full((4, 5, 5), value, np.uint8)
        write_pack(tmp_path / name, dataset_from_arrays({"train": (images, None)}), overwrite=True)
        return open_images(str(tmp_path / name))

    old = packed("p", 1).subset([1, 2])
    late_worker = pickle.loads(pickle.dumps(old))
    new = packed("p", 2)
    assert (old.read(0).max(), new.read(0).max()) == (1, 2)
    with pytest.raises(UserError, match="changed or replaced"):
        late_worker.read(0)
    os.utime(tmp_path / "p/data.bin", (0, 0))
    assert new.read(0).max() == 2
    packed("q", 3)
    shutil.copy2(tmp_path / "q/data.bin", tmp_path / "p/data.bin")
    os.utime(tmp_path / "p/data.bin", (1, 1))
    with pytest.raises(UserError, match="changed or replaced"):
        new.read(0)


def test_arrays_that_are_replaced_are_refused(tmp_path):
    samples = source(tmp_path, "npz")
    np.savez(tmp_path / "data.npz", x=np.zeros((30, 6, 8, 3), np.uint8))
    with pytest.raises(UserError, match=r"data\.npz was changed or replaced"):
        samples.read(0)
