"""What a run learns from small copies of its labelled images: near copies, and handedness."""

from __future__ import annotations

import copy
import logging
import math

import numpy as np

from ...util.config.architecture import DataFacts
from ...util.config.auto_defaults import FEW_LABELS
from ...util.config.settings import Settings
from ...util.config.spec import Preprocessing
from ...util.data.digests import UNREADABLE, digests
from ...util.data.samples import Samples
from ...util.data.splitting import take_labels
from ..evaluation import copies
from ..evaluation.handedness import mirroring_misleads
from ..features.sources import with_rounded_statistics
from ..features.store import Features
from ..features.thumbnails import thumbnails
from ..label_kinds import kind_of

#: The digests of more labelled images would hold up the start of a run.
MOST_DIGESTS = 50_000
_MIRRORED = 1000
log = logging.getLogger("ipumae")


def with_copies_grouped(samples: Samples, s: Settings, facts: DataFacts) -> Samples:
    """The same samples, unless some are copies or variants of others."""
    labels, alone = np.asarray(samples.labels), np.arange(len(samples))
    declared = alone if samples.groups is None else samples.groups
    groupings = [copies.by_name(list(samples.names))]
    if len(samples) <= MOST_DIGESTS:
        keys = digests(samples)
        groupings.append(np.where(keys == UNREADABLE, alone.astype(np.uint64), keys))
    if len(samples) <= FEW_LABELS:
        small = _small(samples, keys, s, facts).values
        groupings.append(copies.copies_among(small, facts.channels, labels))
    for count in range(len(groupings), 0, -1):  # The least certain is given up first.
        groups = copies.joined(declared, *groupings[:count])
        if groups.max() + 1 == len(np.unique(declared)):
            break
        if kind_of(labels).can_be_judged(labels, groups):
            log.info(
                f"With their copies and variants, the {len(samples):,} labelled images form "
                f"{groups.max() + 1:,} groups. Each stays in one split or fold."
            )
            samples = copy.copy(samples)
            samples.groups = groups
            break
    return samples


def has_handedness(samples: Samples, s: Settings, facts: DataFacts) -> bool:
    some = samples.subset(take_labels(samples, _MIRRORED, 0))
    small = _small(some, digests(some), s, facts)
    side = math.isqrt(small.values.shape[1] // facts.channels)
    images = small.values[small.found].astype(np.float32).reshape(-1, side, side, facts.channels)
    return mirroring_misleads(images, np.asarray(some.labels)[small.found])


def _small(samples: Samples, keys: np.ndarray, s: Settings, facts: DataFacts) -> Features:
    mean, std = (0.5,) * facts.channels, (0.25,) * facts.channels
    if facts.deep:
        mean, std = with_rounded_statistics(facts).measure(facts.channels, s.bands, s.nodata)
    fed = Preprocessing(
        input_size=(max(8, min(facts.size)),) * 2,
        in_chans=facts.channels,
        mean=mean,
        std=std,
        bands=s.bands,
        nodata=s.nodata,
        crop_pct=1.0,
        pages_as_bands=facts.pages_as_bands,
        white_level=facts.white_level,
    )
    return thumbnails(samples, keys, fed)
