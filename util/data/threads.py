"""Work that frees the GIL, such as decoding and hashing, for each image and on all cores."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Callable, TypeVar

from ..config.batch import usable_cores
from .samples import Samples

T = TypeVar("T")
#: With smaller files, threads would spend their time waiting for the GIL.
_LEAST_MEAN_BYTES = 100_000


def for_each_image(samples: Samples, work: Callable[[int], T]) -> list[T]:
    """By index, in order. An error or an interrupt drops the work that has not begun."""
    indices, is_large = range(len(samples)), samples.sizes.sum() > _LEAST_MEAN_BYTES * len(samples)
    if not (samples.reads_in_threads and is_large):
        return [work(index) for index in indices]
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(work, indices))
