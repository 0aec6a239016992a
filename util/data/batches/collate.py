"""From keys to batches. A collater reads, augments and mixes, and returns every row it is given."""

from __future__ import annotations

import abc
from itertools import groupby
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from ...config.settings import Settings
from ...errors import UserError
from ..augment.augmenter import Augmenter
from ..codecs.picture import BadImage
from ..images.reader import Reader
from ..samples import Samples
from .batch_fields import HOST_ONLY, Fields, Layout
from .mixup import Mixer
from .sampler import Key, Stream, generator

Arrays = Mapping[str, np.ndarray]
_STAND_IN_TRIES = 200


def layout_of(reader: Reader, fields: Fields) -> Layout:
    layout: Layout = dict.fromkeys(HOST_ONLY, ((), "int32"))
    layout["images"] = (reader.spec.image_shape, reader.pixel_type)
    return {**layout, **{name: (field.shape, field.dtype) for name, field in fields.items()}}


def blank_batch(layout: Layout, rows: int) -> dict[str, torch.Tensor]:
    return {
        name: torch.zeros((rows, *shape), dtype=getattr(torch, kind))
        for name, (shape, kind) in layout.items()
    }


class Collater(abc.ABC):
    def __init__(self, samples: Samples, reader: Reader, fields: Fields) -> None:
        self.samples, self.reader, self.fields = samples, reader, fields
        self.layout = layout_of(reader, fields)

    @property
    def retry_seconds(self) -> float:
        """How long one read may wait for storage."""
        return self.samples.retry_seconds

    def __call__(self, keys: Sequence[Any]) -> dict[str, torch.Tensor]:
        arrays = {
            name: np.empty((len(keys), *shape), kind) for name, (shape, kind) in self.layout.items()
        }
        self.fill(keys, arrays)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @abc.abstractmethod
    def fill(self, keys: Sequence[Any], batch: Arrays) -> None:
        """Write one row for each key into `batch`, which may be shared memory."""

    def _draw(self, batch: Arrays, row: int, rng: np.random.Generator) -> None:
        for name, field in self.fields.items():
            field.draw(batch[name][row], rng)

    def complaint(self, sample: int) -> str:
        """A message with an unreadable image's name and the reason."""
        reason = "it failed once, and is readable now"
        try:
            self.reader.evaluation(self.samples.without_retry().read(sample))
        except (BadImage, UserError) as error:
            reason = str(error)
        except OSError as error:
            reason = error.strerror or str(error)
        return f"{self.samples.name(sample)}: {reason}"


class TrainingCollater(Collater):
    def __init__(
        self, samples: Samples, reader: Reader, s: Settings, fields: Fields, share: int
    ) -> None:
        super().__init__(samples, reader, fields)
        self.settings, self.augmenter = s, Augmenter(reader, s)
        mixed = tuple(name for name, field in fields.items() if field.mixed)
        self.mixer = Mixer(s, s.seed, reader.spec.input_size, share, mixed)

    def fill(self, keys: Sequence[Key], batch: Arrays) -> None:
        start = 0
        for _, same in groupby(keys, lambda key: (key.epoch, key.sample)):
            crops = list(same)
            self._fill_views(crops, batch, start)
            start += len(crops)
        for name, field in self.fields.items():
            field.fill(batch[name], keys, batch["sample"])
        self.mixer(keys, batch)

    def _fill_views(self, keys: list[Key], batch: Arrays, start: int) -> None:
        """Fill the rows of one image. An unreadable one is replaced by a seeded random choice."""
        s, rows = self.settings, slice(start, start + len(keys))
        epoch, wanted = keys[0].epoch, keys[0].sample
        erase = [not s.resplit or 2 * key.row >= (s.global_batch_size or 0) for key in keys]
        sample, views = wanted, None
        for attempt in range(_STAND_IN_TRIES):
            rngs = [generator(s.seed, Stream.VIEW, epoch, wanted, key.crop) for key in keys]
            for row, rng in enumerate(rngs, start):
                self._draw(batch, row, rng)
            try:
                views = self.augmenter(self.samples.read(sample), rngs, erase)
                break
            except (BadImage, OSError):
                rng = generator(s.seed, Stream.STAND_IN, epoch, wanted, attempt)
                sample = int(rng.integers(len(self.samples)))
        batch["sample"][rows] = sample if views else -1
        batch["unread"][rows] = wanted if attempt else -1
        for row in range(len(keys)):
            batch["images"][start + row] = views[row] if views else 0


class EvaluationCollater(Collater):
    """Keys are indices, and -1 pads a batch. An unreadable file's row stays empty."""

    def __init__(
        self, samples: Samples, reader: Reader, fields: Fields, seed: int = 0, hflip: float = 0
    ) -> None:
        super().__init__(samples, reader, fields)
        self.seed, self.hflip = seed, hflip

    def fill(self, keys: Sequence[int], batch: Arrays) -> None:
        batch["sample"][:] = keys
        batch["unread"][:] = -1
        for row, sample in enumerate(keys):
            if self.fields:
                self._draw(batch, row, generator(self.seed, Stream.HELD_OUT_MASK, max(0, sample)))
            try:
                pixels = self.reader.evaluation(self.samples.read(sample)) if sample >= 0 else 0
            except (BadImage, OSError):
                pixels, batch["sample"][row], batch["unread"][row] = 0, -1, sample
            batch["images"][row] = pixels
            if (
                self.hflip
                and generator(self.seed, Stream.VIEW, max(0, sample)).random() < self.hflip
            ):
                batch["images"][row] = batch["images"][row, :, ::-1].copy()
