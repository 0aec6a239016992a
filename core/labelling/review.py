"""`review`: suspect labels from out-of-fold predictions, and a varied choice of images to label."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from ...util.config.fitting import DATA_FLAGS
from ...util.config.labelling import ReviewSettings
from ...util.config.recipes import layers_of
from ...util.config.request import Request, merged
from ...util.data.choices import Choices
from ...util.data.dataset import DataSet
from ...util.data.listing import SourceTable
from ...util.data.opening import list_source
from ...util.data.samples import Samples
from ...util.data.splitting import lots_of
from ...util.data.strings import some
from ...util.errors import UserError
from ...util.io.run_folder import read_document
from ...util.report.next_table import path_of
from ...util.report.review_files import Case, Review, refuse_to_lose_labels
from ...util.tracking.log import quietly
from ..features.evidence import Evidence, Folds, Images
from ..features.folds import Fold
from ..features.workspace import Workspace
from ..fit.next_commands import absolute, stored_flags, wishes
from ..fit.search import Notes
from ..training.splits import facts_of, open_splits, open_whole, with_multi_label
from ..training.summary import is_solved_probe
from ..weights import Weights, load_weights
from .choice import Pick, are_kept, choose, in_checking_order, membership, refuse_without_example
from .embedding import Embedder
from .learner import Learner
from .pool import Pool, file_key
from .source import Source, first_start, on_one_device
from .suspects import suspicions

#: Of a larger pool or split, a seeded sample of this size is looked at.
_MOST_IMAGES = 10_000
_FOLDS = 5

log = logging.getLogger("ipumae")


def review(own: ReviewSettings, request: Request) -> None:
    folder = Path(own.output).expanduser()
    refuse_to_lose_labels(folder)
    request = on_one_device(request, "review")
    found = (_with_labels if own.data_path else _without_labels)(own, request, folder)
    found.write(folder, own.count, own.bom, own.find is not None)


def _without_labels(own: ReviewSettings, request: Request, folder: Path) -> Review:
    if own.find is not None:
        refuse_without_example(own.find, ())
    s, notes = request.settings, Notes()
    whole = Pool.open(own.unlabelled or "", s.nodata, Choices.of(s))
    pool = whole.to_label()
    facts = facts_of(s, DataSet(pool, None, None, ()), None)
    source, images = Source(first_start(own.weights, facts), request, facts), _drawn(pool, notes)
    with source.devices.leading():
        source.settle(images.samples)
        looks = source.look_at(images.samples, images.digests)
    embedding = Embedder(len(images), source.part_weights).add(*looks)
    free, lots = np.flatnonzero(embedding.is_readable), lots_of(images.samples.names)
    if not len(free):
        raise UserError(f"no image of {own.unlabelled} can be read. `ipumae check` says why.")
    picks = choose(embedding, lots, own.count, free[:0], free, seed=s.seed)
    if own.check:
        picks = [Pick(row, True) for row in in_checking_order(lots, free)[: own.count]]
    cases = [Case(images.samples, x.row, 0.0, None, x.is_random) for x in picks]
    flags = _next_fit(request, None, own, folder)
    data = DataSet(pool.subset([]), None, None, ())
    found = Review(data, [], cases, [], source.reader, notes.warnings, None, flags)
    return _with_groups(found, whole)


def _with_labels(own: ReviewSettings, request: Request, folder: Path) -> Review:
    reviewer = _Reviewer(request, own.weights, own.unlabelled)
    with quietly():
        choices = Choices.of(request.settings, shared=True, keeps_table=True)
        choices = choices.but(regression=reviewer.data.train.has_numbers)
        table = list_source(request.settings.data_path or "", choices).layout.table
        pool = own.unlabelled and Pool.open(own.unlabelled, request.settings.nodata, choices)
    found = Review(
        reviewer.data,
        reviewer.suspects(),
        reviewer.to_label(own),
        reviewer.duplicates(),
        reviewer.source.reader,
        reviewer.notes.warnings,
        table,
        _next_fit(reviewer.request, table, own, folder),
    )
    return _with_old_pool(_with_groups(found, pool), own, pool, choices) if pool else found


def _with_old_pool(review: Review, own: ReviewSettings, pool: Pool, choices: Choices) -> Review:
    """The next fit also learns from the unlabelled images that the last one had."""
    old = stored_flags(own.weights).get("unlabelled") if own.weights else None
    if not old or old == review.flags["unlabelled"] or not os.path.exists(old):
        return review
    with quietly():
        pools = [x.to_label() for x in (pool, Pool.open(old, review.reader.spec.nodata, choices))]
    files = dict.fromkeys(path_of(x, index) for x in pools for index in range(len(x)))
    if len(files) == len(pools[0]) or not all(os.path.isfile(path_of(x, 0)) for x in pools):
        return review
    return dataclasses.replace(review, pool=list(files))


def _with_groups(review: Review, pool: Pool) -> Review:
    """The new rows keep their groups, in the labels' own column of groups if there is one."""
    if not pool.groups:
        return review
    own = review.table.roles["group"] if review.table else ()
    heading = own[0] if own else pool.headings["group"]
    groups = [pool.groups.get(file_key(x.samples.name(x.place)), "") for x in review.to_label]
    flags = {**review.flags, "group_column": heading}
    return dataclasses.replace(review, more_columns={heading: groups}, flags=flags)


