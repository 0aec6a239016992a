"""What `count` writes: its table, and a page with a chart for each class."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

from ..data.tables.cells import exactly
from ..io.provenance import remember
from ..io.result_files import write_table
from . import formats
from .page import write_page

TABLE, PAGE = "counts.csv", "report.html"
_MOST_CLASSES, _MOST_CELLS = 40, 40

Row = Mapping[str, Any]


def write_counts(folder: Path, counts: Any, command: str | None, bom: bool) -> None:
    """`counts` are the counter's, and `command` offers checks of these images."""
    header = list(counts.rows[0])
    body = ([_cell(name, row[name]) for name in header] for row in counts.rows)
    write_table(folder / TABLE, header, body, bom, exact=True)
    remember(folder / TABLE)
    totals = sorted(counts.totals, key=lambda row: -row["estimate"])[:_MOST_CLASSES]
    charts = (
        []
        if counts.is_number and counts.by
        else [_chart("All the images", totals, ["class"], counts)]
    )
    for total in totals if counts.by else ():
        rows = [row for row in counts.rows if row["class"] == total["class"]]
        charts.append(_chart(total["class"], rows, counts.by, counts))
    write_page(
        folder / PAGE,
        "counts.html",
        counts=counts,
        charts=charts,
        basis=basis(counts),
        advice=advice(counts),
        command=command,
        is_cut=len(totals) < len(counts.totals),
    )
    remember(folder / PAGE)


def basis(counts: Any) -> str:
    text = f"Of {counts.images:,} images, {counts.labels:,} have a label and count as they are."
    if counts.checks:
        picks = f"The {counts.checks:,} random picks among those"
        return f"{text} {picks} correct the model's answers for the rest."
    if counts.labels == counts.images:
        return text
    return f"{text} The rest count as the model answers them, with nothing to correct its mistakes."


def advice(counts: Any) -> str:
    """What further checks would give."""
    if any(row["low"] is None for row in counts.rows):
        return (
            "An interval needs ten or more labels that were picked at random from these images. "
            "Label about 100 with this command, and count again with them as --labels."
        )
    if not (widest := counts.widest):
        return ""
    row = widest["row"]
    where = " in " + " / ".join(row[name] for name in counts.by) if counts.by else ""
    there = f", of which about {widest['more_there']:,} would fall there," if counts.by else ""
    return (
        f"The widest interval is that of {row['class']}{where}: {interval(row, counts)}. About "
        f"{widest['more_checks']:,} more checks{there} would halve it."
    )


def interval(row: Row, counts: Any) -> str:
    if row["low"] is None:
        return "no interval"
    return f"{shown(row['low'], counts)} to {shown(row['high'], counts)}"


def shown(value: float, counts: Any) -> str:
    if not counts.is_number:
        return formats.count(value)
    means = [
        row[name]
        for row in counts.rows
        for name in ("predicted", "estimate", "low")
        if row[name] is not None
    ]
    return formats.label_value(value, max(means) - min(means))


def summary(counts: Any) -> str:
    """The whole pile, for the console."""
    totals = sorted(counts.totals, key=lambda row: -row["estimate"])[:_MOST_CLASSES]
    rows = [
        (
            row["class"],
            shown(row["predicted"], counts),
            shown(row["estimate"], counts),
            interval(row, counts),
        )
        for row in totals
    ]
    return formats.aligned([("", "predicted", "estimate", "95% interval"), *rows], str.rjust)


def _cell(name: str, value: Any) -> Any:
    return exactly(value) if name == "class" else "" if value is None else value


def _chart(title: str, rows: Sequence[Row], by: Sequence[str], counts: Any) -> dict[str, Any]:
    """Places are percentages of the chart's own axis, which for counts starts at zero."""
    names = ("predicted", "estimate", "low", "high")
    is_cut = len(rows) > _MOST_CELLS
    rows = sorted(rows, key=lambda row: -row["estimate"])[:_MOST_CELLS] if is_cut else rows
    values = [row[name] for row in rows for name in names if row[name] is not None]
    start, end = min(values) if counts.is_number else 0, max(values)
    lines = [
        {
            "name": " / ".join(row[name] or "(empty)" for name in by),
            "places": {
                x: round(100 * (row[x] - start) / (end - start or 1), 1)
                for x in names
                if row[x] is not None
            },
            "predicted": shown(row["predicted"], counts),
            "estimate": shown(row["estimate"], counts),
            "interval": interval(row, counts),
        }
        for row in rows
    ]
    return {"title": title, "lines": lines, "is_cut": is_cut}
