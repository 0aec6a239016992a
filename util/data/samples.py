"""One split of a data set, wherever its images are kept."""

from __future__ import annotations

import abc
import copy
import hashlib
import os
from typing import Sequence, TypeVar

import numpy as np

from .codecs.picture import Payload
from .strings import Names

#: The size of a listed file that does not exist.
MISSING = -1

S = TypeVar("S", bound="Samples")


class Samples(abc.ABC):
    """Images by index. It holds a few flat arrays, so it pickles quickly and forks for free."""

    #: Classes as int32 [N] or int8 [N, classes], where -1 is ignored; or numbers as float64 [N],
    #: where NaN is.
    labels: np.ndarray | None = None
    excluded: np.ndarray | None = None  # bool [N, classes]: the classes that cannot apply.
    groups: np.ndarray | None = None  # int32 [N]
    chosen: np.ndarray | None = None  # bool [N]: picked for labelling by a model, not at random.

    decoded = False  # Whether `read` gives pixels.
    reads_in_threads = False  # Whether several threads may call `read` at once.
    in_order_only = ""  # Why reading at random would take too long, if it would.
    retry_seconds = 0.0  # How long `read` waits for storage that is away.

    #: The attributes that have a row for each sample.
    _per_sample: tuple[str, ...] = ("sizes", "labels", "excluded", "groups", "chosen")

    def __init__(self, root: str, names: Names, sizes: np.ndarray) -> None:
        self.root = root
        self.names = names  # Relative to `root`.
        self.sizes = sizes  # int64 [N], in bytes.

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def has_numbers(self) -> bool:
        """Whether the labels are numbers, for regression."""
        return self.labels is not None and self.labels.dtype.kind == "f"

    def name(self, index: int) -> str:
        """The path to show in messages and results."""
        return os.path.join(self.root, self.names[index])

    def file_of(self, index: int) -> str | None:
        """The file that holds a sample: its own, or a shard or the like. None if in memory."""
        return None

    @abc.abstractmethod
    def read(self, index: int) -> Payload:
        """A file's bytes, or decoded [H, W, bands] pixels.

        Raises OSError for a bad file, and UserError if the data set as a whole cannot be read.
        """

    def bytes_to_decode(self) -> int:
        return 0 if self.decoded else int(self.sizes.sum())

    def without_retry(self: S) -> S:
        """A copy whose reads fail at once, for previews and error messages."""
        clone = copy.copy(self)
        clone.retry_seconds = 0
        return clone

    def verify(self, index: int) -> None:  # noqa: B027
        """Raise OSError if a sample differs from its checksum, where one is kept."""

    def subset(self: S, indices: Sequence[int] | np.ndarray) -> S:
        """The samples at `indices`, in that order, or where a mask is true."""
        rows = np.asarray(indices)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
        part = copy.copy(self)
        if not np.array_equal(rows, np.arange(len(self))):
            part.names = self.names.take(rows)
            for attribute in self._per_sample:
                values = getattr(self, attribute)
                setattr(part, attribute, None if values is None else values[rows])
        return part

    def fingerprint(self) -> str:
        """A digest of names, sizes and labels, which moving or copying the data leaves alone."""
        digest = hashlib.sha256(self.names.blob)
        for array in (self.names.bounds, self.sizes, self.labels, self.excluded):
            digest.update(b"-" if array is None else repr(array.shape).encode() + array.tobytes())
        if self.groups is not None:
            # Which rows share a group counts; the groups' numbers depend on the other splits.
            _, first, group = np.unique(self.groups, return_index=True, return_inverse=True)
            digest.update(first[group].astype(np.int64).tobytes())
        return digest.hexdigest()[:32]


class ArraySamples(Samples):
    """Images in memory, as [N, H, W] or [N, H, W, bands]. Each is named by its index."""

    decoded = True
    _per_sample = (*Samples._per_sample, "images")

    def __init__(
        self, images: np.ndarray, labels: np.ndarray | None = None, prefix: str = ""
    ) -> None:
        if images.ndim not in (3, 4) or (labels is not None and len(labels) != len(images)):
            raise ValueError("images must be [N, H, W] or [N, H, W, bands], with N labels")
        names = Names.of(f"{prefix}{index:05d}" for index in range(len(images)))
        super().__init__("", names, np.full(len(images), images[:1].nbytes, np.int64))
        self.images = images if images.ndim == 4 else images[..., None]
        if labels is not None:
            one = np.float64 if np.asarray(labels).dtype.kind == "f" else np.int32
            self.labels = np.array(labels, one if np.ndim(labels) == 1 else np.int8)

    def read(self, index: int) -> Payload:
        return self.images[index]
