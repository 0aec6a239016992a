"""Scoring a classifier on one split."""

from __future__ import annotations

from dataclasses import replace
from .regression_scores import METRICS
from typing import Any, Mapping

from ...util.config.settings import Settings
from ...util.data.images import BadImage
from ...util.data.sources import Samples, read_parents
from ...util.errors import UserError
from ...util.report.pictures import thumbnail
from ..backends.protocol import Tensors
from .runner import Rows, Runner
from .scores import Scores, score

_SHOWN = ("acc1", "acc5", "balanced_acc", "map", "parent_acc")


class Scorer:
    def __init__(self, runner: Runner, classes: tuple[str, ...], s: Settings) -> None:
        self.runner, self.classes = runner, classes
        self.top_k = tuple(sorted({1, 5, *s.top_k}))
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
        rows, spec = self.runner.collect(samples, weights), self.runner.program.network.spec
        return self.of_logits(samples, replace(rows, outputs=spec.in_label_units(rows.outputs)))

    def of_logits(self, samples: Samples, rows: Rows) -> Scored:
        scored = samples.subset(rows.indices)
        assert scored.labels is not None
        scores = score(
            rows.outputs,
            scored.labels,
            self.classes,
            top_k=self.top_k,
            parents=self.parents,
            excluded=scored.excluded,
        )
        return Scored(self, scored, scores, rows.unreadable)


class Scored:
    def __init__(
        self, scorer: Scorer, samples: Samples, scores: Scores, unreadable: list[str]
    ) -> None:
        self.scorer, self.samples, self.scores = scorer, samples, scores
        self.unreadable = unreadable
        self.summary: dict[str, Any] = {**scores.summary, "unreadable": len(unreadable)}

    def details(self, split: str, step: int) -> dict[str, Any]:
        """The content of scores.json."""
        return {
            "split": split,
            "step": step,
            "classes": self.scorer.classes,
            "per_class": self.scores.per_class,
            "confusion": self.scores.confusion,
            "mistakes": [self._shown(mistake) for mistake in self.scores.mistakes],
            "points": self.scores.points,
            "unreadable": self.unreadable,
        }

    def _shown(self, mistake: Mapping[str, Any]) -> dict[str, Any]:
        shown = dict(mistake)
        index = shown.pop("index")
        try:
            picture = thumbnail(self.scorer.runner.reader.evaluation(self.samples.read(index)))
        except (BadImage, OSError):
            picture = None
        return {"path": self.samples.name(index), **shown, "picture": picture}

    def __str__(self) -> str:
        s = self.summary
        parts = [f"{name} {s[name]:.2f}%" for name in _SHOWN if s.get(name) is not None]
        if "rmse" in s:
            parts = [f"{name} {s[name]:.4g}" for name in METRICS if s[name] is not None]
        elif s["loss"] is not None:
            parts.append(f"loss {s['loss']:.4f}")
        return f"{', '.join(parts)} on {s['n']:,} images"
