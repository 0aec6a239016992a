"""Frozen features, computed once for each network, preprocessing and image."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import zipfile
from pathlib import Path

import numpy as np

from ...util.data.sources import Samples
from ...util.errors import UserError
from ...util.io.files import atomic, cache_folder
from ...util.tracking.counter import counting
from ..backends.protocol import Tensors
from ..models.program import is_under
from .runner import Rows, Runner, refuse_if_none_read

_VERSION = 1
_IMAGES_IN_A_FILE = 512  # What a pre-empted job may lose.
log = logging.getLogger("ipumae")


class FeatureCache:
    """An image is known by its content, so it may be moved, renamed or labelled anew."""

    def __init__(self, runner: Runner, tensors: Tensors) -> None:
        self.runner, self.tensors = runner, tensors
        network, reader = runner.program.network, runner.reader
        spec, precision = network.spec, runner.backend.precision
        pooling = (spec.flat.global_pool, spec.flat.pool)
        digest = hashlib.sha256(
            repr((_VERSION, spec.backbone, pooling, reader, precision)).encode()
        )
        for name in sorted(tensors):
            if not is_under(name, network.head_parts()):
                digest.update(tensors[name].contiguous().numpy().data)
        self.folder = cache_folder() / "features" / digest.hexdigest()[:32]

    def __call__(self, samples: Samples) -> Rows:
        """On every rank."""
        ranks = self.runner.backend.ranks
        keys = ranks.by_first(lambda: [_key(samples, index) for index in range(len(samples))])
        known = ranks.by_first(lambda: self._read(set(keys)))
        missing = [index for index, key in enumerate(keys) if key not in known]
        log.info(f"Features of {len(keys):,} images: {len(keys) - len(missing):,} are cached.")
        unreadable: list[str] = []
        with counting(len(missing)) as advance:
            for start in range(0, len(missing), _IMAGES_IN_A_FILE):
                part = missing[start : start + _IMAGES_IN_A_FILE]
                rows = self.runner.gather(samples.subset(part), self.tensors)
                new = {keys[part[index]]: row for index, row in zip(rows.indices, rows.outputs)}
                if not np.isfinite(rows.outputs).all():
                    raise UserError("some features are not finite. Check the images' values.")
                if ranks.is_first and new:
                    self._write(new)
                known.update(new)
                unreadable += rows.unreadable
                advance(len(part))
        refuse_if_none_read(len(samples), unreadable)
        indices = np.flatnonzero([key in known for key in keys])
        return Rows(indices, np.stack([known[keys[index]] for index in indices]), unreadable)

    def _read(self, wanted: set[str]) -> dict[str, np.ndarray]:
        found = {}
        for path in sorted(self.folder.glob("*.npz")):
            damage = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
            with contextlib.suppress(*damage), np.load(path) as file:
                keys = file["keys"].tolist()
                if wanted.intersection(keys):
                    found.update({k: x for k, x in zip(keys, file["features"]) if k in wanted})
        return found

    def _write(self, rows: dict[str, np.ndarray]) -> None:
        name = hashlib.sha256("".join(rows).encode()).hexdigest()[:32]
        try:
            with atomic(Path(self.folder, f"{name}.npz")) as scratch, scratch.open("wb") as file:
                np.savez(file, keys=np.array(list(rows)), features=np.stack(list(rows.values())))
        except UserError:
            log.warning(f"{self.folder} cannot be written, so these features are not cached.")


def _key(samples: Samples, index: int) -> str:
    try:
        content = samples.read(index)
    except OSError:
        return f"unreadable {index}"
    if isinstance(content, np.ndarray):
        content = f"{content.shape}{content.dtype}".encode() + content.tobytes()
    return hashlib.sha256(content).hexdigest()[:32]
