"""Seeded, stratified validation splits and label subsets."""

from __future__ import annotations

import zlib
from typing import Iterable

import numpy as np

from ..errors import UserError
from .samples import Samples

# Each choice has its own stream of the run's seed.
_HOLD_OUT, _TAKE_LABELS = 0x5A11, 0x5A12
_QUANTILES = 10


def hold_out(samples: Samples, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted (train, val) indices. Classes keep their shares, and groups stay whole.

    A fraction above zero holds out at least one sample, and never the last of a class.
    """
    held = np.zeros(len(samples), bool)
    if fraction > 0:
        rng = np.random.default_rng([seed, _HOLD_OUT])
        strata = strata_of(samples, fraction)
        if samples.groups is None:
            held = _hold_samples(strata, fraction, rng)
        else:
            held = _hold_groups(strata, samples.groups, fraction, rng)
        if not held.any():
            unit = "image" if samples.groups is None else "group"
            raise UserError(
                f"cannot hold out validation data from {len(samples)} images: each {unit} is the "
                "only one that training has of its class. Add images, or pass --val_split 0."
            )
    return np.flatnonzero(~held), np.flatnonzero(held)


def take_labels(samples: Samples, count: int, seed: int) -> np.ndarray:
    """Sorted indices of `count` labelled samples, or of all if there are fewer.

    A larger count keeps all that a smaller one took.
    """
    return np.sort(label_order(samples, seed)[:count])


def label_order(samples: Samples, seed: int) -> np.ndarray:
    """The labelled samples, shuffled: one of each class first, and then each class by its share."""
    rng = np.random.default_rng([seed, _TAKE_LABELS])
    strata = strata_of(samples)
    rank, size = _ranks(strata, rng)
    turn = np.where(rank == 0, -size, (rank + 0.5) / size)
    order = np.lexsort((rng.random(len(strata)), turn))
    return order[strata[order] > 0]


def lots_of(names: Iterable[str]) -> np.ndarray:
    """A hash of each name. Sorting by it shuffles images alike in every run and data set."""
    return np.array([zlib.crc32(ascii(name).encode()) for name in names], np.int64)


def strata_of(samples: Samples, fraction: float = 0.5) -> np.ndarray:
    """Each sample's stratum: 0 if it is ignored, else from its label, or its rarest one.

    Numbers go by quantile, in so few bands that `fraction` of each is at least one sample.
    """
    labels = samples.labels
    if labels is None:
        return np.ones(len(samples), np.int64)
    if samples.has_numbers:
        known = np.flatnonzero(np.isfinite(labels))
        bands = int(np.clip(len(known) * min(fraction, 1 - fraction), 1, _QUANTILES))
        strata = np.zeros(len(labels), np.int64)
        ascending = known[np.argsort(labels[known], kind="stable")]
        strata[ascending] = 1 + np.arange(len(known)) * bands // max(1, len(known))
        return strata
    if labels.ndim == 1:
        return labels.astype(np.int64) + 1
    positive = labels > 0
    strata = np.where((labels < 0).all(axis=1), 0, 1)
    for label in np.argsort(-positive.sum(axis=0), kind="stable"):
        strata[positive[:, label]] = label + 2
    return strata


def _ranks(strata: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's place in a shuffle of its stratum, and that stratum's size."""
    sizes = np.bincount(strata)
    order = np.lexsort((rng.random(len(strata)), strata))
    rank = np.empty(len(strata), np.int64)
    rank[order] = np.arange(len(strata)) - (np.cumsum(sizes) - sizes)[strata[order]]
    return rank, sizes[strata]


def _hold_samples(strata: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    rank, size = _ranks(strata, rng)
    # A sample's turn comes when its class is owed the most, which rounds by largest remainder.
    # A class that could be scored, and would get nothing, goes before any remainder.
    owed = size * fraction - rank
    owed = np.where(rank == 0, np.maximum(owed, 1 - 1e-6 + 1e-6 * owed.clip(max=1)), owed)
    order = np.lexsort((rng.random(len(strata)), -owed))
    order = order[(rank < size - 1)[order] & (strata[order] > 0)]
    held = np.zeros(len(strata), bool)
    held[order[: max(1, round(fraction * np.count_nonzero(strata)))]] = True
    return held


def _hold_groups(
    strata: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Greedily hold out each group that brings the classes nearer to their target shares."""
    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(strata).tolist()
    pairs, counts = np.unique((groups * len(sizes) + strata)[strata > 0], return_counts=True)
    members: dict[int, list[tuple[int, int]]] = {}
    for pair, count in zip(pairs.tolist(), counts.tolist()):
        members.setdefault(pair // len(sizes), []).append((pair % len(sizes), count))
    taken = [0] * len(sizes)

    def cost(group: int) -> float:
        """The change in chi-squared distance from the shares, were the group held out."""
        if any(taken[s] + n >= sizes[s] for s, n in members[group]):
            return np.inf
        return sum(
            n * (n + 2 * (taken[s] - fraction * sizes[s])) / sizes[s] for s, n in members[group]
        )

    order = rng.permutation(list(members)).tolist()
    chosen = []
    for group in order:
        if cost(group) < 0:
            chosen.append(group)
            for stratum, count in members[group]:
                taken[stratum] += count
    if order and not chosen:  # Every group is larger than the share.
        cheapest = min(order, key=cost)
        chosen = [cheapest] if cost(cheapest) < np.inf else []
    return np.isin(groups, chosen)
