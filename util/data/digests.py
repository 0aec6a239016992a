"""Content hashes, which identify an image whatever its name or place."""

from __future__ import annotations

import hashlib

import numpy as np

from .samples import Samples

#: The digest of a file that is empty or cannot be read.
UNREADABLE = 0


def digests(samples: Samples) -> np.ndarray:
    """uint64 [N], of each file's bytes, or of its pixels where it is stored decoded."""
    return np.array([_digest(samples, index) for index in range(len(samples))], np.uint64)


def _digest(samples: Samples, index: int) -> int:
    try:
        content = samples.read(index)
    except OSError:
        return UNREADABLE
    if isinstance(content, np.ndarray):
        content = f"{content.shape}{content.dtype}".encode() + content.tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little") if content else UNREADABLE
