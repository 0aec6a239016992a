"""`review`: suspect labels from out-of-fold predictions, and a varied choice of images to label."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from ...util.config.architecture import choose_spec
from ...util.config.recipes import layers_of
from ...util.config.request import Request, merged
from ...util.data.fields import are_known
from ...util.data.sources import Samples, take_labels
from ...util.errors import UserError
from ...util.io.run_folder import read_document
from ...util.process.ranks import Ranks
from ...util.report.review_files import Case, Review, refuse_to_lose_labels
from ...util.tracking.log import quietly
from ..backends.choice import choose_device
from ..evaluation import calibration, neighbours, suspects
from ..evaluation.logistic import solve
from ..inference.outputs import Outputs
from ..training.splits import as_labelled, open_splits, open_whole
from ..weights import Weights, adapt, load_weights
from .fit.evidence import pixels_by_image

#: Of a larger pool or split, a seeded sample of this size is looked at.
_MOST_IMAGES = 10_000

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
    reviewer = _Reviewer(request, weights, unlabelled)
    found = Review(
        reviewer.data,
        reviewer.suspects(*_unbiased(reference, weights)),
        reviewer.to_label(count),
        reviewer.duplicates(),
        reviewer.model.reader,
        reviewer.notes,
    )
    found.write(folder, count, bom)


def _unbiased(reference: str, weights: Weights) -> tuple[Weights | None, bool]:
    """Weights that have not learnt these labels, where `weights` may have; and if there are any.

    A network that was trained on a wrong label puts that image among the wrong class, where no
    cross-validation of its features finds it.
    """
    if weights.published or not weights.spec.classes:
        return None, True
    folder = Path(reference).expanduser()
    folder = folder if folder.is_dir() else folder.parent
    summary = read_document(folder / "summary.json")
    if "logistic_c" in summary:  # A solved probe.
        return None, True
    if probe := summary.get("task") == "fit" and summary["curve"].get("name"):
        with quietly():
            return load_weights(str(folder / "stages" / probe)), True
    if summary.get("task") == "finetune" and (folder / "config.yml").is_file():
        stored = merged(list(layers_of(str(folder), "finetune").values()))
        if stored.get("finetune") and not stored.get("reinitialise"):
            try:
                with quietly():
                    start = load_weights(stored["finetune"])
                    if start.published or not start.spec.classes:
                        return Weights(weights.spec, adapt(start, weights.spec, 0)), True
            except UserError as error:
                log.info(f"The run's starting weights are not to be had: {error}")
    return None, False


class _Reviewer:
    def __init__(self, request: Request, weights: Weights, unlabelled: str | None) -> None:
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
        self.request = request.changed(pixel_type="float32" if splits.facts.deep else "uint8")
        self.data, self.seed = splits.data, s.seed
        self.notes: list[str] = []
        spec = choose_spec(request, trained, splits.facts)
        self.knows_classes = trained.classes == spec.classes and not trained.regression
        with quietly():
            self.model = Outputs(self.request, Ranks(), Weights(spec, adapt(weights, spec, s.seed)))
        self.parts = {
            name: part.subset(take_labels(part, _MOST_IMAGES, s.seed))
            for name, part in self.data.splits.items()
        }
        for name in (x for x, part in self.data.splits.items() if len(part) > _MOST_IMAGES):
            self._note(f"Of the {name} split, {_MOST_IMAGES:,} images were drawn to be reviewed.")
        fed = spec.preprocessing
        self.pixels = {name: pixels_by_image(part, fed) for name, part in self.parts.items()}

    def _note(self, text: str) -> None:
        self.notes.append(text)
        log.warning(text)

    def suspects(self, untrained: Weights | None, is_unbiased: bool) -> list[Case]:
        """The worst first."""
        model = Outputs(self.request, Ranks(), untrained) if untrained else self.model
        outputs = self._held_out({name: model.features(part) for name, part in self.parts.items()})
        if not is_unbiased:
            self._note(
                "These weights may have learnt the wrong labels too, so their predictions are "
                "averaged with those from the pixels. Weights that saw no labels find more."
            )
            outputs = (outputs + self._held_out(self.pixels, rescale=False)) / 2
        labels = np.concatenate([np.asarray(part.labels) for part in self.parts.values()])
        places = [(part, index) for part in self.parts.values() for index in range(len(part))]
        rows = np.flatnonzero(np.isfinite(outputs).all(1))
        scores, suggested = suspects.suspicion(outputs[rows], labels[rows])
        return [
            Case(places[rows[n]][0], places[rows[n]][1], float(scores[n]), suggested[n])
            for n in np.argsort(-scores, kind="stable")
        ]

    def _solved(self, features: np.ndarray, rescale: bool = True) -> Any:
        """A calibrated head, whose `held_out` has a row for every training image."""
        train = self.parts["train"]
        usable = np.isfinite(features).all(1) & are_known(np.asarray(train.labels))
        read = train.subset(usable)
        labels, classes = np.asarray(read.labels), len(self.data.classes)
        found = solve(features[usable], labels, read.groups, classes, self.seed, rescale)
        if found.held_out is None:
            raise UserError("review needs two labelled images of some class, in different groups.")
        divisor = calibration.temperature(found.held_out, labels)
        held_out = np.full((len(train), classes), np.nan)
        held_out[usable] = found.held_out / divisor
        weight, bias = found.weight / divisor, found.bias / divisor
        return dataclasses.replace(found, weight=weight, bias=bias, held_out=held_out)

    def _held_out(self, features: dict[str, np.ndarray], rescale: bool = True) -> np.ndarray:
        head = self._solved(features["train"], rescale)
        return np.concatenate(
            [
                head.held_out if n == "train" else x @ head.weight.T + head.bias
                for n, x in features.items()
            ]
        )

    def to_label(self, count: int) -> list[Case]:
        """The most useful first."""
        pool = self.data.pool
        if pool is None:
            return []
        if len(pool) > _MOST_IMAGES:
            pool = pool.subset(take_labels(pool, _MOST_IMAGES, self.seed))
            self._note(f"The images to label come from a draw of {_MOST_IMAGES:,} of the pool.")
        known, features = self.model.features(self.parts["train"]), self.model.features(pool)
        readable = np.flatnonzero(np.isfinite(features).all(1))
        others = known[np.isfinite(known).all(1)]
        distance = neighbours.nearest(features[readable], others, 1)[0][:, 0]
        is_new = distance > 0.01 * np.linalg.norm(others.std(0))  # Else it is labelled already.
        rows, distance = readable[is_new], distance[is_new]
        if not len(rows):
            return []
        outputs = self._outputs(features[rows], known)
        if self.request.settings.regression:  # A number has no confidence, so novelty stands in.
            doubt, guesses = distance / distance.max(), outputs[:, 0]
        else:
            several = bool(self.request.settings.multi_label)
            doubt = suspects.uncertainty(outputs, several)
            guesses = (outputs > 0).astype(np.int8) if several else outputs.argmax(1)
        chosen = neighbours.varied_choice(features[rows], doubt, count, self.seed)
        return [Case(pool, int(rows[n]), float(doubt[n]), guesses[n]) for n in chosen]

    def _outputs(self, features: np.ndarray, known: np.ndarray) -> np.ndarray:
        """From the weights' own head, if it is for these classes."""
        if self.knows_classes:
            tensors, head = self.model.weights.tensors, self.model.network.head_name
            weight, bias = tensors[f"{head}.weight"].flatten(1), tensors[f"{head}.bias"]
            return features @ weight.numpy().T + bias.numpy()
        solved = self._solved(known)
        return features @ solved.weight.T + solved.bias

    def duplicates(self) -> list[list[tuple[str, Samples, int]]]:
        """Pairs of near-duplicates in different splits: each image's split, and where it is."""
        places = [(name, part, n) for name, part in self.parts.items() for n in range(len(part))]
        if len(self.parts) < 2:
            return []
        pixels = np.nan_to_num(np.concatenate(list(self.pixels.values())))
        pairs = neighbours.near_duplicates(pixels, np.array([name for name, _, _ in places]))
        found = [[places[index] for index in pair] for pair in pairs]
        if found:
            names = " and ".join(part.name(index) for _, part, index in found[0])
            self._note(
                f"Pairs of near-duplicates across splits, which flatter the scores: "
                f"{len(found):,}. The first is {names}."
            )
        return found
