"""Fields that give each row of a batch further images: [views, height, width, channels]."""

from __future__ import annotations

import contextlib
from typing import Sequence

import numpy as np

from ...config.settings import Settings
from ..augment.augmenter import Augmenter
from ..codecs.picture import BadImage
from ..images.reader import Reader
from ..samples import Samples
from .batch_fields import Field
from .sampler import Key, Stream, generator, permutation


class MoreViews(Field):
    """Further views of each row's own image. One that cannot be read stays black."""

    def __init__(self, samples: Samples, reader: Reader, s: Settings, count: int = 1) -> None:
        super().__init__(count, *reader.spec.image_shape)
        self.samples, self.seed, self.dtype = samples, s.seed, reader.pixel_type
        self.augmenter = Augmenter(reader, s)

    def chosen(self, keys: Sequence[Key], samples: np.ndarray) -> np.ndarray:
        return np.repeat(samples[:, None], self.shape[0], axis=1)

    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        rows[:] = 0
        for row, key, indices in zip(rows, keys, self.chosen(keys, samples).tolist()):
            rng = generator(self.seed, Stream.MORE_VIEWS, key.step, key.row)
            for view, index in zip(row, indices):
                with contextlib.suppress(BadImage, OSError):
                    view[:] = self.augmenter(self.samples.read(index), [rng], [True])[0]


class PoolViews(MoreViews):
    """Views of the unlabelled pool, which has its own epochs and is shuffled for each."""

    def __init__(self, samples: Samples, reader: Reader, s: Settings, count: int) -> None:
        super().__init__(samples, reader, s, count)
        self.global_batch = s.global_batch_size or 0

    def chosen(self, keys: Sequence[Key], samples: np.ndarray) -> np.ndarray:
        return self.at(np.array([key.step for key in keys]), np.array([key.row for key in keys]))

    def at(self, steps: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """[rows, views]: the pool's images in these rows of the global batches of these steps."""
        count = self.shape[0]
        places = ((steps - 1) * self.global_batch + rows).reshape(-1, 1) * count + np.arange(count)
        epochs, places = np.divmod(places, len(self.samples))
        for epoch in np.unique(epochs).tolist():
            order = permutation(self.seed, Stream.POOL_ORDER, epoch, len(self.samples))
            places[epochs == epoch] = order[places[epochs == epoch]]
        return places


class ForEachView(Field):
    """Another field's random draws, made anew for each further view."""

    def __init__(self, field: Field, count: int, seed: int) -> None:
        super().__init__(count, *field.shape)
        self.field, self.dtype, self.seed = field, field.dtype, seed

    def fill(self, rows: np.ndarray, keys: Sequence[Key], samples: np.ndarray) -> None:
        for view in range(self.shape[0]):
            for row, key in zip(rows, keys):
                self.field.draw(row[view], generator(self.seed, Stream.MORE_FIELDS, *key[:2], view))
            # Row numbers from the top of uint32 occur in no batch, so these draws are new ones.
            others = [key._replace(row=2**32 - 1 - key.row * self.shape[0] - view) for key in keys]
            self.field.fill(rows[:, view], others, samples)
