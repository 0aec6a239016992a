"""Turning a listing's label text into classes and label arrays, and back."""

from __future__ import annotations

import itertools
import logging
import re
from collections import Counter
from typing import Callable, Sequence

import numpy as np

from ..errors import UserError, did_you_mean
from .codecs.picture import Payload
from .dataset import SPLITS, DataSet
from .listing import IGNORED, OUTSIDE, TRAIN, VAL, Layout, Listing
from .migrations import CURRENT, Rules
from .samples import Samples
from .strings import Column, Names, some
from .tables.cells import (
    ROWS,
    appearance,
    composed,
    listed,
    look_like_measurements,
    separated,
    several,
    sort_classes,
    spaced_cells,
    split_cell,
)
from .tables.numbers import UNNAMED, mostly_numbers, with_numbers

log = logging.getLogger("ipumae")

_REDUNDANT_ZEROS_AND_DOT = re.compile(r"(?<=\d)\.0+$|\.$|^0+(?=\d+(\.0+)?$)")


def _label_cells(layout: Layout) -> list[str]:
    """The label column's texts, with those of an image's joined rows taken apart again."""
    return [cell for value in layout.columns["label"].values for cell in value.split(ROWS)]


def looks_multi_label(layout: Layout) -> str | None:
    """A cell that seems to hold several labels, if there is one."""
    if not layout.has_label_cells:
        return None
    cells = [cell for cell in _label_cells(layout) if cell not in layout.classes]
    parts = [split_cell(cell) for cell in cells]
    alone = {labels[0] for labels in parts if len(labels) == 1}
    for cell, labels in zip(cells, parts):
        # A comma is common inside one name, as in "tench, Tinca tinca".
        if len(labels) > 1 and (";" in cell or "|" in cell or alone.intersection(labels)):
            return cell
    return next(iter(spaced_cells(cells)), None)


def is_multi_label(layout: Layout) -> bool:
    """Whether the labels are stored as lists, and some list has no label or several."""
    if not layout.has_label_cells:
        return False
    lists = map(listed, _label_cells(layout))
    return "unknown" in layout.columns or any(x is not None and len(x) != 1 for x in lists)


def combines_labels(layout: Layout) -> bool:
    """Whether a cell such as a;b holds only labels that other cells have too."""
    if not layout.has_label_cells:
        return False
    cells = set(layout.columns["label"].values).difference(layout.classes)
    parts = {x: set(re.split(r"\s*[;|]\s*", x)) for x in cells if listed(x) is None}
    uses = Counter(name for names in parts.values() for name in names)
    return any(len(names) > 1 and min(uses[x] for x in names) > 1 for names in parts.values())


def conflicts(layout: Layout) -> dict[int, list[str]]:
    """The images that several rows give different labels, with those labels."""
    if not layout.has_label_cells:
        return {}
    column = layout.columns["label"]
    rows = {n: value.split(ROWS) for n, value in enumerate(column.values) if ROWS in value}
    codes = [
        n for n, cells in rows.items() if len({appearance(_single_label(c)) for c in cells}) > 1
    ]
    found = np.flatnonzero(np.isin(column.codes, codes)).tolist()
    return {row: rows[int(column.codes[row])] for row in found}


