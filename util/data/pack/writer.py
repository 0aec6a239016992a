"""Writing a pack atomically, and resuming one that was interrupted."""

from __future__ import annotations

import contextlib
import dataclasses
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
from ...errors import Outage, UserError
from ...io.files import sync, writing
from ..audit.scan import Unreadable, attempt, map_images
from ..codecs.decoding import OpenImage
from ..codecs.picture import BadImage
from ..dataset import SPLITS, DataSet
from ..folders.storage import StoredSamples, stamp
from ..images.pixels import no_data, to_float, usual_nodata
from ..images.statistics import survey
from ..labels import listing_of
from ..listing import Listing
from ..omissions import warn_of_pages
from ..samples import Samples
from ..strings import some
from .progress import ALIGNMENT, JOURNAL, Entry, PackJournal, recover, replace, scratch_for
from .reader import (
    DATA,
    FORMAT,
    INDEX,
    MANIFEST,
    VERSION,
    PackSamples,
    check_nodata,
    is_pack,
    list_pack,
    pack_checksum,
)
from .shrink import shrink, shrunk_shape

log = logging.getLogger("ipumae")

ESTIMATE_FROM_FILES = 256
INDEX_BYTES_PER_IMAGE = 80
BAD_FILES = "unreadable.txt"
MAX_BAD_FRACTION = 0.1
#: So few unreadable files never stop a pack from replacing another.
FEW_BAD_FILES = 3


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
    white_level: float | None = None

    def key(self) -> list[object]:
        """The options that a journal must match. Images in memory get a key that never does."""
        samples = self.samples
        is_stored = isinstance(samples, StoredSamples)
        where = os.path.realpath(samples.root) if is_stored else os.urandom(8).hex()
        options = [getattr(self, field.name) for field in dataclasses.fields(self)[1:]]
        if not self.white_level:  # It is the last field, and is in a key only where it is set.
            options.pop()
        return [where, *options]

    def source(self, index: int) -> list[int]:
        if file := self.samples.file_of(index):
            with contextlib.suppress(OSError, ValueError):
                return [zlib.crc32(os.fsencode(self.samples.names[index])), *stamp(file)]
        return []

    def holds(self, index: int, entry: Entry | str) -> bool:
        """Whether packing this image again would give what an earlier attempt got."""
        if index >= len(self.samples):
            return False
        if isinstance(entry, Entry):
            return bool(entry.source) and entry.source == self.source(index)
        again = attempt(self, index)
        return isinstance(again, Unreadable) and again.reason == entry

    def __call__(self, index: int) -> tuple[np.ndarray, bool, list[int]]:
        """The array to store, whether it was shrunk, and its source's stamp."""
        source = self.source(index)
        self.samples.verify(index)
        payload = self.samples.read(index)
        # Bytes are decoded too, so that a pack holds no bad file.
        image = OpenImage(payload, self.max_pixels, self.pages_as_bands)
        pixels = image.pixels(keep_alpha=self.keep_alpha)
        if not self.decoded:
            return np.frombuffer(payload, np.uint8), False, source
        if (gain := image.header.gain(self.white_level)) != 1:  # A pack keeps no BitsStored.
            pixels = to_float(pixels) * np.float32(gain)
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
        return np.ascontiguousarray(stored, little_endian), shrunk, source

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
    overwrite: bool = False,
    max_bad_fraction: float = MAX_BAD_FRACTION,
) -> dict[str, Any]:
    """Write a pack and return its manifest. Unreadable files are left out and listed.

    It holds the files' bytes, or with `decoded` their pixels, or with `size` pixels whose shorter
    side is at most that. `overwrite` lets it replace an earlier pack, and never anything else;
    but not with one that has lost more than `max_bad_fraction` of the images.
    """
    listing = listing_of(dataset) if isinstance(dataset, DataSet) else dataset
    if listing.layout.split_problem:
        raise UserError(listing.layout.split_problem)
    target = Path(os.path.realpath(folder))
    with writing(Path(folder)):
        recover(target)
        _check_target(target, overwrite)
    decoded = decoded or listing.samples.decoded or size is not None
    if isinstance(listing.samples, PackSamples) and listing.samples.shrunk:
        check_nodata(listing.samples, nodata)
        nodata = listing.samples.nodata
    packer = _Packer(listing.samples, decoded, size, nodata, keep_alpha, max_pixels, pages_as_bands)
    if decoded and not (listing.samples.decoded or listing.samples.in_order_only):
        with contextlib.suppress(UserError):  # Packing itself says which files are bad.
            white = survey(listing.samples, max_pixels=max_pixels).white_level
            packer = dataclasses.replace(packer, white_level=white)
    if decoded and not pages_as_bands:
        warn_of_pages(listing.samples, max_pixels)
    workers = 0 if listing.samples.in_order_only else workers
    needed = packer.expected_bytes()
    kind = "decoded pixels" if packer.decoded else "their original bytes"
    log.info("Packing %s images as %s: about %s.", f"{len(listing.samples):,}", kind, _mb(needed))
    with writing(Path(folder)), scratch_for(target) as scratch:
        try:
            _check_space(scratch, needed)
            manifest = _write(scratch, listing, packer, workers)
            _check_target(target, overwrite)  # Packing can take hours.
            if isinstance(listing.samples, StoredSamples):
                _check_no_worse(target, scratch, manifest, max_bad_fraction)
            for name in set(os.listdir(scratch)) - {JOURNAL}:
                sync(scratch / name)
            (scratch / JOURNAL).unlink()
            replace(target, scratch)
        except BaseException as error:
            _keep_or_drop(scratch, packer, error)
            raise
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
        raise UserError(
            f"{target} is already a pack. Pass --overwrite (overwrite=True), or another --output."
        )


