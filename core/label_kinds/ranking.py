"""Exact AUROC and average precision, in memory that does not grow with images times classes.

Both depend only on how many of a class's negatives lie below each of its positives. So the
positives' scores are collected first, and the negatives are then counted block by block.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, List

import numpy as np

#: One rank's value to every rank's values, on every rank.
Gather = Callable[[Any], List[Any]]


def rank_scores(
    classes: np.ndarray,
    values: np.ndarray,
    negatives: Iterable[np.ndarray],
    count: int,
    gather: Gather,
) -> tuple[list[float], list[float]]:
    """The AUROC and the average precision, in percent, of each class that has one.

    `classes` and `values` describe every positive. `negatives` gives this rank's scores as blocks
    of [images, classes], with NaN for all but the negatives.
    """
    order = np.lexsort((values, classes))
    classes, values = classes[order], values[order]
    below, not_above, totals = (np.zeros(n, np.int64) for n in (len(order), len(order), count))
    for block in negatives:
        columns = np.ascontiguousarray(block.T)
        columns.sort()  # NaN goes last, and compares as false.
        below += _leading(columns, classes, values, np.less)
        not_above += _leading(columns, classes, values, np.less_equal)
        totals += (~np.isnan(columns)).sum(1)
    below, not_above, totals = (np.sum(gather(x), axis=0) for x in (below, not_above, totals))

    areas, precisions = [], []
    present, starts, sizes = np.unique(classes, return_index=True, return_counts=True)
    for total, start, size in zip(totals[present].tolist(), starts.tolist(), sizes.tolist()):
        own = slice(start, start + size)
        if total:  # The chance that a positive outranks a negative, with a tie as half.
            areas.append(50 * float((below[own] + not_above[own]).sum()) / (size * total))
        hits = size - values[own].searchsorted(values[own])  # At a threshold that just admits each.
        precisions.append(100 * float((hits / (hits + total - below[own])).mean()))
    return areas, precisions


def _leading(
    rows: np.ndarray, which: np.ndarray, values: np.ndarray, holds: np.ufunc
) -> np.ndarray:
    """For each value, how many entries of its sorted row `holds` is true of, by bisection."""
    found, width = np.zeros(len(values), np.int64), rows.shape[1]
    for bit in reversed(range(width.bit_length())):
        tried = np.minimum(found + (1 << bit), width)
        found = np.where(holds(rows[which, tried - 1], values), tried, found)
    return found
