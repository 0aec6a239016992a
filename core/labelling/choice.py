"""Which images to label next. `label` and `review` share it."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from ..evaluation.neighbours import nearest
from .embedding import Embedding

#: Of each batch: those picked at random, and then of the rest those unlike any labelled image.
_RANDOM_SHARE, _NOVEL_SHARE = 0.3, 0.2
#: One image in this many is kept for the random share. Were the model to take the hard ones out
#: of it first, the rest would flatter the score.
_KEPT_FOR_RANDOM = 5
#: Each pick stands for this many of the most doubtful, or of the most novel.
_SHORTLIST, _NOVEL_SHORTLIST = 10, 5
_MOST_CLUSTERED, _MOST_COMPARED, _AT_A_TIME = 3000, 20_000, 256


class Pick(NamedTuple):
    row: int
    is_random: bool


def choose(
    pool: Embedding,
    lots: np.ndarray,
    count: int,
    labelled: np.ndarray,
    free: np.ndarray,
    doubt: np.ndarray | None = None,
    seed: int = 0,
    copies: bool = False,
) -> list[Pick]:
    """Up to `count` of the rows that are `free`, each with a lot that was drawn by its name.

    `doubt` has a value for every row, once there is a model. Unless `copies`, no pick is a near
    copy of another, or of a labelled image.
    """
    free = free[np.argsort(lots[free], kind="stable")]
    is_kept = lots[free] % _KEPT_FOR_RANDOM == 0
    by_lot = np.r_[free[is_kept], free[~is_kept]]
    picks: list[Pick] = []

    def take(ranking: np.ndarray, total: int, is_random: bool = False) -> None:
        for start in range(0, len(ranking), _AT_A_TIME):
            if len(picks) >= total:
                return
            taken = np.r_[labelled, [x.row for x in picks]].astype(int)
            rows = ranking[start : start + _AT_A_TIME]
            rows = rows[~np.isin(rows, taken)]
            rows = rows if copies else _distinct(pool, rows, taken)
            picks.extend(Pick(int(row), is_random) for row in rows[: total - len(picks)])

    take(free[is_kept] if len(labelled) else by_lot, round(_RANDOM_SHARE * count), is_random=True)
    rest = np.setdiff1d(free[~is_kept], [x.row for x in picks], assume_unique=True)
    if len(rest) and not len(labelled):
        take(_central_first(pool, rest[:_MOST_CLUSTERED], count - len(picks), seed), count)
    elif len(rest):
        left = count - len(picks)
        novel = left if doubt is None else round(_NOVEL_SHARE * left)
        if doubt is not None:
            take(_varied(pool, rest, doubt[rest], left - novel, _SHORTLIST, seed), count - novel)
        rest, known = rest[:_MOST_COMPARED], np.r_[labelled, [x.row for x in picks]].astype(int)
        novelty = nearest(normalize(pool.leading(rest)), normalize(pool.leading(known)), 1)[0][:, 0]
        take(_varied(pool, rest, novelty, count - len(picks), _NOVEL_SHORTLIST, seed), count)
    take(free[is_kept], count, is_random=True)
    take(by_lot, count)
    return picks


def _distinct(pool: Embedding, rows: np.ndarray, taken: np.ndarray) -> np.ndarray:
    rows = rows[~pool.are_redundant(rows, taken).any(1)]
    return rows[~np.tril(pool.are_redundant(rows, rows), -1).any(1)]


def _varied(
    pool: Embedding, rows: np.ndarray, worth: np.ndarray, count: int, each: int, seed: int
) -> np.ndarray:
    """The rows by their worth, after a varied few of the worthiest (Zhdanov, 2019)."""
    ranking = rows[np.argsort(-worth, kind="stable")]
    short, others = np.split(ranking, [each * count])
    return np.r_[_central_first(pool, short, count, seed), others]


def _central_first(pool: Embedding, rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The most typical image of each of `count` clusters, and then the other rows."""
    if not 0 < count < len(rows):
        return rows
    x = normalize(pool.leading(rows))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of copies, which leave fewer clusters.
        centres = KMeans(count, n_init=1, max_iter=30, random_state=seed).fit(x).cluster_centers_
    is_central = np.isin(np.arange(len(rows)), nearest(centres.astype(x.dtype), x, 1)[1])
    return np.r_[rows[is_central], rows[~is_central]]
