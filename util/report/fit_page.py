"""A fit's page, from its summary.json: how good, compared with what, and what would help."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..config.durations import in_words
from ..io.files import check_version
from ..io.run_folder import read_document
from . import formats
from .classes import class_views
from .page import write_page

SUMMARY_VERSION = 1
BASELINES = ("majority", "pixels")
#: With fewer scored images an interval is too wide to rely on.
_FEW_SCORED = 100
_OTHER_SCORES = ("acc1", "balanced_acc", "auroc", "map", "macro_f1", "mae", "r2", "spearman")

Summary = Mapping[str, Any]


def write_fit_report(folder: Path, output: Path) -> None:
    summary = read_document(folder / "summary.json")
    check_version(summary.get("format_version"), SUMMARY_VERSION, folder / "summary.json")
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
        within=lambda entry: score_within(metric, entry["score"], entry["interval"]),
        others=[
            (formats.score_title(key), formats.score(key, held_out[key]))
            for key in _OTHER_SCORES
            if key != metric and held_out.get(key) is not None
        ],
        comparison=comparison(summary) if chosen else "",
        advice=advice(summary),
        training=training(summary) if chosen else "",
        taken_alone=taken_alone(summary),
        baselines=BASELINES,
        board=_placed(board),
        curve=_curve(summary["curve"].get("points", [])),
        classes=class_views(details),
        has_links=output.parent.resolve() == folder.resolve(),
        running=summary["status"] == "running",
    )


def score_within(metric: str, score: float | None, interval: Sequence[float] | None) -> str:
    ends = " to ".join(formats.score(metric, end).rstrip("%") for end in interval or ())
    return formats.score(metric, score) + (f" ({ends})" if ends else "")


def comparison(summary: Summary) -> str:
    baselines = {x["name"]: x for x in summary["leaderboard"] if x["name"] in BASELINES}

    def named(names: Sequence[str]) -> str:
        each = (baselines[name] for name in names)
        shown = ((x["title"].lower(), formats.score(summary["metric"], x["score"])) for x in each)
        return " or ".join(f"{title} ({score})" for title, score in shown)

    if summary["unbeaten"]:
        rivals = named(summary["unbeaten"])
        if summary["chosen"] == "student":
            return f"The student may be no better than {rivals}."
        if "majority" in summary["unbeaten"]:
            return f"Nothing beats a baseline: no model is clearly better than {rivals}."
        return f"No model beats the baseline clearly: it may be no better than {rivals}."
    return f"By its loss, it is clearly better than either baseline: {named(list(baselines))}."


def training(summary: Summary) -> str:
    """What the model learnt from."""
    counts = summary.get("trained_on")
    if not counts:
        return ""
    labelled, total = counts["labelled"], summary["labels"]
    text = f"all the {total:,}" if labelled == total else f"{labelled:,} of the {total:,}"
    pool = f", and from {counts['unlabelled']:,} unlabelled ones" if counts["unlabelled"] else ""
    return f"The model in this folder learnt from {text} labelled images{pool}."


def taken_alone(summary: Summary) -> str:
    """What share of the images the model can label accurately enough to need no checking."""
    found = summary.get("taken_alone")
    if not found:
        return ""
    target, least = f"{found['target']:g}%", found["least_probability"]
    if least is None:
        text = f"No answers are likely to be {target} right, so `predict` calls none `ok`."
    else:
        text = (
            f"It can take about {found['share']:.0f}% of the images alone. To reach {target}, "
            f"`predict` calls an answer `ok` from a probability of {least:.2f}. Of such held-out "
            f"answers, {score_within('acc1', found['accuracy'], found['interval'])} were right."
        )
    if found["too_few"]:
        text += (
            f" The labels are too few to tell for sure: it takes {found['needed']:,} held-out "
            f"answers with no mistake to show {target}."
        )
    return text


def conclusion(summary: Summary, folder: Path) -> str:
    """The page's main points, for the console."""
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
    lines.append(training(summary))
    for split in ("validation", "test"):
        if found := summary.get(split):
            shown = score_within(metric, found["score"], found["interval"])
            lines.append(
                f"{title} on the {split} split, which chose nothing: {shown}, from "
                f"{found['n']:,} images."
            )
    lines += [comparison(summary), *filter(None, [taken_alone(summary)]), *advice(summary)]
    lines.append(
        f"Finished in {in_words(summary['seconds'])}. Open {folder / 'report.html'}, and pass "
        f"{folder} as --weights."
    )
    return "\n".join(["", *lines])


def advice(summary: Summary) -> list[str]:
    """What would help, the most useful first."""
    found, chosen = [], summary["chosen"] and summary["leaderboard"][0]
    if summary.get("small_classes"):
        found.append(
            f"Too small to judge, with one image or group: {summary['small_classes']}. The score "
            "leaves each such class out, so label more of it."
        )
    if "majority" in summary["unbeaten"] and summary["chosen"] == "student":
        found.append("Give the student more unlabelled images, or use teacher.safetensors.")
    elif "majority" in summary["unbeaten"] and summary["chosen"]:
        found.append(
            "Label more images, and check the labels with `ipumae review`: so far nothing shows "
            "that the images predict them."
        )
    points = [x for x in summary["curve"].get("points", []) if x["score"] is not None][-3:]
    if len(points) > 1:
        doublings = math.log2(points[-1]["labels"] / points[0]["labels"])
        step = (points[-1]["score"] - points[0]["score"]) / doublings
        gain = -step if summary["metric"] in ("rmse", "mae") else step
        low, high = points[-1]["interval"] or (0, 0)
        is_percent = "%" in formats.score(summary["metric"], gain)
        title = formats.score_title(summary["metric"])
        size = f"{gain:.1f} points" if is_percent else f"{gain:.2g} in {title}"
        if gain > (high - low) / 10:
            chooser = "review" if "rmse" in summary["held_out"] else "label"
            found.append(
                f"Label more images: each doubling has lately gained {size}. `ipumae {chooser}` "
                "chooses which."
            )
        elif not found:
            found.append(
                "More labels have lately gained little, so look for wrong ones first, with "
                "`ipumae review`."
            )
    if summary["unaffordable"]:
        first = summary["unaffordable"][0]
        found.append(
            f"Allow more than {in_words(summary['time_limit'])}: there was no time for "
            f"{first[0].lower() + first[1:] if first[1] == ' ' else first}."
        )
    elif chosen and " folds" in chosen["basis"] and chosen["images"] < _FEW_SCORED:
        found.append("Allow more time, so that more folds narrow the interval.")
    if not summary["has_unlabelled"]:
        found.append("If you have images with no labels, pass them as --unlabelled.")
    return found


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
