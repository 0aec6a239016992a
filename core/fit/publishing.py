"""What a fit leaves in its folder: the calibrated model, summary.json and the report."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...util.config.devices import traits_of
from ...util.config.fitting import FitSettings
from ...util.config.spec import ODDNESS_VALUES, ModelSpec
from ...util.data.images.reader import Reader
from ...util.data.strings import some
from ...util.io.files import atomic, write_json
from ...util.report.fit_page import SUMMARY_VERSION, write_fit_report
from ..backends.protocol import Tensors
from ..evaluation.calibration import Calibration
from ..evaluation.claims import Claims
from ..evaluation.deciding import Pool, decide
from ..evaluation.held_out import Judge, Verdict
from ..evaluation.scorer import details
from ..features import held_out_file
from ..features.evidence import Images
from ..features.novelty import familiar_region, most_oddness
from ..label_kinds import kind_for
from ..models import outline
from ..weights import Weights, save_weights
from ..weights.limits import Limits
from ..weights.weights_file import TEACHER
from . import earlier_model, next_commands
from .cascade import Cascade
from .folder import MODEL, REPLACED, REPORT, SUMMARY
from .leaderboard import Candidate, Seen
from .search import Search

#: What one heat map costs, in forward passes.
_HEAT_MAP_PASSES = 10
#: The oddest share of each class is unsure. Flaws of new kinds that are no odder lie among those.
_ODD = 0.05

log = logging.getLogger("ipumae")


def calibrated(tensors: Tensors, layer: str, calibration: Calibration) -> Tensors:
    """The calibration folds into the head, so every export has it too."""
    weight, bias = (tensors[f"{layer}.{x}"] / calibration.temperature for x in ("weight", "bias"))
    bias = bias + torch.as_tensor(calibration.offsets, dtype=bias.dtype)
    return {**tensors, f"{layer}.weight": weight, f"{layer}.bias": bias}


@dataclass(frozen=True)
class Shipped:
    """A candidate as the user gets it: calibrated, with its limits and what is claimed of it."""

    candidate: Candidate
    weights: Weights
    claims: Claims
    #: The verdict on its plain head, if it has one.
    plain: Verdict | None
    cascade: Cascade | None = None


def shipped(search: Search, candidate: Candidate) -> Shipped:
    assert candidate.model
    (weights, plain), seen = candidate.model.weights(), candidate.model.seen()
    judge, verdict, asked = search.board.judge, candidate.verdict, search.asked
    fitted = verdict.calibration
    pool = Pool(
        fitted(seen.pool), is_learnt=bool(candidate.runs and candidate.model.learnt_from[1])
    )
    decision = decide(judge, verdict, pool, asked.target_accuracy / 100)
    limits = dataclasses.replace(
        _familiar(weights.spec, seen, fitted, asked),
        least_probability=decision.least_probability,
        offsets=decision.offsets,
        least_margins=decision.least_margins,
        error=decision.error,
    )
    claims, teacher, cascade = Claims(judge, verdict, pool, decision), search.board.teacher, None
    if candidate.is_student and teacher and judge.kind.has_probabilities:
        cascade = Cascade.of(candidate, claims, teacher)
        limits = dataclasses.replace(limits, cascade_below=cascade.below)
    learnt, train = weights.trained_on, search.evidence.train
    if learnt is not None:
        learnt = np.union1d(learnt, train.pixel_digests[np.isin(train.digests, learnt)])
    if weights.spec.has_summary and not plain:  # A trained network's two heads are the same.
        spec = weights.spec.changed(plain_thresholds=fitted.thresholds)
        tensors = calibrated(weights.tensors, "plain_head", fitted)
        weights = dataclasses.replace(weights, spec=spec, tensors=tensors)
    weights = dataclasses.replace(
        weights,
        limits=limits,
        trained_on=learnt,
        spec=weights.spec.changed(thresholds=fitted.thresholds),
        tensors=calibrated(weights.tensors, outline(weights.spec).head_name, fitted),
    )
    return Shipped(candidate, weights, claims, plain, cascade)


def _familiar(spec: ModelSpec, seen: Seen, fitted: Calibration, asked: FitSettings) -> Limits:
    """With a patch bank there are two tests, and each may raise half of the false alarms."""
    false_alarms = asked.false_alarms / 100
    if not spec.has_bank:
        return Limits(0.0, *familiar_region(seen.descriptors, seen.groups, false_alarms))
    look = seen.descriptors[:, :-ODDNESS_VALUES]
    oddness = seen.descriptors[:, -ODDNESS_VALUES].astype(np.float64)
    said, classes = np.zeros(len(look), int), 1
    if (kind := kind_for(spec)).is_exclusive:
        said, classes = kind.answers(fitted(seen.outputs), fitted.thresholds), len(spec.classes)
    most_sure = most_oddness(oddness, said, classes, _ODD) if kind.has_probabilities else None
    return Limits(
        0.0,
        *familiar_region(look, seen.groups, false_alarms / 2),
        most_oddness=most_oddness(oddness, said, classes, false_alarms / 2),
        most_sure_oddness=most_sure,
    )


class Publisher:
    def __init__(self, search: Search) -> None:
        self.search, self.path = search, search.folder.path
        #: An earlier fit's model stays until this fit is complete.
        self.is_refit = search.folder.has_finished_model()
        self.published: Shipped | None = None
        #: What the model's file says of it, and what summary.json says besides.
        self.claimed: dict[str, Any] = {}
        self.more: dict[str, Any] = {}

    def update(self) -> None:
        """Write the best model so far, and what is known of it."""
        if not self.is_refit and self.search.board.best:
            self._write(self._best())
            self.record("running")

    def finish(self) -> dict[str, Any]:
        """Scores the chosen model on the test split, and writes the final model and report."""
        search, best = self.search, self._best()
        search.budget.keep_for_the_test(0)
        tests = [(search.folds.judge, search.folds.scored, best.candidate.verdict)]
        for name, title in (("test", "test"), ("val", "validation")):
            if name != search.folds.split and (test := self._tested(best.candidate, name)):
                self.more[title] = {**test[2].scores.summary, **_scored(test[2])}
                tests.append(test)
        if self.is_refit:
            self.more["earlier"] = earlier_model.compared(search, tests)
        teacher = search.board.teacher if best.candidate.is_student else None
        taught_by = teacher and self._with_claims(shipped(search, teacher), teacher.verdict)

        if self.is_refit and self.more["earlier"]["finding"] == "worse":
            with atomic(self.path / REPLACED) as scratch:
                shutil.copyfile(self.path / MODEL, scratch)
        if taught_by:
            save_weights(self.path / TEACHER, taught_by)
        self._write(best)
        if not taught_by:
            (self.path / TEACHER).unlink(missing_ok=True)
        if self.is_refit:  # The pictures take a while, and the summary is still the earlier one.
            self.record("running")
        write_json(self.path / "scores.json", self._details(best))
        return self.record("finished")

    def _best(self) -> Shipped:
        best = self.search.board.best
        assert best
        is_published = self.published and self.published.candidate is best
        return self.published if self.published and is_published else shipped(self.search, best)

    def _with_claims(self, model: Shipped, verdict: Verdict) -> Weights:
        claims, asked, limits = model.claims, self.search.asked, model.weights.limits
        assert limits
        odd = _ODD if limits.most_sure_oddness else 0.0
        claimed = {
            "metric": claims.judge.metric,
            **_scored(claims.score(verdict)),
            "classes": claims.classes(),
            "taken_alone": claims.taken_alone(asked.target_accuracy, odd),
            "pile": claims.expected_counts(asked.false_alarms, odd),
        }
        return dataclasses.replace(
            model.weights, limits=dataclasses.replace(limits, claims=claimed)
        )

    def _write(self, model: Shipped) -> None:
        """A further rival changes the luck of the choice, and so the claim in the file."""
        weights = self._with_claims(model, self.search.board.claim())
        assert weights.limits and weights.limits.claims
        if model is self.published and weights.limits.claims == self.claimed:
            return
        save_weights(self.path / MODEL, weights)
        verdict, scored = model.candidate.verdict, self.search.folds.scored
        of_cascade = model.cascade.outputs if model.cascade else None
        held_out_file.save(
            self.path, weights, scored[verdict.compared], verdict.outputs, of_cascade
        )
        (self.path / "scores.json").unlink(missing_ok=True)
        if model is not self.published:
            log.info(f"Wrote {self.path / MODEL}, after {self.search.budget.spent:.1f} s.")
        self.published, self.claimed = model, dict(weights.limits.claims)

    def _tested(self, best: Candidate, split: str) -> tuple[Judge, Images, Verdict] | None:
        evidence, budget = self.search.evidence, self.search.budget
        images = evidence.splits.get(split)
        if not images:
            return None
        assert best.model
        judge, outputs = (
            evidence.judge_of(split),
            best.model.outputs(images, budget.left + 0.01 * budget.limit),
        )
        verdict = judge.verdict(outputs, given=best.verdict.calibration)
        return (judge, images, verdict) if verdict else None

    def _details(self, model: Shipped) -> dict[str, Any]:
        """The content of scores.json. Confusions and mistakes are those of all the labels."""
        search, weights, verdict = self.search, model.weights, model.candidate.verdict
        assert model.candidate.model
        s, rows = search.devices.request.settings, verdict.compared
        scores = search.folds.judge.scores(verdict.outputs, rows, verdict.calibration.thresholds)
        reader = Reader.of(weights.spec.preprocessing, s)
        device, pace = s.device, model.candidate.model.seconds_an_image
        if traits_of(device).compiles_programs:  # The host draws them, at a speed not yet measured.
            device, pace = "cpu", 0.5
        maps = int(max(0, search.budget.left) / (_HEAT_MAP_PASSES * pace + 1e-9))
        samples = search.folds.scored[rows].samples
        shown = details(scores, samples, reader, weights.spec, weights.tensors, device, maps)
        split = "val" if search.folds.split == "val" else "cross_validation"
        return {"format_version": 1, "split": split, **shown}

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
        search, best, plain = self.search, self.published.candidate, self.published.plain
        claims, flags = self.published.claims, next_commands.flags_of(search.asked, search.flags)
        board, evidence, notes = search.board, search.evidence, search.notes
        assert best.model
        others = sorted(board.candidates.values(), key=lambda x: x.verdict.loss)
        small = evidence.small_classes() if search.folds.split == "train" else ()
        fitted = best.verdict.calibration
        is_from_label = evidence.data.train.chosen is not None and search.asked.data_path.endswith(
            (".csv", ".tsv")
        )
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
                    **{key: self.claimed[key] for key in ("score", "interval", "images")},
                    "folder": ".",
                    "megabytes": 1e-6 * (self.path / MODEL).stat().st_size,
                },
                *(_entry(x) for x in others if x.name != best.name),
            ],
            "unbeaten": board.unbeaten(),
            "classes": self.claimed["classes"],
            "taken_alone": self.claimed["taken_alone"],
            "groups": claims.for_groups(search.folds.scored.samples.groups),
            "trade_off": claims.trade_off(),
            "catch": {board.judge.classes[n]: x for n, x in board.judge.catch.items()},
            "error": claims.decision.error,
            "cascade": self.published.cascade and self.published.cascade.summary(),
            "has_patch_bank": self.published.weights.spec.has_bank,
            "plain_head": plain and _scored(plain),
            "small_classes": some(evidence.data.classes[n] for n in small),
            "labels": len(evidence.data.train),
            "trained_on": dict(zip(("labelled", "unlabelled"), best.model.learnt_from)),
            "grouping": evidence.grouping,
            "has_unlabelled": bool(search.request.settings.unlabelled),
            "device": search.request.settings.device,
            "seconds": search.budget.spent,
            "time_limit": search.budget.limit,
            "curve": notes.curve,
            "unaffordable": notes.unaffordable,
            "unavailable": notes.unavailable,
            "notes": notes.warnings,
            "temperature": fitted.temperature,
            "thresholds": fitted.thresholds,
            "held_out": best.verdict.scores.summary,
            "flags": flags,
            "commands": next_commands.commands(flags, is_from_label),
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
