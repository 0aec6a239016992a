"""Tar shards in the WebDataset layout, and tar or zip files of folders, read in place."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
import sys
from array import array
from collections import Counter
from functools import partial
from typing import Any, Sequence

import numpy as np

from ..choices import Choices
from ..codecs.formats import image_suffixes
from ..codecs.picture import Payload
from ..folders.layout import folder_layout
from ..folders.storage import MAP_ABOVE_BYTES, ContainedSamples
from ..folders.walk import ending, is_image_name, is_system_file
from ..listing import SPLIT_NAMES, Layout, Listing, splits_of_files
from ..strings import Column, Names, some, under_one_folder
from .index_cache import cached
from .members import ARCHIVE_SUFFIXES, STREAM_SUFFIXES, Streams, members, read_member

log = logging.getLogger("ipumae")

_LABEL_SUFFIXES = (".cls", ".json", ".txt")  # In order of preference.
_LABEL_KEYS = ("label", "labels", "cls", "class")
_LABEL_LIMIT_BYTES = 1 << 20
#: Shards with these names are parts of a series, not classes.
_SERIES = re.compile(
    r"\d+|.*[-_.]\d{3,}|(.*[-_.])?(shard|part|chunk|batch|data|dataset|images?|archive|"
    rf"{'|'.join(SPLIT_NAMES)})[-_.]?\d*",
    re.IGNORECASE,
)


class ShardSamples(ContainedSamples):
    """Members of archives. No file stays open, so there may be any number of shards."""

    def __init__(self, root: str, shards: Sequence[str], names: Names, places: np.ndarray) -> None:
        """`places` is int64 [N, 3]: shard, offset, size."""
        super().__init__(root, names, places[:, 2].copy(), shards, places[:, :2].copy())
        self._streams = Streams()
        if any(shard.lower().endswith(STREAM_SUFFIXES) for shard in shards):
            self.in_order_only = "is compressed as a whole (gunzip makes a plain .tar of a .tar.gz)"

    def _extract(self, index: int) -> Payload:
        (shard, offset), size = self.places[index].tolist(), int(self.sizes[index])
        return read_member(self._files[shard], offset, size, self._streams, MAP_ABOVE_BYTES)


def list_shards(path: str, root: str, shards: Sequence[str], choices: Choices) -> Listing:
    """The images of `shards`, which are relative to `root`."""
    from ...io.bar import Bar

    inner: list[str] = []
    labels: list[str] = []
    others: list[str] = []
    places = array("q")
    suffixes = sorted(choices.rules.image_suffixes or image_suffixes())
    question = f"shard {sys.getfilesystemencoding()} {choices.regression} {suffixes}"
    question += f" {choices.rules.knows_housekeeping_folders}"
    for number, shard in enumerate(Bar(shards, "list", leave=False, disable=None, delay=2)):
        file = os.path.join(root, shard)
        images, unused = cached(file, question, partial(_read_shard, file, choices))
        others += unused
        for name, label, offset, size in images:
            inner.append(name)
            labels.append(label)
            places.extend((number, offset, size))
    table = np.array(places, np.int64).reshape(-1, 3)
    names = Names.of(f"{shards[n]}/{name}" for n, name in zip(table[:, 0].tolist(), inner))
    is_zip = all(shard.lower().endswith(".zip") for shard in shards)

    # Folders inside the shards count where neither the shards' names nor label files speak.
    splits, problem = splits_of_files(path, shards)
    layout = Layout(table[:, 0])
    if inner:
        layout = _inner_layout(
            path, inner, table[:, 0], splits is None, choices.rules.unwraps_archives
        )
    if splits is not None:
        layout = dataclasses.replace(layout, splits=splits[table[:, 0]], split_problem=problem)
    classes = _shard_classes(shards)
    if any(labels):
        columns = {"label": Column.of(labels)}
        layout = Layout(layout.splits, columns, split_problem=layout.split_problem)
    elif inner and classes and (layout.label_problem or len(layout.columns["label"].values) == 1):
        log.info("Each archive of %s is taken as one class: %s.", path, some(sorted(set(classes))))
        columns = {"label": Column.from_codes(table[:, 0], classes)}
        layout = Layout(layout.splits, columns, (), True, split_problem=layout.split_problem)
    elif layout.label_problem:
        remedy = "Put the images in class folders, or name each archive after its class."
        if not is_zip:
            remedy += " Or give each a .cls, .txt or .json file of its name that holds its label."
        layout = dataclasses.replace(layout, label_problem=f"{path} has no labels. {remedy}")
    tables = [n for n in others if ending(n) in (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")]
    if tables:
        log.warning(
            "A table inside an archive is not read: %s has %s. To use it, unpack the archive.",
            *(path, some(tables, 3)),
        )
    samples, form = ShardSamples(root, shards, names, table), "zip" if is_zip else "tar shards"
    return Listing(path, form, samples, layout, Counter(map(ending, others)))


def _inner_layout(
    path: str, inner: list[str], shard_of: np.ndarray, with_splits: bool, unwrap: bool
) -> Layout:
    """Splits and classes from the folders inside archives, skipping a lone wrapper folder."""
    layout = folder_layout(path, inner, with_splits)
    tops = set(layout.columns["label"].values)
    is_wrapped = len(tops) == 1 or (not with_splits and tops <= SPLIT_NAMES.keys())
    if not (unwrap and is_wrapped and all(name.count("/") > 1 for name in inner)):
        return layout
    starts = [0, *(np.flatnonzero(np.diff(shard_of)) + 1).tolist(), len(inner)]
    below = [n for a, b in zip(starts, starts[1:]) for n in _below_lone_folders(inner[a:b])]
    return folder_layout(path, below, with_splits)


def _below_lone_folders(names: list[str]) -> list[str]:
    """Strip the folders that all names share, but leave each image at least one."""
    root, below = under_one_folder(names)
    if all("/" in name for name in below):
        return below
    return [os.path.join(os.path.basename(root), name) for name in below]


def _shard_classes(shards: Sequence[str]) -> list[str]:
    """The shards' names as classes, or none if they look like a numbered series."""
    suffixes = "|".join(map(re.escape, ARCHIVE_SUFFIXES))
    stems = [re.sub(f"(?i)({suffixes})$", "", os.path.basename(shard)) for shard in shards]
    return stems if len(set(stems)) > 1 and not all(map(_SERIES.fullmatch, stems)) else []


