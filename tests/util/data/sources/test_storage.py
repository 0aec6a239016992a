"""Storage that blinks, files that are gone, and limits on memory."""

import errno
import gzip
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tarfile
import time
import zipfile
import zlib

import numpy as np
import pytest
from support import ROOT
from support.source_files import make_table, make_tar, make_tree, pixels_of, png_of

from ipumae.util.data import opening
from ipumae.util.data.codecs import size_limit
from ipumae.util.data.codecs.decoding import decode
from ipumae.util.data.codecs.picture import BadImage
from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.folders import storage, walk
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
    assert wait - 1 < clock.slept < wait + 1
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
    folder, real, calls = make_tree(tmp_path / "data", *NAMES), walk._list, []

    def blinking(*args):
        calls.append(args)
        if len(calls) == 2 and fault == "stale":
            raise OSError(errno.ESTALE, "Stale file handle")
        if len(calls) == 2:
            clock.hide(tmp_path / "data", 5)
        return real(*args)

    monkeypatch.setattr(walk, "_list", blinking)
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


@pytest.mark.parametrize("name, mode", [("a.tar", "w"), ("a.tar.gz", "w:gz")])
def test_a_link_in_a_tar_may_lead_to_a_later_link(tmp_path, name, mode):
    make_tree(tmp_path, "3.png")
    with tarfile.open(tmp_path / name, mode) as archive:
        for link, target in ("1.png", "2.png"), ("2.png", "3.png"), ("4.png", "4.png"):
            member = tarfile.TarInfo(link)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        archive.add(tmp_path / "3.png", "3.png")
    samples = open_images(str(tmp_path / name))
    assert list(samples.names) == [f"{name}/{n}.png" for n in (3, 1, 2, 4)]
    assert {bytes(samples.read(index)) for index in range(3)} == {png_of("3.png")}
    with pytest.raises(OSError, match="link"):
        samples.read(3)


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


def test_small_files_are_read_and_a_huge_image_is_named_under_a_memory_limit(tmp_path):
    table = make_table(tmp_path, "path,label\na.png,x\nhuge.png,y")
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 0, 0, 0, 0)
    small = png_of("a")
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    (tmp_path / "huge.png").write_bytes(huge)
    with open(table, "rb") as file:
        (tmp_path / "t.csv.gz").write_bytes(gzip.compress(file.read()))
    script = 'ulimit -v 2000000; for t in table.csv t.csv.gz; do "$@" --data_path $t || exit; done'
    words = [
        "sh",
        "-c",
        script,
        "sh",
        sys.executable,
        ROOT / "ipumae.py",
        "check",
        "--num_workers=0",
    ]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.count("huge.png: its decoded pixels would take 0.90 GB") == 2


@pytest.mark.parametrize(
    "line, file",
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_the_limit_follows_a_control_group_above_the_process(tmp_path, monkeypatch, line, file):
    for name, text in ("self", line), ("job/step/memory.max", "max"), (file, "800000000"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(size_limit, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(size_limit, "_CGROUPS", tmp_path)
    size_limit.check_bytes(100_000_000, "it")
    with pytest.raises(BadImage, match=r"0\.8 GB of memory"):
        size_limit.check_bytes(100_000_001, "it")
