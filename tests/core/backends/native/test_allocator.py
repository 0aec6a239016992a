"""Freed memory goes back to the system."""

import mmap
import platform
from pathlib import Path

import pytest

from ipumae.core.backends.native.allocator import return_freed_memory


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_gaps_between_live_blocks_are_returned():
    blocks = [b"x" * (60_000 + n) for n in range(2000)]
    blocks = blocks[::50]
    before = resident_bytes()
    return_freed_memory()
    assert before - resident_bytes() > 80e6
