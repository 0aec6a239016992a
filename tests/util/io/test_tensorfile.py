from __future__ import annotations

import hashlib
import json
import pickle
import resource
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save
from support.weights import same_tensors

from ipumae.util.errors import UserError
from ipumae.util.io.tensorfile import DamagedFile, read_header, read_tensors, write_tensors

TENSORS = {"a": torch.arange(6.0).view(2, 3), "state/b": torch.tensor(7)}
HEADER = {"step": 3, "names": ["é", 'say "checksum"', "\udcff"], "best": float("-inf")}


@pytest.fixture
def path(tmp_path):
    write_tensors(tmp_path / "x.safetensors", TENSORS, HEADER)
    return tmp_path / "x.safetensors"


def test_tensors_of_any_layout_come_back(tmp_path):
    base = torch.randn(4, 6, requires_grad=True)
    tensors = {"whole": base, "again": base, "row": base[1], "turned": base.T}
    tensors.update(empty=torch.zeros(0), half=base.bfloat16(), flags=base > 0)
    write_tensors(tmp_path / "x", tensors, HEADER)
    found, header = read_tensors(tmp_path / "x")
    assert same_tensors(found, tensors)
    assert header == HEADER == read_header(tmp_path / "x")


def test_the_file_is_plain_safetensors_with_the_documented_checksum(path):
    with safe_open(str(path), "pt") as file:
        assert torch.equal(file.get_tensor("a"), TENSORS["a"])
        checksum = json.loads(file.metadata()["ipumae"])["checksum"]
    blanked = path.read_bytes().replace(checksum.encode(), b"0" * 64)
    assert hashlib.sha256(blanked).hexdigest() == checksum


def test_equal_content_gives_equal_bytes_and_ordinary_permissions(path):
    write_tensors(path.with_name("y"), TENSORS, HEADER)
    path.with_name("z").touch()
    assert path.with_name("y").read_bytes() == path.read_bytes()
    assert path.stat().st_mode == path.with_name("z").stat().st_mode


def test_skipped_tensors_are_left_out(path):
    assert list(read_tensors(path, skip="state/")[0]) == ["a"]


def test_every_flipped_byte_and_every_cut_is_noticed(path):
    whole = path.read_bytes()
    for index in range(len(whole)):
        flips = [bytes([whole[index] ^ bits]) for bits in (0x01, 0x29, 0xFF)]
        for broken in [whole[:index], *(whole[:index] + b + whole[index + 1 :] for b in flips)]:
            path.unlink()  # Overwriting would make the file system flush each time.
            path.write_bytes(broken)
            with pytest.raises(DamagedFile, match=r"x\.safetensors is damaged"):
                read_tensors(path)


def test_the_header_alone_shows_a_cut(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DamagedFile, match="promises") as caught:
        read_header(path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_oversized_header_is_refused_unread(path):
    path.write_bytes((1 << 40).to_bytes(8, "little") + b"{")
    with pytest.raises(DamagedFile, match="limit of 16 MiB"):
        read_header(path)


def test_a_write_that_runs_out_of_room_keeps_the_old_file(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(UserError, match="cannot write"):
            write_tensors(path, {"big": torch.zeros(10_000)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert same_tensors(read_tensors(path)[0], TENSORS)
    assert list(path.parent.iterdir()) == [path]


def test_the_bytes_are_those_of_the_formats_own_writer(tmp_path):
    kinds = "bool uint8 int8 int16 float16 bfloat16 int32 float32 float64 int64".split()  # noqa: SIM905
    tensors = {kind: torch.arange(6).view(2, 3).to(getattr(torch, kind)) for kind in kinds}
    tensors.update(scalar=torch.tensor(2.5), empty=torch.zeros(0, 3))
    write_tensors(tmp_path / "x", tensors, HEADER)
    with safe_open(str(tmp_path / "x"), "pt") as file:
        assert (tmp_path / "x").read_bytes() == save(tensors, file.metadata())
