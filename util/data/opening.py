"""Opening a path as a data set, whether it is a folder, a table, an archive or a pack."""

from __future__ import annotations

import dataclasses
import logging
import os
import stat
import time
from collections import Counter
from typing import Any, Mapping, Sequence

import numpy as np

from ..config.inference import check
from ..config.settings import ReadingSettings
from ..errors import UserError
from .archives.members import ARCHIVE_SUFFIXES
from .archives.npz import list_npz
from .archives.parquet import image_columns, list_parquet
from .archives.shards import list_shards
from .archives.tar import compressed_error
from .choices import TABLE_FLAGS, Choices, flag, pack_command
from .dataset import DataSet
from .folders.folder_tables import candidates, with_tables
from .folders.layout import folder_layout
from .folders.patterns import expand
from .folders.storage import TRANSIENT_ERRORS, FileSamples, file_size, outage, retry_delays
from .folders.walk import FolderFiles, ending, has_image_signature, is_image_name, is_special, walk
from .labels import build_dataset, combines_labels
from .listing import UNSORTED_FOLDERS, Listing
from .omissions import mask_patterns, unsupported_formats
from .pack.reader import DATA, INDEX, MANIFEST, check_nodata, is_pack, list_pack
from .samples import MISSING, Samples
from .strings import Names, some, under_one_folder
from .tables.cells import ROWS, as_list, listed
from .tables.image_table import list_tables
from .tables.labelling_tools import NO_LABEL_FOLDERS
from .tables.table_files import KINDS, TABLE_SUFFIXES

log = logging.getLogger("ipumae")

_UNSUPPORTED_ARCHIVES = (".tar.zst", ".7z", ".rar")
#: The endings of each kind of file that holds many images, in order of preference.
_CONTAINERS = ((".tar",), (".parquet",), (".npz",), ARCHIVE_SUFFIXES)
_FORMS_WITH_FOLDERS = ("folder", "files", "zip", "tar shards")
_SEPARATOR_NAMES = {"space": None, " ": None, "tab": "\t", "comma": ",", "semicolon": ";"}


def open_data(
    path: str,
    *,
    labelled: bool,
    multi_label: bool | None = None,
    regression: bool | None = None,
    ignore_labels: Sequence[str] = (),
    nodata: float | None = None,
    has_pool: bool = False,
    choices: Choices | None = None,
    **flags: Any,
) -> DataSet:
    """The splits of any source. Unless `labelled`, it has no labels; with `regression`, numbers.

    `flags` are `label_column`, `image_root` and the like. `nodata` is the run's, so that a pack
    which was shrunk without it is refused. With `has_pool`, training images that have no label
    are left for the pool.
    """
    choices = (choices or Choices.of(check(ReadingSettings, **flags))).but(labelled=labelled)
    regression = labelled and (choices.regression if regression is None else regression)
    listing = list_for_training(path, choices.but(regression=regression), nodata)
    may_infer = multi_label is None and labelled and not regression
    if may_infer and choices.rules.detects_combined_labels and combines_labels(listing.layout):
        log.info("Cells of %s combine labels, so it is multi-label. See --no_multi_label.", path)
        multi_label = True
    dataset = build_dataset(
        listing, labelled, multi_label, ignore_labels, has_pool, choices.rules, regression
    )
    counts = ", ".join(f"{len(part):,} {name}" for name, part in dataset.splits.items())
    labels = "; the labels are numbers" if regression else f"; {len(dataset.classes):,} classes"
    log.info("Splits: %s%s.", counts, labels if labelled else "")
    return dataset


def open_images(path: str, nodata: float | None = None, choices: Choices | None = None) -> Samples:
    """Every image of any source, whatever its split."""
    samples = list_source(path, (choices or Choices()).but(labelled=False)).samples
    check_nodata(samples, nodata)
    return samples


def list_for_training(path: str, choices: Choices, nodata: float | None) -> Listing:
    """A listing whose images can be read in any order."""
    listing = list_source(path, choices)
    check_nodata(listing.samples, nodata)
    if listing.samples.in_order_only:
        raise UserError(
            f"{path} {listing.samples.in_order_only}, so its images cannot be read in a random "
            f"order. Run {pack_command(path, choices)}, and pass data.pack in its place."
        )
    return listing


def list_source(path: str, choices: Choices | None = None) -> Listing:
    """Every image that `path` names, with what the source says about each."""
    path, choices = os.path.expanduser(path), choices or Choices()
    ignored = tuple(x for x in choices.ignore_files if x.lower() != "none")
    listing = _listed(path, choices.but(ignore_files=ignored))
    keeps_masks = len(ignored) < len(choices.ignore_files) or not choices.rules.skips_masks
    may_have_masks = listing.form in _FORMS_WITH_FOLDERS and not keeps_masks
    if may_have_masks and (masks := mask_patterns(path, listing.samples)):
        return _listed(path, choices.but(ignore_files=(*ignored, *masks)))
    return listing


