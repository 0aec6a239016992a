"""Parquet files: those that hold images' bytes, as Hugging Face stores them, and plain tables."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
from collections import OrderedDict
from functools import partial
from typing import Any, Iterator, Sequence

import numpy as np

from ...errors import UserError
from ..choices import Choices, either_flag, flag, library, pack_command
from ..codecs.picture import Payload
from ..folders.storage import ContainedSamples
from ..listing import TRAIN, Listing, splits_of_files
from ..strings import Names
from ..tables.column_roles import table_layout
from ..tables.grid import Grid, grid_of_records, joined
from .index_cache import cached

log = logging.getLogger("ipumae")

#: Parquet is unpacked one row group at a time. A process keeps this much of what it unpacked.
KEPT_BYTES = 256 << 20
_BATCH_ROWS = 64


class _BatchCache:
    """An LRU cache of decompressed batches, and an iterator over the current row group."""

    def __init__(self) -> None:
        self.process, self.lock = os.getpid(), threading.Lock()
        self.kept: OrderedDict[tuple[str, int, int], Any] = OrderedDict()
        self.bytes = 0
        self.next: tuple[str, int, int] = ("", 0, 0)
        self.batches: Iterator[Any] = iter(())

    def batch(self, path: str, column: str, group: int, number: int) -> Any:
        key = (path, group, number)
        with self.lock:
            if key not in self.kept and (self.next[:2] != key[:2] or self.next > key):
                self.next, self.batches = (path, group, 0), _images(path, column, group)
            while key not in self.kept:
                at, self.next = self.next, ("", 0, 0)  # A failure leaves no place to go on from.
                if (batch := next(self.batches, None)) is None:
                    raise OSError("its file changed after it was listed")
                self.next = (path, group, at[2] + 1)
                if at not in self.kept:
                    self.kept[at] = batch
                    self.bytes += batch.nbytes
                while self.bytes > KEPT_BYTES and len(self.kept) > 1:
                    self.bytes -= self.kept.popitem(last=False)[1].nbytes
            self.kept.move_to_end(key)
            return self.kept[key]


class ParquetSamples(ContainedSamples):
    def __init__(
        self, root: str, files: Sequence[str], column: str, names: Names, places: np.ndarray
    ) -> None:
        """`places` is int64 [N, 5]: file, group, batch, row, size."""
        super().__init__(root, names, places[:, 4].copy(), files, places[:, :4].astype(np.int32))
        self._column, self._cache = column, _BatchCache()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None}

    def _extract(self, index: int) -> Payload:
        if self._cache is None or self._cache.process != os.getpid():
            self._cache = _BatchCache()
        file, group, batch, row = self.places[index].tolist()
        try:
            data = self._cache.batch(self._files[file], self._column, group, batch)[row].as_py()
        except UserError as error:
            raise OSError(str(error)) from None
        if data is None:
            raise OSError("its row holds no image bytes")
        return data


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    arrow, parquet = library("pyarrow", path), library("pyarrow.parquet", path)
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The storage's fault, not the file's.
            raise
        raise UserError(
            f"{path} is not a Parquet file, or is cut or damaged ({error}). Copy it again; in a "
            "Git clone, run `git lfs pull`."
        ) from None


def _images(path: str, column: str, group: int) -> Iterator[Any]:
    """A row group's image bytes, batch by batch. Threads would not survive a loader's fork."""
    with _opened(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
            array = batch.column(0)
            is_struct = array.type.num_fields > 0
            yield array.flatten()[array.type.get_field_index("bytes")] if is_struct else array


def image_columns(path: str) -> list[str]:
    """The columns that hold bytes, without Hugging Face image columns that hold only paths."""
    types = library("pyarrow", path).types

    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind["bytes"].type
        return types.is_binary(kind) or types.is_large_binary(kind)

    with _opened(path) as file:
        names = [field.name for field in file.schema_arrow if holds_bytes(field.type)]
        groups = [g for g in range(file.num_row_groups) if file.metadata.row_group(g).num_rows]
    firsts = {name: next(_images(path, name, groups[0])) for name in names if groups}
    return [n for n in names if n not in firsts or firsts[n].null_count < len(firsts[n])]


def parquet_grid(path: str, without: Sequence[str] = ()) -> Grid:
    """The file's columns as text. A Hugging Face ClassLabel is given by name."""
    with _opened(path) as file:
        names = [name for name in file.schema_arrow.names if name not in without]
        classes = _class_names(file.schema_arrow.metadata or {})
        count = file.metadata.num_rows

        def named(value: Any, known: Sequence[str]) -> Any:
            if isinstance(value, list):
                return [named(item, known) for item in value]
            if isinstance(value, int):
                return known[value] if 0 <= value < len(known) else None
            return value

        rows = (
            {key: named(x, classes[key]) if key in classes else x for key, x in row.items()}
            for batch in file.iter_batches(1024, columns=names, use_threads=False)
            for row in batch.to_pylist()
        )
        if without and not (names and count):
            return Grid(path, {}, list(range(1, count + 1)))
        grid = grid_of_records(path, enumerate(rows, 1))
    grid.classes = classes
    return grid


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, tuple[str, ...]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature.get("names"), list):
            names: dict[str, None] = {}
            for index, name in enumerate(str(name).strip() for name in feature["names"]):
                names[f"{name} ({index})" if name in names else name] = None
            found[column] = tuple(names)
    return found


