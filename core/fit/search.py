"""What the parts of a fit share."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field
from typing import Any, Callable, TypeVar

import numpy as np

from ...util.config.architecture import DataFacts
from ...util.config.fitting import FitSettings
from ...util.config.request import Request
from ..features.banks import with_settled_bank
from ..features.evidence import Evidence, Folds, Images
from ..weights import Weights
from .budget import Budget
from .devices import Devices, Flags
from .folder import Folder
from .leaderboard import Leaderboard, Seen

T = TypeVar("T")
#: The fewest and the most images that show what is familiar to a network.
_DESCRIBED = (50, 1000)
log = logging.getLogger("ipumae")


@dataclass
class Notes:
    """What the page says beside the scores."""

    warnings: list[str] = field(default_factory=list)
    #: What more time would have allowed, and the starts that could not be fetched.
    unaffordable: list[str] = field(default_factory=list)
    unavailable: list[str] = field(default_factory=list)
    #: A head's score against the number of labels.
    curve: dict[str, Any] = field(default_factory=dict)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        log.warning(text)


@dataclass(frozen=True)
class Search:
    #: The flags of every run; and those as a request, with the pool and a settled device.
    flags: Flags
    request: Request
    facts: DataFacts
    folds: Folds
    pool: Images
    board: Leaderboard
    devices: Devices
    budget: Budget
    folder: Folder
    notes: Notes
    asked: FitSettings

    @property
    def evidence(self) -> Evidence:
        return self.folds.evidence

    def with_bank(self, source: Weights) -> Weights:
        sets = [self.evidence.train.samples, self.pool.samples]
        return with_settled_bank(source, sets, self.devices.bank_tokens)

    def some_seen(
        self, train: Images, pool: Images, most: int
    ) -> tuple[Images, Images, np.ndarray]:
        """A fair sample of some labelled and some unlabelled images, and its groups."""
        share = min(1.0, most / (len(train) + len(pool)))
        train, pool = train[: math.ceil(share * len(train))], pool[: int(share * len(pool))]
        groups = self.evidence.groups["train"][np.isin(self.evidence.train.places, train.places)]
        return train, pool, np.r_[groups, -1 - np.arange(len(pool))]

    def seen_by(self, weights: Weights, pace: float) -> Seen:
        """From a pass of the network, in which an image takes `pace` seconds."""
        most = int(np.clip(self.budget.for_an_aside / max(pace, 1e-9), *_DESCRIBED))
        train, pool, groups = self.some_seen(self.evidence.train, self.pool, most)
        parts = [self.devices.described(weights, x.samples) for x in (train, pool) if len(x)]
        outputs, descriptors = map(np.concatenate, zip(*parts))
        is_read = np.isfinite(descriptors).all(1) & np.isfinite(outputs).all(1)
        is_pool = np.arange(len(outputs)) >= len(train)
        return Seen(
            descriptors[is_read], outputs[is_read], groups[is_read], outputs[is_read & is_pool]
        )

    def length(self, name: str, choose: Callable[[], T]) -> T:
        """A choice that the clock makes is made once, so that a resume finds the same work."""
        if name not in self.folder.lengths:
            self.folder.lengths[name] = choose()
            self.checkpoint()
        return self.folder.lengths[name]

    def checkpoint(self) -> None:
        """Work that is cut short is not charged, so pre-emption does not eat the time limit."""
        self.folder.save(self.budget.spent)
