"""Reading splits and classes from the names of folders."""

from __future__ import annotations

import logging
import os
from typing import Sequence

import numpy as np

from ..listing import OUTSIDE, SPLIT_NAMES, TRAIN, Layout
from ..strings import Column, some

log = logging.getLogger("ipumae")


def folder_layout(root: str, names: Sequence[str], with_splits: bool = True) -> Layout:
    """The split and class of each image, from the folders in its relative path."""
    folders = Column.of([name.rpartition("/")[0] for name in names])
    paths = [tuple(filter(None, folder.split("/"))) for folder in folders.values]
    splits, doubt, split_problem = [TRAIN] * len(paths), "", ""
    if with_splits:
        paths = _unwrapped(paths)
        by_name, doubt = _split_folders(root, paths)
        # With no train/ to keep to, unlabelled work can take every image.
        if any(path and SPLIT_NAMES.get(path[0].lower()) == TRAIN for path in paths):
            split_problem = doubt
        elif doubt:
            log.warning("%s has no train/ folder, so none of its folders is read as a split.", root)
        if by_name:
            splits = [by_name.get(path[0], OUTSIDE) if path else OUTSIDE for path in paths]
            paths = [path[1:] if split != OUTSIDE else () for path, split in zip(paths, splits)]
    labels = [path[0] if path else "" for path in paths]
    return Layout(
        np.array(splits, np.int8)[folders.codes],
        {"label": Column.from_codes(folders.codes, labels)},
        whole_labels=True,
        label_problem=doubt or _label_problem(root, paths),
        split_problem=split_problem,
    )


def _unwrapped(paths: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Strip the lone wrapper folders that unpacking an archive leaves above the splits."""
    inner = paths
    while all(inner) and len({path[0] for path in inner}) == 1:
        if inner[0][0].lower() in SPLIT_NAMES:
            break
        inner = [path[1:] for path in inner]
    tops = {path[0].lower() for path in inner if path}
    return inner if tops and tops <= SPLIT_NAMES.keys() else paths


def _split_folders(root: str, paths: list[tuple[str, ...]]) -> tuple[dict[str, int], str]:
    """The split of each top folder that is one, and a message if that is ambiguous."""
    tops = sorted({path[0] for path in paths if path})
    splits = {top: SPLIT_NAMES[top.lower()] for top in tops if top.lower() in SPLIT_NAMES}
    others = [top for top in tops if top not in splits]
    for code in set(splits.values()):
        same = [f"{top}/" for top in splits if splits[top] == code]
        if len(same) > 1:
            return {}, f"{root} has {' and '.join(same)}, which name one split. Keep only one."
    if not splits or not others or (TRAIN in splits.values() and len(splits) > 1):
        return splits, ""
    nested = {path[0] for path in paths if len(path) > 1}
    # As in bus/ car/ train/, or valid/ invalid/.
    if len(splits) == 1 and nested.isdisjoint(splits):
        log.warning(
            "%s/ in %s is read as an ordinary folder, like %s/ beside it, and not as a split.",
            *splits,
            root,
            others[0],
        )
        return {}, ""
    if TRAIN in splits.values() and nested.isdisjoint(others):
        return splits, ""
    return {}, (
        f"cannot tell whether the folders of {root} are splits or classes: it has "
        f"{some(f'{top}/' for top in splits)} beside {some(f'{top}/' for top in others)}. Name the "
        "splits train, val and test, pass one of the folders, or list the images in a CSV file."
    )


def _label_problem(root: str, paths: list[tuple[str, ...]]) -> str:
    classes = {path[0] for path in paths if path}
    if not classes:
        return (
            f"{root} has no labels: its images are not in class folders. Put each image in a "
            "folder named after its class, or pass a table of their names and labels as "
            "--data_path."
        )
    below = {path[1] for path in paths if len(path) > 1}
    if all(len(path) != 1 for path in paths):
        first = min(classes)
        if {SPLIT_NAMES.get(name.lower()) for name in below} > {TRAIN}:
            return (
                f"{root} has split folders inside {first}/. Arrange it as train/CLASS/ and "
                "val/CLASS/, pass the folder that is so arranged, or list the images in a CSV file."
            )
    is_mostly_below = 2 * sum(len(path) == 1 for path in paths) < len(paths)
    if len(classes) == 1 and is_mostly_below and (wrapped := _first_branching(paths)):
        folder, inner = wrapped
        return (
            f"the only class in {root} would be {min(classes)!r}, which holds the folders "
            f"{some(inner)}. If those are the classes, pass the folder that holds them: "
            f"{os.path.join(root, folder)}"
        )
    return ""


def _first_branching(paths: list[tuple[str, ...]]) -> tuple[str, list[str]] | None:
    """Below any number of lone folders: the first that holds several, and their names."""
    for depth in range(1, max(map(len, paths))):
        inner = {path[depth] for path in paths if len(path) > depth}
        if len(inner) > 1:
            return "/".join(max(paths, key=len)[:depth]), sorted(inner)
    return None