def _listed(path: str, choices: Choices) -> Listing:
    try:
        listing = _list_with_retry(path, choices)
    except MemoryError:
        raise UserError(f"listing {path} needs more memory than this job has.") from None
    except OSError as error:
        raise UserError(
            f"cannot read {error.filename or path}: {error.strerror or error}. "
            "Check its permissions, or move it out of the data set."
        ) from error
    if not len(listing.samples):
        raise UserError(f"{path} holds no images. {_remedy_for_no_images(listing.ignored)}")
    if listing.form != "folder" and choices.ignore_files:
        rows = np.flatnonzero(~choices.ignores(listing.samples.names))
        _note_ignored(path, len(listing.samples), len(rows), choices)
        samples, layout = listing.samples.subset(rows), listing.layout.take(rows)
        listing = dataclasses.replace(listing, samples=samples, layout=layout)
    listing = _with_separator(listing, choices)
    log.info(
        "Found %s images in %s (%s); ignored %s other files%s.",
        *(f"{len(listing.samples):,}", path, listing.form, f"{sum(listing.ignored.values()):,}"),
        f": {by_ending(listing.ignored)}" if listing.ignored else "",
    )
    for suffix, remedy in unsupported_formats(listing.ignored).items():
        count = f"{listing.ignored[suffix]:,}"
        log.warning("Left out %s %s images, which cannot be read: %s.", count, suffix, remedy)
    layout = listing.layout
    if (
        listing.form in _FORMS_WITH_FOLDERS
        and layout.whole_labels
        and choices.rules.knows_no_label_folders
    ):
        labels = layout.columns["label"]
        none = (*NO_LABEL_FOLDERS, *UNSORTED_FOLDERS * choices.rules.knows_housekeeping_folders)
        labels = labels.with_values(["" if x.lower() in none else x for x in labels.values])
        layout = layout.with_column("label", labels)
    return dataclasses.replace(listing, layout=layout, flags={**listing.flags, **choices.given()})


def by_ending(ignored: Mapping[str, int]) -> str:
    return some((f"{count:,} {name}" for name, count in Counter(ignored).most_common()), 12)


def _remedy_for_no_images(ignored: Mapping[str, int]) -> str:
    remedies = "".join(f"For {x}: {remedy}. " for x, remedy in unsupported_formats(ignored).items())
    return remedies or f"Give {KINDS}."


def _note_ignored(path: str, before: int, after: int, choices: Choices) -> None:
    given = flag("ignore_files", *choices.ignore_files)
    if not after:
        raise UserError(f"{given} leaves out every image of {path}. Narrow it.")
    if after == before and not choices.shared:
        log.warning("%s matches none of the images of %s.", given, path)
    else:
        log.info("%s leaves out %s images of %s.", given, f"{before - after:,}", path)


def _with_separator(listing: Listing, choices: Choices) -> Listing:
    """Split the cells at --label_separator and store them as lists, so that a pack keeps that."""
    layout, mark = listing.layout, choices.label_separator
    if not mark or not choices.labelled or layout.label_problem:
        return listing
    if not layout.has_label_cells:
        choices.refuse(["label_separator"], f"each image of {listing.path} has one whole label")
        return listing

    def as_items(cell: str) -> str:
        parts = (part.strip() for part in cell.split(_SEPARATOR_NAMES.get(mark, mark)))
        return cell if not cell or listed(cell) is not None else as_list(filter(None, parts))

    column = layout.columns["label"]
    column = column.with_values([ROWS.join(map(as_items, x.split(ROWS))) for x in column.values])
    return dataclasses.replace(listing, layout=layout.with_column("label", column))


def _list_with_retry(path: str, choices: Choices) -> Listing:
    """List again after a transient storage error. A path that never existed fails at once."""
    waits, since, seen = retry_delays(), None, _change_time(path)
    while True:
        before = _change_time(path)
        try:
            listing = _list(path, choices)
            if not _missing_file_is_back(listing.samples) and (
                seen is None or os.path.exists(path)
            ):
                listing.samples.retry_seconds = choices.retry_seconds
                return listing
            error: Exception = OSError("its files come and go")
        except (OSError, UserError) as failure:
            causes = (failure, failure.__cause__ or failure.__context__)
            is_transient = any(
                getattr(cause, "errno", None) in TRANSIENT_ERRORS for cause in causes
            )
            has_moved = seen is not None and (before is None or _change_time(path) != before)
            if not (is_transient or has_moved):
                raise
            error = failure
        since = since or time.monotonic()
        if time.monotonic() - since >= choices.retry_seconds:
            raise outage(path, error, choices.retry_seconds)
        time.sleep(next(waits))


