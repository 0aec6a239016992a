"""What a fit leaves in its folder: the calibrated model, summary.json and the report."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

import torch

from ...util.config.devices import traits_of
from ...util.data.images.reader import Reader
from ...util.data.strings import some
from ...util.io.files import write_json
from ...util.report.fit_page import SUMMARY_VERSION, write_fit_report
from ..backends.protocol import Tensors
from ..evaluation.calibration import Calibration
from ..evaluation.held_out import Verdict
from ..evaluation.scorer import details
from ..models import outline
from ..weights import Weights, save_weights
from .folder import MODEL, REPORT, SUMMARY
from .leaderboard import Candidate
from .search import Search
from .status import limits_of

#: What one heat map costs, in forward passes.
_HEAT_MAP_PASSES = 10

log = logging.getLogger("ipumae")


def calibrated(tensors: Tensors, layer: str, calibration: Calibration) -> Tensors:
    """The calibration folds into the head, so every export has it too."""
    weight, bias = (tensors[f"{layer}.{x}"] / calibration.temperature for x in ("weight", "bias"))
    bias = bias + torch.as_tensor(calibration.offsets, dtype=bias.dtype)
    return {**tensors, f"{layer}.weight": weight, f"{layer}.bias": bias}


class Publisher:
    def __init__(self, search: Search) -> None:
        self.search, self.path = search, search.folder.path
        #: An earlier fit's model is better than this one's first, so it stays for now.
        self.holds_back = search.folder.has_finished_model()
        self.published: tuple[Candidate, Weights] | None = None
        self.more: dict[str, Any] = {}
        self.megabytes = 0.0

    def update(self) -> None:
        """Write the best model so far, and what is known of it."""
        best = self.search.board.best
        if self.holds_back or not best or not best.model:
            return
        if not self.published or self.published[0] is not best:
            weights, plain = best.model.weights()
            fitted = best.verdict.calibration
            judge, target = self.search.board.judge, self.search.target_accuracy
            limits, taken = limits_of(best.verdict, judge, best.model.descriptors(), target)
            weights = dataclasses.replace(
                weights,
                limits=limits,
                spec=weights.spec.changed(thresholds=fitted.thresholds),
                tensors=calibrated(weights.tensors, outline(weights.spec).head_name, fitted),
            )
            save_weights(self.path / MODEL, weights)
            self.megabytes = 1e-6 * (self.path / MODEL).stat().st_size
            self.published, self.more = (best, weights), {"plain_head": plain and _scored(plain)}
            self.more["taken_alone"] = taken
            (self.path / "scores.json").unlink(missing_ok=True)
            log.info(f"Wrote {self.path / MODEL}, after {self.search.clock.spent:.1f} s.")
        self.record("running")

    def release(self) -> None:
        self.holds_back = False
        self.update()

    def finish(self) -> dict[str, Any]:
        """Scores the chosen model on the test split, and writes the final report."""
        self.release()
        search, clock = self.search, self.search.clock
        assert self.published
        (best, weights), evidence = self.published, search.evidence
        assert best.model
        clock.reserved = 0
        for name, title in (("test", "test"), ("val", "validation")):
            if name != search.folds.split and len(images := evidence.splits.get(name, ())):
                outputs = best.model.outputs(images, clock.left + 0.01 * clock.limit)  # type: ignore[arg-type]
                if found := evidence.judge_of(name).verdict(
                    outputs, given=best.verdict.calibration
                ):
                    self.more[title] = {**found.scores.summary, **_scored(found)}

        s, scored = search.devices.request.settings, search.folds.scored[best.verdict.rows]
        reader = Reader.of(weights.spec.preprocessing, s)
        device, pace = s.device, best.model.seconds_an_image
        if traits_of(device).compiles_programs:  # The host draws them, at a speed not yet measured.
            device, pace = "cpu", 0.5
        maps = int(max(0, clock.left) / (_HEAT_MAP_PASSES * pace + 1e-9))
        shown = details(
            best.verdict.scores, scored.samples, reader, weights.spec, weights.tensors, device, maps
        )
        split = "val" if search.folds.split == "val" else "cross_validation"
        write_json(self.path / "scores.json", {"format_version": 1, "split": split, **shown})
        return self.record("finished")

    def record(self, status: str) -> dict[str, Any]:
        summary = self._summary(status)
        write_json(self.path / SUMMARY, summary)
        try:
            write_fit_report(self.path, self.path / REPORT)
        except Exception as error:  # A page is not worth a fit.
            log.warning(f"{REPORT} could not be written: {error}")
        return summary

    def _summary(self, status: str) -> dict[str, Any]:
        assert self.published
        search, best = self.search, self.published[0]
        board, evidence, notes = search.board, search.evidence, search.notes
        assert best.model
        others = sorted(board.candidates.values(), key=lambda x: x.verdict.loss)
        small = evidence.small_classes() if search.folds.split == "train" else ()
        fitted = best.verdict.calibration
        return {
            "format_version": SUMMARY_VERSION,
            "task": "fit",
            "status": status,
            "chosen": best.name,
            "metric": board.judge.metric,
            "chosen_by": "loss",
            "leaderboard": [
                {
                    **_entry(best),
                    **_scored(board.claim()),
                    "folder": ".",
                    "megabytes": self.megabytes,
                },
                *(_entry(x) for x in others if x.name != best.name),
            ],
            "unbeaten": board.unbeaten(),
            "classes": evidence.data.classes,
            "small_classes": some(evidence.data.classes[n] for n in small),
            "labels": len(evidence.data.train),
            "trained_on": dict(zip(("labelled", "unlabelled"), best.model.learnt_from)),
            "grouping": evidence.grouping,
            "has_unlabelled": bool(search.request.settings.unlabelled),
            "device": search.request.settings.device,
            "seconds": search.clock.spent,
            "time_limit": search.clock.limit,
            "curve": notes.curve,
            "unaffordable": notes.unaffordable,
            "unavailable": notes.unavailable,
            "notes": notes.warnings,
            "temperature": fitted.temperature,
            "thresholds": fitted.thresholds,
            "held_out": best.verdict.scores.summary,
            **self.more,
        }


def _scored(verdict: Verdict) -> dict[str, Any]:
    return {"score": verdict.score, "interval": verdict.interval, "images": len(verdict.rows)}


def _entry(candidate: Candidate) -> dict[str, Any]:
    model, runs = candidate.model, candidate.runs
    return {
        "name": candidate.name,
        "title": candidate.title,
        **_scored(candidate.verdict),
        "seconds": candidate.seconds,
        "loss": candidate.verdict.loss,
        "basis": candidate.basis,
        "megabytes": model and model.megabytes,
        "milliseconds": model and 1000 * model.seconds_an_image,
        "folder": runs and f"stages/{runs[1]}",
        "scored_in": runs and f"stages/{runs[0]}",
    }
