"""Which labelled images models learn from, and which may score them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Callable, Mapping, Sequence

import numpy as np

from ...util.config.spec import Preprocessing
from ...util.data.batches.batch_fields import are_known
from ...util.data.dataset import DataSet
from ...util.data.digests import UNREADABLE, digests
from ...util.data.labels import class_counts
from ...util.data.samples import Samples
from ...util.data.splitting import label_order, strata_of
from ...util.data.strings import some
from ...util.errors import UserError
from ..evaluation import copies
from ..evaluation.held_out import LEAST_RANDOM, Judge
from ..label_kinds import kind_of
from ..label_kinds.one_class import groups_of_each_class
from .folds import Fold, folds_of
from .thumbnails import stored_pixel_digests, thumbnails

#: A smaller validation split tells less than cross-validation of the training images does.
LEAST_OWN_VAL = 100
#: With this many scored images, more would hardly narrow an interval.
ENOUGH_SCORED = 1000
_LEAST_SCORED, _MOST_OUTPUTS, _LEAST_GROUPS = 200, 1 << 22, 20
#: A model that is scored learns from all but this share of the labels, or fewer.
_HELD_OUT = 0.2


@dataclass(frozen=True)
class Images:
    """Some of a split's images, in an order in which any first part is a fair sample."""

    samples: Samples
    digests: np.ndarray
    #: Where they are in the split.
    places: np.ndarray

    @classmethod
    def of(cls, split: Samples, places: np.ndarray) -> Images:
        samples = split.subset(places)
        return cls(samples, digests(samples), places)

    @classmethod
    def labelled(cls, split: Samples, seed: int, most: int) -> Images:
        return cls.of(split, label_order(split, seed)[:most])

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: np.ndarray | slice) -> Images:
        rows = np.arange(len(self))[rows]
        return Images(self.samples.subset(rows), self.digests[rows], self.places[rows])

    @property
    def labels(self) -> np.ndarray:
        return np.asarray(self.samples.labels)

    @functools.cached_property
    def pixel_digests(self) -> np.ndarray:
        return stored_pixel_digests(self.samples, self.digests)

    def are_among(self, known: np.ndarray, by_pixels: bool = True) -> np.ndarray:
        """bool: those that have one of these digests, of the file or of its pixels."""
        known = known[known != UNREADABLE]
        is_among = np.isin(self.digests, known)
        return is_among | np.isin(self.pixel_digests, known) if by_pixels else is_among

    def new_beside(self, others: Sequence[Images]) -> Images:
        """Each image once, and none that the others have."""
        is_new = ~np.isin(self.digests, np.concatenate([x.digests for x in others]))
        return self[self.are_first_copies & is_new]

    @property
    def are_first_copies(self) -> np.ndarray:
        return np.isin(np.arange(len(self)), np.unique(self.digests, return_index=True)[1])


