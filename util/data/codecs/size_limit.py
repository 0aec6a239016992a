"""How large an image may be, for the memory that this process can have."""

from __future__ import annotations

import contextlib
import os
import resource
from pathlib import Path
from typing import Iterator

import numpy as np

from .picture import BadImage

#: An image of up to this size is never the reason that memory runs out.
SMALL_BYTES = 64 << 20
#: Decoding and resizing hold several copies, some as floats, beside the model and other workers.
_COPIES = 8
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """The least of the machine's memory, `ulimit -v` and `-d`, and the control group's limits.

    Not what is free just now: that would leave out other images on each run.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def _cgroup_limits() -> Iterator[int]:
    """Of version 2 or 1. A scheduler sets its limit on a group above the process's own."""
    lines = []
    with contextlib.suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.strip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                yield int((_CGROUPS / controllers / folder / name).read_text())


def most_image_bytes() -> int:
    return max(SMALL_BYTES, memory_limit() // _COPIES)


def check_bytes(size: int, what: str) -> None:
    """Refuse an image that would take `size` bytes. `what` says which part of it does."""
    if size > SMALL_BYTES and size * _COPIES > (limit := memory_limit()):
        raise BadImage(
            f"{what} would take {size / 1e9:,.2f} GB, and one image may take 1/{_COPIES} of this "
            f"job's {limit / 1e9:,.1f} GB of memory; cut it into tiles or give the job more memory"
        )


def out_of_memory_error(size: int, error: MemoryError) -> Exception:
    """What to raise when memory ran out on an image of `size` bytes."""
    if size > SMALL_BYTES:
        return BadImage(
            f"memory ran out on its {size / 1e9:,.2f} GB of pixels; cut it into tiles or give the "
            "job more memory"
        )
    try:
        np.empty(_COPIES * SMALL_BYTES, np.uint8)
    except MemoryError:
        return error  # The job is short of memory, and any image would have failed.
    return BadImage("it is damaged: its decoder asked for far more memory than its pixels need")
