"""WebDataset-style tar shards, read in place."""

from __future__ import annotations

import dataclasses
import json
import mmap
import os
import re
from array import array
from typing import Sequence

import numpy as np

from ..images import Payload
from .folders import folder_layout
from .listing import SPLIT_NAMES, TRAIN, Layout, Listing
from .samples import MAP_ABOVE_BYTES, Samples
from .strings import Column, Names, some
from .tar import members
from .walk import IMAGE_SUFFIXES, is_litter

_LABEL_SUFFIXES = (".cls", ".json", ".txt")  # In order of preference.
_LABEL_KEYS = ("label", "labels", "cls", "class")
_LABEL_LIMIT_BYTES = 1 << 20


class ShardSamples(Samples):
    """Members of tar files. No file stays open, so there may be any number of shards."""

    _per_sample = (*Samples._per_sample, "places")

    def __init__(self, root: str, shards: Sequence[str], names: Names, places: np.ndarray) -> None:
        super().__init__(root, names, places[:, 2].copy())
        self.places = places[:, :2].copy()  # int64 [N, 2]: shard, offset.
        self._shards = [os.path.join(os.getcwd(), root, shard) for shard in shards]

    def read(self, index: int) -> Payload:
        (shard, offset), size = self.places[index].tolist(), int(self.sizes[index])
        if offset < 0:
            raise OSError("it is a link to a file outside its shard")
        with open(self._shards[shard], "rb", buffering=0) as file:
            if offset + size > os.fstat(file.fileno()).st_size:
                raise OSError("its shard was cut short after it was listed")
            if size <= MAP_ABOVE_BYTES:
                return os.pread(file.fileno(), size, offset)
            whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return memoryview(whole)[offset : offset + size]


def list_shards(path: str, root: str, shards: Sequence[str], ignored: int = 0) -> Listing:
    """The images of `shards`, which are relative to `root`."""
    from tqdm import tqdm

    inner: list[str] = []
    labels: list[str] = []
    places = array("q")
    for number, shard in enumerate(tqdm(shards, "list", leave=False, disable=None, delay=2)):
        images, others = _read_shard(os.path.join(root, shard))
        ignored += others
        for name, label, offset, size in images:
            inner.append(name)
            labels.append(label)
            places.extend((number, offset, size))
    table = np.array(places, np.int64).reshape(-1, 3)
    names = Names.of(f"{shards[n]}/{name}" for n, name in zip(table[:, 0].tolist(), inner))

    # Folders inside the shards count where neither the shards' names nor label files speak.
    splits, problem = _shard_splits(path, shards)
    layout = (
        folder_layout(path, inner, with_splits=splits is None) if inner else Layout(table[:, 0])
    )
    if splits is not None:
        layout = dataclasses.replace(layout, splits=splits[table[:, 0]], split_problem=problem)
    if any(labels):
        columns = {"label": Column.of(labels)}
        layout = Layout(layout.splits, columns, split_problem=layout.split_problem)
    elif layout.label_problem:
        remedy = "Give each image a .cls, .txt or .json file of the same name that holds its label."
        layout = dataclasses.replace(layout, label_problem=f"{path} has no labels. {remedy}")
    return Listing(path, "tar shards", ShardSamples(root, shards, names, table), layout, ignored)


def _read_shard(path: str) -> tuple[list[tuple[str, str, int, int]], int]:
    """(name, label, offset, size) of each image, and how many files are of no use."""
    images, siblings, others = [], {}, 0
    with open(path, "rb", buffering=0) as file:
        for name, offset, size in members(path):
            stem, dot, suffix = name.rpartition(".")
            suffix = dot + suffix.lower()
            if any(map(is_litter, name.split("/"))):
                others += 1
            elif suffix in IMAGE_SUFFIXES:
                images.append((name, stem, offset, size))
            elif suffix in _LABEL_SUFFIXES and offset >= 0 and size <= _LABEL_LIMIT_BYTES:
                siblings[stem + suffix] = (offset, size)
            else:
                others += 1

        def label_of(stem: str) -> str:
            folder, slash, base = stem.rpartition("/")
            for key in (stem, folder + slash + base.partition(".")[0]):  # As in 001.left.jpg.
                for suffix in _LABEL_SUFFIXES:
                    if key + suffix in siblings:
                        offset, size = siblings[key + suffix]
                        label = _label(os.pread(file.fileno(), size, offset), suffix)
                        if label:
                            return label
            return ""

        return [(name, label_of(stem), *place) for name, stem, *place in images], others  # type: ignore[misc]


def _label(data: bytes, suffix: str) -> str:
    text = data.decode("utf-8", "replace").strip("\ufeff\0 \t\r\n")
    if suffix != ".json":
        return ";".join(text.splitlines())
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return ""
    if isinstance(value, dict):
        value = next((value[key] for key in _LABEL_KEYS if key in value), None)
    items = value if isinstance(value, list) else [value]
    return ";".join(str(item).strip() for item in items if isinstance(item, (str, int, float)))


def _shard_splits(path: str, shards: Sequence[str]) -> tuple[np.ndarray | None, str]:
    """Each shard's split, from its folder, or else a word of its name, as in `x-val-003.tar`."""

    def split_of(shard: str) -> int | None:
        *folders, name = shard.lower().split("/")
        for words in (folders, re.split(r"[^a-z]+", name)):
            named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
            if len(named) == 1:
                return named.pop()
        return None

    splits = [split_of(shard) for shard in shards]
    unnamed = [shard for shard, split in zip(shards, splits) if split is None]
    if len(unnamed) == len(shards) or len(shards) == 1:  # A lone shard is like a lone folder.
        return None, ""
    problem = (
        f"some shards of {path} are named after a split, and these are not: {some(unnamed)}. "
        "Put the shards in train/, val/ and test/ folders, or pass a pattern that picks one split."
    )
    codes = np.array([TRAIN if split is None else split for split in splits], np.int8)
    return codes, problem if unnamed else ""
