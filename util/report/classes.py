"""The confusion matrix, each class's scores and the mistakes, cut to a size that can be read."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Mapping

import numpy as np

from . import formats
from .charts import scatter
from .runs import items, number

_SPLITS = {
    "test": "the test split",
    "cross_validation": "the cross-validated training split",
    "all": "all the images",
}
_MOST_IN_MATRIX = 16
_MOST_IN_TABLE = 100
_MOST_PAIRS = 8
_MOST_POINTS = 500
_MOST_MISTAKES = 24
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{1,200000}")


def class_views(scores: Mapping[str, Any]) -> dict[str, Any]:
    """What the page shows of a scores.json."""
    names = [str(name) for name in items(scores.get("classes"), object)]
    per_class = items(scores.get("per_class"))
    table = per_class
    if len(table) > _MOST_IN_MATRIX:
        table = sorted(table, key=lambda row: 101 if number(row.get("f1")) is None else row["f1"])
    pairs = [x for x in items(scores.get("points"), list) if len(x) == 2]
    points = np.array([x for x in pairs if None not in map(number, x)], float)[:_MOST_POINTS]
    spread = float(np.ptp(points)) if len(points) else None
    mistakes = items(scores.get("mistakes"))[:_MOST_MISTAKES]
    return {
        "target": names[0] if names else "",
        "scatter": scatter(points),
        "split": _SPLITS.get(str(scores.get("split")), "the validation split"),
        "step": scores.get("step"),
        "count": len(names) or len(per_class),
        "weakest_first": table is not per_class,
        "table": table[:_MOST_IN_TABLE],
        "mistakes": [_mistake(mistake, names, spread) for mistake in mistakes],
        **_confusion(items(scores.get("confusion"), list), names),
    }


def _confusion(entries: list[list[Any]], names: list[str]) -> dict[str, Any]:
    cells: Counter[tuple[int, int]] = Counter()
    totals: Counter[int] = Counter()
    for entry in entries:
        if list(map(type, entry)) == [int] * 3 and entry[2] > 0:
            true, predicted, count = entry
            if 0 <= true < len(names) and 0 <= predicted < len(names):
                cells[true, predicted] += count
                totals[true] += count
    errors = [pair for pair, _ in cells.most_common() if pair[0] != pair[1]]
    ranked = dict.fromkeys([*(index for pair in errors for index in pair), *range(len(names))])
    shown = sorted(list(ranked)[:_MOST_IN_MATRIX]) if cells else []

    def cell(true: int, predicted: int) -> dict[str, Any]:
        count = cells[true, predicted]
        return {
            "true": names[true],
            "predicted": names[predicted],
            "right": true == predicted,
            "count": count,
            "share": count / max(1, totals[true]),
        }

    return {
        "matrix": [[cell(true, predicted) for predicted in shown] for true in shown],
        "pairs": [cell(*pair) for pair in errors[:_MOST_PAIRS]],
    }


def _mistake(mistake: Mapping[str, Any], names: list[str], spread: float | None) -> dict[str, Any]:
    """`spread` is that of a regression's values."""

    def picture(key: str) -> str | None:
        text = mistake.get(key)
        return text if isinstance(text, str) and _BASE64.fullmatch(text) else None

    def name(key: str) -> Any:
        value = mistake.get(key)
        if spread is not None:
            return formats.label_value(value, spread)
        return names[value] if isinstance(value, int) and 0 <= value < len(names) else value

    chance = number(mistake.get("probability"))
    path = str(mistake.get("path", ""))
    return {
        "path": path,
        "file": path.rpartition("/")[2],
        "label": name("label"),
        "predicted": name("predicted"),
        "confidence": None if chance is None else 100 * chance,
        "picture": picture("picture"),
        "heatmap": picture("heatmap"),
    }
