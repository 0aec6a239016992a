"""One class an image: labels are class indices [images], with -1 for an unknown one."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...util.config.spec import Thresholds
from .kind import LEAST_CHANCE, LINK_SCALES, ClassKind, Link, log_odds_against
from .ranking import Gather, rank_scores
from .scoring import (
    Batches,
    Columns,
    Scores,
    Task,
    bar_excluded,
    class_scores,
    finite_mean,
    joined,
    labelled_blocks,
    macro_mean,
    mistake_record,
    most_confident,
    percent,
    wilson,
)

_CALIBRATION_BINS = 15
_BELOW_ANY_LOGIT = -1e30
#: A model that is judged by one of these may rightly give up accuracy for its rare classes.
_OVER_CLASSES = ("balanced_acc", "macro_f1", "auroc")


class OneClass(ClassKind):
    description = asked_by = "one label an image"
    loss, is_exclusive = "ce", True
    metrics = ("acc1", "balanced_acc", "macro_f1", "auroc")
    further_metrics = ("loss", "ece", "acc5", "parent_acc")

    @staticmethod
    def matches(labels: np.ndarray) -> bool:
        return labels.ndim == 1

    def targets(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        return (labels[:, None] == np.arange(outputs)).astype(np.float32)

    def beliefs(self, outputs: np.ndarray) -> np.ndarray:
        """The softmax. A logit of minus infinity gives 0."""
        with np.errstate(invalid="ignore", over="ignore"):
            weights = np.exp(outputs - outputs.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True)

    def chances(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def decide(self, chances: Tensor, thresholds: Thresholds) -> Tensor:
        if not thresholds:
            return chances.argmax(1)
        each = (None, *thresholds) if len(thresholds) == 1 else thresholds
        has_one = torch.tensor([float(x is not None) for x in each], dtype=chances.dtype)
        is_met = chances >= torch.tensor([x or 0.0 for x in each], dtype=chances.dtype)
        return (chances + has_one * (4 * is_met.to(chances.dtype) - 2)).argmax(1)

    def marks(self, answers: Tensor, classes: int) -> Tensor:
        return answers[:, None] == torch.arange(classes)

    def chance_of(self, answers: Tensor, chances: Tensor) -> Tensor:
        return chances.gather(1, answers[:, None])[:, 0]

    def leads(self, logits: Tensor) -> Tensor:
        is_best = self.marks(logits.argmax(1), int(logits.shape[1]))
        best = logits.max(1, keepdim=True).values
        second = logits.masked_fill(is_best, _BELOW_ANY_LOGIT).max(1, keepdim=True).values
        return logits - torch.where(is_best, second, best)

    def threshold_shifts(self, thresholds: Sequence[float | None]) -> np.ndarray | None:
        """None for three classes or more, where a threshold bends the boundary."""
        return np.append(0.0, log_odds_against(thresholds)) if len(thresholds) == 1 else None

    def names(self, label: np.ndarray, classes: Sequence[str]) -> tuple[str, ...]:
        return (classes[int(label)],)

    def choices(self, logits: np.ndarray) -> np.ndarray:
        return self.beliefs(logits)

    def answers(self, outputs: np.ndarray, thresholds: Thresholds = None) -> np.ndarray:
        if thresholds:
            return self.at_thresholds(self.beliefs(outputs), thresholds)
        return outputs.argmax(1)

    def counts(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        return np.bincount(labels[labels >= 0], minlength=outputs)

    def losses(self, outputs: np.ndarray, labels: np.ndarray, noise: float = 0.0) -> np.ndarray:
        shifted = outputs - outputs.max(1, keepdims=True)
        own = shifted[np.arange(len(labels)), labels]
        return np.log(np.exp(shifted).sum(1)) - (1 - noise) * own - noise * shifted.mean(1)

    def constant_outputs(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        counts = self.counts(labels, outputs) + 0.5
        return np.log(counts / counts.sum())

    def by_own_standard(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        shares = self.constant_outputs(labels, logits.shape[1])
        return logits - np.maximum(shares - shares[labels, None], 0)

    def suspicion(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return 1 - self.confidence(self.beliefs(outputs), labels)

    def margins(self, chances: np.ndarray, rarity: np.ndarray) -> np.ndarray:
        likeliest = np.argpartition(-chances, 1, axis=1)[:, :2]
        first, second = np.take_along_axis(chances, likeliest, 1).T
        return (1 - first + second) * rarity[likeliest].max(1)

    def recall_over_chance(self, logits: np.ndarray, labels: np.ndarray) -> float:
        recalls = [(logits[labels == n].argmax(1) == n).mean() for n in np.unique(labels)]
        return (sum(recalls) - 1) / (len(recalls) - 1) if len(recalls) > 1 else recalls[0]

    def strata(self, labels: np.ndarray, folds: int) -> np.ndarray:
        return labels

    def can_be_judged(self, labels: np.ndarray, groups: np.ndarray) -> bool:
        return (groups_of_each_class(labels, groups) > 1).sum() > 1

    def balancing(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each class weighs the same in the fit. No image's class is changed to that end."""
        mass = weights @ targets
        return weights * (targets @ (mass[mass > 0].mean() / np.maximum(mass, 1e-9)))

    def link(
        self, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[float, Link]:
        """With far more features than images, weights do not stop ridge from favouring the common
        classes. So the values are first centred on the mean of the classes' means.
        """
        centre = np.average(values, 0, weights)
        apart = np.ascontiguousarray((values - centre).T)  # Sums over few classes are faster so.
        apart -= apart.max(0)
        own = apart[labels, np.arange(len(labels))]
        chances = np.stack([np.exp(x * own) / np.exp(x * apart).sum(0) for x in LINK_SCALES])
        losses = np.average(-np.log(chances + LEAST_CHANCE), axis=1, weights=weights)
        scale = LINK_SCALES[losses.argmin()]
        return losses.min(), Link(scale, -scale * centre)

    def sharpened(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squares = np.square(beliefs)
        squares /= squares.sum(1, keepdims=True)
        return squares, np.square(squares.max(1))

    def with_pool(self, penalty: float, link: Link) -> tuple[float, Link]:
        """Sharp targets for many images need the same small penalty, however hard the task."""
        return 0.2, Link(8.0)

    def scores(self, batches: Batches, task: Task, gather: Gather) -> Scores:
        classes, count = task.classes, len(task.classes)
        facts = joined([_columns(*block, task) for block in labelled_blocks(batches, task)], gather)
        rows, broken, predicted, place = (facts[x] for x in ("row", "broken", "predicted", "place"))
        labels, n, right = task.labels[rows].astype(np.int64), len(rows), place == 0
        confidence = np.where(broken, 1.0, np.exp(facts["said"]))

        def negatives() -> Iterator[np.ndarray]:
            for part, logits in labelled_blocks(batches, task):
                log_chances, is_broken = _log_chances(part, logits, task)
                log_chances[is_broken] = np.inf
                log_chances[np.arange(len(part)), task.labels[part]] = np.nan
                yield log_chances

        areas, _ = rank_scores(labels, facts["own"], negatives(), count, gather)
        per_class = class_scores(
            classes,
            support=np.bincount(labels, minlength=count),
            given=np.bincount(predicted[~broken], minlength=count),
            hits=np.bincount(labels[right], minlength=count),
        )
        summary: dict[str, Any] = {"n": n, "loss": finite_mean(-facts["own"])}
        for k in sorted({1, *(k for k in task.top_k if k < count)}):
            summary[f"acc{k}"] = percent((place < k).sum(), n)
        summary["acc1_low"], summary["acc1_high"] = wilson(int(right.sum()), n)
        summary["balanced_acc"] = macro_mean(entry["recall"] for entry in per_class)
        summary["macro_f1"] = macro_mean(entry["f1"] for entry in per_class)
        summary["auroc"] = macro_mean(areas)
        summary["ece"] = _calibration_error(confidence, right)
        if (parents := task.parents) is not None:
            # A class with no parent stands alone, even where a parent has the same name.
            families = [
                f"parent {parents[name]}" if name in parents else f"class {name}"
                for name in classes
            ]
            family = np.unique(families, return_inverse=True)[1]
            summary["parent_acc"] = percent(
                ((family[predicted] == family[labels]) & ~broken).sum(), n
            )

        cells, counts = np.unique((labels * count + predicted)[~broken], return_counts=True)
        confusion = np.stack([cells // count, cells % count, counts], axis=1).tolist()
        mistakes = [
            mistake_record(rows[row], int(labels[row]), int(predicted[row]), float(confidence[row]))
            for row in most_confident(facts["said"], ~right & ~broken)
        ]
        return Scores(summary, per_class, confusion, mistakes)

    def beside_constant(self, scores: Scores, metric: str | None) -> dict[str, Any]:
        s, supports = scores.summary, [x["support"] for x in scores.per_class if x["support"]]
        if len(supports) < 2:
            return {"balanced_acc": None, "labels_vary": False, "beats_majority": None}
        majority = 100 * max(supports) / s["n"]
        finds_rare = metric in _OVER_CLASSES and s["balanced_acc"] > 100 / len(supports) + 1e-9
        beats = s["acc1"] > majority or finds_rare
        return {"majority_acc1": majority, "labels_vary": True, "beats_majority": beats}


def groups_of_each_class(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A class needs two: one to learn from, and one to be scored."""
    return np.bincount(np.unique(np.c_[labels, groups][labels >= 0], axis=0)[:, 0])


def _columns(rows: np.ndarray, logits: np.ndarray, task: Task) -> Columns:
    """`own` and `said` are log probabilities, and `place` counts the classes above the label."""
    log_chances, broken = _log_chances(rows, logits, task)
    labels, each, count = task.labels[rows], np.arange(len(rows)), len(task.classes)
    own, mark = np.where(broken, -np.inf, log_chances[each, labels]), logits[each, labels, None]
    earlier = np.arange(count) < labels[:, None]  # A tie goes to the first, as in argmax.
    is_above = (logits > mark) | ((logits == mark) & earlier)
    predicted, place = logits.argmax(1), np.count_nonzero(is_above, axis=1)
    if task.thresholds:  # The answer comes first, and the others follow by their probabilities.
        predicted = OneClass().at_thresholds(np.exp(log_chances), task.thresholds)
        place = np.where(predicted == labels, 0, place + ~is_above[each, predicted])
    place[np.isneginf(own)] = count
    said = log_chances[each, predicted]
    found = {"predicted": predicted, "place": place, "own": own, "said": said}
    return {"row": rows, "broken": broken, **found}


def _log_chances(rows: np.ndarray, logits: np.ndarray, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The log softmax in float64, and which samples are broken. It changes `logits`."""
    broken = bar_excluded(rows, logits, task) | np.isneginf(logits).all(1)
    logits[broken] = 0
    shifted = logits - logits.max(1, keepdims=True).astype(np.float64)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted, broken


def _calibration_error(confidence: np.ndarray, right: np.ndarray) -> float | None:
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(np.int64)
    return percent(np.abs(np.bincount(bins, right - confidence, 1)).sum(), len(right))
