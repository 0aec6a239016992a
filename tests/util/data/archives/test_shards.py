"""Tar shards, the cache of their members, and brace patterns."""

import io
import json
import os
import pickle
import random
import subprocess
import tarfile
import zlib

import pytest
from support.source_files import contents, make_tar, make_tree, png_of

from ipumae.util.data.archives import shards
from ipumae.util.data.archives.index_cache import cached
from ipumae.util.data.archives.tar import members
from ipumae.util.data.choices import Choices
from ipumae.util.data.folders.patterns import expand_braces
from ipumae.util.data.opening import list_source, open_data, open_images
from ipumae.util.errors import UserError


def shard(path, *keys):
    files = {}
    for key in keys:
        files.update({f"{key}.png": png_of(key), f"{key}.cls": key[0].encode() + b"\n"})
    return make_tar(path, files)


@pytest.mark.parametrize("pattern", ["", "s-*.tar", "s-{000..001}.tar", "s-00{0,1}.tar"])
def test_shards_are_read_in_place(tmp_path, pattern, monkeypatch):
    shard(tmp_path / "s-000.tar", "a1", "b2")
    shard(tmp_path / "s-001.tar", "a3")
    data = pickle.loads(pickle.dumps(open_data(str(tmp_path / pattern), labelled=True)))
    expected = {"s-000.tar/a1.png": "a", "s-000.tar/b2.png": "b", "s-001.tar/a3.png": "a"}
    assert contents(data) == {"train": expected}
    part = data.train.subset([2, 1])
    assert [part.read(0), part.read(1)] == [png_of("a3"), png_of("b2")]
    monkeypatch.setattr(shards, "MAP_ABOVE_BYTES", 10)
    assert bytes(part.read(1)) == png_of("b2")


@pytest.mark.parametrize("names", [("train/0", "valid/0"), ("in1k-train-0", "in1k-validation-0")])
def test_folders_or_names_give_shards_their_splits(tmp_path, names):
    shard(tmp_path / f"{names[0]}.tar", "a1", "b1")
    val = shard(tmp_path / f"{names[1]}.tar", "b2")
    data = open_data(str(tmp_path), labelled=True)
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == ([0, 1], [1])
    assert len(open_data(val, labelled=True).train) == 1
    shard(tmp_path / "more.tar", "a2")
    with pytest.raises(UserError, match=r"these are not: more\.tar"):
        open_data(str(tmp_path), labelled=False)


def test_labels_come_from_siblings(tmp_path):
    files = {
        "1.cls": b"7",
        "1.txt": b"a caption",
        "2.json": b'{"width": 8, "label": ["x", "y"]}',
        "3.json": b'{"url": "u"}',
        "3.txt": b"x\r\n",
        "4.json": b'{"cls": 0}',
        "._1.png": b"litter",
    }
    files.update({name: png_of(name) for name in ("1.png", "2.JPG", "3.png", "4.left.png")})
    data = open_data(make_tar(tmp_path / "s.tar", files), labelled=True, multi_label=True)
    assert list(contents(data)["train"].values()) == [{"7"}, {"x", "y"}, {"x"}, {"0"}]


def test_a_tar_of_a_folder_reads_like_the_folder(tmp_path):
    make_tree(tmp_path / "set", "train/a/1.png", "train/b/1.png", "val/b/2.png")
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.add(tmp_path / "set", "./set")
        for kind, name, target in [
            (tarfile.LNKTYPE, "./set/val/a/hard.png", "./set/train/a/1.png"),
            (tarfile.SYMTYPE, "./set/val/a/soft.png", "../b/2.png"),
            (tarfile.SYMTYPE, "./set/val/a/out.png", "/elsewhere.png"),
        ]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    data = open_data(str(tmp_path / "set.tar"), labelled=True)
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == ([0, 1], [1, 0, 0, 0])
    assert [data.val.read(1), data.val.read(2)] == [png_of("train/a/1.png"), png_of("val/b/2.png")]
    with pytest.raises(OSError, match="outside its shard"):
        data.val.read(3)


