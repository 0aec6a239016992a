"""Decoded pixels that are kept for a while, so that one decode serves all that a job computes.

A photo gives a thumbnail, a digest of its pixels and several networks' features, at different
times. Decoding it takes longer than any of those.
"""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Hashable, Iterator

import numpy as np

#: About a thousand 12-megapixel JPEGs at an eighth of their size.
_MOST_BYTES = 600 << 20
#: A smaller file is decoded again in about a millisecond.
_LEAST_FILE_BYTES = 100_000


class Identified(bytes):
    """A file's content, with the digest that it is known to have."""

    digest: int


class _Kept:
    def __init__(self) -> None:
        self.pixels: dict[int, dict[Hashable, np.ndarray]] = {}
        self.bytes, self.owner = 0, os.getpid()


_kept: list[_Kept] = []


@contextlib.contextmanager
def keeping_decodes() -> Iterator[None]:
    """The innermost block keeps the first images that fit. Forked workers add none."""
    _kept.append(kept := _Kept())
    try:
        yield
    finally:
        _kept.remove(kept)


def identified(content: bytes, digest: int) -> bytes:
    if not _kept or len(content) < _LEAST_FILE_BYTES:
        return content
    known = Identified(content)
    known.digest = digest
    return known


def is_kept(digest: int) -> bool:
    return any(digest in kept.pixels for kept in _kept)


def decoded_once(digest: int, way: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
    """`way` is all else that the pixels depend on. They must not be changed."""
    for kept in _kept:
        if (pixels := kept.pixels.get(digest, {}).get(way)) is not None:
            return pixels
    pixels = decode()
    for kept in _kept[-1:]:
        if kept.owner == os.getpid() and kept.bytes < _MOST_BYTES:
            kept.pixels.setdefault(digest, {})[way] = pixels
            kept.bytes += pixels.nbytes
    return pixels
