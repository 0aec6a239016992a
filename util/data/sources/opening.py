"""Telling which form of data set a path names, and opening it."""

from __future__ import annotations

import glob
import logging
import os
import re
from typing import Sequence

import numpy as np

from ...errors import UserError, did_you_mean
from .dataset import DataSet
from .folders import folder_layout
from .image_table import list_table
from .labels import build_dataset
from .listing import Listing
from .pack_format import DATA, INDEX, MANIFEST, check_nodata, is_pack, list_pack
from .samples import FileSamples, Samples
from .shards import list_shards
from .strings import Names, some, under_one_folder
from .tables import SPREADSHEET_SUFFIXES
from .tar import compressed_error
from .walk import COMPRESSED_SUFFIXES, IMAGE_SUFFIXES, Found, has_image_signature, walk

log = logging.getLogger("ipumae")

MOST_SHARDS = 1_000_000


def open_data(
    path: str,
    *,
    labelled: bool,
    multi_label: bool = False,
    ignore_labels: Sequence[str] = (),
    nodata: float | None = None,
    has_pool: bool = False,
) -> DataSet:
    """The splits of a folder, table, set of shards or pack. Unless `labelled`, it has no labels.

    `nodata` is the run's, so that a pack which was shrunk without it is refused. With
    `has_pool`, training images that have no label are left for the pool.
    """
    listing = list_source(path)
    check_nodata(listing.samples, nodata)
    dataset = build_dataset(listing, labelled, multi_label, ignore_labels, has_pool)
    counts = ", ".join(f"{len(part):,} {name}" for name, part in dataset.splits.items())
    log.info("Splits: %s%s.", counts, f"; {len(dataset.classes):,} classes" if labelled else "")
    return dataset


def open_images(path: str, nodata: float | None = None) -> Samples:
    """Every image of a file, folder, table, set of shards or pack, whatever its split."""
    samples = list_source(path).samples
    check_nodata(samples, nodata)
    return samples


def list_source(path: str) -> Listing:
    """Every image that `path` names, with what the source says about each."""
    path = os.path.expanduser(path)
    try:
        listing = _list(path)
    except OSError as error:
        raise UserError(
            f"cannot read {error.filename or path}: {error.strerror or error}. "
            "Check its permissions, or move it out of the data set."
        ) from error
    if not len(listing.samples):
        raise UserError(f"{path} holds no images. {_known_kinds()}")
    found, ignored = f"{len(listing.samples):,}", f"{listing.ignored:,}"
    log.info(
        "Found %s images in %s (%s); ignored %s other files.", found, path, listing.form, ignored
    )
    return listing


def _known_kinds() -> str:
    return f"Images are files that end in {' '.join(IMAGE_SUFFIXES)}."


def _list(path: str) -> Listing:
    if os.path.isdir(path):
        return list_pack(path) if is_pack(path) else _list_folder(path)
    if not os.path.exists(path):
        return _list_files(path, _expand(path))
    folder, name = os.path.split(path)
    if name in (MANIFEST, INDEX, DATA) and is_pack(folder):
        return list_pack(folder or ".")
    is_media = name.lower().endswith((".tar", *COMPRESSED_SUFFIXES, *IMAGE_SUFFIXES))
    if is_media or (os.path.isfile(path) and has_image_signature(path)):
        return _list_files(path, [path])
    return list_table(path)


def _list_folder(path: str) -> Listing:
    found = walk(path)
    if found.shards and not found.images:
        return list_shards(path, path, found.shards, found.ignored)
    if found.shards:
        both = f"{path} holds both images and tar files ({some(found.shards, 2)})."
        pattern = os.path.join(path, "**", "*.tar")
        if len(found.images) <= len(found.shards):
            raise UserError(f"{both} Pass '{pattern}' for the shards, or move them out.")
        log.warning("%s Only the images are read; '%s' reads the shards.", both, pattern)
    if not found.images:
        raise UserError(f"{path} holds no images. {_hint(path, found)}")
    samples = FileSamples(path, Names.of(found.images), np.array(found.sizes, np.int64))
    ignored = found.ignored + len(found.shards)
    return Listing(path, "folder", samples, folder_layout(path, found.images), ignored)


def _hint(path: str, found: Found) -> str:
    examples = [os.path.join(path, name) for name in sorted(found.ignored_kinds.values())]
    for example in examples:
        if example.lower().endswith(COMPRESSED_SUFFIXES):
            return str(compressed_error(example))
        if example.lower().endswith((".csv", ".tsv", *SPREADSHEET_SUFFIXES)):
            return f"A table inside a folder is not read: pass {example} itself."
        if os.path.basename(example) in (MANIFEST, INDEX, DATA):
            return f"If {os.path.dirname(example)} is a pack, pass that folder."
    return (f"It has files such as {some(examples, 3)}. " if examples else "") + _known_kinds()


def _list_files(path: str, files: list[str]) -> Listing:
    """Shards or images that are named one by one."""
    for file in files:
        if file.lower().endswith(COMPRESSED_SUFFIXES):
            raise compressed_error(file)
    shards = [file for file in files if file.lower().endswith(".tar")]
    images = [f for f in files if f.lower().endswith(IMAGE_SUFFIXES) or files == [path]]
    chosen = shards or images
    if not chosen:
        raise UserError(f"{path} matches no image or .tar file, only {some(files, 3)}.")
    root, names = under_one_folder(chosen)
    ignored = len(files) - len(chosen)
    if shards:
        return list_shards(path, root, names, ignored)
    sizes = np.array([os.path.getsize(file) for file in chosen], np.int64)
    samples = FileSamples(root, Names.of(names), sizes)
    return Listing(path, "files", samples, folder_layout(path, names), ignored)


def _expand(pattern: str) -> list[str]:
    """The files of a pattern with braces or wildcards. Each that braces spell out must exist."""
    if re.match(r"(\w+://|pipe:)", pattern):
        raise UserError(f"{pattern} is not a local path. Download or mount the data first.")
    files: list[str] = []
    for path in expand_braces(pattern):
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        if not matches:
            folder, name = os.path.split(path.rstrip("/"))
            near = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
            verb = "matches no file" if re.search(r"[*?]", path) else "does not exist"
            raise UserError(
                f"{path or repr(path)} {verb}. Give a folder, a CSV file, tar shards or a pack."
                + did_you_mean(name, near[:1000], os.path.join(folder, ""))
            )
        files += matches
    return list(dict.fromkeys(files))


def expand_braces(pattern: str) -> list[str]:
    """The paths that `{a,b}` and `{000..127}` stand for, in the shell's order."""
    pieces = re.split(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}", pattern)
    paths = pieces[:1]
    for inside, after in zip(pieces[1::2], pieces[2::2]):
        choices: Sequence[object] = inside.split(",")
        width = 0
        if len(choices) == 1:
            ends = inside.split("..")
            first, last = map(int, ends)
            choices = range(first, last + 1) if first <= last else range(first, last - 1, -1)
            if any(len(end) > 1 and end.startswith("0") for end in ends):
                width = max(map(len, ends))
        if len(paths) * len(choices) > MOST_SHARDS:
            raise UserError(f"{pattern} stands for over {MOST_SHARDS:,} files. Check its range.")
        paths = [path + str(choice).zfill(width) + after for path in paths for choice in choices]
    return paths
