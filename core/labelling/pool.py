"""The images that may be labelled, and what their source says about them."""

from __future__ import annotations

import functools
import logging
import os
from dataclasses import dataclass, field
from typing import Collection, Mapping

import numpy as np

from ...util.data.choices import Choices
from ...util.data.listing import OUTSIDE, TRAIN
from ...util.data.opening import list_source
from ...util.data.pack.reader import check_nodata
from ...util.data.samples import Samples

log = logging.getLogger("ipumae")
_real_folder = functools.lru_cache(maxsize=1 << 16)(os.path.realpath)


def file_key(path: str) -> str:
    """One name for a file, by whichever links its folder is reached."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(_real_folder(folder), name)


@dataclass(frozen=True)
class Pool:
    samples: Samples
    #: bool: the images of a validation or test split.
    is_held_out: np.ndarray
    #: Each image's group by its `file_key`. A label table that lacked these would leak.
    groups: Mapping[str, str] = field(default_factory=dict)
    #: The source's headings for the path, the split and the group, where it has them.
    headings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, path: str, nodata: float | None, choices: Choices) -> Pool:
        listing = list_source(path, choices.but(labelled=False, keeps_table=True))
        samples, layout = listing.samples, listing.layout
        check_nodata(samples, nodata)
        headings, groups = {}, {}
        if table := layout.table:
            headings = {x: table.roles[x][0] for x in ("split", "group") if table.roles[x]}
            headings["path"] = table.path_column
        if column := layout.columns.get("group"):
            headings.setdefault("group", "group")
            groups = {file_key(samples.name(n)): x for n, x in enumerate(column.cells())}
        return cls(samples, ~np.isin(layout.splits, (TRAIN, OUTSIDE)), groups, headings)

    def to_label(self, listed: Collection[str] = ()) -> Samples:
        """A new row is a training row, so a held-out image must be `listed` with its split."""
        rows = np.flatnonzero(self.is_held_out).tolist()
        barred = [n for n in rows if file_key(self.samples.name(n)) not in listed]
        if len(barred) in (0, len(self.samples)):
            return self.samples
        log.info(f"Left out {len(barred):,} images that belong to the validation or test split.")
        return self.samples.subset(np.delete(np.arange(len(self.samples)), barred))
