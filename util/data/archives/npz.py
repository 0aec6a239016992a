"""NumPy's .npz files, with arrays such as train_images and train_labels, or x and y."""

from __future__ import annotations

import logging
import math
import os
import re
import zipfile
from typing import IO, NamedTuple, Sequence

import numpy as np

from ...errors import UserError
from ..choices import Choices, either_flag, flag
from ..codecs.arrays import image_layout, read_npy_header
from ..codecs.picture import Payload
from ..dataset import SPLITS
from ..folders.storage import ContainedSamples
from ..listing import SPLIT_NAMES, TRAIN, Layout, Listing, split_named
from ..strings import Column, Names, some
from ..tables.class_columns import columns_of_marks
from .members import DAMAGE, Streams, zip_data_offset

log = logging.getLogger("ipumae")

#: Compressed arrays allow no random access. Up to this size in all, they are held in memory.
HELD_BYTES = 256 << 20
_CLASS_KEYS = ("classes", "class_names", "label_names")
_USUAL_LABELS = ("labels", "label", "y", "targets", "target")


class _Array(NamedTuple):
    file: str
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    start: int  # Of its values, in its member.
    stored_at: int | None  # Of its member, in the file, unless that is compressed.

    @property
    def role(self) -> str:
        """The array's name without its split, such as "images" for train_images."""
        return "_".join(w for w in re.split(r"[\W_]+", self.key.lower()) if w not in SPLIT_NAMES)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> np.ndarray:
        if self.dtype.hasobject:
            raise UserError(
                f"{self.key} in {self.file} is pickled, which is not safe to load. Save it as an "
                "array of numbers or of str."
            )
        with np.load(self.file, allow_pickle=False) as arrays:
            return arrays[self.key]

    def open(self) -> IO[bytes]:
        with zipfile.ZipFile(self.file) as archive:
            return archive.open(f"{self.key}.npy")


