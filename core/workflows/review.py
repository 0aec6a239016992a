"""`review`: suspect labels from out-of-fold predictions, and a varied choice of images to label."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ...util.config.fitting import DATA_FLAGS
from ...util.config.recipes import layers_of
from ...util.config.request import Request, merged
from ...util.data.sources import Choices, Samples, take_labels
from ...util.data.sources.listing import SourceTable
from ...util.data.sources.opening import list_source
from ...util.data.sources.strings import some
from ...util.errors import UserError
from ...util.io.run_folder import read_document
from ...util.process.ranks import Ranks
from ...util.report.review_files import Case, Review, refuse_to_lose_labels
from ...util.tracking.log import quietly
from ..backends.choice import choose_device
from ..evaluation import neighbours, suspects
from ..features.evidence import Evidence, Folds, Images
from ..features.probe import Probe
from ..features.sources import as_source, part_weights, thumbnail_preprocessing
from ..inference.outputs import Outputs, in_fastest_precision
from ..training.splits import as_labelled, open_splits, open_whole
from ..weights import Weights, load_weights

#: Of a larger pool or split, a seeded sample of this size is looked at.
_MOST_IMAGES = 10_000
_FOLDS = 5

log = logging.getLogger("ipumae")


def review(
    request: Request, reference: str, unlabelled: str | None, count: int, output: str, bom: bool
) -> None:
    folder = Path(output).expanduser()
    refuse_to_lose_labels(folder)
    request, launch = choose_device(request)
    if launch.size > 1:
        raise UserError("review is a small job for one process: start it with no launcher.")
    weights = load_weights(reference)
    reviewer = _Reviewer(request, weights, _unbiased(reference, weights), unlabelled)
    with quietly():
        choices = Choices.of(request.settings, shared=True, keeps_table=True)
        choices = choices.but(regression=reviewer.data.train.has_numbers)
        table = list_source(request.settings.data_path or "", choices).layout.table
    found = Review(
        reviewer.data,
        reviewer.suspects(),
        reviewer.to_label(count),
        reviewer.duplicates(),
        reviewer.model.reader,
        reviewer.notes,
        table,
        _next_fit(reviewer.request, table, reference, unlabelled, folder),
    )
    found.write(folder, count, bom)


def _next_fit(
    request: Request, table: SourceTable | None, reference: str, pool: str | None, folder: Path
) -> dict[str, Any]:
    """The flags that read the filled-in table as these labels were read."""
    s, flags = request.settings, {}
    fit = Path(reference).expanduser()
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
    is_fit = read_document(fit / "summary.json").get("task") == "fit"
    is_table = table and not Path(s.data_path or "").expanduser().is_dir()
    flags["unlabelled"] = pool or (str(folder / "label_next_all.csv") if is_table else s.data_path)
    return {**flags, "output": str(fit if is_fit else folder / "fit")}


def _unbiased(reference: str, weights: Weights) -> Weights | None:
    """Weights whose features have not learnt these labels, where `weights` may have.

    A network that was trained on a wrong label puts that image among the wrong class, where no
    cross-validation of its features finds it.
    """
    if weights.published or not weights.spec.classes or weights.spec.has_summary:
        return weights
    folder = Path(reference).expanduser()
    folder = folder if folder.is_dir() else folder.parent
    summary = read_document(folder / "summary.json")
    if summary.get("task") == "fit":
        if not (run := summary["leaderboard"][0]["scored_in"]):  # A head on frozen features.
            return weights
        folder = folder / run
        summary = read_document(folder / "summary.json")
    if "logistic_c" in summary:  # A solved probe.
        return weights
    if summary.get("task") == "finetune" and (folder / "config.yml").is_file():
        stored = merged(list(layers_of(str(folder), "finetune").values()))
        if stored.get("finetune") and not stored.get("reinitialise"):
            try:
                with quietly():
                    start = load_weights(stored["finetune"])
                return start if start.published or not start.spec.classes else None
            except UserError as error:
                log.info(f"The run's starting weights are not to be had: {error}")
    return None


class _Reviewer:
    def __init__(
        self, request: Request, weights: Weights, unbiased: Weights | None, unlabelled: str | None
    ) -> None:
        s, trained = request.settings, weights.spec
        kinds = {"regression": trained.regression, "multi_label": trained.multi_label}
        request = request.changed(
            **{n: True for n, x in kinds.items() if x and getattr(s, n) is None}
        )
        pool = unlabelled or (None if request.settings.multi_label else s.data_path)
        whole = open_whole(request.changed(unlabelled=unlabelled))
        request = as_labelled(request, whole)
        splits = open_splits(request.changed(unlabelled=pool, val_split=0.0), whole, trained)
        assert splits.facts
        self.data, self.facts, self.seed = splits.data, splits.facts, s.seed
        self.notes: list[str] = []
        self.request = request
        request = request.changed(pixel_type="float32" if self.facts.deep else "uint8")
        with quietly():
            source = as_source(unbiased or weights, request, self.facts)
        self.model = Outputs(in_fastest_precision(request), Ranks(), source)
        self.parts = {n: Images.labelled(x, s.seed, _MOST_IMAGES) for n, x in whole.splits.items()}
        for name in (x for x, part in whole.splits.items() if len(part) > _MOST_IMAGES):
            self._note(f"Of the {name} split, {_MOST_IMAGES:,} images were drawn to be reviewed.")
        fed = thumbnail_preprocessing(request, self.facts)
        self.evidence = Evidence(whole, self.parts, fed, self._note, seed=s.seed)
        self.folds = Folds(self.evidence, _MOST_IMAGES, own_val=False)
        self.pool = self._new_images()
        self._solve(is_biased=unbiased is None)

    def _note(self, text: str) -> None:
        self.notes.append(text)
        log.warning(text)

    def _new_images(self) -> Images:
        pool = self.data.pool
        if pool is None:
            return self.evidence.train[:0]
        if len(pool) > _MOST_IMAGES:
            self._note(f"The images to label come from a draw of {_MOST_IMAGES:,} of the pool.")
        images = Images.of(pool, take_labels(pool, _MOST_IMAGES, self.seed))
        return images.new_beside(list(self.parts.values()))

    def _solve(self, is_biased: bool) -> None:
        """Each labelled image's outputs from a head that has not seen it, and the pool's."""
        evidence, spec = self.evidence, self.model.weights.spec
        with self.model.backend.in_use():
            features = {
                name: self.model.extractor(images.samples, images.digests)
                for name, images in {**evidence.splits, "pool": self.pool}.items()
            }
        found, pool = features["train"].found, features.pop("pool")
        self.pool, pool_values = self.pool[pool.found], pool.values[pool.found]
        values = {name: x.values for name, x in features.items()}
        self.probe = probe = self._probe(
            values, found, pool_values, part_weights=part_weights(spec)
        )
        outputs = self._held_out(probe, values, found)
        if is_biased:
            self._note(
                "These weights may have learnt the wrong labels too, so their predictions are "
                "averaged with those from the pixels. Weights that saw no labels find more."
            )
            pixels = evidence.pixels
            more = self._held_out(
                self._probe(pixels, found, pixels["train"][:0], rescale=False), pixels, found
            )
            outputs = {name: (x + more[name]) / 2 for name, x in outputs.items()}
        verdict = self.folds.judge.verdict(
            outputs["train"][self.folds.rows], probe.kind.is_balanced
        )
        assert verdict
        self.calibration = verdict.calibration
        self.outputs = {
            name: np.where(features[name].found[:, None], self.calibration(x), np.nan)
            for name, x in outputs.items()
        }

    def _probe(self, values: dict, found: np.ndarray, pool: np.ndarray, **more: object) -> Probe:
        evidence = self.evidence
        features = values["train"][found]
        labels, groups = evidence.train.labels[found], evidence.groups["train"][found]
        return Probe(features, pool, labels, groups, len(self.data.classes), **more)  # type: ignore[arg-type]

    def _held_out(self, probe: Probe, values: dict, found: np.ndarray) -> dict[str, np.ndarray]:
        """The pool's soft targets would echo a wrong label, so these heads do without."""
        head, row = probe.alone(np.arange(probe.count)), np.cumsum(found) - 1
        outputs = {name: probe.outputs(head, probe.components(x)) for name, x in values.items()}
        outputs["train"][:] = np.nan
        for rows, scored in self.folds.parts(found, _FOLDS):
            places = self.folds.rows[scored]
            outputs["train"][places] = probe.outputs(probe.alone(row[rows]), probe.x[row[places]])
        return outputs

    def suspects(self) -> list[Case]:
        """The worst first."""
        parts, small = self.evidence.splits, self.evidence.small_classes()
        if len(small):
            names = some(self.data.classes[n] for n in small)
            self._note(f"Labels of a class with one image or group cannot be judged: {names}.")
        outputs = np.concatenate([self.outputs[name] for name in parts])
        labels = np.concatenate([x.labels for x in parts.values()])
        places = [(x.samples, index) for x in parts.values() for index in range(len(x))]
        rows = np.flatnonzero(np.isfinite(outputs).all(1))
        scores, suggested = suspects.suspicion(outputs[rows], labels[rows])
        return [
            Case(places[rows[n]][0], places[rows[n]][1], float(scores[n]), suggested[n])
            for n in np.argsort(-scores, kind="stable")
        ]

    def to_label(self, count: int) -> list[Case]:
        """The most useful first."""
        probe = self.probe
        if not len(probe.pool):
            return []
        known, x = probe.x[: probe.count], probe.x[probe.count :]
        distance = neighbours.nearest(x, known, 1)[0][:, 0]
        rows = np.flatnonzero(
            distance > 0.01 * np.linalg.norm(known.std(0))
        )  # Else it is labelled.
        if not len(rows):
            return []
        outputs = self.calibration(probe.outputs(probe.alone(np.arange(probe.count)), x[rows]))
        if self.facts.target_scale:  # A number has no confidence, so novelty stands in.
            doubt, guesses = distance[rows] / distance.max(), outputs[:, 0]
        else:
            several = probe.labels.ndim == 2
            doubt = suspects.uncertainty(outputs, several)
            guesses = (outputs > 0).astype(np.int8) if several else outputs.argmax(1)
        chosen = neighbours.varied_choice(x[rows], doubt, count, self.seed)
        return [Case(self.pool.samples, int(rows[n]), float(doubt[n]), guesses[n]) for n in chosen]

    def duplicates(self) -> list[list[tuple[str, Samples, int]]]:
        """Pairs of copies in different splits: each image's split, and where it is."""
        splits = self.data.splits
        return [
            [("train", splits["train"], ours), (name, splits[name], theirs)]
            for ours, name, theirs in self.evidence.leaks
        ]
