"""What the parts of a fit share."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any, Callable, TypeVar

from ...util.config.architecture import DataFacts
from ...util.config.request import Request
from ..features.evidence import Evidence, Folds, Images
from .clock import Clock
from .devices import Devices, Flags
from .folder import Folder
from .leaderboard import Leaderboard

T = TypeVar("T")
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
    clock: Clock
    folder: Folder
    notes: Notes
    most_epochs: int | None = None

    @property
    def evidence(self) -> Evidence:
        return self.folds.evidence

    def length(self, name: str, choose: Callable[[], T]) -> T:
        """A choice that the clock makes is made once, so that a resume finds the same work."""
        if name not in self.folder.lengths:
            self.folder.lengths[name] = choose()
            self.checkpoint()
        return self.folder.lengths[name]

    def checkpoint(self) -> None:
        """Work that is cut short is not charged, so pre-emption does not eat the time limit."""
        self.folder.save(self.clock.spent)
