"""What a fit leaves in its folder: the calibrated model, summary.json and the report."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

from ....util.config.durations import in_words
from ....util.data.sources import DataSet
from ....util.io.files import write_json
from ....util.io.run_folder import read_document
from ....util.report import formats
from ....util.report.fit_page import (
    SUMMARY_VERSION,
    advice,
    comparison,
    score_within,
    write_fit_report,
)
from ....util.tracking.log import quietly
from ...evaluation.held_out import Judge
from ...models import outline
from ...weights import Weights, save_weights
from .search import Candidate, Search

#: Scoring the held-out splits may take the fit this far past its limit.
_OVERRUN = 1.04

log = logging.getLogger("ipumae")


class Outcome:
    def __init__(self, search: Search, folder: Path, data: DataSet, has_pool: bool) -> None:
        """`data` has the splits that no choice has seen."""
        self.search, self.folder, self.data, self.has_pool = search, folder, data, has_pool
        self.unseen: dict[str, Any] = {}

    def write(self, status: str = "running") -> dict[str, Any]:
        """A resumed fit passes its earlier models again, and leaves the latest in place."""
        best, journal = self.search.best, self.search.journal
        if best:
            journal.remembered(
                f"published {best.stage}",
                lambda: journal.ranks.by_first(lambda: self._publish(best)),
            )
        summary = self._summary(status)
        journal.ranks.by_first(lambda: self._record(summary))
        return summary

    def _publish(self, best: Candidate) -> None:
        """The temperature folds into the head, so every export is calibrated too."""
        assert best.stage
        weights, verdict = self.search.stages.weights(best.stage), best.verdict
        head = outline(weights.spec).head_name
        tensors = {
            name: x / verdict.temperature if name in (f"{head}.weight", f"{head}.bias") else x
            for name, x in weights.tensors.items()
        }
        spec = weights.spec.changed(thresholds=verdict.thresholds)
        save_weights(self.folder / "model.safetensors", Weights(spec, tensors))

    def score_unseen(self) -> None:
        """Only the chosen model sees these splits, and only after the choice."""
        search, best = self.search, self.search.best
        assert best and best.stage
        stage = best.stage
        for name, samples in (("test", self.data.test), ("validation", self.data.val)):
            if not samples:
                continue

            def scored() -> dict[str, Any] | None:
                needed = len(samples) * best.seconds_an_image  # noqa: B023
                if search.journal.ranks.told_by(
                    0, needed > max(2, _OVERRUN * search.limit - search.journal.spent)
                ):
                    return None
                with quietly():
                    outputs = search.stages.outputs(search.stages.weights(stage)).logits(samples)  # noqa: B023
                judge = Judge(samples, self.data.classes, search.judge.asked)  # noqa: B023
                return dataclasses.asdict(judge.verdict(outputs, like=best.verdict))

            if found := search.journal.remembered(f"scores on {name}", scored):
                self.unseen[name] = {
                    **found["scores"],
                    "score": found["score"],
                    "interval": found["interval"],
                }
            else:
                search.note(f"There was no time to score the {name} split. `finetune --eval` can.")

    def _summary(self, status: str) -> dict[str, Any]:
        search, best = self.search, self.search.best
        ranked = sorted(search.candidates.values(), key=lambda x: (x is not best, x.verdict.loss))
        summary = {
            "format_version": SUMMARY_VERSION,
            "task": "fit",
            "status": status,
            "chosen": best and best.name,
            "metric": search.judge.metric,
            "chosen_by": search.judge.asked or "loss",
            "leaderboard": [self._entry(candidate) for candidate in ranked],
            "unbeaten": [candidate.name for candidate in search.unbeaten()],
            "classes": self.data.classes,
            "labels": len(self.data.train),
            "has_unlabelled": self.has_pool,
            "device": search.stages.base.settings.device,
            "seconds": search.journal.spent,
            "time_limit": search.limit,
            "curve": search.curve,
            "unaffordable": search.unaffordable,
            "notes": search.notes,
            **self.unseen,
        }
        if best:
            summary.update(
                temperature=best.verdict.temperature,
                thresholds=best.verdict.thresholds,
                held_out=best.verdict.scores,
            )
        return summary

    def _entry(self, candidate: Candidate) -> dict[str, Any]:
        verdict = candidate.verdict
        return {
            "name": candidate.name,
            "title": candidate.title,
            "score": verdict.score,
            "interval": verdict.interval,
            "seconds": candidate.seconds,
            "loss": verdict.loss,
            "images": verdict.images,
            "basis": self.search.evidence.basis(candidate.parts),
            "folder": candidate.stage and f"stages/{candidate.stage}",
            "scored_in": candidate.scored_in and f"stages/{candidate.scored_in}",
        }

    def _record(self, summary: dict[str, Any]) -> None:
        write_json(self.folder / "summary.json", summary)
        try:
            write_fit_report(self.folder, self.folder / "report.html")
        except Exception as error:  # A page is not worth a fit.
            log.warning(f"report.html could not be written: {error}")


def mark(folder: Path, status: str) -> None:
    """Say in the summary, if there is one yet, how the fit ended."""
    if summary := read_document(folder / "summary.json"):
        write_json(folder / "summary.json", {**summary, "status": status})


def conclusion(summary: dict[str, Any], folder: Path) -> str:
    metric, title = summary["metric"], formats.score_title(summary["metric"])
    rows = [("", f"{title} (95% interval)", "Loss", "Images", "Time")]
    for entry in summary["leaderboard"]:
        rows.append(
            (
                ("* " if entry["name"] == summary["chosen"] else "  ") + entry["name"],
                score_within(metric, entry["score"], entry["interval"]),
                f"{entry['loss']:.3g}",
                formats.count(entry["images"]),
                formats.duration(entry["seconds"]),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    chosen = summary["leaderboard"][0]
    lines += ["", f"Chosen: {chosen['title']}. Its score rests on {chosen['basis']}."]
    if chosen["folder"] != chosen["scored_in"]:
        lines[-1] += " It was then trained on all the labels, which usually adds a little."
    for split in ("validation", "test"):
        if found := summary.get(split):
            shown = score_within(metric, found["score"], found["interval"])
            lines.append(f"{title} on the {split} split, which chose nothing: {shown}.")
    lines += [comparison(summary), *advice(summary)]
    lines.append(
        f"Finished in {in_words(summary['seconds'])}. Open {folder / 'report.html'}, and pass "
        f"{folder} as --weights."
    )
    return "\n".join(["", *lines])