def build_dataset(
    listing: Listing,
    labelled: bool,
    multi_label: bool | None = None,
    ignore_labels: Sequence[str] = (),
    has_pool: bool = False,
    rules: Rules = CURRENT,
    regression: bool = False,
) -> DataSet:
    """Parse the labels and divide the splits. With `has_pool`, unlabelled images are no error."""
    if regression := regression and labelled:
        if multi_label:
            raise UserError("--regression takes one number for each image. Drop --multi_label.")
        listing, multi_label = with_numbers(listing, ignore_labels), False
    layout = listing.layout
    if layout.split_problem:
        raise UserError(layout.split_problem)
    if multi_label is None and labelled and rules.parses_label_lists and is_multi_label(layout):
        log.info("An image of %s may have several labels, so it is multi-label.", listing.path)
        multi_label = True
    keep = layout.splits != OUTSIDE
    if not keep.all():
        log.warning("Left out as outside the split folders: %s.", _files(listing, ~keep))
    if labelled:
        keep &= _has_label(listing, bool(multi_label), has_pool)
        keep &= multi_label or _without_conflicts(listing, keep, regression)
    rows = np.flatnonzero(keep)
    samples, kept = listing.samples.subset(rows), layout.take(rows)
    if "group" in kept.columns:
        samples.groups = _group_numbers(kept.columns["group"])
    if picked := kept.columns.get("picked"):
        samples.chosen = np.array([x.lower() == "model" for x in picked.values])[picked.codes]
    classes: tuple[str, ...] = ()
    if regression:
        classes, samples.labels = (layout.label_name or UNNAMED,), _numbers(kept.columns["label"])
    elif labelled:
        ignored = [composed(name) for name in ignore_labels]
        classes, samples.labels = _labels(kept, bool(multi_label), ignored, rules)
        if "exclude" in kept.columns:
            samples.excluded = _exclusions(samples, kept.columns["exclude"], classes, ignored)
    train, val, test = (samples.subset(kept.splits == code) for code in range(len(SPLITS)))
    dataset = DataSet(train, val or None, test or None, classes)
    if not regression:
        _warn_of_odd_classes(dataset)
    return dataset


def check_val_classes(dataset: DataSet, path: str) -> None:
    """Refuse a validation split that shares no class with the training split."""
    if dataset.val is None or not len(dataset.train):
        return
    train, val = (class_counts(x, len(dataset.classes)) > 0 for x in (dataset.train, dataset.val))
    if val.any() and not (train & val).any():
        ours, theirs = (some(itertools.compress(dataset.classes, x)) for x in (train, val))
        raise UserError(
            f"no class of the validation split of {path} is in its training split: it has "
            f"{theirs}, and training has {ours}. Name the classes alike in both; or pass the "
            "training images alone, and a part of them is held out."
        )


def class_counts(samples: Samples, classes: int) -> np.ndarray:
    """int64 [classes]: how many samples have each label."""
    labels = samples.labels
    if labels is None:
        return np.zeros(classes, np.int64)
    if samples.has_numbers:
        return np.full(classes, np.isfinite(labels).sum())
    if labels.ndim == 2:
        return (labels > 0).sum(axis=0)
    return np.bincount(labels[labels >= 0], minlength=classes)


def _files(listing: Listing, mask: np.ndarray) -> str:
    first, others = listing.samples.name(int(mask.argmax())), int(mask.sum()) - 1
    return f"{first} and {others:,} more" if others else first


def _has_label(listing: Listing, multi_label: bool, has_pool: bool) -> np.ndarray:
    layout = listing.layout
    if layout.label_problem or "label" not in layout.columns:
        raise UserError(layout.label_problem or f"{listing.path} has no labels.")
    inside = layout.splits != OUTSIDE
    has = layout.columns["label"].filled() & inside
    if not has.any():
        raise UserError(f"no image in {listing.path} has a label. Fill in at least a few.")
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
        if "pending" in layout.columns:
            negative &= ~layout.columns["pending"].filled()
        if negative.any():
            log.info("An empty label means that no class applies: %s.", _files(listing, negative))
        has |= negative
    if (inside & ~has).any():
        log.warning("Left out for having no label: %s.", _files(listing, inside & ~has))
    return has


def _without_conflicts(listing: Listing, keep: np.ndarray, regression: bool) -> np.ndarray:
    """bool [N]: False for each image that several rows give different labels."""
    agreed = np.ones(len(keep), bool)
    agreed[list(conflicts(listing.layout))] = False
    if not agreed.all():
        remedy = "If an image may have several, pass --multi_label; else correct the table."
        message = f"listed with different labels, which conflict: {_files(listing, ~agreed)}. " + (
            "Give each image one number, such as their mean." if regression else remedy
        )
        if not (agreed & keep).any():
            raise UserError(f"every image is {message}")
        log.warning("Left out as %s", message)
    return agreed


