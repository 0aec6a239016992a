"""The images of a labelling session, and their features as those arrive."""

from __future__ import annotations

import hashlib
import os
import time
from typing import Iterable

import numpy as np

from ...util.data.codecs.kept_decodes import keeping_decodes
from ...util.data.codecs.picture import BadImage
from ...util.data.folders.storage import FileSamples, file_size
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.data.splitting import lots_of
from ...util.data.strings import Names
from .choice import in_checking_order
from .embedding import Embedder, Embedding
from .pool import file_key
from .source import Source

#: Features arrive in parts that take about this long.
_PART_S, _LEAST_PART, _MOST_PART = 3.0, 16, 1024


class Pile:
    """An image's row changes with every start. Its id does not."""

    def __init__(self, pool: Samples, labelled: Iterable[str], reader: Reader) -> None:
        lots = lots_of(pool.names)
        order = np.argsort(lots, kind="stable").tolist()
        listed = {file_key(pool.name(n)): (lots[n], pool.sizes[n]) for n in order}
        # The labelled images come first, so that a second start soon has its suggestions.
        self.files = list(dict.fromkeys([*labelled, *listed]))
        self.rows = {file: row for row, file in enumerate(self.files)}
        self.ids = [hashlib.sha256(os.fsencode(x)).hexdigest()[:16] for x in self.files]
        self.rows_by_id = {name: row for row, name in enumerate(self.ids)}
        facts = np.array([listed.get(x) or (-1, file_size(x)) for x in self.files], np.int64)
        #: -1 for a labelled image that is no part of the pool.
        self.lots, self.samples = facts[:, 0], FileSamples("/", Names.of(self.files), facts[:, 1])
        self.checking_order = in_checking_order(self.lots, np.flatnonzero(self.lots >= 0))
        self.reader = reader
        self.embedding: Embedding | None = None
        #: The classes of the model that the user starts from, and its probabilities for each image.
        self.start_classes: tuple[str, ...] = ()
        self.start = np.zeros((len(self.files), 0), np.float32)
        #: By row, why an image is left out.
        self.problems: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.files)

    @property
    def computed(self) -> int:
        return len(self.embedding or ())

    def compute(self, source: Source) -> None:
        """Every image's features, a part at a time."""
        self.start = np.zeros((len(self), len(source.classes)), np.float32)
        self.start_classes = source.classes
        with source.devices.leading(), keeping_decodes():  # Those of the bank's images.
            source.settle(self.samples)
            embedder, size = Embedder(len(self), source.part_weights), _LEAST_PART
            while (done := embedder.count) < len(self):
                began, rows = time.monotonic(), np.arange(done, min(done + size, len(self)))
                features, thumbnails, found = source.look_at(self.samples.subset(rows))
                pace = size / (time.monotonic() - began)
                self.start[rows] = source.probabilities(features)
                for row in rows[~found].tolist():
                    self.problems[row] = self.problem_of(row) or "it has changed, or gone"
                self.embedding = embedder.add(features, thumbnails, found)
                size = int(np.clip(_PART_S * pace, _LEAST_PART, min(8 * size, _MOST_PART)))

    def can_be_read(self, row: int) -> bool:
        """It is tried now, if its features have not shown that."""
        if row >= self.computed and row not in self.problems and (problem := self.problem_of(row)):
            self.problems[row] = problem
        return row not in self.problems

    def problem_of(self, row: int) -> str:
        try:
            self.reader.evaluation(self.samples.without_retry().read(row))
        except (BadImage, OSError) as error:
            return str(error)
        return ""