def _drawn(pool: Samples, notes: Notes) -> Images:
    if len(pool) > _MOST_IMAGES:
        notes.warn(f"The images to label come from a draw of {_MOST_IMAGES:,} of the pool.")
    return Images.of(pool, np.argsort(lots_of(pool.names), kind="stable")[:_MOST_IMAGES])


def _next_fit(
    request: Request, table: SourceTable | None, own: ReviewSettings, folder: Path
) -> dict[str, Any]:
    """The flags that read the filled-in table as these labels were read."""
    earlier = stored_flags(own.weights) if own.weights else {}
    s, pool, flags = request.settings, own.unlabelled, wishes(earlier)
    for name in (x for x in DATA_FLAGS if x in request.typed or x in ("regression", "multi_label")):
        is_of_the_source = name in ("image_root", "path_column", "label_column", "split_column")
        if not is_of_the_source and getattr(s, name) is not None:
            flags[name] = getattr(s, name)
    for role in ("label", "split") if table else ():
        asked, named = getattr(s, f"{role}_column"), table and table.roles[role]
        if table and asked and named != [table.path_column]:
            flags[f"{role}_column"] = named or asked
    if table and s.path_column:
        flags["path_column"] = table.path_column
    if pool and s.image_root:  # The pool may be a table that needs it.
        flags["image_root"] = os.path.abspath(s.image_root)
    if own.weights and not _has_classes(own.weights):
        flags["weights"] = absolute(own.weights)
    is_table = table and not Path(s.data_path or "").expanduser().is_dir()
    own_rows = str(folder / "label_next_all.csv") if is_table else s.data_path
    old_pool = earlier.get("unlabelled")
    pool = pool or (old_pool if old_pool != earlier.get("data_path") else None) or own_rows or ""
    flags["unlabelled"] = os.path.abspath(os.path.expanduser(pool))
    return {**flags, "output": os.path.abspath(folder / "fit")}


def _has_classes(reference: str) -> bool:
    """Such weights have learnt the labels so far, so they are no start for the next fit."""
    with quietly():
        weights = None if reference.lower() == "none" else load_weights(reference)
    return bool(weights and weights.spec.classes and not weights.published)


def _unbiased(reference: str, weights: Weights) -> Weights | None:
    """Weights whose features have not learnt these labels, where `weights` may have.

    A network that was trained on a wrong label puts that image among the wrong class, where no
    cross-validation of its features finds it.
    """
    if weights.published or not weights.spec.classes:
        return weights
    folder = Path(reference).expanduser()
    folder = folder if folder.is_dir() else folder.parent
    summary = read_document(folder / "summary.json")
    if summary.get("task") == "fit":
        if not (run := summary["leaderboard"][0]["scored_in"]):  # A head on frozen features.
            return weights
        folder = folder / run
        summary = read_document(folder / "summary.json")
    if is_solved_probe(summary):
        return weights
    if summary.get("task") == "finetune" and (folder / "config.yml").is_file():
        stored = merged(list(layers_of(str(folder), "finetune").values()))
        if stored.get("finetune") and not stored.get("reinitialise"):
            try:
                with quietly():
                    start = load_weights(stored["finetune"])
                return start if start.published or not start.spec.classes else None
            except UserError as error:
                log.info(f"The run's starting weights cannot be loaded: {error}")
    return weights if weights.spec.has_summary and not summary else None


