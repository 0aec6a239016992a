"""Scoring a model on one split."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Iterator

import numpy as np
import torch

from ...util.config.settings import Settings
from ...util.config.spec import ModelSpec, Thresholds
from ...util.data.codecs.picture import BadImage
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.data.tables.class_parents import read_parents
from ...util.errors import UserError
from ...util.report.caveats import doubts, majority_name
from ...util.report.pictures import thumbnail
from ..backends.protocol import Tensors
from ..label_kinds import kind_of
from ..label_kinds.number import Number
from ..label_kinds.scoring import Batches, Scores, Task
from ..models import build
from .heatmaps import heatmaps
from .runner import Rows, Runner, refuse_if_none_read
from .scores import score_batches

#: Up to this many logits are kept for the scores' second pass. Beyond it the model runs again.
MOST_KEPT_LOGITS = 1 << 26
_MOST_HEATMAPS = 12
_SHOWN = ("acc1", "acc5", "balanced_acc", "map", "parent_acc", *Number.metrics)
log = logging.getLogger("ipumae")


class Scorer:
    def __init__(
        self, runner: Runner, classes: tuple[str, ...], s: Settings, thresholds: Thresholds = None
    ) -> None:
        """`thresholds` stand in for the network's own."""
        self.runner, self.classes, self.spec = runner, classes, runner.program.network.spec
        self.thresholds = thresholds or self.spec.classifier.thresholds
        self.metric, self.top_k = s.best_metric, tuple(sorted({1, 5, *s.top_k}))
        too_many = [k for k in s.top_k if k >= len(self.classes) and k not in (1, 5)]
        if too_many:
            raise UserError(
                f"--top_k {too_many[0]} is always right with {len(self.classes)} classes."
            )
        self.parents = read_parents(s.class_parents) if s.class_parents else None
        orphans = [c for c in self.classes if self.parents is not None and c not in self.parents]
        if orphans:
            raise UserError(f"{s.class_parents} gives no parent for {', '.join(orphans[:5])}.")

    def __call__(self, samples: Samples, weights: Tensors) -> Scored:
        """Each rank scores its share of the images, and all get the whole result."""
        ranks = self.runner.backend.ranks
        keeps = len(samples) * len(self.classes) <= MOST_KEPT_LOGITS
        seen: list[Rows] = []

        def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            is_first = not seen
            for rows in seen if seen and keeps else self.runner.stream(samples, weights):
                if is_first:
                    seen.append(rows if keeps else dataclasses.replace(rows, outputs=np.zeros(0)))
                yield rows.indices, self.spec.in_label_units(rows.outputs)

        scores = score_batches(batches, self._task(samples), ranks.gathered)
        shares = ranks.gathered([(rows.indices, rows.unreadable) for rows in seen])
        parts = [part for turn in zip(*shares) for part in turn]
        unreadable = [complaint for _, complaints in parts for complaint in complaints]
        self.runner.report(unreadable)
        refuse_if_none_read(len(samples), unreadable)
        return Scored(self, samples, np.concatenate([x for x, _ in parts]), scores, unreadable)

    def of_logits(self, samples: Samples, rows: Rows, batches: Batches | None = None) -> Scored:
        """Scores outputs that every rank has already: `batches`, or else those of `rows`."""
        given = batches or (lambda: [(rows.indices, rows.outputs)])
        scores = score_batches(given, self._task(samples))
        return Scored(self, samples, rows.indices, scores, rows.unreadable)

    def _task(self, samples: Samples) -> Task:
        labels, thresholds = np.asarray(samples.labels), self.thresholds
        return Task(labels, self.classes, self.top_k, self.parents, samples.excluded, thresholds)


class Scored:
    def __init__(
        self,
        scorer: Scorer,
        split: Samples,
        read: np.ndarray,
        scores: Scores,
        unreadable: list[str],
    ) -> None:
        self.scorer, self.split, self.scores, self.unreadable = scorer, split, scores, unreadable
        #: Those that could be read.
        self.samples = split.subset(read)
        self.summary: dict[str, Any] = {
            **scores.summary,
            **kind_of(np.asarray(split.labels)).beside_constant(scores, scorer.metric),
            "unreadable": len(unreadable),
            "measured_on": int(self.samples.fingerprint()[:12], 16),
        }

    def details(self, split: str, step: int, weights: Tensors | None = None) -> dict[str, Any]:
        """The content of scores.json. With the weights, the first mistakes get heat maps."""
        scorer = self.scorer
        reader, device = scorer.runner.reader, scorer.runner.backend.torch_device
        shown = details(self.scores, self.split, reader, scorer.spec, weights, device)
        shown["classes"] = scorer.classes
        return {"split": split, "step": step, **shown, "unreadable": self.unreadable}

    def warn_of_doubts(self, title: str) -> None:
        for doubt in doubts(self.summary):
            log.warning(f"{title}: {doubt}")

    def __str__(self) -> str:
        s = self.summary
        names = dict.fromkeys([*_SHOWN, self.scorer.metric or "loss", "loss"])
        parts = [f"{name} {_shown(name, s[name])}" for name in names if s.get(name) is not None]
        if self.scorer.metric and s.get(self.scorer.metric, 0) is None:
            parts.append(f"{self.scorer.metric} undefined")
        missing = f" ({len(self.unreadable):,} more were unreadable)" if self.unreadable else ""
        idle = f"; no better than {majority_name(s)}" if s["beats_majority"] is False else ""
        return f"{', '.join(parts)} on {s['n']:,} images{missing}{idle}"


def _shown(metric: str, value: float) -> str:
    if metric in Number.metrics:
        return f"{value:.4g}"
    return f"{value:.4f}" if metric == "loss" else f"{value:.2f}%"


def details(
    scores: Scores,
    samples: Samples,
    reader: Reader,
    spec: ModelSpec,
    weights: Tensors | None,
    device: torch.device | str,
    maps: int = _MOST_HEATMAPS,
) -> dict[str, Any]:
    """Each class's scores, and pictures of the mistakes. Up to `maps` of them get heat maps."""
    shown, mapped = [], []
    for number, mistake in enumerate(map(dict, scores.mistakes)):
        index = mistake.pop("index")
        shown.append({"path": samples.name(index), **mistake, "picture": None})
        try:
            image = np.array(reader.evaluation(samples.without_retry().read(index)))
        except (BadImage, OSError):
            continue
        shown[-1]["picture"] = thumbnail(image)
        if weights and number < min(maps, _MOST_HEATMAPS):
            named = mistake["label" if mistake["predicted"] is None else "predicted"]
            output = named if scores.per_class else 0
            if output < len(spec.classes):
                mapped.append((shown[-1], image, output))
    if mapped:
        entries, images, outputs = zip(*mapped)
        heats = heatmaps(build(spec, weights).to(device), np.stack(images), outputs)
        for entry, image, heat in zip(entries, images, heats):
            entry["heatmap"] = thumbnail(image, heat)
    return {
        "classes": spec.classes,
        "per_class": scores.per_class,
        "confusion": scores.confusion,
        "mistakes": shown,
        **({} if scores.per_class else {"points": scores.points}),
    }
