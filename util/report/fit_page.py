"""A fit's page, from its summary.json: how good, what it gets wrong, and what to do next."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import Any, Sequence

from ..io.files import check_version
from ..io.run_folder import read_document
from . import fit_words, formats
from .classes import class_views
from .fit_words import Summary
from .page import write_page

SUMMARY_VERSION = 2
_OTHER_SCORES = ("acc1", "balanced_acc", "auroc", "map", "macro_f1", "mae", "r2", "spearman")
_MOST_CLASSES = 100


def write_fit_report(folder: Path, output: Path) -> None:
    summary = read_document(folder / "summary.json")
    check_version(summary.get("format_version"), SUMMARY_VERSION, folder / "summary.json")
    if summary.get("normal_only"):
        write_page(output, "normal.html", name=folder.resolve().name, summary=summary)
        return
    if summary["format_version"] == 1:
        summary["classes"] = [{"name": name} for name in summary["classes"]]
    metric, board, held_out = summary["metric"], summary["leaderboard"], summary.get("held_out", {})
    chosen = board[0] if summary["chosen"] else None
    details = read_document(folder / "scores.json")
    if chosen and chosen["scored_in"] and not details:  # As a version 1 fit keeps them.
        details = read_document(folder / chosen["scored_in"] / "scores.json")
    write_page(
        output,
        "fit.html",
        name=folder.resolve().name,
        summary=summary,
        chosen=chosen,
        title=formats.score_title(metric),
        shown=lambda value: formats.score(metric, value),
        within=lambda entry: formats.score_within(metric, entry["score"], entry["interval"]),
        others=[
            (formats.score_title(key), formats.score(key, held_out[key]))
            for key in _OTHER_SCORES
            if key != metric and held_out.get(key) is not None
        ],
        words=fit_words,
        rates=_rates(summary["classes"]),
        trade_off=_trade_off(summary.get("trade_off")),
        board=_placed(board),
        curve=_curve(summary["curve"].get("points", [])),
        classes=class_views(details),
        has_links=output.parent.resolve() == folder.resolve(),
        running=summary["status"] == "running",
    )


def _rates(classes: Sequence[Summary]) -> list[Summary]:
    """Of many classes, those with the most misses."""
    rated = [entry for entry in classes if "recall" in entry]
    if len(rated) > _MOST_CLASSES:
        rated.sort(key=lambda entry: -entry["missed"] / (entry["held_out"] + 2))
    return rated[:_MOST_CLASSES]


def _trade_off(found: Summary | None) -> dict[str, Any]:
    """False alarms run across and misses up, each on an axis that ends at a round percentage."""
    if not found or found["misses"] is None or found["false_alarms"] is None:
        return {}
    most = max(x["false_alarms"] for x in (found, *found["points"]))
    width = next(end for end in (10, 20, 50, 100) if end >= most)

    def placed(point: Summary) -> dict[str, Any]:
        across = round(100 * point["false_alarms"] / width, 1)
        return {**point, "across": across, "down": round(100 - point["misses"], 1)}

    flag = shlex.join(["--catch", f"{found['class']}=95"])
    points = list(map(placed, found["points"]))
    return {**placed(found), "points": points, "width": width, "flag": flag}


def _axis(entries: Sequence[Summary]) -> tuple[float, float]:
    values = [x for entry in entries for x in (entry["score"], *(entry["interval"] or ()))]
    values = [value for value in values if value is not None] or [0.0]
    low, high = min(values), max(values)
    return (low, high) if high > low else (low - 1, high + 1)


def _placed(entries: Sequence[Summary]) -> list[dict[str, Any]]:
    """Each entry with its score and the ends of its interval, as percentages along one axis."""
    low, high = _axis(entries)
    return [
        {
            **entry,
            "places": [
                round(100 * (value - low) / (high - low), 1)
                for value in (entry["score"], *(entry["interval"] or [entry["score"]] * 2))
                if entry["score"] is not None
            ],
        }
        for entry in entries
    ]


def _curve(points: Sequence[Summary]) -> dict[str, Any]:
    """Labels run along a logarithmic axis."""
    placed = [point for point in _placed(points) if point["places"]]
    if len(placed) < 2:
        return {}
    first, last = (math.log(placed[end]["labels"]) for end in (0, -1))
    for point in placed:
        point["across"] = round(100 * (math.log(point["labels"]) - first) / (last - first), 1)
    low, high = _axis(points)
    ticks = [(100 - place, low + place / 100 * (high - low)) for place in (0, 50, 100)]
    return {"points": placed, "ticks": ticks}