def test_unusable_shards_are_refused_with_the_remedy(tmp_path):
    files = {"1.png": png_of("1")}
    for name in ("a/s.tar.gz", "b/misnamed.tar"):
        make_tar(tmp_path / name, files, "w:gz")
        for path in (tmp_path / name, (tmp_path / name).parent):
            with pytest.raises(UserError, match=r"compressed.*gunzip"):
                open_data(str(path), labelled=False)
    with pytest.raises(UserError, match=r"no labels.*\.cls"):
        open_data(make_tar(tmp_path / "c/0.tar", files), labelled=True)
    with pytest.raises(UserError, match=r"1\.tar does not exist"):
        open_images(str(tmp_path / "c/{0..1}.tar"))
    with pytest.raises(UserError, match="no images"):
        open_images(make_tar(tmp_path / "empty.tar", {}))
    with pytest.raises(UserError, match="both images and tar"):
        open_images(make_tree(tmp_path / "c", "preview.png"))


def listed(path):
    return members(str(path))


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_where_tarfile_finds_them(tmp_path, form):
    rng = random.Random(form)
    most = 20 if form == tarfile.USTAR_FORMAT else 90
    for _ in range(20):
        files = {}
        for _ in range(rng.randrange(1, 8)):
            parts = ["".join(rng.choices("ab =é猫", k=rng.randrange(1, most))) for _ in range(3)]
            files["/".join(parts)] = bytes(rng.choice([0, 1, 511, 512, 513, 2000]))
        path = make_tar(tmp_path / "s.tar", files, format=form)
        with tarfile.open(path) as archive:
            assert listed(path) == [(m.name, m.offset_data, m.size) for m in archive]


def test_a_damaged_tar_is_refused_or_stays_in_bounds(tmp_path):
    path = tmp_path / "s.tar"
    make_tar(path, {"é" * 80: bytes(700), "b": b"x" * 700}, format=tarfile.PAX_FORMAT)
    whole, rng = path.read_bytes(), random.Random(0)
    for cut in (0, 100, 600, 1600, 3500):
        path.write_bytes(whole[:cut])
        with pytest.raises(UserError, match="cut or damaged"):
            listed(path)
    refused = 0
    for _ in range(200):
        damaged = io.BytesIO(whole)
        damaged.seek(rng.randrange(1536))
        damaged.write(bytes([rng.randrange(256)]))
        path.write_bytes(damaged.getvalue())
        try:
            assert [place[1:] for place in listed(path)] == [(1536, 700), (3072, 700)]
        except UserError:
            refused += 1
    assert refused > 100


def header(name, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (b"?" * 512 + header("c"), "damaged at byte 512"),
        (header("b")[:300], "damaged at byte 512"),
        (header("b", size=-512), "damaged at byte 512"),
        (header("b", type=tarfile.GNUTYPE_LONGNAME, size=1 << 40), "damaged at byte 512"),
        (header("b", type=tarfile.GNUTYPE_LONGNAME) * 2000, "damaged at byte 512"),
        (header("b", type=tarfile.GNUTYPE_SPARSE), "without tar's --sparse"),
    ],
    ids=["noise", "cut", "negative size", "huge name", "endless names", "sparse"],
)
def test_a_fault_after_the_first_member_is_not_the_end(tmp_path, rest, message):
    (tmp_path / "s.tar").write_bytes(header("a") + rest)
    with pytest.raises(UserError, match=message):
        listed(tmp_path / "s.tar")


def test_the_padding_at_the_end_may_be_missing(tmp_path):
    (tmp_path / "s.tar").write_bytes(header("a", size=3) + b"abc")
    assert listed(tmp_path / "s.tar") == [("a", 512, 3)]


def test_the_times_of_an_incremental_archive_are_not_folders(tmp_path):
    block = bytearray(header("./cat/1.png"))
    block[345:369], block[148:156] = b"14712345670\0" * 2, b" " * 8
    block[148:155] = b"%06o\0" % sum(block)
    (tmp_path / "s.tar").write_bytes(block)
    assert listed(tmp_path / "s.tar") == [("cat/1.png", 512, 0)]


def remembered(path):
    return list(map(tuple, cached(str(path), "members", lambda: listed(path))))


def dated(path, name, size=1, time_ns=10**18):
    make_tar(path, {name: bytes(size)}, format=tarfile.GNU_FORMAT)
    os.utime(path, ns=(time_ns, time_ns))
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ipumae" / "indexes"


