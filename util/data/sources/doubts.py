"""Warnings of what a source leaves out, or holds that it should not."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections import Counter
from typing import Iterable, Mapping

import numpy as np

from ..images import BadImage, read_header
from ..images.formats import missing_decoder
from .choices import flag
from .listing import Hint
from .samples import Samples

log = logging.getLogger("ipumae")

_MASK_WORDS = r"masks?|seg|segs|segmentations?|gt|labels?|labelids|annotations?|trimaps?"
_MASK_END = re.compile(rf"[-_. ]({_MASK_WORDS})([-_]?\d+)?$", re.IGNORECASE)
_MASK_START = re.compile(rf"({_MASK_WORDS})[-_. ]", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"(\w+[-_ ])?({_MASK_WORDS}|ground_?truth)", re.IGNORECASE)
_LOOKED_AT = 16
_REMEDIES = {
    "pages": ("equal pages", "If they are stains or bands, pass --pages_as_bands."),
    "frames": ("frames", "To use them all, save each frame as a file of its own."),
}


def unread_formats(ignored: Mapping[str, int]) -> dict[str, str]:
    """The remedy for each ending among the ignored files that is an image format's."""
    return {suffix: remedy for suffix in ignored if (remedy := missing_decoder(suffix))}


def mask_hints(path: str, names: Iterable[str]) -> tuple[Hint, ...]:
    """Warn where a fair share of the images are twins of others, as masks are."""
    files = [os.path.splitext(name) for name in names]
    stems = Counter(stem for stem, _ in files)
    folders = {stem.rpartition("/")[0] for stem in stems}
    apart = {f: part for f in folders for part in f.split("/") if _MASK_FOLDER.fullmatch(part)}
    bases = {s.rpartition("/")[2] for s in stems if apart and s.rpartition("/")[0] not in apart}
    named: Counter[str] = Counter()
    twins: Counter[str] = Counter()
    for stem, suffix in files:
        folder, slash, base = stem.rpartition("/")
        end, start = _MASK_END.search(base[-24:]), _MASK_START.match(base)
        if end and ((own := stem[: -len(end[0])]) in stems or own.rpartition("/")[2] in bases):
            named[f"*{end[0][: len(end[1]) + 1]}{'*' * bool(end[2])}{suffix}"] += 1
        elif start and folder + slash + base[start.end() :] in stems:
            named[f"{start[0]}*"] += 1
        elif folder in apart and base in bases:
            named[f"{apart[folder]}/"] += 1
        elif stems[stem] > 1:
            twins[suffix] += 1
    if 5 * sum(named.values()) >= len(files):
        log.warning(
            "%s of the images in %s look like masks of the others, and are read as images. To "
            "leave them out, pass %s.",
            *(f"{sum(named.values()):,}", path, flag("ignore_files", *sorted(named))),
        )
        return tuple(Hint("ignore_files", x, "these look like masks") for x in sorted(named))
    if len(twins) > 1 and 2 * sum(twins.values()) > len(files):
        suffix = max(twins, key=lambda suffix: (suffix.lower() == ".png", twins[suffix]))
        log.warning(
            "%s of the images in %s differ from another only in their ending, as masks or copies "
            "do, and all are read. To leave out one kind, pass %s or the like.",
            *(f"{twins[suffix]:,}", path, flag("ignore_files", f"*{suffix}")),
        )
    return ()


def warn_of_pages(samples: Samples, max_pixels: int) -> None:
    """From the headers of a few images."""
    places = np.unique(np.linspace(0, len(samples) - 1, _LOOKED_AT).astype(int)).tolist()
    headers = {}
    for index in () if samples.decoded or samples.in_order_only else places:
        with contextlib.suppress(OSError, BadImage):
            headers[index] = read_header(samples.read(index), max_pixels)
    for kind in _REMEDIES:
        counts = {index: getattr(header, kind) for index, header in headers.items()}
        warn_of_unread(kind, samples, counts, f" of {len(places)} sampled")


def warn_of_unread(kind: str, samples: Samples, counts: Mapping[int, int], of: str = "") -> None:
    """`counts` are the "pages" or "frames" of some images, by index."""
    several = [index for index, count in counts.items() if count > 1]
    if several:
        what, remedy = _REMEDIES[kind]
        log.warning(
            f"{len(several):,}{of} images have several {what}, and only the first is read: "
            f"{samples.name(several[0])} has {counts[several[0]]}. {remedy}"
        )
