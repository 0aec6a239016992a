"""Writing a pack, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ...config.settings import MAX_PIXELS
from ...errors import UserError
from ...io.files import PARTIAL_SUFFIX, sync, writing
from ..images import BadImage
from ..images.decoding import OpenImage
from ..images.pixels import no_data, to_float
from .dataset import SPLITS, DataSet
from .doubts import warn_of_pages
from .labels import listing_of
from .listing import Listing
from .pack_format import (
    DATA,
    FORMAT,
    INDEX,
    MANIFEST,
    VERSION,
    PackSamples,
    check_nodata,
    is_pack,
    seal,
)
from .samples import Samples
from .shrink import shrink, shrunk_shape, usual_nodata
from .strings import some
from .visit import Unreadable, visit

log = logging.getLogger("ipumae")

ALIGNMENT = 64
ESTIMATE_FROM_FILES = 256
INDEX_BYTES_PER_IMAGE = 80
BAD_FILES = "unreadable.txt"


@dataclass(frozen=True)
class _Packer:
    """How one image is stored."""

    samples: Samples
    decoded: bool
    size: int | None
    nodata: float | None
    keep_alpha: bool
    max_pixels: int
    pages_as_bands: bool

    def __call__(self, index: int) -> tuple[np.ndarray, bool]:
        """The array to store, and whether it was shrunk."""
        self.samples.verify(index)
        payload = self.samples.read(index)
        # Bytes are decoded too, so that a pack holds no bad file.
        image = OpenImage(payload, self.max_pixels, self.pages_as_bands)
        pixels = image.pixels(keep_alpha=self.keep_alpha)
        if not self.decoded:
            return np.frombuffer(payload, np.uint8), False
        if image.header.nodata is not None and (pixels == image.header.nodata).any():
            # A pack has no place for each file's own marker, and NaN needs none.
            missing = no_data(pixels, self.nodata, image.header.nodata)
            pixels = np.where(missing, np.float32("nan"), to_float(pixels))
        stored = shrink(pixels, self.size, self.nodata)
        shrunk = stored.shape != pixels.shape
        marker = usual_nodata(pixels) if shrunk and self.nodata is None else None
        if marker is not None:
            raise UserError(
                f"{self.samples.name(index)} holds {marker!r}, which usually marks no data, and "
                f"--size would blend it into real values. Pass --nodata={marker!r}."
            )
        little_endian = stored.dtype.newbyteorder("<")
        return np.ascontiguousarray(stored, little_endian), shrunk

    def expected_bytes(self) -> int:
        """The pack's size: from every file's size, or from a spread of headers when decoding."""
        count = len(self.samples)
        overhead = count * (INDEX_BYTES_PER_IMAGE + ALIGNMENT // 2) + len(self.samples.names.blob)
        if not self.decoded:
            return overhead + int(self.samples.sizes.clip(0).sum())
        sizes = []
        for index in np.linspace(0, count - 1, min(count, ESTIMATE_FROM_FILES)).round():
            with contextlib.suppress(OSError, BadImage):
                header = OpenImage(
                    self.samples.read(int(index)), self.max_pixels, self.pages_as_bands
                ).header
                height, width = shrunk_shape(header.height, header.width, self.size)
                bands = header.bands + (header.alpha and self.keep_alpha)
                sizes.append(height * width * bands * header.dtype.itemsize)
        return overhead + sum(sizes) * count // max(1, len(sizes))


def write_pack(
    folder: str | Path,
    dataset: DataSet | Listing,
    size: int | None = None,
    decoded: bool = False,
    *,
    nodata: float | None = None,
    keep_alpha: bool = False,
    pages_as_bands: bool = False,
    max_pixels: int = MAX_PIXELS,
    workers: int | None = 0,
    overwrite: bool = True,
) -> dict[str, Any]:
    """Write a pack and return its manifest. Unreadable files are left out and listed.

    It holds the files' bytes, or with `decoded` their pixels, or with `size` pixels whose shorter
    side is at most that. `overwrite` lets it replace an earlier pack, and never anything else.
    """
    listing = listing_of(dataset) if isinstance(dataset, DataSet) else dataset
    if listing.layout.split_problem:
        raise UserError(listing.layout.split_problem)
    target = Path(os.path.realpath(folder))
    with writing(Path(folder)):
        _check_target(target, overwrite)
    decoded = decoded or listing.samples.decoded or size is not None
    if isinstance(listing.samples, PackSamples) and listing.samples.shrunk:
        check_nodata(listing.samples, nodata)
        nodata = listing.samples.nodata
    packer = _Packer(listing.samples, decoded, size, nodata, keep_alpha, max_pixels, pages_as_bands)
    if decoded and not pages_as_bands:
        warn_of_pages(listing.samples, max_pixels)
    workers = 0 if listing.samples.in_order_only else workers
    needed = packer.expected_bytes()
    kind = "decoded pixels" if packer.decoded else "their original bytes"
    log.info("Packing %s images as %s: about %s.", f"{len(listing.samples):,}", kind, _mb(needed))
    with writing(Path(folder)):
        target.parent.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(target.parent).free
        if needed > free:
            raise UserError(
                f"the pack needs about {_mb(needed)}, and {target.parent} has {_mb(free)} free. "
                "Free some space, choose another --output, or shrink the images with --size."
            )
        with _replacing(target, overwrite) as scratch:
            manifest = _write(scratch, listing, packer, workers)
    log.info("Wrote %s images to %s.", f"{sum(manifest['images'].values()):,}", folder)
    return manifest


def _mb(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 0.1):.1f} MB"


def _check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not is_pack(target) or not set(os.listdir(target)) <= {MANIFEST, INDEX, DATA, BAD_FILES}:
        raise UserError(
            f"{target} exists and holds something other than a pack. "
            "Give a new or empty folder as --output."
        )
    if not overwrite:
        raise UserError(f"{target} is already a pack. Pass --overwrite, or another --output.")


@contextlib.contextmanager
def _replacing(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder that becomes `target` if the block ends well."""
    prefix = f".{target.name}."
    for name in os.listdir(target.parent):
        if name.startswith(prefix) and name.endswith(PARTIAL_SUFFIX):
            log.warning("%s is an unfinished pack. Delete it unless it is still growing.", name)
    stem = prefix + os.urandom(4).hex()
    scratch, old = target.with_name(stem + PARTIAL_SUFFIX), target.with_name(stem + ".old")
    scratch.mkdir()
    try:
        yield scratch
        for file in scratch.iterdir():
            sync(file)
        _check_target(target, overwrite)  # Packing can take hours.
        if is_pack(target):
            target.rename(old)
        try:
            scratch.replace(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write(folder: Path, listing: Listing, packer: _Packer, workers: int | None) -> dict[str, Any]:
    samples = listing.samples
    records = np.zeros((len(samples), 5), np.int64)
    sizes = np.zeros(len(samples), np.int64)
    checksums = np.zeros(len(samples), np.uint32)
    dtypes: dict[str, int] = {}
    bad, shrunk, end = [], False, 0
    with open(folder / DATA, "wb") as file:
        for row, result in enumerate(visit(packer, len(samples), workers, "pack")):
            if isinstance(result, Unreadable):
                bad.append(f"{samples.name(row)}: {result.reason}")
                continue
            array, was_shrunk = result
            shrunk |= was_shrunk
            end += file.write(bytes(-end % ALIGNMENT))
            records[row, 0], sizes[row], checksums[row] = end, array.nbytes, zlib.crc32(array.data)
            if packer.decoded:
                records[row, 1:] = (*array.shape, dtypes.setdefault(array.dtype.str, len(dtypes)))
            end += file.write(array.data)
    if len(bad) == len(samples):
        raise UserError(f"none of the files is a readable image: {some(bad, 3)}")
    if bad:
        (folder / BAD_FILES).write_text("\n".join(bad) + "\n", "utf-8", "backslashreplace")
        log.warning("Left out as unreadable, and listed in %s: %s", BAD_FILES, some(bad))

    rows = np.flatnonzero(sizes)
    index = _index(listing, rows, records=records, sizes=sizes, checksums=checksums)
    splits = listing.layout.splits[rows]
    manifest = {
        "format": FORMAT,
        "format_version": VERSION,
        "images": {name: int((splits == code).sum()) for code, name in enumerate(SPLITS)},
        "unreadable": len(bad),
        "decoded": packer.decoded,
        "size": packer.size,
        "shrunk": shrunk or (isinstance(samples, PackSamples) and samples.shrunk),
        "nodata": packer.nodata,
        "pages_as_bands": packer.pages_as_bands,
        "read_with": dict(listing.flags),
        "dtypes": list(dtypes),
        "data_bytes": end,
    }
    manifest["checksum"] = seal(manifest, index)
    (folder / INDEX).write_bytes(index)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
    return manifest


def _index(listing: Listing, rows: np.ndarray, **per_image: np.ndarray) -> bytes:
    layout, names = listing.layout, listing.samples.names.take(rows)
    columns = {name: column.take(rows) for name, column in layout.columns.items()}
    texts = {
        "columns": {name: column.values for name, column in columns.items()},
        "classes": layout.classes,
        "whole_labels": layout.whole_labels,
        "label_problem": layout.label_problem,
        "label_name": layout.label_name,
    }
    arrays: dict[str, Any] = {
        "names": np.frombuffer(names.blob, np.uint8),
        "bounds": names.bounds,
        "splits": layout.splits[rows],
        "texts": np.frombuffer(json.dumps(texts).encode(), np.uint8),
        **{name: array[rows] for name, array in per_image.items()},
        **{name: column.codes for name, column in columns.items()},
    }
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