def test_a_shard_is_listed_once_for_each_path_size_and_time(tmp_path, cache):
    path, odd = tmp_path / "s.tar", os.fsdecode(b"\xc3\xa9\xff")
    (tmp_path / "link.tar").symlink_to(path)
    assert remembered(dated(path, odd)) == [(odd, 512, 1)]
    assert remembered(dated(path, "unseen")) == remembered(tmp_path / "link.tar") == [(odd, 512, 1)]
    assert remembered(dated(tmp_path / "other.tar", "b")) == [("b", 512, 1)]
    assert remembered(dated(path, "c", 20_000)) == [("c", 512, 20_000)]
    assert remembered(dated(path, "d", 20_000, 10**18 + 10**9)) == [("d", 512, 20_000)]
    assert len(list(cache.iterdir())) == 2


def test_a_cache_of_another_version_is_not_used(tmp_path, cache):
    remembered(dated(tmp_path / "s.tar", "a"))
    (entry,) = cache.iterdir()
    (_, *key), index = json.loads(zlib.decompress(entry.read_bytes()))
    entry.write_bytes(zlib.compress(json.dumps([[0, *key], index]).encode()))
    assert remembered(dated(tmp_path / "s.tar", "b")) == [("b", 512, 1)]


def test_a_shard_that_may_still_be_changing_is_not_cached(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 10**9 + 1)
    assert remembered(dated(tmp_path / "s.tar", "a")) == [("a", 512, 1)]
    assert not cache.exists()


def test_a_damaged_cache_is_made_again(tmp_path, cache):
    path = dated(tmp_path / "s.tar", "a")
    remembered(path)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(0, len(whole), 5)]
    for damaged in (*flipped, b"", whole[:-1], zlib.compress(b"7"), zlib.compress(b"[")):
        entry.write_bytes(damaged)
        assert remembered(path) == [("a", 512, 1)]
    assert entry.read_bytes() == whole


def test_shards_open_where_no_cache_can_be_written(tmp_path, cache):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert remembered(dated(tmp_path / "s.tar", "a")) == [("a", 512, 1)]


@pytest.mark.parametrize("name, mode", [("s.tar", "w"), ("s.tar.gz", "w:gz")])
def test_a_resume_reads_neither_headers_nor_labels_again(tmp_path, cache, name, mode):
    files = {"0.png": png_of("0"), "0.cls": b"cat", "1.png": png_of("1"), "1.json": b'{"value": 2}'}
    path = make_tar(tmp_path / name, files, mode)
    os.utime(path, (0, 0))
    first = list_source(path)
    assert list_source(path, Choices(regression=True)).layout.columns["label"].cells()[1] == "2"
    (tmp_path / name).write_bytes(bytes(os.path.getsize(path)))
    os.utime(path, (0, 0))
    again = list_source(path)
    assert again.samples.fingerprint() == first.samples.fingerprint()
    assert again.layout.columns["label"].cells() == ["cat", ""]


def test_braces_expand_as_in_bash():
    rng = random.Random(0)

    def piece():
        first, last = (str(rng.randrange(12)).zfill(rng.choice([1, 3])) for _ in range(2))
        return rng.choice(["s-", "x/", "{a,bc}", "{q}", f"{{{first}..{last}}}"])

    patterns = ["".join(piece() for _ in range(3)) for _ in range(60)]
    script = "\n".join(f"echo {pattern}" for pattern in patterns)
    lines = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert [expand_braces(pattern) for pattern in patterns] == [line.split() for line in lines]
    with pytest.raises(UserError, match="Check its range"):
        expand_braces("{0..99999999999}.tar")


def test_whole_numbers_sort_as_numbers(tmp_path):
    files = {
        f"{n}.{x}": png_of("a") if x == "png" else b"%d" % n
        for n in range(12)
        for x in ("png", "cls")
    }
    data = open_data(make_tar(tmp_path / "s.tar", files), labelled=True)
    assert data.train.labels.tolist() == list(range(12))


def test_one_tar_for_each_class_unless_they_are_a_series(tmp_path):
    for name in ("n01440764", "n01443537", "shard-0", "shard-1"):
        make_tar(tmp_path / name[0] / f"{name}.tar", {f"{name}_1.JPEG": png_of(name)})
    assert open_data(str(tmp_path / "n"), labelled=True).classes == ("n01440764", "n01443537")
    with pytest.raises(UserError, match="no labels"):
        open_data(str(tmp_path / "s"), labelled=True)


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