class Evidence:
    """Groups, copies and variants of one image never lie on both sides of a split or a fold."""

    def __init__(
        self,
        data: DataSet,
        splits: dict[str, Images],
        fed: Preprocessing,
        note: Callable[[str], object],
        metric: str | None = None,
        seed: int = 0,
        seconds: float = math.inf,
        least: int = 0,
        catch: Mapping[int, float] | None = None,
    ) -> None:
        """Looking at the training images ends after `seconds`, and `least` of them."""
        self.data, self.note, self.metric, self.seed = data, note, metric, seed
        self.catch, self.channels = catch or {}, fed.in_chans
        self.splits, self.pixels, self.unreadable = dict(splits), {}, []
        for name, images in splits.items():
            small = thumbnails(images.samples, images.digests, fed, seconds, max(least, self.least))
            self.unreadable += [
                images.samples.name(n) for n in np.flatnonzero(~small.found).tolist()
            ]
            self.splits[name], self.pixels[name] = images[: len(small.found)], small.values
            self._keep(name, small.found)
            if name == "train":
                self.looked_at = len(small.found)
        if not len(self.train):
            raise UserError(f"no labelled image can be read. The first is {self.unreadable[0]}.")
        #: The training images that must not be trained on.
        self.conflicting = self._leave_out_conflicts()
        self.groups = self._find_groups()
        #: The pairs of a training image and its copy in another split, by split and place.
        self.leaks: list[tuple[int, str, int]] = []
        for name in [name for name in self.splits if name != "train"]:
            self._leave_out_leaks(name)
        self.counts = class_counts(data.train, len(data.classes))
        #: How common each class is. A model picks the rare ones more often than they occur.
        self.shares, chosen = self.counts, data.train.chosen
        if chosen is not None and (~chosen).sum() >= LEAST_RANDOM:
            self.shares = class_counts(data.train.subset(~chosen), len(data.classes))

    @property
    def train(self) -> Images:
        return self.splits["train"]

    @property
    def least(self) -> int:
        """The first training images that show every class, and give a few to score."""
        return max(24, len(self.data.classes) + min(_LEAST_SCORED, 2 * len(self.data.classes)))

    def _keep(self, name: str, rows: np.ndarray) -> None:
        self.splits[name], self.pixels[name] = self.splits[name][rows], self.pixels[name][rows]

    def _leave_out_conflicts(self) -> np.ndarray:
        train = self.train
        found = copies.conflicts(train.digests, train.labels)
        if not found:
            return train.places[:0]
        pairs = (" and ".join(map(train.samples.name, rows)) for rows in found)
        self.note(
            f"Conflicts, where the same image has different labels: {len(found):,}. They are left "
            f"out until each has one label: {some(pairs)}."
        )
        is_conflict = np.isin(np.arange(len(train)), np.concatenate(found))
        self._keep("train", ~is_conflict)
        return train.places[is_conflict]

    def _find_groups(self) -> dict[str, np.ndarray]:
        """The training images' groups come from those alone. Any other image joins one of them, or
        has a group that none of them has.
        """
        train, labels, count = self.train, self.train.labels, len(self.train)
        declared, certain = certain_groups([train])
        groups = copies.joined(
            certain, copies.copies_among(self.pixels["train"], self.channels, labels)
        )
        joins_alike = kind_of(labels).can_be_judged(labels, groups)
        if not joins_alike:
            groups = certain
            if kind_of(labels).can_be_judged(labels, groups):
                self.note(
                    "The images of a class are all near copies of each other. So the score holds "
                    "only for new images that are as much alike."
                )
        before, after = (len(np.unique(x)) for x in (declared, groups))
        self.has_copies = after < before
        #: What the page says of the groups, if there are any.
        self.grouping = (
            ""
            if after == count
            else (
                f"The {count:,} labelled images form {after:,} groups, by "
                + " and by ".join(
                    (["the data's group column"] if before < count else [])
                    + (["copies and variants"] if self.has_copies else [])
                )
                + ". Each group stays in one fold."
            )
        )
        others = (name for name in self.splits if name != "train")
        return {"train": groups, **{x: self._beside(groups, x, joins_alike) for x in others}}

    def _beside(self, train_groups: np.ndarray, name: str, joins_alike: bool) -> np.ndarray:
        parts, count = [self.train, self.splits[name]], len(self.train)
        together = certain_groups(parts)[1]
        if joins_alike:
            pixels = np.concatenate([self.pixels["train"], self.pixels[name]])
            alike = copies.copies_among(
                pixels, self.channels, np.concatenate([x.labels for x in parts])
            )
            together = copies.joined(together, alike)
        numbers = count + np.arange(len(together))
        numbers[together[:count]] = train_groups
        return numbers[together[count:]]

    def _leave_out_leaks(self, name: str) -> None:
        groups, images = self.groups[name], self.splits[name]
        leaks = np.isin(groups, self.groups["train"])
        if not leaks.any():
            return
        first = dict(zip(self.groups["train"].tolist(), self.train.places.tolist()))
        pairs = [(first[groups[n]], name, int(images.places[n])) for n in np.flatnonzero(leaks)]
        self.leaks += pairs
        self.note(
            f"Left out of the score of the {name} split: {leaks.sum():,} of its {len(groups):,} "
            "images, which are copies of training images or share a group with them. One is "
            f"{self.data.splits[name].name(pairs[0][2])}, like {self.data.train.name(pairs[0][0])}."
        )
        self._keep(name, ~leaks)
        self.groups[name] = groups[~leaks]

    def judge_of(self, name: str, rows: np.ndarray | slice = slice(None)) -> Judge:
        images, groups = self.splits[name][rows], self.groups[name][rows]
        chosen = images.samples.chosen
        return Judge(
            images.labels,
            self.data.classes,
            groups,
            self.counts,
            self.metric,
            images.samples.excluded,
            ~chosen
            if chosen is not None and LEAST_RANDOM <= (~chosen).sum() < len(chosen)
            else None,
            self.shares,
            self.catch,
        )

    def small_classes(self) -> np.ndarray:
        """The classes with one image or group, which no fold can both learn and score."""
        if not kind_of(self.train.labels).is_exclusive:
            return np.zeros(0, int)
        counts = groups_of_each_class(self.train.labels, self.groups["train"])
        return np.flatnonzero(counts == 1)


