"""Frozen features, computed once for each network, preprocessing and image."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import zipfile
from pathlib import Path
from typing import Iterator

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
        mine = np.array_split(np.arange(len(samples)), ranks.size)[ranks.rank].tolist()
        shares = ranks.gathered([_key(samples, index) for index in mine])
        keys = [key for share in shares for key in share]
        known = ranks.by_first(lambda: self._read(set(keys)))
        missing = [index for index, key in enumerate(keys) if key not in known]
        log.info(f"Features of {len(keys):,} images: {len(keys) - len(missing):,} are cached.")
        if missing:
            self.runner.expect(len(samples))
        unreadable: list[str] = []
        new: dict[str, np.ndarray] = {}
        try:
            for rows in self._computed(samples.subset(missing)) if missing else ():
                new.update((keys[missing[n]], row) for n, row in zip(rows.indices, rows.outputs))
                unreadable += rows.unreadable
                if len(new) >= _IMAGES_IN_A_FILE:
                    self._write(new)
                    known.update(new)
                    new = {}
        finally:  # A job that is stopped keeps its work too.
            self._write(new)
        known.update(new)
        refuse_if_none_read(len(samples), unreadable)
        indices = np.flatnonzero([key in known for key in keys])
        return Rows(indices, np.stack([known[keys[index]] for index in indices]), unreadable)

    def _computed(self, samples: Samples) -> Iterator[Rows]:
        """One batch from each rank at a time, on every rank."""
        runner = self.runner
        with counting(len(samples)) as advance:
            for mine in runner.stream(samples, self.tensors):
                rows = Rows.joined(runner.backend.ranks.gathered(mine))
                runner.report(rows.unreadable)
                for index in rows.indices[~np.isfinite(rows.outputs).all(1)]:
                    raise UserError(
                        f"the features of {samples.name(index)} are not finite. Check its values."
                    ).shared()
                advance(len(rows.indices) + len(rows.unreadable))
                yield rows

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
        if not rows or not self.runner.backend.ranks.is_first:
            return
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
