"""What a run's objective needs of its plan. The planner imports no torch, so it asks here."""

from __future__ import annotations

from dataclasses import dataclass

from .settings import Settings


@dataclass(frozen=True)
class Needs:
    #: The images that the network runs on for each row of a batch.
    views: int = 1
    #: Whether the loss compares the rows of one micro-batch from each replica with each other.
    contrasts_rows: bool = False
    #: Whether only a head trains, on features that are standardised over each micro-batch.
    is_probe: bool = False
    #: False for a probe that is solved in closed form.
    makes_updates: bool = True


def needs_of(s: Settings) -> Needs:
    """An ordinary objective has no line here."""
    if s.linear_probe:
        return Needs(is_probe=True, makes_updates=not s.solve_head)
    if s.unlabelled:
        return Needs(views=1 + s.unlabelled_ratio)
    if s.contrast_weight:
        return Needs(views=2, contrasts_rows=True)
    return Needs()