class Folds:
    """The images that score a fit's models: its validation split, or else its training images."""

    def __init__(
        self, evidence: Evidence, enough: int = ENOUGH_SCORED, own_val: bool = True
    ) -> None:
        self.evidence, groups = evidence, evidence.groups["train"]
        enough = min(enough, max(_LEAST_SCORED, _MOST_OUTPUTS // len(evidence.data.classes)))
        has_val = own_val and len(evidence.splits.get("val", ())) >= LEAST_OWN_VAL
        self.split = "val" if has_val else "train"
        if has_val:
            #: Of that split's images.
            self.rows = np.arange(len(evidence.splits["val"]))[: 2 * enough]
        else:
            labels = evidence.train.labels
            can_score = are_known(labels)
            if len(small := evidence.small_classes()):
                can_score &= ~np.isin(labels, small)
            if len(np.unique(groups[can_score])) < 2:
                raise UserError(
                    "two labelled images of some class are needed, in different groups and no "
                    "copies of each other, to score a model on. Label more."
                )
            self.rows = _first_groups(np.flatnonzero(can_score), groups, enough)
        self.scored = evidence.splits[self.split][self.rows]
        self.judge = evidence.judge_of(self.split, self.rows)
        chosen = self.scored.samples.chosen
        if chosen is not None and chosen.any() and self.judge.is_random is None:
            evidence.note(
                f"Fewer than {LEAST_RANDOM} labels that can be scored were picked at random, so "
                "all are used. A model picks hard images, so the score is too low. Label more "
                "with `ipumae label`."
            )

    def parts(self, usable: np.ndarray, most: int) -> list[Fold]:
        """The folds, as pairs of `usable` training rows and of the judge's rows to score.

        Many labels need few folds, since only some of them are scored.
        """
        if self.split == "val":
            return [Fold(np.flatnonzero(usable), np.arange(len(self.rows)))]
        groups, scored = self.evidence.groups["train"], self.rows[usable[self.rows]]
        share = (np.isin(groups, groups[scored]) & usable).sum() / usable.sum()
        count = most if share > 0.9 else min(most, math.ceil(share / _HELD_OUT - 0.05))
        strata = np.zeros(len(groups), int)
        strata[scored] = strata_of(self.evidence.train.samples.subset(scored))
        folds = folds_of(strata, groups, max(1, count), self.evidence.seed, scored, usable)
        return [Fold(x.learnt, np.searchsorted(self.rows, x.scored)) for x in folds]

    def basis(self, done: int, parts: Sequence[object]) -> str:
        """What a score rests on."""
        if self.split == "val":
            return "the validation split"
        basis = f"{done} of {len(parts)} folds"
        if done == len(parts):
            basis = "held-out training images" if done == 1 else f"{done}-fold cross-validation"
        return basis + (" of the random picks" if self.judge.is_random is not None else "")


def certain_groups(parts: Sequence[Images]) -> tuple[np.ndarray, np.ndarray]:
    """The groups that the data declares; and those joined by identical files and by variants."""
    declared = np.arange(sum(map(len, parts)))
    if parts[0].samples.groups is not None:
        declared = np.concatenate([np.asarray(x.samples.groups) for x in parts])
    names = copies.by_name([name for x in parts for name in x.samples.names])
    return declared, copies.joined(declared, names, np.concatenate([x.digests for x in parts]))


def _first_groups(rows: np.ndarray, groups: np.ndarray, enough: int) -> np.ndarray:
    """Up to `enough` of the rows, from as few of their first groups as will do."""
    names, first, sizes = np.unique(groups[rows], return_index=True, return_counts=True)
    order = first.argsort()
    count = max(_LEAST_GROUPS, 1 + int(np.searchsorted(np.cumsum(sizes[order]), enough)))
    return rows[np.isin(groups[rows], names[order[:count]])][:enough]
