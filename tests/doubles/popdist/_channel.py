"""The link between the instances' devices, apart from torch's default process group.

`POPDIST_DOUBLE_TIMEOUT` is the seconds for which an instance waits for the others, where real
hardware would hang. They meet in `POPDIST_DOUBLE_DIR`, or else in mpirun's own folder.
"""

import os
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

_group = None


def _patience():
    return timedelta(seconds=float(os.environ.get("POPDIST_DOUBLE_TIMEOUT", 30)))


def connect(rank, size):
    global _group
    if size > 1 and _group is None:
        folder = os.environ.get("POPDIST_DOUBLE_DIR") or os.environ["PMIX_SERVER_TMPDIR"]
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(os.path.join(folder, "popdist-double"), size)
        store.set(f"started{rank}", "yes")
        store.wait([f"started{other}" for other in range(size)], timedelta(seconds=120))
        _group = dist.ProcessGroupGloo(store, rank, size, _patience())


def add_up(tensor):
    if _group is None:
        raise RuntimeError("popdist.init() has not been called")
    _group.allreduce([tensor]).wait(_patience())
    return tensor


def meet(program):
    """Wait until every instance is about to run this same program on its device."""
    code = zlib.crc32(program.encode())
    if add_up(torch.tensor([code])).item() != code * _group.size():
        raise RuntimeError("another instance ran a different program")