def _single_label(cell: str) -> str:
    items = listed(cell)
    return items[0] if items and len(items) == 1 else IGNORED if items == [] else cell


def splitter(
    layout: Layout, multi_label: bool, rules: Rules = CURRENT
) -> Callable[[str], list[str]]:
    """A function that splits a cell's text into its labels."""
    if layout.whole_labels or not rules.parses_label_lists:
        return separated if multi_label and not layout.whole_labels else lambda cell: [cell]
    if not multi_label:
        return lambda cell: [_single_label(cell.partition(ROWS)[0])]
    cells = _label_cells(layout)
    declared = set(layout.classes)
    spaced = set(spaced_cells(cell for cell in cells if cell not in declared))
    if spaced:
        log.info("Spaces separate the labels of a cell, as in %r.", min(spaced))
    elif any(" " in cell and listed(cell) is None for cell in cells) and not any(
        len(split_cell(value)) > 1 or ROWS in value for value in layout.columns["label"].values
    ):
        log.warning("No cell has two labels. If spaces part them, pass --label_separator space.")

    def parts(cell: str) -> list[str]:
        if cell in declared:
            return [cell]
        return cell.strip("[]").split() if cell in spaced else split_cell(cell)

    return lambda value: [name for cell in value.split(ROWS) for name in parts(cell)]


def _lookalikes(names: set[str], fixed: Sequence[str]) -> dict[str, str]:
    """Map each name that looks the same as another to the plainest spelling."""
    chosen: dict[str, str] = {}
    others = {}
    plainest = sorted(names.difference(fixed), key=lambda x: (x != appearance(x), len(x), x))
    for name in [*fixed, *plainest]:
        first = chosen.setdefault(appearance(name), name)
        if first != name and name not in fixed:
            log.warning("%a looks the same as %a, and is read as that class.", name, first)
            others[name] = first
    return others


def _labels(
    layout: Layout, multi_label: bool, ignore_labels: list[str], rules: Rules
) -> tuple[tuple[str, ...], np.ndarray]:
    column, split = layout.columns["label"], splitter(layout, multi_label, rules)
    cells = [list(map(composed, split(value))) for value in column.values]
    found = {name for cell in cells for name in cell}
    fixed = [composed(name) for name in layout.classes]
    if rules.merges_lookalike_labels and (same := _lookalikes(found, fixed)):
        cells = [[same.get(name, name) for name in cell] for cell in cells]
        ignore_labels = [same.get(name, name) for name in ignore_labels]
        found -= same.keys()
    for name in ignore_labels:
        if name not in found:
            log.warning(
                "--ignore_labels: no image is labelled %r.%s", name, did_you_mean(name, found)
            )
    ignored = {*ignore_labels, IGNORED}
    rest = found.difference(fixed, ignored)
    order = sort_classes if rules.sorts_classes_as_numbers else sorted
    classes = (*(c for c in fixed if c not in ignored), *order(rest))
    if not classes:
        raise UserError("--ignore_labels leaves no class to learn. Ignore fewer labels.")
    if not multi_label:
        suspect = looks_multi_label(layout)
        if suspect:
            log.warning("%r is read as one label. If it is several, pass --multi_label.", suspect)
        position = {name: index for index, name in enumerate(classes)}
        return classes, np.array([position.get(c[0], -1) for c in cells], np.int32)[column.codes]
    table = _multi_hot(cells, classes).astype(np.int8)
    for row, cell in zip(table, cells):
        if cell and not row.any():  # All of its labels are ignored.
            row[:] = -1
    labels = table[column.codes]
    if unknown := layout.columns.get("unknown"):
        unsure = _multi_hot([list(map(composed, split_cell(x))) for x in unknown.values], classes)
        labels[unsure[unknown.codes] & (labels == 0)] = -1
    return classes, labels


