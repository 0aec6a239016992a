"""From keys to batches. A collater reads, augments and mixes, and returns every row it is given."""

from __future__ import annotations

import abc
from itertools import groupby
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from ..config.settings import Settings
from .images import Augmenter, BadImage, Reader
from .layout import Layout, evaluation_layout
from .mixup import Mixer
from .sampler import Key, Stream, generator
from .sources import Samples

Arrays = Mapping[str, np.ndarray]
_STAND_IN_TRIES = 200


def blank_batch(layout: Layout, rows: int) -> dict[str, torch.Tensor]:
    return {
        name: torch.zeros((rows, *shape), dtype=getattr(torch, kind))
        for name, (shape, kind) in layout.items()
    }


class Collater(abc.ABC):
    layout: Layout
    samples: Samples
    reader: Reader

    def __call__(self, keys: Sequence[Any]) -> dict[str, torch.Tensor]:
        arrays = {
            name: np.empty((len(keys), *shape), kind) for name, (shape, kind) in self.layout.items()
        }
        self.fill(keys, arrays)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @abc.abstractmethod
    def fill(self, keys: Sequence[Any], batch: Arrays) -> None:
        """Write one row for each key into `batch`, which may be shared memory."""

    def complaint(self, sample: int) -> str:
        """The name of a file that could not be read, and why."""
        reason = "it failed once, and is readable now"
        try:
            self.reader.evaluation(self.samples.read(sample))
        except BadImage as error:
            reason = str(error)
        except OSError as error:
            reason = error.strerror or str(error)
        return f"{self.samples.name(sample)}: {reason}"


class TrainingCollater(Collater):
    def __init__(
        self, samples: Samples, reader: Reader, s: Settings, layout: Layout, share: int
    ) -> None:
        self.samples, self.reader, self.settings, self.layout = samples, reader, s, layout
        self.augmenter = Augmenter(reader, s)
        self.mixer = Mixer(s, s.seed, reader.spec.input_size, share)
        self.stay = 1 - np.linspace(0, s.drop_path, reader.spec.depth)[:, None]

    def fill(self, keys: Sequence[Key], batch: Arrays) -> None:
        start = 0
        for _, same in groupby(keys, lambda key: (key.epoch, key.sample)):
            crops = list(same)
            self._fill_views(crops, batch, start)
            start += len(crops)
        if "target" in batch:
            self._fill_targets(batch)
            self.mixer(keys, batch)
        if "drop_path" in batch:
            for row, key in enumerate(keys):
                rng = generator(self.settings.seed, Stream.DROP_PATH, key.step, key.row)
                batch["drop_path"][row] = (rng.random((len(self.stay), 2)) < self.stay) / self.stay

    def _fill_views(self, keys: list[Key], batch: Arrays, start: int) -> None:
        """Fill the rows that show one image. If it is unreadable, its key picks a stand-in."""
        s, rows = self.settings, slice(start, start + len(keys))
        epoch, wanted = keys[0].epoch, keys[0].sample
        erase = [not s.resplit or 2 * key.row >= (s.global_batch_size or 0) for key in keys]
        sample, views = wanted, None
        for attempt in range(_STAND_IN_TRIES):
            rngs = [generator(s.seed, Stream.VIEW, epoch, wanted, key.crop) for key in keys]
            if "order" in batch:
                for row, rng in enumerate(rngs, start):
                    batch["order"][row] = rng.permutation(self.reader.spec.patches)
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

    def _fill_targets(self, batch: Arrays) -> None:
        """An ignored row has a target of zeros, and no class allowed."""
        assert self.samples.labels is not None
        labels, target = self.samples.labels[batch["sample"]], batch["target"]
        if labels.ndim == 1:
            labels = labels[:, None]
            target[:] = labels == np.arange(target.shape[1])
        else:
            target[:] = labels > 0
        if "allowed" in batch:
            batch["allowed"][:] = labels >= 0
            if self.samples.excluded is not None:
                batch["allowed"][self.samples.excluded[batch["sample"]]] = 0
            target *= batch["allowed"]


class EvaluationCollater(Collater):
    """Keys are indices, and -1 pads a batch. An unreadable file's row stays empty."""

    def __init__(self, samples: Samples, reader: Reader, mask_seed: int | None = None) -> None:
        self.samples, self.reader, self.mask_seed = samples, reader, mask_seed
        self.layout = evaluation_layout(reader.spec, reader.pixel_type, mask_seed is not None)

    def fill(self, keys: Sequence[int], batch: Arrays) -> None:
        batch["sample"][:] = keys
        batch["unread"][:] = -1
        for row, sample in enumerate(keys):
            if self.mask_seed is not None:
                rng = generator(self.mask_seed, Stream.HELD_OUT_MASK, max(0, sample))
                batch["order"][row] = rng.permutation(self.reader.spec.patches)
            try:
                pixels = self.reader.evaluation(self.samples.read(sample)) if sample >= 0 else 0
            except (BadImage, OSError):
                pixels, batch["sample"][row], batch["unread"][row] = 0, -1, sample
            batch["images"][row] = pixels
