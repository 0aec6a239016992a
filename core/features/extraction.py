"""A network's features for a set of images: from the store, or else from one pass of all ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
from typing import Generator

import numpy as np

from ...util.config.spec import ModelSpec
from ...util.data.digests import Unchanged, digests
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.process import clock
from ...util.tracking.counter import counting
from ..backends.protocol import Backend, Tensors
from ..evaluation.runner import Rows, Runner, refuse_if_none_read
from ..models import build, outline
from ..models.program import is_under
from .store import Features, Store

#: What a killed job may lose, and the most images in a file.
_SECONDS_A_FILE, _IMAGES_A_FILE = 20.0, 4096
log = logging.getLogger("ipumae")


class NotFinite(UserError):
    """An image's features overflow."""


class _Pace:
    """Seconds an image, with decoding. A pass's first batch also starts the device and workers."""

    def __init__(self) -> None:
        self.since, self.first = clock.now(), 0

    def after(self, done: int) -> float:
        seconds = (clock.now() - self.since) / max(1, done - self.first)
        if not self.first:
            self.since, self.first = clock.now(), done
        return seconds


def digest_of_backbone(spec: ModelSpec, tensors: Tensors) -> str:
    digest, head = hashlib.sha256(), outline(spec).head_parts()
    for name in sorted(tensors):
        if not is_under(name, head):
            digest.update(tensors[name].contiguous().numpy().data)
    return digest.hexdigest()


class Extractor:
    """Gives what the head of `spec` reads. Every rank makes every call."""

    def __init__(self, backend: Backend, spec: ModelSpec, tensors: Tensors, reader: Reader) -> None:
        self.backend, self.spec, self.tensors, self.reader = backend, spec, tensors, reader
        pooling = (spec.classifier.global_pool, spec.classifier.pool)
        fed = (reader.spec, reader.pixel_type, reader.fast_decode)
        source = (digest_of_backbone(spec, tensors), spec.backbone, pooling, fed, backend.precision)
        self.store = Store(repr(source), outline(spec).head_width)
        #: The images that could not be read so far, each with the reason.
        self.unreadable: list[str] = []
        #: With a stack here, the weights stay on the device between calls until it is closed.
        self.staying: contextlib.ExitStack | None = None
        self._is_held = False

    @functools.cached_property
    def runner(self) -> Runner:
        """Made only if the store lacks an image, and then once: the IPU compiles each runner."""
        return Runner(self.backend, build(self.spec, self.tensors).features(), self.reader)

    def __call__(
        self, samples: Samples, keys: np.ndarray, seconds: float = math.inf, least: int = 0
    ) -> Features:
        """Only the first rank gets values. `keys` are the images' digests.

        After `seconds` no more are computed, once the first `least` images are done.
        """
        ranks, ends = self.backend.ranks, clock.now() + seconds
        result = self.store.read(keys if ranks.is_first else keys[:0])
        missing = ranks.broadcast(0, np.flatnonzero(~result.found))
        log.info(f"Features of {len(keys):,} images: {len(keys) - len(missing):,} are stored.")
        if not len(missing) or (seconds <= 0 and missing[0] >= least):
            return result
        unsaved: list[int] = []
        done, saved_at, pace = 0, clock.now(), _Pace()

        def save() -> None:
            self.store.write(keys[unsaved], result.values[unsaved], result.seconds_an_image)
            unsaved.clear()

        try:
            with contextlib.closing(
                self._computed(Unchanged(samples, keys).subset(missing))
            ) as batches:
                for rows in batches:
                    done += len(rows.indices) + len(rows.unreadable)
                    result.seconds_an_image = pace.after(done)
                    if ranks.is_first:
                        places = missing[rows.indices]
                        result.values[places], result.found[places] = rows.outputs, True
                        unsaved += places.tolist()
                    now = clock.now()
                    if len(unsaved) >= _IMAGES_A_FILE or now > saved_at + _SECONDS_A_FILE:
                        saved_at = now
                        save()
                    if ranks.broadcast(0, now > ends) and (missing[done : done + 1] >= least).all():
                        break
        finally:  # A job that is stopped keeps its work too.
            save()
        return result

    def on_all_ranks(self, samples: Samples) -> Rows:
        """The features of all the readable images, in float32 and on every rank."""
        ranks, known = self.backend.ranks, len(self.unreadable)
        features = ranks.broadcast(0, self(samples, ranks.on_rank_0(lambda: digests(samples))))
        unreadable = self.unreadable[known:]
        refuse_if_none_read(len(samples), unreadable)
        indices = np.flatnonzero(features.found)
        return Rows(indices, features.values[indices].astype(np.float32), unreadable)

    def _computed(self, samples: Samples) -> Generator[Rows, None, None]:
        """One batch from each rank at a time."""
        runner = self.runner
        runner.expect(len(samples))
        if self.staying is not None and not self._is_held:
            self.staying.enter_context(runner.holding(self.tensors))
            self._is_held = True
        holding = contextlib.nullcontext() if self._is_held else runner.holding(self.tensors)
        batches = runner.run(samples, len)
        with holding, counting(len(samples)) as advance, contextlib.closing(batches):
            for mine, _ in batches:
                with np.errstate(over="ignore"):
                    mine = dataclasses.replace(mine, outputs=mine.outputs.astype(np.float16))
                rows = Rows.joined(self.backend.ranks.gathered(mine))
                runner.report(rows.unreadable)
                self.unreadable += rows.unreadable
                if len(bad := rows.indices[~np.isfinite(rows.outputs).all(1)]):
                    raise NotFinite(
                        f"the features of {samples.name(bad[0])} are not finite, or too large. "
                        "Check its values, and pass --nodata if one marks missing data."
                    ).shared()
                advance(len(rows.indices) + len(rows.unreadable))
                yield rows