def _multi_hot(cells: Sequence[Sequence[str]], classes: Sequence[str]) -> np.ndarray:
    """bool [cells, classes]: which classes each cell names. Other names are skipped."""
    position = {name: index for index, name in enumerate(classes)}
    table = np.zeros((len(cells), len(classes)), bool)
    for row, names in zip(table, cells):
        row[[position[name] for name in names if name in position]] = True
    return table


def _numbers(column: Column) -> np.ndarray:
    values = np.array([np.nan if cell == IGNORED else float(cell) for cell in column.values])
    if np.isnan(values).all():
        raise UserError("every label is ignored, so there is nothing to learn. Ignore fewer.")
    return values[column.codes]


def _exclusions(
    samples: Samples, column: Column, classes: tuple[str, ...], ignored: list[str]
) -> np.ndarray | None:
    known = set(classes)
    cells = [[cell] if cell in known else split_cell(cell) for cell in map(composed, column.values)]
    if unknown := {name for cell in cells for name in cell}.difference(known, ignored):
        log.warning("The exclude column names no class with: %s.", some(map(repr, sorted(unknown))))
    excluded, labels = _multi_hot(cells, classes)[column.codes], samples.labels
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
        other = spellings.setdefault(_REDUNDANT_ZEROS_AND_DOT.sub("", name.casefold()), name)
        if other != name:
            log.warning(
                "%r and %r are two classes. If they are one, spell them alike.", other, name
            )
    if look_like_measurements(classes):
        log.warning(
            "The labels %s look like measurements. They are taken as %d classes with no order, so "
            "a near miss counts as any other mistake. To predict the number, pass --regression.",
            *(some(classes), len(classes)),
        )
    if len(dataset.train):
        counts = class_counts(dataset.train, len(classes))
        if not counts.all():
            unseen = itertools.compress(classes, counts == 0)
            log.warning("These classes have no training image: %s.", some(map(repr, unseen)))
        if len(classes) > max(20, 0.9 * len(dataset.train)):
            doubt = "Are the labels captions or ids?"
            if mostly_numbers(classes):
                doubt = "If the labels are measurements, pass --regression."
            log.warning("Nearly every image has a class of its own. %s", doubt)


class _ConcatSamples(Samples):
    """The splits of a data set, concatenated."""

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
        if value.dtype.kind == "f":
            return IGNORED if np.isnan(value) else repr(float(value))
        if value.ndim == 0:
            return classes[int(value)] if value >= 0 else IGNORED
        if value.max() < 0:
            return IGNORED
        return several(list(itertools.compress(classes, value > 0)))

    columns = {}
    for name, attribute in (("label", "labels"), ("exclude", "excluded"), ("group", "groups")):
        arrays = [getattr(part, attribute) for part in parts.values()]
        if all(array is not None for array in arrays):
            values, codes = np.unique(np.concatenate(arrays), axis=0, return_inverse=True)
            texts = map(str, values) if name == "group" else map(cell, values)
            columns[name] = Column.from_codes(codes.reshape(-1), list(texts))
    if all(part.labels is not None and part.labels.ndim == 2 for part in parts.values()):
        unsure = np.concatenate([np.asarray(part.labels) < 0 for part in parts.values()])
        unsure[unsure.all(axis=1)] = False
        if unsure.any():
            columns["unknown"] = Column.of([cell(row) for row in unsure])
    splits = np.repeat([SPLITS.index(name) for name in parts], [len(p) for p in parts.values()])
    labels = dataset.train.labels
    single = labels is not None and labels.ndim == 1
    layout = Layout(splits.astype(np.int8), columns, classes, whole_labels=single)
    if any(part.has_numbers for part in parts.values()):
        layout = Layout(layout.splits, columns, whole_labels=True, label_name=classes[0])
    return Listing("the data set", "data set", _ConcatSamples(list(parts.values())), layout)
