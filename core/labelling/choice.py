"""Which images to label next. `label` and `review` share it."""

from __future__ import annotations

import warnings
from typing import Collection, NamedTuple, Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from ...util.errors import UserError, did_you_mean
from ..evaluation.neighbours import nearest
from ..features.workspace import Workspace
from .embedding import Embedding

#: Of each batch: those picked at random, and then of the rest those unlike any labelled image.
_RANDOM_SHARE, _NOVEL_SHARE = 0.3, 0.2
#: So many images in ten are kept for the random share, and so last as long as the others do. Were
#: the model to take the hard ones out of it first, the rest would flatter the score.
_KEPT_OF_TEN = 3
#: Each pick stands for this many of the most doubtful, or of the most novel.
_SHORTLIST, _NOVEL_SHORTLIST = 10, 5
#: Of a small pile, a longer shortlist would hold the images that the model is sure of too.
_SHORTLISTED_SHARE = 0.1
_MOST_CLUSTERED, _MOST_COMPARED, _AT_A_TIME = 3000, 20_000, 256


class Pick(NamedTuple):
    row: int
    is_random: bool


def are_kept(lots: np.ndarray) -> np.ndarray:
    return lots % 10 < _KEPT_OF_TEN


def in_checking_order(lots: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Any first part of it is a random sample of the rows."""
    return rows[np.lexsort((lots[rows], ~are_kept(lots[rows])))]


def refuse_without_example(name: str, classes: Collection[str]) -> None:
    if name not in classes:
        raise UserError(
            f"--find needs one labelled image of {name!r}, and there is none."
            f"{did_you_mean(name, classes)}"
        )


def likeness(pool: Embedding, examples: np.ndarray) -> np.ndarray:
    """Of every image to these: the cosine to their mean."""
    direction = normalize(pool.x[examples]).mean(0)
    return pool.x @ direction / np.sqrt(np.einsum("ij,ij->i", pool.x, pool.x)).clip(1e-9)


def membership(pool: Embedding, labelled: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Higher for each image that is likelier to be of a class. One example is enough.

    The pool's guesses would drown a rare class, so the head has only the labels.
    """
    if is_member.all():
        return likeness(pool, labelled)
    space = Workspace(pool.x[labelled], pool.projection, is_member.astype(int), labelled, 2)
    return np.diff(space.alone(space.every_row)(pool.x))[:, 0]


def choose(
    pool: Embedding,
    lots: np.ndarray,
    count: int,
    labelled: np.ndarray,
    free: np.ndarray,
    doubt: np.ndarray | None = None,
    seed: int = 0,
    copies: bool = False,
    unchecked: Sequence[int] | np.ndarray = (),
) -> list[Pick]:
    """Up to `count` of the rows that are `free`, each with a lot that was drawn by its name.

    `doubt` has a value for every row, once there is a model. Unless `copies`, no pick is a near
    copy of another, or of a labelled image. The `unchecked` rows have labels that were given with
    a suggestion in view. Where chance picks one, it is asked for again.
    """
    free = in_checking_order(lots, free)
    is_kept = are_kept(lots[free])
    for_chance = in_checking_order(lots, np.r_[free, unchecked].astype(int))
    for_chance = for_chance[are_kept(lots[for_chance])] if len(labelled) else for_chance
    picks: list[Pick] = []

    def take(ranking: np.ndarray, total: int, is_random: bool = False) -> None:
        for start in range(0, len(ranking), _AT_A_TIME):
            if len(picks) >= total:
                return
            taken = np.r_[labelled, [x.row for x in picks]].astype(int)
            rows = ranking[start : start + _AT_A_TIME]
            rows = rows[~np.isin(rows, [x.row for x in picks])]
            if not copies:
                is_new = ~np.isin(rows, labelled)
                rows = rows[~is_new | np.isin(rows, _distinct(pool, rows[is_new], taken))]
            picks.extend(Pick(int(row), is_random) for row in rows[: total - len(picks)])

    take(for_chance, round(_RANDOM_SHARE * count), is_random=True)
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
    take(for_chance[~np.isin(for_chance, labelled)], count, is_random=True)
    take(free, count)
    return picks


def _distinct(pool: Embedding, rows: np.ndarray, taken: np.ndarray) -> np.ndarray:
    rows = rows[~pool.are_redundant(rows, taken).any(1)]
    return rows[~np.tril(pool.are_redundant(rows, rows), -1).any(1)]


def _varied(
    pool: Embedding, rows: np.ndarray, worth: np.ndarray, count: int, each: int, seed: int
) -> np.ndarray:
    """The rows by their worth, after a varied few of the worthiest (Zhdanov, 2019)."""
    ranking = rows[np.argsort(-worth, kind="stable")]
    length = min(each * count, max(count, int(_SHORTLISTED_SHARE * len(rows))))
    short, others = np.split(ranking, [length])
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