def list_parquet(path: str, root: str, files: Sequence[str], choices: Choices) -> Listing:
    """The images of `files`, which are relative to `root`. Each is named by its file and row."""
    choices.refuse(["image_root"], f"{path} holds its images itself")
    paths = [os.path.join(root, file) for file in files]
    column = _image_column(path, image_columns(paths[0]), choices)
    grids, places, largest = [], [], 0
    for number, file_path in enumerate(paths):
        if column not in (columns := image_columns(file_path)):
            raise UserError(f"{file_path} has no images in {column!r}. Pass a pattern without it.")
        grids.append(parquet_grid(file_path, columns))
        groups = cached(file_path, f"Parquet {column}", partial(_sizes, file_path, column))
        for group, batches in enumerate(groups):
            for batch, sizes in enumerate(batches):
                where = np.broadcast_to((number, group, batch), (len(sizes), 3))
                places.append(np.column_stack([where, np.arange(len(sizes)), sizes]))
            largest = max(largest, sum(map(sum, batches)))
    if not places:
        raise UserError(f"{path} has no rows.")
    table = np.concatenate(places)
    names = [f"{file}/{n - 1:06d}" for file, grid in zip(files, grids) for n in grid.lines]
    splits, problem = splits_of_files(path, files)
    if problem:
        raise UserError(problem)
    codes = np.full(len(files), TRAIN, np.int8) if splits is None else splits
    layout = table_layout(joined(path, grids), names, "", codes[table[:, 0]], choices)
    samples = ParquetSamples(root, files, column, Names.of(names), table)
    if largest > KEPT_BYTES:
        samples.in_order_only = f"has row groups of up to {largest >> 20:,} MiB"
    elif samples.sizes.sum() > KEPT_BYTES:
        log.warning(
            "Parquet is unpacked one row group at a time, so training on %s in a random order "
            "is slow. %s makes it fast.",
            *(path, pack_command(path, choices)),
        )
    homes = {os.path.dirname(f) for f, code in zip(files, codes) if code == TRAIN}
    if len(homes) > 1:
        log.warning(
            "The Parquet files of %d folders are read as one data set. If they are versions of "
            "it, pass one: %s.",
            *(len(homes), flag("data_path", os.path.join(root, min(homes)))),
        )
    return Listing(path, "Parquet", samples, layout)


def _sizes(path: str, column: str) -> list[list[list[int]]]:
    """The bytes of each image, by group and batch."""
    length = library("pyarrow.compute", path).binary_length
    with _opened(path) as file:
        groups = range(file.num_row_groups)
    return [[length(x).fill_null(0).to_pylist() for x in _images(path, column, g)] for g in groups]


def _image_column(path: str, columns: list[str], choices: Choices) -> str:
    if choices.path_column in columns:
        return str(choices.path_column)
    options = either_flag("path_column", columns)
    choices.refuse(["path_column"], f"{path} has no such column of images. Pass {options}")
    usual = [name for name in columns if name.lower() in ("image", "img")] or columns
    if len(usual) > 1:
        raise UserError(f"{path} has several columns of images. Choose with {options}.")
    if len(columns) > 1:
        log.warning("Of the images in %s, %r is read. Choose with %s.", path, usual[0], options)
    return usual[0]