class NpzSamples(ContainedSamples):
    decoded = True

    def __init__(self, root: str, names: Names, arrays: Sequence[_Array]) -> None:
        counts = [array.shape[0] for array in arrays]
        sizes = [array.nbytes // array.shape[0] for array in arrays]
        rows = np.concatenate([np.arange(count) for count in counts])
        places = np.column_stack([np.repeat(range(len(arrays)), counts), rows])
        files = [array.file for array in arrays]
        super().__init__(root, names, np.repeat(sizes, counts).astype(np.int64), files, places)
        self._arrays, self._streams = arrays, Streams()
        apart = [n for n, a in enumerate(arrays) if a.stored_at is None or a.fortran]
        if sum(arrays[n].nbytes for n in apart) > HELD_BYTES:
            self.in_order_only = "is compressed, and too large to hold in memory"
            apart = [n for n in apart if arrays[n].fortran]
        self._held = {n: arrays[n].load() for n in apart}

    def _read(self, index: int) -> Payload:
        is_held = self.places[index, 0] in self._held
        return self._extract(index) if is_held else super()._read(index)

    def _extract(self, index: int) -> Payload:
        (number, row), size = self.places[index].tolist(), int(self.sizes[index])
        array = self._arrays[number]
        offset = array.start + row * size
        if number in self._held:
            pixels = self._held[number][row]
        elif array.stored_at is None:
            data = self._streams.read(number, array.open, offset, size)
            pixels = np.frombuffer(data, array.dtype)
        else:
            count = size // array.dtype.itemsize
            pixels = np.fromfile(array.file, array.dtype, count, offset=array.stored_at + offset)
            if len(pixels) < count:
                raise OSError("its file was cut short after it was listed")
        sides, axes = image_layout(array.shape[1:])
        return pixels.reshape(sides).transpose(axes)


def list_npz(path: str, root: str, files: Sequence[str], choices: Choices) -> Listing:
    """`files` are relative to `root`. --path_column and --label_column name arrays."""
    choices.refuse(["image_root", "group_column", "split_column"], f"{path} holds arrays")
    try:
        return _list(path, root, files, choices)
    except (*DAMAGE, ValueError) as error:
        raise UserError(f"{path} is not an .npz file, or is damaged ({error}).") from None


def _list(path: str, root: str, files: Sequence[str], choices: Choices) -> Listing:
    images, names, splits, labels, problem = [], [], [], [], ""
    classes: tuple[str, ...] = ()
    name = ""
    for file in files:
        arrays = _arrays(os.path.abspath(os.path.join(root, file)))
        used = [array for array in arrays if array.key in _CLASS_KEYS]
        classes = tuple(_texts(used[0].load())) if used and not choices.regression else classes
        for stack in _image_arrays(path, arrays, choices):
            count, split = stack.shape[0], split_named(stack.key)
            beside = [
                a
                for a in arrays
                if a not in used and split_named(a.key) == split and a.shape[:1] == (count,)
                if len(a.shape) <= 2
            ]
            label, doubt = _label_array(path, beside, choices)
            used += [stack, *([label] if label else [])]
            problem = problem or doubt
            if label and choices.regression and math.prod(label.shape) > count:
                problem = f"{label.key} in {path} has several numbers for each image. Save one."
            name = label.role if label and label.role not in _USUAL_LABELS else name
            if split is None:
                split = (split_named(file) if len(files) > 1 else None) or TRAIN
            images.append(stack)
            splits.append(np.full(count, split, np.int8))
            names += [f"{file}/{SPLITS[split]}/{row:05d}" for row in range(count)]
            labels.append(label.load() if label and not (choices.regression and problem) else None)
        if unused := [array.key for array in arrays if array not in used]:
            log.info("Unused arrays of %s: %s.", os.path.join(root, file), some(unused, 20))
    if all(label is None for label in labels) and not (choices.regression and problem):
        choices.refuse(["label_column"], f"{path} has no such array with a label for each image")
        problem = problem or f"{path} has no labels. Add an array such as train_labels."
    columns, classes = _columns(path, labels, [len(part) for part in splits], classes)
    layout = Layout(
        np.concatenate(splits), columns, classes, label_problem=problem, label_name=name
    )
    return Listing(path, "NumPy arrays", NpzSamples(root, Names.of(names), images), layout)


def _arrays(path: str) -> list[_Array]:
    found = []
    with open(path, "rb") as raw, zipfile.ZipFile(raw) as archive:
        for info in (info for info in archive.infolist() if info.filename.endswith(".npy")):
            with archive.open(info) as member:
                (shape, fortran, dtype), start = read_npy_header(member), member.tell()
            at = None if info.compress_type else zip_data_offset(raw, info.header_offset)
            found.append(_Array(path, info.filename[:-4], shape, dtype, fortran, start, at))
    return found


def _image_arrays(path: str, arrays: list[_Array], choices: Choices) -> list[_Array]:
    """The arrays of images: one for each split."""
    stacks = [a for a in arrays if len(a.shape) in (3, 4) and a.dtype.kind in "buif" and a.nbytes]
    if not stacks:
        raise UserError(
            f"{path} has no array of numbers shaped [images, height, width] or [images, height, "
            f"width, bands], only {some(f'{a.key} {list(a.shape)}' for a in arrays) or 'nothing'}."
        )
    asked = [a for a in stacks if choices.path_column in (a.role, a.key)]
    if not asked:
        choices.refuse(["path_column"], f"{path} has no such array of images")
    stacks = asked or [a for a in stacks if a.role in ("images", "image", "x")] or stacks
    if len({split_named(stack.key) for stack in stacks}) < len(stacks):
        options = " or ".join(sorted({flag("path_column", stack.role) for stack in stacks}))
        raise UserError(f"{path} has several arrays of images. Choose with {options}.")
    for stack in stacks:
        if stack.dtype.kind in "iu" and stack.dtype.itemsize == 8:
            raise UserError(
                f"{stack.key} in {path} is {stack.dtype}, which does not say which value is "
                "white. Save it as uint8 or uint16, or as floats on a scale of 0 to 1."
            )
    return stacks


def _label_array(path: str, arrays: list[_Array], choices: Choices) -> tuple[_Array | None, str]:
    found = [a for a in arrays if not {a.role, a.key}.isdisjoint(choices.label_column)]
    if not found and (choices.shared or not choices.label_column):
        found = [array for array in arrays if array.role in _USUAL_LABELS] or arrays
    if len(found) > 1:
        options = either_flag("label_column", [array.role for array in found])
        return None, f"{path} has several arrays that could be the labels. Choose with {options}."
    return (found[0] if found else None), ""


def _texts(values: np.ndarray) -> list[str]:
    flat = values.reshape(-1)
    if flat.dtype.kind == "S":
        return [value.decode("utf-8", "replace") for value in flat.tolist()]
    if flat.dtype.kind == "f":
        return ["" if x != x else str(int(x)) if x.is_integer() else str(x) for x in flat.tolist()]
    return [str(value) for value in flat.tolist()]


def _columns(
    path: str, labels: list[np.ndarray | None], counts: list[int], classes: tuple[str, ...]
) -> tuple[dict[str, Column], tuple[str, ...]]:
    """The label columns and classes, from a class index or a multi-hot row for each image."""
    cells: dict[str, list[str]] = {"label": [], "unknown": []}
    for values, count in zip(labels, counts):
        part = {}
        if values is not None and values.size > count:
            if not np.isin(values, (-1, 0, 1)).all():
                raise UserError(
                    f"the labels of {path} have several columns, so must be 0, 1 or -1."
                )
            if len(classes) != values.shape[1]:
                classes = tuple(map(str, range(values.shape[1])))
            marks = columns_of_marks(values.astype(np.int8), classes)
            part = {role: column.cells() for role, column in marks.items()}
        elif values is not None:
            named = {"-1": "", **{str(n): name for n, name in enumerate(classes)}}
            texts = _texts(values)
            is_index = classes and values.dtype.kind not in "SU"
            part["label"] = [named.get(text, text) for text in texts] if is_index else texts
        for role, texts in cells.items():
            texts += part.get(role) or [""] * count
    return {role: Column.of(texts) for role, texts in cells.items() if any(texts)}, classes
