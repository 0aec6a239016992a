"""Predictions with their user's own labels in them, and one answer for each group of images."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence, TypeVar

import numpy as np

from ...util.data.pile import Pile
from ...util.errors import UserError
from .known import Known
from .predictions import Predictions, Values

P = TypeVar("P", Predictions, Values)


def groups_of(pile: Pile, per: str) -> tuple[list[str], np.ndarray]:
    keys, codes = pile.cells([per], "--per")
    if ("",) in keys:
        name = pile.samples.name(int(np.argmax(codes == keys.index(("",)))))
        raise UserError(
            f"--per {per}: that cell is empty for {name}. Fill it in, or delete the row."
        )
    return [key for (key,) in keys], codes


def with_known(said: P, known: Known) -> P:
    """An image that has a label keeps it, as an answer that is certain."""
    is_known, places = known.among(said.indices)
    targets = known.targets[places]
    changes: dict[str, Any] = {"source": np.where(is_known, "given", "model").tolist()}
    for name, values in _arrays(said).items():
        changes[name] = values = values.copy()
        wanted = targets.reshape(values[is_known].shape)
        values[is_known] = np.where(np.isnan(wanted), values[is_known], wanted)
    is_known[is_known] = ~np.isnan(targets).any(1)
    if said.status:
        changes["status"] = np.where(is_known, "ok", said.status).tolist()
    return dataclasses.replace(said, **changes)


def per_group(said: P, names: Sequence[str], codes: np.ndarray) -> P:
    """The mean of each group's images: of its labelled ones, or else of its familiar ones.

    Images of one group fail together, so their agreement adds no confidence.
    """
    groups, member = np.unique(codes[said.indices], return_inverse=True)
    status = np.array(said.status or ["ok"] * len(said))
    is_given = np.array(said.source or ["model"] * len(said)) == "given"
    rank = 2 * is_given + (status != "unfamiliar")
    best = np.zeros(len(groups), int)
    np.maximum.at(best, member, rank)
    counts, sizes = rank == best[member], np.bincount(member)

    def mean(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(groups), *values.shape[1:]))
        np.add.at(sums, member[counts], values[counts])
        return (sums.T / np.bincount(member, counts)).T.astype(values.dtype)

    changes: dict[str, Any] = {name: mean(values) for name, values in _arrays(said).items()}
    changes.update(paths=[names[n] for n in groups], indices=groups, images=sizes.tolist())
    changes["source"] = said.source and np.where(best > 1, "given", "model").tolist()
    found = dataclasses.replace(said, **changes, status=None)
    if not said.status:
        return found
    agrees = np.ones(len(said), bool)
    if isinstance(said, Predictions) and isinstance(found, Predictions):
        agrees = (said.answer_marks() == found.answer_marks()[member]).all(1)
    is_ok = (status == "ok") & counts
    voters = np.where(best > 1, np.bincount(member, counts), sizes)
    is_sure = 2 * np.bincount(member, is_ok & agrees) >= voters
    is_sure &= np.bincount(member, is_ok & ~agrees) == 0
    is_strange = (best < 2) & (2 * np.bincount(member, status == "unfamiliar") > sizes)
    statuses = np.where(is_strange, "unfamiliar", np.where(is_sure, "ok", "unsure"))
    return dataclasses.replace(found, status=statuses.tolist())


def _arrays(said: Predictions | Values) -> dict[str, np.ndarray]:
    names = ("probabilities",) if isinstance(said, Predictions) else ("values", "low", "high")
    return {name: getattr(said, name) for name in names if getattr(said, name) is not None}
