"""From a listing's text to a data set's classes and label arrays, and back."""

from __future__ import annotations

import itertools
import logging
import re
import unicodedata
from typing import Sequence

import numpy as np

from ...errors import UserError, did_you_mean
from ..images import Payload
from .dataset import SPLITS, DataSet
from .listing import IGNORED, OUTSIDE, TRAIN, VAL, Layout, Listing
from .samples import Samples
from .strings import Column, Names, some

log = logging.getLogger("ipumae")

_SEPARATORS = re.compile(r"[;|,]")


def split_cell(cell: str) -> list[str]:
    """The labels in a cell that may hold several, also as pandas writes a list: ['a', 'b']."""
    if cell.startswith("[") and cell.endswith("]"):
        parts = [part.strip().strip("'\"") for part in _SEPARATORS.split(cell[1:-1])]
    else:
        parts = [part.strip() for part in _SEPARATORS.split(cell)]
    return [part for part in parts if part]


def looks_multi_label(layout: Layout) -> str | None:
    """A cell that seems to hold several labels, if there is one."""
    if layout.whole_labels or "label" not in layout.columns:
        return None
    cells = layout.columns["label"].values
    parts = [split_cell(cell) for cell in cells]
    alone = {labels[0] for labels in parts if len(labels) == 1}
    for cell, labels in zip(cells, parts):
        # A comma is common inside one name, as in "tench, Tinca tinca".
        if len(labels) > 1 and (";" in cell or "|" in cell or alone.intersection(labels)):
            return cell
    return None


def build_dataset(
    listing: Listing,
    labelled: bool,
    multi_label: bool = False,
    ignore_labels: Sequence[str] = (),
    has_pool: bool = False,
) -> DataSet:
    """With `has_pool`, training images that have no label belong to the pool."""
    layout = listing.layout
    if layout.split_problem:
        raise UserError(layout.split_problem)
    keep = layout.splits != OUTSIDE
    if not keep.all():
        log.warning("Left out as outside the split folders: %s.", _files(listing, ~keep))
    if labelled:
        keep &= _has_label(listing, multi_label, has_pool)
    rows = np.flatnonzero(keep)
    samples, splits = listing.samples.subset(rows), layout.splits[rows]
    columns = {name: column.take(rows) for name, column in layout.columns.items()}
    if "group" in columns:
        samples.groups = _group_numbers(columns["group"])
    classes: tuple[str, ...] = ()
    if labelled:
        ignored = [_composed(name) for name in ignore_labels]
        classes, samples.labels = _labels(layout, columns["label"], multi_label, ignored)
        if "exclude" in columns:
            samples.excluded = _exclusions(samples, columns["exclude"], classes, ignored)
    train, val, test = (samples.subset(splits == code) for code in range(len(SPLITS)))
    dataset = DataSet(train, val or None, test or None, classes)
    _warn_of_odd_classes(dataset)
    return dataset


def class_counts(samples: Samples, classes: int) -> np.ndarray:
    """int64 [classes]: how many samples have each label."""
    labels = samples.labels
    if labels is None:
        return np.zeros(classes, np.int64)
    if labels.ndim == 2:
        return (labels > 0).sum(axis=0)
    return np.bincount(labels[labels >= 0], minlength=classes)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters.


def _files(listing: Listing, mask: np.ndarray) -> str:
    first, others = listing.samples.name(int(mask.argmax())), int(mask.sum()) - 1
    return f"{first} and {others:,} more" if others else first


def _has_label(listing: Listing, multi_label: bool, has_pool: bool = False) -> np.ndarray:
    layout = listing.layout
    if layout.label_problem or "label" not in layout.columns:
        raise UserError(layout.label_problem or f"{listing.path} has no labels.")
    inside = layout.splits != OUTSIDE
    has = layout.columns["label"].filled() & inside
    if not has.any():
        raise UserError(f"no image in {listing.path} has a label. Give each one its class.")
    for code in (TRAIN, VAL):
        member = layout.splits == code
        if member.any() and not has[member].any():
            raise UserError(
                f"no image of the {SPLITS[code]} split has a label: {_files(listing, member)}. "
                "Put each in its class's folder, or fill in the table's label column."
            )
    if has_pool:
        inside &= layout.splits != TRAIN
    if multi_label and not layout.whole_labels:
        # A split with no label at all is still to be labelled, not a split of negatives.
        negative = ~has & inside & np.isin(layout.splits, np.unique(layout.splits[has]))
        if negative.any():
            log.info("An empty label means that no class applies: %s.", _files(listing, negative))
        has |= negative
    if (inside & ~has).any():
        log.warning("Left out for having no label: %s.", _files(listing, inside & ~has))
    return has