class _Reviewer:
    def __init__(self, request: Request, reference: str | None, unlabelled: str | None) -> None:
        s, self.notes = request.settings, Notes()
        weights = load_weights(reference) if reference and reference.lower() != "none" else None
        trained = weights.spec if weights else None
        for kind in ("regression", "multi_label"):
            if getattr(trained, kind, False) and getattr(s, kind) is None:
                request = request.changed(**{kind: True})
        pool = unlabelled or (None if request.settings.multi_label else s.data_path)
        whole = open_whole(request.changed(unlabelled=unlabelled))
        self.request = request = with_multi_label(request, whole)
        splits = open_splits(request.changed(unlabelled=pool, val_split=0.0), whole, trained)
        assert splits.facts
        self.data, self.facts, self.seed = splits.data, splits.facts, s.seed
        unbiased = _unbiased(reference or "", weights) if weights else None
        start = unbiased or weights or first_start(reference, self.facts)
        self.source = Source(start, request, self.facts)
        self.parts = {n: Images.labelled(x, s.seed, _MOST_IMAGES) for n, x in whole.splits.items()}
        for name in (x for x, part in whole.splits.items() if len(part) > _MOST_IMAGES):
            self.notes.warn(f"Of the {name} split, {_MOST_IMAGES:,} images were drawn for review.")
        fed = self.source.reader.spec
        self.evidence = Evidence(whole, self.parts, fed, self.notes.warn, seed=s.seed)
        self.folds = Folds(self.evidence, _MOST_IMAGES, own_val=False)
        self.pool = self.evidence.train[:0]
        if self.data.pool is not None:
            self.pool = _drawn(self.data.pool, self.notes).new_beside(list(self.parts.values()))
        self._solve(is_biased=bool(weights and not unbiased))

    def _solve(self, is_biased: bool) -> None:
        """Each labelled image's outputs from a head that has not seen it."""
        evidence, source = self.evidence, self.source
        with source.devices.leading():
            source.settle(evidence.train.samples, self.pool.samples)
            self.looks = {
                name: source.look_at(images.samples, images.digests)
                for name, images in {**evidence.splits, "pool": self.pool}.items()
            }
        values = {name: self.looks[name][0] for name in evidence.splits}
        found, (pool, _, is_read) = self.looks["train"][2], self.looks["pool"]
        outputs = self._held_out(values, found, pool[is_read], part_weights=source.part_weights)
        if is_biased:
            self.notes.warn(
                "These weights may have learnt the wrong labels too, so their predictions are "
                "averaged with those from the pixels. Weights that saw no labels find more."
            )
            pixels = evidence.pixels
            more = self._held_out(pixels, found, pixels["train"][:0], rescale=False)
            outputs = {name: (x + more[name]) / 2 for name, x in outputs.items()}
        self.outputs = {
            name: np.where(self.looks[name][2][:, None], x, np.nan) for name, x in outputs.items()
        }

    def _held_out(
        self, values: dict[str, np.ndarray], found: np.ndarray, pool: np.ndarray, **more: Any
    ) -> dict[str, np.ndarray]:
        """The pool's soft targets would echo a wrong label, so these heads do without."""
        evidence, folds, row = self.evidence, self.folds, np.cumsum(found) - 1
        labels, groups = evidence.train.labels[found], evidence.groups["train"][found]
        count = len(self.data.classes)
        space = Workspace.of(values["train"][found], pool, labels, groups, count, **more)
        head = space.alone(space.every_row)
        outputs = {name: space.outputs(head, space.components(x)) for name, x in values.items()}
        parts = [Fold(row[x.learnt], row[folds.rows[x.scored]]) for x in folds.parts(found, _FOLDS)]
        outputs["train"][found] = space.held_out(space.alone, parts)
        return outputs

    def suspects(self) -> list[Case]:
        """The worst first."""
        parts, small = self.evidence.splits, self.evidence.small_classes()
        if len(small):
            names = some(self.data.classes[n] for n in small)
            self.notes.warn(f"Labels of a class with one image or group cannot be judged: {names}.")
        outputs = np.concatenate([self.outputs[name] for name in parts])
        labels = np.concatenate([x.labels for x in parts.values()])
        places = [(x.samples, index) for x in parts.values() for index in range(len(x))]
        groups = np.concatenate([self.evidence.groups[name] for name in parts])
        scores, suggested = suspicions(outputs, labels, self.data.classes, groups)
        return [
            Case(places[n][0], places[n][1], float(scores[n]), suggested[n])
            for n in np.argsort(-scores, kind="stable")
            if np.isfinite(scores[n])
        ]

    def to_label(self, own: ReviewSettings) -> list[Case]:
        train, first = self.evidence.train, len(self.evidence.train)
        looks = (np.concatenate(x) for x in zip(self.looks["train"], self.looks["pool"]))
        embedding = Embedder(first + len(self.pool), self.source.part_weights).add(*looks)
        readable = np.flatnonzero(embedding.is_readable)
        known, free = readable[readable < first], readable[readable >= first]
        if not len(free):
            return []
        groups = self.evidence.groups["train"][known]
        learner = Learner(embedding, known, train.labels[known], self.data.classes, groups)
        said, doubt = learner.suggestions()
        lots = np.r_[np.zeros(first, int), lots_of(self.pool.samples.names)]
        if own.find is not None:
            marks = learner.kind.targets(learner.labels, len(self.data.classes)) == 1
            refuse_without_example(
                own.find, list(itertools.compress(self.data.classes, marks.any(0)))
            )
            scores = membership(embedding, known, marks[:, self.data.classes.index(own.find)])
            picks = [Pick(row, False) for row in free[np.argsort(-scores[free])[: own.count]]]
        elif own.check:
            # Once a model has picked from the other images, those that are left are no fair sample.
            chosen = train.samples.chosen
            fair = free[are_kept(lots[free])] if chosen is not None and chosen.any() else free
            picks = [Pick(row, True) for row in in_checking_order(lots, fair)[: own.count]]
        else:
            picks = choose(embedding, lots, own.count, known, free, doubt, self.seed)
        # A suggestion would sway the label, and the score would then measure agreement.
        return [
            Case(
                self.pool.samples,
                x.row - first,
                0.0,
                None if x.is_random else said[x.row],
                x.is_random,
            )
            for x in picks
        ]

    def duplicates(self) -> list[list[tuple[str, Samples, int]]]:
        """Pairs of copies in different splits: each image's split, and where it is."""
        splits = self.data.splits
        return [
            [("train", splits["train"], ours), (name, splits[name], theirs)]
            for ours, name, theirs in self.evidence.leaks
        ]
