"""Features on disk, by their source and their image's digest. Any job may share them."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import os
import zipfile
from dataclasses import dataclass

import numpy as np

from ...util.errors import UserError
from ...util.io.files import atomic, cache_folder

#: Part of every key, so a release that computes or stores features otherwise starts afresh.
VERSION = 2
LIMIT_VARIABLE, _DEFAULT_GB = "IPUMAE_STORE_GB", 10
_DAMAGE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
log = logging.getLogger("ipumae")


@dataclass
class Features:
    """The feature vectors of some images, and which of them were found."""

    #: float16 [images, width]. A row that is not `found` holds zeros.
    values: np.ndarray
    found: np.ndarray
    #: The least that one image has taken to compute; infinite if none has.
    seconds_an_image: float = math.inf

    @classmethod
    def empty(cls, images: int, width: int) -> Features:
        return cls(np.zeros((images, width), np.float16), np.zeros(images, bool))


class Store:
    """One source's features. `source` is all that they depend on, beside the image."""

    def __init__(self, source: str, width: int) -> None:
        self.root, self.width, self.limit = cache_folder() / "features", width, _limit()
        self.folder = self.root / hashlib.sha256(f"{VERSION} {source}".encode()).hexdigest()[:32]
        self.is_writable = True

    def read(self, digests: np.ndarray) -> Features:
        """A damaged file is passed over, so its features are made again."""
        result = Features.empty(len(digests), self.width)
        for path in sorted(self.folder.glob("*.npz")):
            with contextlib.suppress(*_DAMAGE), np.load(path) as file:
                stored = file["digests"]
                rows = np.flatnonzero(np.isin(digests, stored) & ~result.found)
                if len(rows):
                    order = stored.argsort()
                    places = order[np.searchsorted(stored, digests[rows], sorter=order)]
                    result.values[rows], result.found[rows] = file["features"][places], True
                    result.seconds_an_image = min(result.seconds_an_image, float(file["seconds"]))
                    os.utime(path)
        return result

    def write(self, digests: np.ndarray, features: np.ndarray, seconds_an_image: float) -> None:
        if not len(digests) or not self.is_writable:
            return
        path = self.folder / f"{hashlib.sha256(digests.tobytes()).hexdigest()[:32]}.npz"
        try:
            with atomic(path) as scratch, scratch.open("wb") as file:
                np.savez(file, digests=digests, features=features, seconds=seconds_an_image)
        except UserError:
            self.is_writable = False
            log.warning(f"{self.folder} cannot be written, so these features are not stored.")
        self._evict()

    def _evict(self) -> None:
        """The least recently used go first. Other jobs may be removing files too."""
        files = []
        for path in self.root.glob("*/*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in files) - self.limit
        for _, size, path in sorted(files):
            if excess <= 0:
                return
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= size


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return 1e9 * float(text)
    raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}.")
