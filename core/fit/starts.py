"""The weights that a fit may start from, and what they have learnt already."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np

from ...util.config.architecture import DataFacts
from ...util.io.run_folder import read_document
from ...util.tracking.log import quietly
from ..features.evidence import Folds
from ..weights import Weights, load_weights
from ..weights.remote import is_address, is_hub_name

#: Tried in this order, the cheapest first, unless --weights names others.
PUBLISHED: tuple[str, ...] = ("facebook/dinov2-small", "google/siglip-base-patch16-224")
_ON_A_GPU = ("facebook/dinov2-base",)


@dataclass(frozen=True)
class Start:
    #: For the leaderboard and for folders.
    name: str
    reference: str

    @property
    def is_remote(self) -> bool:
        return is_hub_name(self.reference) or is_address(self.reference)

    @functools.cached_property
    def weights(self) -> Weights:
        with quietly():
            return load_weights(self.reference)

    def learnt(self, folds: Folds) -> np.ndarray:
        """bool: the judge's images whose labels, or whose groups' labels, it may have learnt."""
        evidence, weights = folds.evidence, self.weights
        images, groups = evidence.splits[folds.split], evidence.groups[folds.split]
        if weights.trained_on is not None:
            seen = images.are_among(weights.trained_on)
        elif not weights.may_have_learnt(evidence.data.classes):
            seen = np.zeros(len(images), bool)
        else:  # With no record, only what its run held out is certain to be new to it.
            path = Path(self.reference).expanduser()
            held = read_document((path if path.is_dir() else path.parent) / "split.json")
            is_held = np.isin(list(images.samples.names), held.get("val", []))
            seen = ~is_held & (folds.split == "train")
        return np.isin(folds.judge.groups, groups[seen])


def starts_for(asked: Sequence[str], facts: DataFacts, device: str) -> list[Start]:
    usual = PUBLISHED + _ON_A_GPU * (device == "cuda") if facts.channels in (1, 3) else ()
    starts: list[Start] = []
    for reference in (x for x in asked or usual if x.lower() != "none"):
        last = re.sub(r"[^\w-]+", "-", reference.rstrip("/").rpartition("/")[2])
        name = last.strip("-")[-40:] or "start"
        if name in ("mae", "cnn", "vit", "random-cnn", "random-vit", *(x.name for x in starts)):
            name = f"{name}-{len(starts) + 1}"
        starts.append(Start(name, reference))
    return starts
