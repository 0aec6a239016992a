"""Totals for cells of a pile, from a model's outputs and a few random checks. It knows only arrays.

Summing the probabilities would give intervals that are far too narrow, since a model's errors do
not cancel. So the checks say what each kind of answer turns out to be, and the pile says how common
each kind is. The intervals come from draws of that.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

#: An answer is of the sure kind from this probability.
_SURE = 0.9
#: The model's own probabilities count as so many checks, and this share of them is for any class.
_PRIOR_CHECKS, _FOR_ANY_CLASS = 2.0, 0.05
#: Held-out outputs come from heads that are not quite the model, so a check counts a little less.
_WORTH = 0.6
#: A cell's mix of classes is first taken to be the pile's, as firmly as by so many images a class.
_MIX_PRIOR, _SWEEPS = 1.0, 20
#: A cell may have mistakes of its own, so there all the checks count as at most so many.
_CELL_CHECKS = 30.0
_DRAWS, _LEAST_DRAWS, _MOST_DRAWN = 1000, 100, 1 << 21
_TAIL, _LEAST_SLOPE = 0.025, 0.25


@dataclass(frozen=True)
class Images:
    #: [images, classes] of probabilities, or [images, 1] of values. For a check they are held out.
    outputs: np.ndarray
    #: The model's class for each image, and the image's cell.
    answers: np.ndarray
    cells: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Images:
        return Images(self.outputs[rows], self.answers[rows], self.cells[rows])

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def kinds(self) -> np.ndarray:
        return 2 * self.answers + (self.outputs[np.arange(len(self)), self.answers] > _SURE)


@dataclass(frozen=True)
class Totals:
    """Each is [cells, classes]."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def class_totals(rest: Images, checks: Images, labels: np.ndarray, cells: int) -> Totals:
    """Each class's count among the `rest`, from the `labels` of the checks."""
    classes, rng = rest.outputs.shape[1], np.random.default_rng(0)
    if not len(rest):
        return Totals(*np.zeros((3, cells, classes)))
    kinds, kind_of = np.unique(rest.kinds, return_inverse=True)
    sizes = np.zeros((cells, len(kinds)), int)
    np.add.at(sizes, (rest.cells, kind_of), 1)
    weights, checked_kinds = np.zeros((len(kinds), classes)), checks.kinds
    for n, kind in enumerate(kinds):
        prior = (1 - _FOR_ANY_CLASS) * rest.outputs[kind_of == n].mean(0) + _FOR_ANY_CLASS / classes
        seen = np.bincount(labels[checked_kinds == kind], minlength=classes)
        weights[n] = _PRIOR_CHECKS * prior + _WORTH * seen
    draws = int(
        np.clip(_MOST_DRAWN // max(1, np.count_nonzero(sizes) * classes), _LEAST_DRAWS, _DRAWS)
    )
    shares = _dirichlet(rng, np.tile(weights, (draws, 1, 1)))  # [draws, kinds, classes]
    in_pile = (sizes.sum(0) @ shares / len(rest)).clip(1e-9)

    found = np.zeros((3, cells, classes))
    for cell in np.flatnonzero(sizes.any(1)):
        own = np.flatnonzero(sizes[cell])
        drawn = rng.multinomial(sizes[cell, own], shares[:, own]).sum(1)
        if sizes[cell].sum() < len(rest):
            seen = np.bincount(labels[checks.cells == cell], minlength=classes)
            here = _dirichlet(rng, _CELL_CHECKS * shares[:, own])
            drawn = _with_its_own_mix(rng, drawn, sizes[cell, own], here, in_pile, seen)
        found[:, cell] = drawn.mean(0), *np.quantile(drawn, (_TAIL, 1 - _TAIL), axis=0)
    estimate, low, high = found
    return Totals(
        estimate, np.floor(np.minimum(low, estimate)), np.ceil(np.maximum(high, estimate))
    )


def _with_its_own_mix(
    rng: np.random.Generator,
    counts: np.ndarray,
    sizes: np.ndarray,
    shares: np.ndarray,
    in_pile: np.ndarray,
    seen: np.ndarray,
) -> np.ndarray:
    """Where a class is rarer than in the pile, more of the answers for it are mistakes.

    So a cell's mix and its counts are drawn from each other by turns (Gibbs sampling).
    """
    prior = _MIX_PRIOR * (1 + len(seen) * in_pile) / 2 + seen
    for _ in range(_SWEEPS):
        odds = shares * (_dirichlet(rng, prior + counts) / in_pile)[:, None] + 1e-300
        counts = rng.multinomial(sizes, odds / odds.sum(2, keepdims=True)).sum(1)
    return counts


def value_totals(rest: Images, checks: Images, labels: np.ndarray, cells: int) -> Totals:
    """The sum of a number over the `rest`: the model's, and the checks' mean error for each."""
    errors, counts = labels - checks.outputs[:, 0], np.bincount(rest.cells, minlength=cells)
    sums = np.bincount(rest.cells, rest.outputs[:, 0], cells)
    bias, doubt = np.full(cells, errors.mean()), np.full(cells, 1 / len(errors))
    lost = np.zeros(cells)
    if cells > 1:
        seen = np.bincount(checks.cells, minlength=cells)
        kept = _CELL_CHECKS / (_CELL_CHECKS + seen)
        bias = kept * bias + np.bincount(checks.cells, errors, cells) / (_CELL_CHECKS + seen)
        doubt = doubt * np.square(kept) + 1 / (_CELL_CHECKS + seen)
        # A model's values lie nearer to the mean than the true ones. A cell that differs may thus
        # differ by up to this much more.
        slope = np.cov(labels, checks.outputs[:, 0])[0, 1] / (labels.var(ddof=1) or 1)
        apart = sums - counts * sums.sum() / max(1, len(rest))
        lost = kept * apart * (1 / np.clip(slope, _LEAST_SLOPE, 1) - 1)
    total = sums + counts * bias + lost / 2
    spread = errors.std(ddof=1) * np.sqrt(np.square(counts) * doubt + counts)
    half = stdtrit(len(errors) - 1, 1 - _TAIL) * spread + np.abs(lost) / 2
    return Totals(total[:, None], (total - half)[:, None], (total + half)[:, None])


def _dirichlet(rng: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """One draw for each row of the last axis."""
    drawn = rng.standard_gamma(weights) + 1e-300
    return drawn / drawn.sum(-1, keepdims=True)
