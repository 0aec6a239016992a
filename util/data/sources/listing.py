"""What a source says about its images, as text, before any setting interprets it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from .samples import Samples
from .strings import Column

TRAIN, VAL, TEST = range(3)
#: The split of an image that lies beside the split folders.
OUTSIDE = -1
SPLIT_NAMES = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VAL,
    "valid": VAL,
    "validation": VAL,
    "test": TEST,
    "testing": TEST,
}
#: The label of a sample that is always ignored. No file name or table cell can hold it.
IGNORED = "\0"


@dataclass(frozen=True)
class Layout:
    """The split, label, group and exclusions of each image."""

    splits: np.ndarray  # int8 [N]
    columns: dict[str, Column] = field(default_factory=dict)  # Of label, group and exclude.
    classes: tuple[str, ...] = ()  # Where the source fixes their order.
    whole_labels: bool = False  # A folder's name is one label, whatever it holds.
    label_problem: str = ""  # Why the labels cannot be used, with the remedy.
    split_problem: str = ""  # Likewise for the splits.


@dataclass(frozen=True)
class Listing:
    """Every image of a source."""

    path: str
    form: str  # Such as "folder" or "table".
    samples: Samples
    layout: Layout
    ignored: int = 0  # Files that are not images.
