"""Finding files that are not read as images: masks, further pages, and unsupported formats."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections import Counter
from typing import Mapping

import numpy as np

from .choices import flag
from .codecs.decoding import decode, read_header
from .codecs.formats import missing_decoder
from .codecs.picture import BadImage
from .samples import Samples

log = logging.getLogger("ipumae")

_MASK_WORDS = r"masks?|seg|segs|segmentations?|gt|labels?|labelids|annotations?|trimaps?"
_MASK_END = re.compile(rf"[-_. ]({_MASK_WORDS})([-_]?\d+)?$", re.IGNORECASE)
_MASK_START = re.compile(rf"({_MASK_WORDS})[-_. ]", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"(\w+[-_ ])?({_MASK_WORDS}|ground_?truth)", re.IGNORECASE)
_IMAGES_FOLDER = re.compile(r"(images|imgs?)(/|$)", re.IGNORECASE)
_SAMPLED_HEADERS, _MASK_VALUES = 16, 24
_REMEDIES = {
    "pages": ("equal pages", "If they are stains or bands, pass --pages_as_bands."),
    "frames": ("frames", "To use them all, save each frame as a file of its own."),
}


def unsupported_formats(ignored: Mapping[str, int]) -> dict[str, str]:
    """For each unsupported image suffix among the ignored files, how to convert or read it."""
    return {suffix: remedy for suffix in ignored if (remedy := missing_decoder(suffix))}


def mask_patterns(path: str, samples: Samples) -> list[str]:
    """--ignore_files patterns for segmentation masks, if they are a fifth of the files or more."""
    names = list(samples.names)
    files = [os.path.splitext(name) for name in names]
    stems = Counter(stem for stem, _ in files)
    folders = {stem.rpartition("/")[0] for stem in stems}
    mask_folders = {
        f: part for f in folders for part in f.split("/") if _MASK_FOLDER.fullmatch(part)
    }
    image_stems = {
        s.rpartition("/")[2]
        for s in stems
        if mask_folders and s.rpartition("/")[0] not in mask_folders
    }
    named: dict[str, list[int]] = {}
    certain: set[str] = set()  # The patterns that no class of photos would match.
    has_images_folder = any(_IMAGES_FOLDER.search(folder) for folder in folders)
    same_stem: Counter[str] = Counter()
    for row, (stem, suffix) in enumerate(files):
        folder, slash, base = stem.rpartition("/")
        end, start = _MASK_END.search(base[-24:]), _MASK_START.match(base)
        if end and (
            (own := stem[: -len(end[0])]) in stems or own.rpartition("/")[2] in image_stems
        ):
            pattern = f"*{end[0][: len(end[1]) + 1]}{'*' * bool(end[2])}{suffix}"
            named.setdefault(pattern, []).append(row)
            if own in stems:
                certain.add(pattern)
        elif start and folder + slash + base[start.end() :] in stems:
            named.setdefault(f"{start[0]}*.*", []).append(row)
        elif folder in mask_folders and base in image_stems:
            named.setdefault(f"{mask_folders[folder]}/", []).append(row)
            if has_images_folder:
                certain.add(f"{mask_folders[folder]}/")
        elif stems[stem] > 1:
            same_stem[suffix] += 1
    masks = {
        x: len(rows) for x, rows in named.items() if x in certain or _look_like_masks(samples, rows)
    }
    if 5 * sum(masks.values()) >= len(files):
        log.warning(
            f"Left out {sum(masks.values()):,} images of {path} as masks of the others: "
            f"{', '.join(sorted(masks))}. To read them too, pass --ignore_files none."
        )
        return sorted(masks)
    if len(same_stem) > 1 and 2 * sum(same_stem.values()) > len(files):
        suffix = max(same_stem, key=lambda suffix: (suffix.lower() == ".png", same_stem[suffix]))
        log.warning(
            "%s of the images in %s differ from another only in their ending, as masks or copies "
            "do, and all are read. To leave out one kind, pass %s or the like.",
            *(f"{same_stem[suffix]:,}", path, flag("ignore_files", f"*{suffix}")),
        )
    return []


def _look_like_masks(samples: Samples, rows: list[int]) -> bool:
    """Whether these images have few distinct values. A class of photos may be called "mask" too."""
    shares = []
    for row in () if samples.in_order_only else rows[:: -(-len(rows) // 4)]:
        with contextlib.suppress(OSError, BadImage):
            counts = np.unique(decode(samples.read(row)), return_counts=True)[1]
            shares.append(np.sort(counts)[-_MASK_VALUES:].sum() / counts.sum())
    return min(shares, default=0) > 0.9


def warn_of_pages(samples: Samples, max_pixels: int) -> None:
    """Warn of multi-page and multi-frame files, from the headers of a few images."""
    places = np.unique(np.linspace(0, len(samples) - 1, _SAMPLED_HEADERS).astype(int)).tolist()
    headers = {}
    for index in () if samples.decoded or samples.in_order_only else places:
        with contextlib.suppress(OSError, BadImage):
            headers[index] = read_header(samples.read(index), max_pixels)
    for kind in _REMEDIES:
        counts = {index: getattr(header, kind) for index, header in headers.items()}
        warn_of_unread(kind, samples, counts, f" of {len(places)} sampled")


def warn_of_unread(kind: str, samples: Samples, counts: Mapping[int, int], of: str = "") -> None:
    """Warn that only the first is read. `counts` are some images' "pages" or "frames", by index."""
    several = [index for index, count in counts.items() if count > 1]
    if several:
        what, remedy = _REMEDIES[kind]
        log.warning(
            f"{len(several):,}{of} images have several {what}, and only the first is read: "
            f"{samples.name(several[0])} has {counts[several[0]]}. {remedy}"
        )