def _change_time(path: str) -> int | None:
    """The path's ctime, which a rename changes. None if it does not exist."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return 0 if stat.S_ISFIFO(status.st_mode) else status.st_ctime_ns


def _missing_file_is_back(samples: Samples) -> bool:
    """Whether a file that was listed as missing is there now."""
    missing = np.flatnonzero(samples.sizes == MISSING).tolist()
    return any(os.path.isfile(samples.name(row)) for row in missing)


def _list(path: str, choices: Choices) -> Listing:
    file_size(path)  # It raises where the storage fails, which `exists` takes for absence.
    if not os.path.exists(path):
        return _list_files(path, expand(path), choices)
    folder, name = os.path.split(path)
    if name in (MANIFEST, INDEX, DATA) and is_pack(folder):
        path = folder or "."
    if not os.path.isdir(path):
        return _list_files(path, [path], choices)
    if not is_pack(path):
        return _list_folder(path, choices)
    choices.refuse(TABLE_FLAGS, f"the columns of the pack {path} were chosen when it was packed")
    return list_pack(path)


def _list_folder(path: str, choices: Choices) -> Listing:
    whole = walk(path, choices.rules)
    found = whole.without(choices)
    others = found.others if choices.rules.opens_any_archive else []
    try:
        held = _containers(path, found.shards + others)
    except UserError:
        if not found.images:
            raise
        held = []  # A stray file that cannot be opened is one more that is ignored.
    if held and not found.images:
        ignored = found.ignored - Counter(map(ending, held))
        return _list_containers(path, path, held, ignored, choices)
    if held:
        kind = ending(held[0])
        both = f"{path} holds both images and {kind[1:]} files ({some(held, 2)})."
        pattern = flag("data_path", os.path.join(path, "**", f"*{kind}"))
        if len(found.images) <= len(found.shards):
            raise UserError(f"{both} Pass {pattern} for the shards, or move them out.")
        log.warning("%s Only the images are read; %s reads the others.", both, pattern)
    if not whole.images:
        raise UserError(f"{path} holds no images. {_hint(path, found)}")
    if choices.ignore_files:
        _note_ignored(path, len(whole.images), len(found.images), choices)
    samples = FileSamples(path, Names.of(found.images), np.array(found.sizes, np.int64))
    layout = folder_layout(path, found.images)
    if choices.rules.reads_folder_tables:
        layout = with_tables(path, found, layout, choices)
    ignored = found.ignored + Counter(map(ending, found.shards))
    return Listing(path, "folder", samples, layout, ignored)


def _hint(path: str, found: FolderFiles) -> str:
    files = [os.path.join(path, name) for name in sorted(found.others)]
    for file in files:
        if file.lower().endswith(_UNSUPPORTED_ARCHIVES):
            return str(compressed_error(file))
        if os.path.basename(file) in (MANIFEST, INDEX, DATA):
            return f"If {os.path.dirname(file)} is a pack, pass that folder."
    if (tables := candidates(found)) and not unsupported_formats(found.ignored):
        table = os.path.join(path, tables[0])
        return f"If its images lie elsewhere, pass {table} itself, with --image_root."
    examples = f"It has files such as {some(files, 3)}. " if files else ""
    return examples + _remedy_for_no_images(found.ignored)


def _containers(root: str, files: list[str]) -> list[str]:
    """The tar, Parquet, .npz or zip files among `files`, of the first kind that has images."""
    for suffixes in _CONTAINERS:
        found = [file for file in files if file.lower().endswith(suffixes)]
        if found and os.path.basename(found[0]) == INDEX:
            continue
        for file in (os.path.join(root, name) for name in found):
            if is_special(file):
                raise UserError(f"{file} is a pipe or a device. Save its content as a file.")
        if found and (suffixes != (".parquet",) or image_columns(os.path.join(root, found[0]))):
            return found if suffixes == (".tar",) else sorted(found)
    return []


def _list_containers(
    path: str, root: str, names: list[str], ignored: Counter[str], choices: Choices
) -> Listing:
    """`ignored` counts the files beside them. Those inside them are added to it."""
    if names[0].lower().endswith(".parquet"):
        listing = list_parquet(path, root, names, choices)
    elif names[0].lower().endswith(".npz"):
        listing = list_npz(path, root, names, choices)
    else:
        choices.refuse(TABLE_FLAGS, f"{path} is no table. For one inside an archive, unpack that")
        listing = list_shards(path, root, names, choices)
    return dataclasses.replace(listing, ignored=ignored + Counter(listing.ignored))


def _list_files(path: str, files: list[str], choices: Choices) -> Listing:
    """List the archives, images or tables that a file name or a pattern matched."""
    for file in files:
        if file.lower().endswith(_UNSUPPORTED_ARCHIVES):
            raise compressed_error(file)
    images = [file for file in files if is_image_name(file, choices.rules)]
    if files == [path] and os.path.isfile(path) and has_image_signature(path):
        images = files
    held = _containers("", [f for f in files if not images or f.lower().endswith(".tar")])
    tables = [file for file in files if file.lower().endswith(TABLE_SUFFIXES) or file == path]
    chosen = held or images or tables
    if not chosen:
        raise UserError(f"{path} matches no image, table or archive, only {some(files, 3)}.")
    root, names = under_one_folder(chosen)
    ignored = Counter(map(ending, set(files).difference(chosen)))
    if held:
        return _list_containers(path, root, names, ignored, choices)
    if not images:
        return list_tables(path, tables, choices)
    choices.refuse(TABLE_FLAGS, f"{path} is no table")
    sizes = np.array([os.path.getsize(file) for file in chosen], np.int64)
    samples = FileSamples(root, Names.of(names), sizes)
    return Listing(path, "files", samples, folder_layout(path, names), ignored)
