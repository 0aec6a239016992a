"""The unlabelled pool for self-training, without any validation or test image."""

from __future__ import annotations

import hashlib
import logging
from typing import Sequence

import numpy as np

from ..errors import UserError
from .choices import Choices
from .codecs.decoding import decode
from .codecs.picture import BadImage
from .dataset import DataSet
from .listing import OUTSIDE, TRAIN, Listing
from .opening import list_for_training
from .samples import Samples

log = logging.getLogger("ipumae")


def open_pool(
    path: str, data: DataSet, is_same_source: bool, nodata: float | None, choices: Choices
) -> Samples:
    if not is_same_source:
        choices = choices.but(labelled=False, shared=True)
    listing = list_for_training(path, choices, nodata)
    samples, scored = listing.samples, [part for part in (data.val, data.test) if part]
    held = ~np.isin(listing.layout.splits, (TRAIN, OUTSIDE))
    held[~held] = _copies(samples.subset(~held), scored)
    used = np.zeros(len(samples), bool)
    if is_same_source:
        held |= _in_groups_of(listing, _named(samples, scored))
        used = _named(samples, [data.train])
    # With nothing else, the labelled images still teach the model to ignore strong augmentation.
    keep = ~held & ~used if (~held & ~used).any() else ~held
    if not keep.any():
        raise UserError(f"--unlabelled {path} holds only validation and test images.")
    log.info(
        f"Unlabelled pool: {keep.sum():,} images. Left out {held.sum():,} that belong to the "
        "validation or test split."
    )
    return samples.subset(keep)


def _named(samples: Samples, parts: Sequence[Samples]) -> np.ndarray:
    """bool [N]: which of `samples` have the name of an image in one of `parts`."""
    names = {name for part in parts for name in part.names}
    return np.array([name in names for name in samples.names])


def _in_groups_of(listing: Listing, members: np.ndarray) -> np.ndarray:
    """Extend `members` to their groups: another image of a test patient leaks as a copy does."""
    groups = listing.layout.columns.get("group")
    if groups is None:
        return members
    return members | (groups.filled() & np.isin(groups.codes, groups.codes[members]))


def _copies(samples: Samples, scored: Sequence[Samples]) -> np.ndarray:
    """bool [N]: the duplicates of a scored image, by bytes, or by pixels if one is decoded."""
    found = np.zeros(len(samples), bool)
    for part in scored:
        by_pixels = samples.decoded or part.decoded
        ours, theirs = (
            np.flatnonzero(np.isin(a.sizes, b.sizes) | by_pixels)
            for a, b in ((samples, part), (part, samples))
        )
        known = {_digest(part, index, by_pixels) for index in theirs.tolist()} - {None}
        found[ours] |= np.array(
            [_digest(samples, n, by_pixels) in known for n in ours.tolist()], bool
        )
    return found


def _digest(samples: Samples, index: int, by_pixels: bool) -> bytes | None:
    try:
        content = samples.read(index)
        if by_pixels or isinstance(content, np.ndarray):
            content = (content if isinstance(content, np.ndarray) else decode(content)).tobytes()
    except (BadImage, OSError):
        return None
    return hashlib.sha256(content).digest()
