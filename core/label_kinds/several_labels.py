"""Several labels an image: labels are [images, classes] of 1 and 0, with -1 for unknown."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...util.config.spec import Thresholds
from .kind import LEAST_CHANCE, LINK_SCALES, ClassKind, Link, log_odds_against
from .ranking import Gather, rank_scores
from .scoring import (
    Batches,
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
)


class SeveralLabels(ClassKind):
    description, asked_by = "several labels", "--multi_label"
    flag, loss = "multi_label", "bce"
    metrics = ("map", "acc1", "balanced_acc", "macro_f1", "auroc")

    @staticmethod
    def matches(labels: np.ndarray) -> bool:
        return labels.ndim == 2

    def targets(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        """An unknown label is taken to be as likely as that label is."""
        return np.where(labels < 0, _shares(labels), labels).astype(np.float32)

    def beliefs(self, outputs: np.ndarray) -> np.ndarray:
        """Each logit's sigmoid."""
        with np.errstate(invalid="ignore", over="ignore"):
            return np.exp(-np.logaddexp(0, -outputs))

    def chances(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, chances: Tensor, thresholds: Thresholds) -> Tensor:
        return (chances >= torch.tensor(thresholds or 0.5, dtype=chances.dtype)).long()

    def marks(self, answers: Tensor, classes: int) -> Tensor:
        return answers > 0

    def chance_of(self, answers: Tensor, chances: Tensor) -> Tensor:
        return torch.where(answers > 0, chances, 1 - chances).prod(1)

    def leads(self, logits: Tensor) -> Tensor:
        """A label has no rival."""
        return logits

    def threshold_shifts(self, thresholds: Sequence[float | None]) -> np.ndarray | None:
        return log_odds_against(thresholds)

    def names(self, label: np.ndarray, classes: Sequence[str]) -> tuple[str, ...]:
        return tuple(itertools.compress(classes, label))

    def choices(self, logits: np.ndarray) -> np.ndarray:
        chances = self.beliefs(logits)
        return np.stack([1 - chances, chances], axis=-1)

    def answers(self, outputs: np.ndarray, thresholds: Thresholds = None) -> np.ndarray:
        if thresholds:
            return self.at_thresholds(self.beliefs(outputs), thresholds).astype(np.int8)
        return (outputs > 0).astype(np.int8)

    def agree(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return ((answers == labels) | (labels < 0)).all(1)

    def counts(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        return (labels > 0).sum(0)

    def losses(self, outputs: np.ndarray, labels: np.ndarray, noise: float = 0.0) -> np.ndarray:
        targets, known = np.clip(labels, noise, 1 - noise), labels >= 0
        return ((np.logaddexp(0, outputs) - targets * outputs) * known).sum(1) / known.sum(1)

    def constant_outputs(self, labels: np.ndarray, outputs: int) -> np.ndarray:
        return np.log(_shares(labels)) - np.log1p(-_shares(labels))

    def by_own_standard(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        odds = self.constant_outputs(labels, logits.shape[1])
        return logits - np.where((odds < 0) == (labels > 0), odds, 0)

    def suspicion(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """An image is as suspect as its worst label."""
        return (np.abs(self.beliefs(outputs) - labels) * (labels >= 0)).max(1)

    def margins(self, chances: np.ndarray, rarity: np.ndarray) -> np.ndarray:
        return ((1 - np.abs(2 * chances - 1)) * rarity).max(1)

    def recall_over_chance(self, logits: np.ndarray, labels: np.ndarray) -> float:
        is_right, cases = (logits > 0) == labels, labels + 2 * np.arange(labels.shape[1])
        recalls = [is_right[(cases == n) & (labels >= 0)].mean() for n in set(cases[labels >= 0])]
        return 2 * float(np.mean(recalls)) - 1

    def link(
        self, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[float, Link]:
        """As in Fisher's discriminant, the odds are the label's own half-way between the means."""
        shares, known = _shares(labels), labels >= 0
        yes, no = (((labels == x) * values).sum(0) + shares for x in (1, 0))
        middle = (yes / ((labels == 1).sum(0) + 1) + no / ((labels == 0).sum(0) + 1)) / 2
        links = [Link(x, np.log(shares / (1 - shares)) - x * middle) for x in LINK_SCALES]
        wrong = (np.abs(self.beliefs(link(values)) - labels)[known] for link in links)
        losses = [float(-np.log(1 + LEAST_CHANCE - chance).mean()) for chance in wrong]
        return min(losses), links[np.argmin(losses)]

    def sharpened(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        soft = np.square(beliefs) / (np.square(beliefs) + np.square(1 - beliefs))
        return soft, np.square(np.maximum(soft, 1 - soft).mean(1)) / 2

    def scores(self, batches: Batches, task: Task, gather: Gather) -> Scores:
        count, parts, positives = len(task.classes), [], []
        tallies = np.zeros((4, count), np.int64)

        def blocks() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
            for rows, logits in labelled_blocks(batches, task):
                labels, broken = task.labels[rows], bar_excluded(rows, logits, task)
                logits[broken] = np.where(labels[broken] == 1, -np.inf, np.inf)
                yield rows, logits, labels, broken

        for rows, logits, labels, broken in blocks():
            known, truth, each = labels >= 0, labels == 1, np.arange(len(rows))
            given = (self.answers(logits, task.thresholds) > 0) & known
            against, wrong = np.where(truth, -logits, logits).astype(np.float64), given != truth
            worst = np.where(wrong, against, -np.inf).argmax(1)
            tallies += np.stack([x.sum(0) for x in (truth, given, given & truth, known)])
            positives.append((np.nonzero(truth)[1], logits[truth]))
            loss = np.where(known, np.logaddexp(0, against), 0).sum(1)
            parts.append({"row": rows, "broken": broken, "wrong": wrong.any(1), "loss": loss})
            parts[-1].update(worst=worst, margin=against[each, worst])

        facts = joined(parts, gather)
        support, said, hits, labelled = np.sum(gather(tallies), axis=0)
        columns, values = map(
            np.concatenate, zip(*(x for share in gather(positives) for x in share))
        )
        negatives = (np.where(labels == 0, logits, np.nan) for _, logits, labels, _ in blocks())
        areas, precisions = rank_scores(columns, values, negatives, count, gather)
        others, total_loss, n = labelled - support, float(facts["loss"].sum()), len(facts["row"])
        both = (support > 0) & (others > 0)
        per_class = class_scores(task.classes, support, said, hits)
        summary = {
            "n": n,
            "loss": total_loss / int(labelled.sum()) if n and math.isfinite(total_loss) else None,
            "acc1": percent((~facts["wrong"]).sum(), n),
            "map": macro_mean(precisions),
            "balanced_acc": finite_mean(
                50 * (hits[both] / support[both] + 1 - (said - hits)[both] / others[both])
            ),
            "macro_f1": macro_mean(entry["f1"] for entry in per_class),
            "auroc": macro_mean(areas),
        }
        mistakes, chances = [], self.beliefs(facts["margin"])
        for at in most_confident(facts["margin"], facts["wrong"] & ~facts["broken"]):
            row, column = facts["row"][at], int(facts["worst"][at])
            label, predicted = (column, None) if task.labels[row, column] == 1 else (None, column)
            mistakes.append(mistake_record(row, label, predicted, float(chances[at])))
        return Scores(summary, per_class, [], mistakes)

    def beside_constant(self, scores: Scores, metric: str | None) -> dict[str, Any]:
        balanced = scores.summary["balanced_acc"]
        varied = balanced is not None
        return {"labels_vary": varied, "beats_majority": balanced > 50 if varied else None}


def _shares(labels: np.ndarray) -> np.ndarray:
    """Of the images that have each label, counting half an image more."""
    return ((labels > 0).sum(0) + 0.5) / ((labels >= 0).sum(0) + 1)
