"""`count`: each class's number in each cell of a pile. Known labels count as they are."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
from scipy.stats import chi2_contingency

from ...util.data.pile import Pile
from ...util.data.samples import Samples
from ..evaluation.held_out import LEAST_RANDOM
from ..features import evidence, held_out_file
from ..inference.engine import Engine
from ..inference.known import Known
from ..inference.predictions import Predictions, Values
from ..inference.tally import Tally
from ..weights import Weights
from .estimators import Images, Totals, class_totals, value_totals

COLUMNS = ("class", "predicted", "estimate", "low", "high", "checked")
#: Labels are no random sample if chance is so unlikely to have given them.
_UNLIKELY = 0.005
_NUMBER_BANDS = 4
#: The numbers of further checks that are tried, as shares of those that would label everything.
_FURTHER_SHARES = np.geomspace(0.004, 1, 13)
_MOST_PLANNED_CELLS = 40


@dataclass(frozen=True)
class Counts:
    """Each row has the columns of `by`, and then COLUMNS. For a number they hold its mean."""

    by: tuple[str, ...]
    rows: list[dict[str, Any]]
    #: The same for the whole pile.
    totals: list[dict[str, Any]]
    images: int
    labels: int
    #: The labels that were picked at random, and correct the counts.
    checks: int
    is_number: bool
    #: What is assumed, and what limits these counts.
    notes: list[str]
    #: The widest interval's row, and the further checks that would halve it: there, and in all.
    widest: dict[str, Any] | None = None


class Counter:
    def __init__(
        self,
        engine: Engine,
        pile: Pile,
        said: Predictions | Values,
        known: Known,
        by: Sequence[str],
        teacher: Weights | None = None,
    ) -> None:
        """`teacher` has answered some of the images, in a cascade."""
        self.engine, self.said, self.teacher = engine, said, teacher
        self.notes: list[str] = []
        self.by = tuple(f"given_{name}" if name in COLUMNS else name for name in by)
        keys, codes = pile.cells(by, "--by")
        used, cells = np.unique(codes[said.indices], return_inverse=True)
        self.keys = [keys[n] for n in used]
        self.images = self._images(said, cells)
        self.is_known, places = known.among(said.indices)
        self.targets = np.full(self.images.outputs.shape, np.nan)
        self.targets[self.is_known] = known.targets[places]
        picked = np.flatnonzero(self.is_known)[known.is_random[places]]
        self.picked, self.checks = self._held_out(picked, pile.samples.subset(said.indices[picked]))
        if known.is_assumed and len(self.picked):
            self._question_the_sample()
        if len(self.picked) < LEAST_RANDOM:
            self.picked, self.checks = self.picked[:0], self.checks[self.picked[:0]]
        self.is_unchecked = self._unchecked_cells()

    def counts(self) -> Counts:
        whole = np.zeros(len(self.images), int)
        rows, totals = self._rows(self.images.cells, self.keys), self._rows(whole, [()])
        self._note_what_is_left_out()
        facts = (len(self.images), int(self.is_known.sum()), len(self.picked))
        is_number = isinstance(self.said, Values)
        return Counts(self.by, rows, totals, *facts, is_number, self.notes, self._widest(rows))

    @staticmethod
    def _images(said: Predictions | Values, cells: np.ndarray) -> Images:
        if isinstance(said, Values):
            return Images(said.values[:, None], np.zeros(len(said), int), cells)
        answers = said.label_indices if said.kind.is_exclusive else said.answer_marks()
        return Images(said.probabilities, answers.astype(int), cells)

    def _held_out(self, picked: np.ndarray, samples: Samples) -> tuple[np.ndarray, Images]:
        """The model knows its training images by heart, so their held-out outputs stand in."""
        weights, checks = self.engine.stored, self.images[picked]
        if not len(picked):
            return picked, checks
        if weights.trained_on is None:
            if weights.may_have_learnt(weights.spec.classes):
                self.notes.append(
                    "These weights do not record which images they learnt from. If any is among "
                    "the checks, the intervals are too narrow."
                )
            return picked, checks
        images = evidence.Images.of(samples, np.arange(len(samples)))
        is_learnt, outputs = images.are_among(weights.trained_on), checks.outputs.copy()
        if self.teacher and self.teacher.trained_on is not None:
            is_learnt |= images.are_among(self.teacher.trained_on)
        reference, learnt = self.engine.reference, images[is_learnt]
        stored = held_out_file.outputs_for(reference, weights, learnt, bool(self.teacher))
        if isinstance(self.said, Values):
            outputs[is_learnt] = stored
            said: Any = dataclasses.replace(
                self.said, values=outputs[:, 0], paths=list(samples.names)
            )
        else:
            outputs[is_learnt] = self.said.kind.beliefs(stored)
            said = dataclasses.replace(self.said, probabilities=outputs, paths=list(samples.names))
        is_usable = np.isfinite(outputs).all(1)
        if not is_usable.all():
            self.notes.append(
                f"The model has learnt {(~is_usable).sum():,} of the checks, and has no held-out "
                "answers for them, so those correct nothing. A new fit's folder has such answers, "
                "for each class with two labels or more."
            )
        return picked[is_usable], self._images(said, checks.cells)[is_usable]

    def _question_the_sample(self) -> None:
        """People seldom choose at random. That shows in what the model makes of their choice."""
        rest = self.images[~self.is_known]
        if isinstance(self.said, Values):
            edges = np.quantile(self.images.outputs, np.linspace(0, 1, _NUMBER_BANDS + 1)[1:-1])
            kinds = [np.digitize(x.outputs, edges) for x in (self.checks, rest)]
        else:
            kinds = (
                [x.answers.reshape(len(x), -1) for x in (self.checks, rest)] if len(rest) else []
            )
        chances = [_chance_of_one_source(*pair) for pair in zip(*(x.T for x in kinds))]
        if min(chances, default=1.0) * len(chances or [1]) < _UNLIKELY:
            self.picked = self.picked[:0]
            self.notes.append(
                "The labelled images' classes have shares that are far from the pile's, so they "
                "seem to have been chosen by hand. They count as they are, and correct nothing."
            )
        else:
            self.notes.append(
                "The table does not say how each label was picked, so those that lack the word "
                "model are taken to be a random sample of these images. If someone chose them, "
                "the intervals do not hold."
            )

    def _unchecked_cells(self) -> np.ndarray:
        """Those that have no check, where picking from the whole pile would have given some."""
        sizes = np.bincount(self.images.cells)
        has_none = np.bincount(self.checks.cells, minlength=len(sizes)) == 0
        by_chance = (1 - sizes / sizes.sum()) ** len(self.picked)
        has_rest = np.bincount(self.images.cells, ~self.is_known) > 0
        found = has_none & has_rest & (by_chance * len(sizes) < _UNLIKELY)
        if found.any():
            names = ", ".join(" / ".join(self.keys[n]) for n in np.flatnonzero(found)[:10])
            self.notes.append(
                f"The checks were not picked from {names}, so there is no interval there."
            )
        return found

    def _totals(
        self, cells: np.ndarray, targets: np.ndarray, picked: np.ndarray, checks: Images
    ) -> Totals:
        """Of the images that lack a label, as `targets` has it."""
        count, is_open = cells.max() + 1, np.isnan(targets)
        images = dataclasses.replace(self.images, cells=cells)
        checks = dataclasses.replace(checks, cells=cells[picked])
        if isinstance(self.said, Values):
            return value_totals(images[is_open[:, 0]], checks, targets[picked, 0], count)
        if self.said.kind.is_exclusive:
            return class_totals(images[is_open[:, 0]], checks, targets[picked].argmax(1), count)
        each = []
        for n in range(targets.shape[1]):
            is_checked = ~is_open[picked, n]
            labels = targets[picked[is_checked], n].astype(int)
            found = class_totals(
                _one_label(images, n)[is_open[:, n]],
                _one_label(checks, n)[is_checked],
                labels,
                count,
            )
            each.append([x[:, 1] for x in (found.estimate, found.low, found.high)])
        return Totals(*np.transpose(each, (1, 2, 0)))

    def _rows(self, cells: np.ndarray, keys: Sequence[tuple[str, ...]]) -> list[dict[str, Any]]:
        said, is_open = self.said, np.isnan(self.targets)
        marks = said.values[:, None] if isinstance(said, Values) else said.answer_marks()

        def summed(values: np.ndarray) -> np.ndarray:
            return np.stack([np.bincount(cells, column, len(keys)) for column in values.T], 1)

        given, plain = summed(np.nan_to_num(self.targets)), summed(marks * is_open)
        is_whole = summed(is_open) == 0
        lacks_checks = np.bincount(cells, self.is_unchecked[self.images.cells]) > 0
        has_checks = ~lacks_checks[:, None] & bool(len(self.picked))
        rest = Totals(plain, plain, plain)
        if len(self.picked):
            rest = self._totals(cells, self.targets, self.picked, self.checks)
        columns = {
            "predicted": summed(marks),
            "estimate": given + np.where(has_checks, rest.estimate, plain),
        }
        for end in ("low", "high"):
            columns[end] = np.where(has_checks | is_whole, given + getattr(rest, end), np.nan)
        checked = summed(~is_open if isinstance(said, Values) else self.targets == 1)

        def shown(name: str, cell: int, n: int) -> float | None:
            value = float(columns[name][cell, n])
            if math.isnan(value):
                return None
            if isinstance(said, Values):
                return value / sizes[cell]
            return round(value, 1) if name == "estimate" else round(value)

        sizes = np.bincount(cells).tolist()
        return [
            {
                **dict(zip(self.by, key)),
                "class": name,
                **{column: shown(column, cell, n) for column in columns},
                "checked": int(checked[cell, n]),
            }
            for cell, key in enumerate(keys)
            for n, name in enumerate(self.engine.spec.classes)
        ]

    def _widest(self, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Tries more and more made-up checks of the whole pile, with the labels that it expects."""
        widths = [-1 if row["low"] is None else row["high"] - row["low"] for row in rows]
        if max(widths) <= 0:
            return None
        cell, n = divmod(place := int(np.argmax(widths)), len(self.engine.spec.classes))
        rng, cells = np.random.default_rng(0), self.images.cells
        order, labels = rng.permutation(np.flatnonzero(~self.is_known)), self._expected_labels(rng)
        # The other cells of a fine grid take long, and hardly matter to this one.
        merged = cells if len(self.keys) <= _MOST_PLANNED_CELLS else np.where(cells == cell, 0, 1)
        cell = cell if merged is cells else 0

        def width(count: int) -> float:
            new, targets = order[:count], self.targets.copy()
            targets[new] = labels[new]
            pairs = zip(vars(self.checks).values(), vars(self.images[new]).values())
            checks = Images(*map(np.concatenate, pairs))
            found = self._totals(merged, targets, np.r_[self.picked, new], checks)
            return float(found.high[cell, n] - found.low[cell, n])

        counts, wanted = np.unique(np.ceil(_FURTHER_SHARES * len(order)).astype(int)), width(0) / 2
        counts = np.union1d(counts, np.minimum(len(self.picked) * 2 ** np.arange(4), len(order)))
        counts = counts[counts >= len(self.picked) // 2]
        more = next((int(count) for count in counts if width(count) <= wanted), len(order))
        there = int((merged[order[:more]] == cell).sum())
        return {"row": rows[place], "more_checks": more, "more_there": there}

    def _expected_labels(self, rng: np.random.Generator) -> np.ndarray:
        outputs = self.images.outputs
        if isinstance(self.said, Values):
            errors = self.targets[self.picked] - self.checks.outputs
            return outputs + rng.choice(errors, len(outputs))
        if not self.said.kind.is_exclusive:
            return (rng.random(outputs.shape) < outputs).astype(float)
        drawn = (np.log(outputs + 1e-12) + rng.gumbel(size=outputs.shape)).argmax(1)
        return (drawn[:, None] == np.arange(outputs.shape[1])).astype(float)

    def _note_what_is_left_out(self) -> None:
        said, limits = self.said, self.engine.limits
        if said.unreadable:
            self.notes.append(
                f"Files that cannot be used, and are not counted: {len(said.unreadable):,}."
            )
        if limits and said.status:
            tally = Tally(())
            tally.statuses.update(said.status)
            for sign in tally.drift(limits, compares_answers=False):
                self.notes.append(
                    f"These images differ from the fit's: {sign}. Every image is counted as one of "
                    "the model's classes, so look at those for a class that it lacks."
                )


def _one_label(images: Images, n: int) -> Images:
    """One of several labels, as a choice between two classes."""
    chances = images.outputs[:, n]
    return Images(np.stack([1 - chances, chances], 1), images.answers[:, n], images.cells)


def _chance_of_one_source(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's test of two sets of whole numbers. Those too rare for it count as one."""
    kinds = 1 + max(first.max(), second.max(initial=0))
    table = np.stack([np.bincount(x, minlength=kinds) for x in (first, second)])
    is_rare = table.sum(0) * len(first) / table.sum() < 2
    table = np.c_[table[:, ~is_rare], table[:, is_rare].sum(1)]
    table = table[:, table.any(0)]
    return float(chi2_contingency(table)[1]) if table.shape[1] > 1 and len(second) else 1.0