def _read_shard(path: str, choices: Choices) -> list[Any]:
    """(name, label, offset, size) of each image, and the names of the files that are of no use."""
    images, others, siblings, streams = [], [], {}, Streams()
    # A zip is a folder, whose text files are more often captions or boxes.
    suffixes = _LABEL_SUFFIXES[:1] if path.lower().endswith(".zip") else _LABEL_SUFFIXES
    keys = (*_LABEL_KEYS, "value", "target") if choices.regression else _LABEL_KEYS
    for name, offset, size in members(path):
        stem, dot, suffix = name.rpartition(".")
        suffix = dot + suffix.lower()
        if any(is_system_file(part, choices.rules) for part in name.split("/")):
            others.append(name)
        elif is_image_name(name, choices.rules):
            images.append((name, stem, offset, size))
        elif suffix in suffixes and offset >= 0 and size <= _LABEL_LIMIT_BYTES:
            siblings[stem + suffix] = (offset, size)
        else:
            others.append(name)

    def label_at(name: str) -> str:
        data = read_member(path, *siblings[name], streams, _LABEL_LIMIT_BYTES)
        return _label(bytes(data), name[name.rfind(".") :], keys)

    # A compressed file is read in its own order.
    ahead = {name: label_at(name) for name in siblings if path.lower().endswith(STREAM_SUFFIXES)}

    def label_of(stem: str) -> str:
        folder, slash, base = stem.rpartition("/")
        for key in (stem, folder + slash + base.partition(".")[0]):  # As in 001.left.jpg.
            for name in (key + suffix for suffix in suffixes if key + suffix in siblings):
                if label := ahead[name] if ahead else label_at(name):
                    return label
        return ""

    return [[(name, label_of(stem), offset, size) for name, stem, offset, size in images], others]


def _label(data: bytes, suffix: str, keys: Sequence[str]) -> str:
    text = data.decode("utf-8", "replace").strip("\ufeff\0 \t\r\n")
    if suffix != ".json":
        return ";".join(text.splitlines())
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return ""
    if isinstance(value, dict):
        value = next((value[key] for key in keys if key in value), None)
    items = value if isinstance(value, list) else [value]
    return ";".join(str(item).strip() for item in items if isinstance(item, (str, int, float)))