class _TryAgain(UserError):
    """An error after which the partial pack is kept, so that the same command can resume."""


def _check_space(scratch: Path, needed: int) -> None:
    free = shutil.disk_usage(scratch).free + sum(f.stat().st_size for f in scratch.iterdir())
    if needed > free:
        raise _TryAgain(
            f"the pack needs about {_mb(needed)}, and {scratch.parent} has {_mb(free)} free. "
            "Free some space, choose another --output, or shrink the images with --size."
        )


def _check_no_worse(target: Path, scratch: Path, manifest: dict[str, Any], most: float) -> None:
    """Refuse to replace a pack with one whose source has turned unreadable, or is mostly gone."""
    try:
        old = list_pack(str(target))
    except UserError:
        return  # There is none, or it is damaged.
    count, bad = sum(manifest["images"].values()), manifest["unreadable"]
    lost = len(old.samples) - count
    reason = ""
    if bad > max(FEW_BAD_FILES, most * (count + bad)) and lost > 0:
        reason = f"{bad:,} of {count + bad:,} files are unreadable; see {scratch / BAD_FILES}"
    elif lost > max(count, most * len(old.samples)):
        new = list_pack(str(scratch))
        if new.flags == old.flags and set(new.samples.names) <= set(old.samples.names):
            reason = f"the data has only {count:,} of them now"
    if reason and lost > FEW_BAD_FILES:
        raise _TryAgain(
            f"{target} is kept, since it has {len(old.samples):,} images and {reason}. Bring the "
            "files back and run the same command, or pass --max_bad_fraction 1 to replace it."
        )


def _keep_or_drop(scratch: Path, packer: _Packer, error: BaseException) -> None:
    is_final = isinstance(error, UserError) and not isinstance(error, (Outage, _TryAgain))
    if (
        is_final
        or not (scratch / JOURNAL).exists()
        or not isinstance(packer.samples, StoredSamples)
    ):
        shutil.rmtree(scratch, ignore_errors=True)
    else:
        log.info("The same command goes on from what is packed so far, in %s.", scratch)


def _entries(journal: PackJournal, packer: _Packer, workers: int | None) -> Iterator[Entry | str]:
    """Each image's place in the data file, or why it has none."""
    done = 0
    for entry in journal.earlier(packer.holds):
        done += 1
        yield entry
    if done:
        log.info("Going on after the %s images that were packed before.", f"{done:,}")
    for result in map_images(
        lambda n: packer(done + n), len(packer.samples) - done, workers, "pack"
    ):
        if isinstance(result, Unreadable):
            journal.note(result.reason)
            yield result.reason
        else:
            yield journal.add(*result)


def _write(folder: Path, listing: Listing, packer: _Packer, workers: int | None) -> dict[str, Any]:
    samples = listing.samples
    records = np.zeros((len(samples), 5), np.int64)
    sizes = np.zeros(len(samples), np.int64)
    checksums = np.zeros(len(samples), np.uint32)
    dtypes: dict[str, int] = {}
    bad, shrunk = [], False
    (folder / BAD_FILES).unlink(missing_ok=True)
    with contextlib.closing(
        PackJournal(folder, [packer.key(), listing.flags.get("path_column")])
    ) as journal:
        for row, entry in enumerate(_entries(journal, packer, workers)):
            if isinstance(entry, str):
                bad.append(f"{samples.name(row)}: {entry}")
                continue
            shrunk |= entry.shrunk
            records[row, 0], sizes[row], checksums[row] = entry.offset, entry.size, entry.checksum
            if packer.decoded:
                records[row, 1:] = (*entry.shape, dtypes.setdefault(entry.dtype, len(dtypes)))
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
        "data_bytes": journal.end,
    }
    manifest["checksum"] = pack_checksum(manifest, index)
    (folder / INDEX).write_bytes(index)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
    return manifest


def _index(listing: Listing, rows: np.ndarray, **per_image: np.ndarray) -> bytes:
    layout, names = listing.layout.take(rows), listing.samples.names.take(rows)
    texts = {
        "columns": {name: column.values for name, column in layout.columns.items()},
        "classes": layout.classes,
        "whole_labels": layout.whole_labels,
        "label_problem": layout.label_problem,
        "label_name": layout.label_name,
    }
    arrays: dict[str, Any] = {
        "names": np.frombuffer(names.blob, np.uint8),
        "bounds": names.bounds,
        "splits": layout.splits,
        "texts": np.frombuffer(json.dumps(texts).encode(), np.uint8),
        **{name: array[rows] for name, array in per_image.items()},
        **{name: column.codes for name, column in layout.columns.items()},
    }
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
