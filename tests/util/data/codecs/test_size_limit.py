"""The limit on the memory that one image may take."""

import gzip
import struct
import subprocess
import sys
import zlib

import pytest
from support import ROOT
from support.source_files import make_table, png_of

from ipumae.util.data.codecs import size_limit
from ipumae.util.data.codecs.picture import BadImage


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