def _labels(
    layout: Layout, column: Column, multi_label: bool, ignore_labels: list[str]
) -> tuple[tuple[str, ...], np.ndarray]:
    several = multi_label and not layout.whole_labels
    cells = [split_cell(c) if several else [c] for c in map(_composed, column.values)]
    found = {name for cell in cells for name in cell}
    for name in ignore_labels:
        if name not in found:
            log.warning(
                "--ignore_labels: no image is labelled %r.%s", name, did_you_mean(name, found)
            )
    ignored = {*ignore_labels, IGNORED}
    fixed = [_composed(name) for name in layout.classes]
    classes = tuple(c for c in fixed + sorted(found.difference(fixed)) if c not in ignored)
    if not classes:
        raise UserError("--ignore_labels leaves no class to learn. Ignore fewer labels.")
    position = {name: index for index, name in enumerate(classes)}
    if not multi_label:
        suspect = looks_multi_label(layout)
        if suspect:
            log.warning("%r is read as one label. If it is several, pass --multi_label.", suspect)
        return classes, np.array([position.get(c[0], -1) for c in cells], np.int32)[column.codes]
    table = np.zeros((len(cells), len(classes)), np.int8)
    for row, cell in zip(table, cells):
        row[[position[name] for name in cell if name in position]] = 1
        if cell and not row.any():
            row[:] = -1
    return classes, table[column.codes]


def _exclusions(
    samples: Samples, column: Column, classes: tuple[str, ...], ignored: list[str]
) -> np.ndarray | None:
    position = {name: index for index, name in enumerate(classes)}
    table = np.zeros((len(column.values), len(classes)), bool)
    unknown: set[str] = set()
    for row, cell in zip(table, map(_composed, column.values)):
        names = [cell] if cell in position else split_cell(cell)
        row[[position[name] for name in names if name in position]] = True
        unknown.update(name for name in names if name not in position and name not in ignored)
    if unknown:
        log.warning("The exclude column names no class with: %s.", some(map(repr, sorted(unknown))))
    excluded, labels = table[column.codes], samples.labels
    assert labels is not None
    if labels.ndim == 1:
        clash = excluded[np.arange(len(labels)), labels] & (labels >= 0)
    else:
        clash = (excluded & (labels > 0)).any(axis=1)
    if clash.any():
        raise UserError(
            f"{samples.name(int(clash.argmax()))} excludes its own label. "
            "Correct its label or its exclude cell."
        )
    return excluded if excluded.any() else None


def _group_numbers(column: Column) -> np.ndarray | None:
    alone = ~column.filled()  # A sample with no group is a group of its own.
    if alone.all():
        return None
    groups = column.codes.copy()
    groups[alone] = len(column.values) + np.arange(alone.sum())
    return groups


def _warn_of_odd_classes(dataset: DataSet) -> None:
    classes = dataset.classes
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(re.sub(r"(?<=\d)\.0+$", "", name.casefold()), name)
        if other != name:
            log.warning(
                "%r and %r are two classes. If they are one, spell them alike.", other, name
            )
    if len(dataset.train):
        counts = class_counts(dataset.train, len(classes))
        if not counts.all():
            unseen = itertools.compress(classes, counts == 0)
            log.warning("These classes have no training image: %s.", some(map(repr, unseen)))
        if len(classes) > max(20, 0.9 * len(dataset.train)):
            log.warning(
                "Nearly every image has a class of its own. Are the labels captions or ids?"
            )


class _Joined(Samples):
    """The splits of a data set, end to end."""

    _per_sample = (*Samples._per_sample, "places")

    def __init__(self, parts: Sequence[Samples]) -> None:
        names = Names.of(name for part in parts for name in part.names)
        super().__init__(parts[0].root, names, np.concatenate([part.sizes for part in parts]))
        self.parts = parts
        self.decoded = any(part.decoded for part in parts)
        self.places = np.array([(p, i) for p, part in enumerate(parts) for i in range(len(part))])

    def read(self, index: int) -> Payload:
        part, row = self.places[index].tolist()
        return self.parts[part].read(row)


def listing_of(dataset: DataSet) -> Listing:
    """The listing that `build_dataset` turns into `dataset`."""
    parts, classes = dataset.splits, dataset.classes
    if not parts:
        raise UserError("the data set has no images.")

    def cell(value: np.ndarray) -> str:
        if value.ndim == 0:
            return classes[int(value)] if value >= 0 else IGNORED
        return IGNORED if value.min() < 0 else ";".join(itertools.compress(classes, value))

    columns = {}
    for name, attribute in (("label", "labels"), ("exclude", "excluded"), ("group", "groups")):
        arrays = [getattr(part, attribute) for part in parts.values()]
        if all(array is not None for array in arrays):
            values, codes = np.unique(np.concatenate(arrays), axis=0, return_inverse=True)
            texts = map(str, values) if name == "group" else map(cell, values)
            columns[name] = Column(codes.reshape(-1).astype(np.int32), tuple(texts))
    splits = np.repeat([SPLITS.index(name) for name in parts], [len(p) for p in parts.values()])
    labels = dataset.train.labels
    single = labels is not None and labels.ndim == 1
    layout = Layout(splits.astype(np.int8), columns, classes, whole_labels=single)
    return Listing("the data set", "data set", _Joined(list(parts.values())), layout)
