"""The files that a run was trained on: kept in its checkpoints, to say later which have changed."""

from __future__ import annotations

import zlib
from typing import Dict, Tuple

import numpy as np
import torch

from ...util.data.dataset import DataSet
from ...util.data.samples import MISSING, Samples
from ...util.data.strings import Names, some
from ..backends.protocol import Tensors

#: By name, each file's size and a checksum of its labels.
FileList = Dict[str, Tuple[int, int]]
_MOST_FILES = 2_000_000  # A longer list would weigh on every checkpoint.


def parts_of(data: DataSet) -> dict[str, Samples | None]:
    return {"training": data.train, "validation": data.val, "unlabelled": data.pool}


def as_tensors(data: DataSet) -> Tensors:
    arrays = {}
    for split, part in parts_of(data).items():
        if part and len(part) <= _MOST_FILES:
            names = np.frombuffer(zlib.compress(part.names.blob, 1), np.uint8)
            arrays.update({f"{split}/names": names, f"{split}/bounds": part.names.bounds})
            arrays.update({f"{split}/sizes": part.sizes, f"{split}/labels": _checksums(part)})
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}


def _checksums(part: Samples) -> np.ndarray:
    if part.labels is None:
        return np.zeros(len(part), np.int64)
    return np.array([zlib.crc32(label.tobytes()) for label in part.labels], np.int64)


def stored(tensors: Tensors, split: str) -> FileList | None:
    if f"{split}/names" not in tensors:
        return None
    blob, bounds, sizes, labels = (
        tensors[f"{split}/{key}"].numpy() for key in ("names", "bounds", "sizes", "labels")
    )
    names = Names(zlib.decompress(blob.tobytes()), bounds)
    return dict(zip(names, zip(sizes.tolist(), labels.tolist())))


def differences(before: FileList, part: Samples | None) -> list[str]:
    """A line for each kind of change, with the first few files."""
    now = dict(zip(part.names, zip(part.sizes.tolist(), _checksums(part).tolist()))) if part else {}
    before, now = ({n: x for n, x in files.items() if x[0] != MISSING} for files in (before, now))
    both = [name for name in now if name in before]
    kinds = {
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
        "of another size": [name for name in both if before[name][0] != now[name][0]],
        "labelled differently": [name for name in both if before[name][1] != now[name][1]],
    }
    return [f"{len(names):,} {kind}: {some(names, 10)}" for kind, names in kinds.items() if names]
