"""Content hashes, which identify an image whatever its name or place."""

from __future__ import annotations

import hashlib
from functools import partial
from pathlib import Path
from typing import Sequence

import numpy as np

from ..config.settings import MAX_PIXELS
from .codecs.decoding import OpenImage
from .codecs.kept_decodes import identified, is_kept
from .codecs.picture import BadImage, Payload
from .samples import Samples
from .threads import for_each_image

#: The digest of a file that is empty or cannot be read.
UNREADABLE = 0
#: A JPEG with more pixels than this is known by an eighth of its size, which is far quicker.
_LARGE_JPEG = 1 << 21


def digests(samples: Samples) -> np.ndarray:
    """uint64 [N], of each file's bytes, or of its pixels where it is stored decoded."""
    return np.array(for_each_image(samples, partial(_digest, samples)), np.uint64)


def file_digest(path: str) -> int:
    try:
        return _digest_of(Path(path).read_bytes())
    except OSError:
        return UNREADABLE


def pixel_digests(samples: Samples) -> np.ndarray:
    """uint64 [N], of each image's pixels. A rating, a caption or a lossless copy keeps it."""
    return np.array(for_each_image(samples, partial(_pixel_digest, samples)), np.uint64)


def _digest(samples: Samples, index: int) -> int:
    try:
        return _digest_of(samples.read(index))
    except OSError:
        return UNREADABLE


def _pixel_digest(samples: Samples, index: int) -> int:
    try:
        image = OpenImage(samples.read(index), MAX_PIXELS)
        header = image.header
        is_large = header.format == "JPEG" and header.height * header.width > _LARGE_JPEG
        return _digest_of(image.pixels(8 if is_large else 1))
    except (BadImage, OSError):
        return UNREADABLE


def _digest_of(content: Payload) -> int:
    if isinstance(content, np.ndarray):
        content = f"{content.shape}{content.dtype}".encode() + content.tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little") if content else UNREADABLE


class Unchanged(Samples):
    """Images that can be read only while they have these digests.

    Whatever is computed from them can then be stored under those, even if files change meanwhile.
    """

    _per_sample = (*Samples._per_sample, "digests", "places")

    def __init__(self, whole: Samples, expected: Sequence[int] | np.ndarray) -> None:
        super().__init__(whole.root, whole.names, whole.sizes)
        self.whole, self.digests, self.places = whole, np.asarray(expected), np.arange(len(whole))
        self.decoded, self.retry_seconds = whole.decoded, whole.retry_seconds
        self.reads_in_threads = whole.reads_in_threads

    def bytes_to_decode(self) -> int:
        is_new = np.array([not is_kept(digest) for digest in self.digests.tolist()], bool)
        return 0 if self.decoded else int(self.sizes[is_new].sum())

    def name(self, index: int) -> str:
        return self.whole.name(int(self.places[index]))

    def read(self, index: int) -> Payload:
        whole = self.whole if self.retry_seconds else self.whole.without_retry()
        content = whole.read(int(self.places[index]))
        if _digest_of(content) != (digest := int(self.digests[index])):
            raise OSError("it has changed since this job began")
        return identified(content, digest) if isinstance(content, bytes) else content
