"""The report of `check`, from one pass over every image."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from ...config.settings import MAX_PIXELS, Settings
from ...errors import UserError
from ..choices import Choices
from ..codecs.decoding import OpenImage, decode, read_header
from ..codecs.picture import BadImage
from ..dataset import SPLITS
from ..images.pixels import usual_nodata
from ..images.statistics import band_statistics
from ..labels import (
    build_dataset,
    check_val_classes,
    class_counts,
    conflicts,
    is_multi_label,
    looks_multi_label,
)
from ..listing import OUTSIDE, TRAIN, Listing
from ..omissions import warn_of_unread
from ..opening import list_source
from ..pack.reader import check_nodata
from ..samples import Samples
from ..strings import some
from ..tables.numbers import with_numbers
from .advice import suggest
from .scan import Unreadable, map_images

VERSION = 1
_NODATA_FILES = 64
_MEASURES = ("min", "median", "max", "mean", "std")
log = logging.getLogger("ipumae")


class _Image(NamedTuple):
    shape: tuple[int, ...]  # Height, width, bands.
    kind: tuple[str, str, str]  # Format, mode, depth.
    digest: bytes
    has_nan: bool
    nodata: float | None
    pages: int
    frames: int


@dataclass
class _Scan:
    shapes: np.ndarray  # int64 [N, 3]; zero for an unreadable file.
    digests: np.ndarray  # Of the pixels, so that a copy in another format is found too.
    kinds: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    nodata: Counter[float] = field(default_factory=Counter)
    unreadable: list[dict[str, str]] = field(default_factory=list)
    with_nan: int = 0
    paged: dict[int, int] = field(default_factory=dict)  # The pages of each file that has several.
    framed: dict[int, int] = field(default_factory=dict)  # Likewise its frames.


@contextlib.contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    noted: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            noted.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield noted
    finally:
        log.removeFilter(note)


def audit(
    path: str,
    *,
    choices: Choices | None = None,
    pages_as_bands: bool | None = None,
    multi_label: bool | None = None,
    ignore_labels: Sequence[str] = (),
    bands: tuple[int, ...] | None = None,
    nodata: float | None = None,
    max_pixels: int = MAX_PIXELS,
    workers: int | None = None,
) -> dict[str, Any]:
    """The findings, as plain data; docs/data.md lists the keys."""
    choices, pages = choices or Choices(), bool(pages_as_bands)
    with _noting_warnings() as warnings:
        listing = list_source(path, choices)
        if listing.layout.split_problem:
            raise UserError(listing.layout.split_problem)
        check_nodata(listing.samples, nodata)
        if choices.regression:
            labels = _numbers(listing, multi_label, ignore_labels)
            listing = with_numbers(listing, ignore_labels)
        else:
            labels = {**_labels(listing, multi_label, ignore_labels), "numbers": None}
        workers = 0 if listing.samples.in_order_only else workers
        scan = _scan_images(listing, max_pixels, workers, pages)
        if pages_as_bands is None:
            warn_of_unread("pages", listing.samples, scan.paged)
        warn_of_unread("frames", listing.samples, scan.framed)
    readable = scan.shapes[:, 0] > 0
    if not readable.any():
        reasons = (f"{bad['path']}: {bad['reason']}" for bad in scan.unreadable)
        raise UserError(f"no file in {path} is a readable image: {some(reasons, 3)}")
    if nodata is None and scan.nodata:
        nodata = scan.nodata.most_common(1)[0][0]
    splits = Counter(map(_split_name, listing.layout.splits.tolist()))
    report = {
        "format_version": VERSION,
        "data_path": listing.path,
        "form": listing.form,
        "images": len(listing.samples),
        "ignored_files": sum(listing.ignored.values()),
        "ignored_by_ending": dict(listing.ignored),
        "read_with": dict(listing.flags),
        "needs_pack": listing.samples.in_order_only or None,
        "warnings": warnings,
        "splits": {name: splits[name] for name in (*SPLITS, "outside") if name in splits},
        **labels,
        **_kinds(scan, readable),
        "unreadable": scan.unreadable,
        "duplicates": list(_duplicates(listing, scan, readable)),
        "groups_across_splits": _crossing_groups(listing),
        "images_with_nan": scan.with_nan,
        "images_with_pages": len(scan.paged),
        "label_conflicts": [
            {"path": listing.samples.name(row), "labels": cells}
            for row, cells in conflicts(listing.layout).items()
            if not labels["multi_label"]
        ],
        "nodata": nodata,
        "statistics": _statistics(listing, scan, bands, nodata, max_pixels, pages),
    }
    return {**report, **suggest(report, choices, pages, bands, ignore_labels, max_pixels)}


def _split_name(code: int) -> str:
    return "outside" if code == OUTSIDE else SPLITS[code]


def _labels(listing: Listing, multi: bool | None, ignore_labels: Sequence[str]) -> dict[str, Any]:
    asked = bool(multi or ignore_labels)
    if multi is None:
        multi = is_multi_label(listing.layout) or bool(looks_multi_label(listing.layout))
    try:
        dataset = build_dataset(listing, True, multi, ignore_labels)
    except UserError as error:
        if asked:
            raise
        return {"classes": {}, "multi_label": False, "label_problem": str(error)}
    classes, problem = dataset.classes, None
    try:
        check_val_classes(dataset, listing.path)
    except UserError as error:
        problem = str(error)
    counts = {name: class_counts(part, len(classes)) for name, part in dataset.splits.items()}
    table = {
        name: {split: int(values[index]) for split, values in counts.items()}
        for index, name in enumerate(classes)
    }
    return {"classes": table, "multi_label": multi, "label_problem": problem}


def _numbers(listing: Listing, multi: bool | None, ignore_labels: Sequence[str]) -> dict[str, Any]:
    dataset = build_dataset(listing, True, multi, ignore_labels, regression=True)
    numbers = {}
    for split, part in dataset.splits.items():
        assert part.labels is not None
        if len(known := part.labels[np.isfinite(part.labels)]):
            found = {name: float(getattr(np, name)(known)) for name in _MEASURES}
            numbers[split] = {"count": len(known), **found}
    return {"classes": {}, "multi_label": False, "label_problem": None, "numbers": numbers}


def _scan_images(listing: Listing, max_pixels: int, workers: int | None, pages: bool) -> _Scan:
    samples = listing.samples

    def examine(index: int) -> _Image:
        samples.verify(index)
        payload = samples.read(index)
        header = read_header(payload, max_pixels, pages_as_bands=pages)
        pixels = np.ascontiguousarray(decode(payload, max_pixels, pages_as_bands=pages))
        digest = hashlib.sha256(f"{pixels.shape}{pixels.dtype}".encode())
        digest.update(pixels.data)
        has_nan = pixels.dtype.kind == "f" and bool(np.isnan(pixels.min()))
        kind = (header.format, header.mode, pixels.dtype.name)
        parts = header.pages, header.frames
        return _Image(
            pixels.shape, kind, digest.digest()[:16], has_nan, usual_nodata(pixels), *parts
        )

    scan = _Scan(np.zeros((len(samples), 3), np.int64), np.zeros(len(samples), "S16"))
    for row, image in enumerate(map_images(examine, len(samples), workers, "check")):
        if isinstance(image, Unreadable):
            scan.unreadable.append({"path": samples.name(row), "reason": image.reason})
            continue
        scan.shapes[row], scan.digests[row] = image.shape, image.digest
        scan.kinds[image.kind] += 1
        scan.with_nan += image.has_nan
        if image.pages > 1:
            scan.paged[row] = image.pages
        if image.frames > 1:
            scan.framed[row] = image.frames
        if image.nodata is not None:
            scan.nodata[image.nodata] += 1
    return scan


def _kinds(scan: _Scan, readable: np.ndarray) -> dict[str, Any]:
    shapes = scan.shapes[readable]
    sizes, counts = np.unique(shapes[:, :2], axis=0, return_counts=True)
    found: dict[str, Any] = {
        name: {"min": int(sides.min()), "median": int(np.median(sides)), "max": int(sides.max())}
        for name, sides in (("height", shapes[:, 0]), ("width", shapes[:, 1]))
    }
    found["sizes"] = {
        "{}x{}".format(*sizes[index]): int(counts[index])
        for index in np.argsort(-counts, kind="stable")
    }
    found["bands"] = {str(n): count for n, count in Counter(shapes[:, 2].tolist()).most_common()}
    for place, name in enumerate(("formats", "modes", "depths")):
        total: Counter[str] = Counter()
        for kind, count in scan.kinds.items():
            total[kind[place]] += count
        found[name] = dict(total.most_common())
    return found


def _duplicates(listing: Listing, scan: _Scan, readable: np.ndarray) -> Iterator[dict[str, Any]]:
    """Each set of images with the same pixels."""
    _, which, counts = np.unique(scan.digests, return_inverse=True, return_counts=True)
    sets: dict[int, list[int]] = {}
    for row in np.flatnonzero(readable & (counts[which] > 1)).tolist():
        sets.setdefault(int(which[row]), []).append(row)
    column = listing.layout.columns.get("label")
    for rows in sets.values():
        splits = [_split_name(code) for code in listing.layout.splits[rows].tolist()]
        labels = {column.values[code] for code in column.codes[rows]} if column else set()
        yield {
            "paths": [listing.samples.name(row) for row in rows],
            "splits": splits,
            "across_splits": len(set(splits) - {"outside"}) > 1,
            "labels_differ": len(labels - {""}) > 1,
        }


def _crossing_groups(listing: Listing) -> dict[str, list[str]]:
    column = listing.layout.columns.get("group")
    if column is None:
        return {}
    seen = np.zeros((len(column.values), len(SPLITS)), bool)
    seen[column.codes, listing.layout.splits] = True
    return {
        column.values[group]: [SPLITS[code] for code in np.flatnonzero(seen[group])]
        for group in np.flatnonzero(seen.sum(axis=1) > 1)
        if column.values[group]
    }


def _statistics(
    listing: Listing,
    scan: _Scan,
    bands: tuple[int, ...] | None,
    nodata: float | None,
    max_pixels: int,
    pages: bool,
) -> dict[str, Any]:
    """Mean and standard deviation of the training images that have the commonest kind of bands."""
    file_bands = scan.shapes[:, 2]
    usable = file_bands > 0
    training = usable & (listing.layout.splits == TRAIN)
    usable = training if training.any() else usable
    common = int(np.bincount(file_bands[usable]).argmax())
    # Grey and colour files mix, as a colour model takes both.
    together = (1, 3) if common in (1, 3) and not bands else (common,)
    usable &= np.isin(file_bands, together)
    channels = len(bands) if bands else int(file_bands[usable].max())
    mean, std = band_statistics(
        listing.samples.subset(usable),
        in_chans=channels,
        bands=bands,
        nodata=nodata,
        max_pixels=max_pixels,
        pages_as_bands=pages,
    )
    others = np.flatnonzero((file_bands > 0) & ~np.isin(file_bands, together))
    return {
        "bands": list(bands or range(channels)),
        "mean": list(mean),
        "std": list(std),
        "other_band_counts": [listing.samples.name(row) for row in others.tolist()],
    }


def likely_nodata(samples: Samples, s: Settings) -> float | None:
    """The value that seems to mark missing data, from a sample of the files."""
    found: Counter[float | None] = Counter()
    for index in range(0, len(samples), -(-len(samples) // _NODATA_FILES)):
        with contextlib.suppress(BadImage, OSError):
            image = OpenImage(samples.read(index), s.max_pixels, bool(s.pages_as_bands))
            found[usual_nodata(image.pixels())] += 1
    return next((value for value, _ in found.most_common() if value is not None), None)
