"""The plot of a comparison: score against the number of labels, for each start."""

from __future__ import annotations

import textwrap
import warnings
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..io.files import atomic
from .formats import PLAIN_SCORES, score_title
from .runs import number

_COLOURS = ("#3563e9", "#e8731a", "#12a182", "#c4429b", "#7b5bd6", "#b89500", "#1aa3cf", "#6f7a8c")
_MARKERS = "osD^vPX"
_SOFT, _RULE = "#5b6577", "#e4e7ee"


def draw_comparison(rows: Sequence[Mapping[str, Any]], metric: str, path: Path) -> None:
    """Write a PNG. A row has `start`, `labels`, `mean` and `interval`: half a width, or None."""
    import matplotlib

    # Names are people's own text: a user's matplotlibrc must not hand them to TeX.
    literal = {"text.parse_math": False, "text.usetex": False}
    with matplotlib.rc_context(literal), warnings.catch_warnings(), atomic(path) as scratch:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _figure(rows, metric).savefig(scratch, format="png", dpi=160, facecolor="white")


def _figure(rows: Sequence[Mapping[str, Any]], metric: str) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    starts = list(dict.fromkeys(row["start"] for row in rows))
    budgets = sorted({row["labels"] for row in rows}) or [1]
    names = ["\n".join(textwrap.wrap(_printable(start), 70)) for start in starts]
    legend_lines = sum(name.count("\n") + 1 for name in names)
    layout = ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.12)
    figure = Figure(figsize=(7, 4.2 + 0.22 * legend_lines), layout=layout)
    axes = figure.subplots()
    axes.set_xscale("log")

    # Starts stand a little apart at each budget, so that their bars do not hide each other.
    spread = max(2.0, budgets[-1] / budgets[0])
    apart = spread ** (0.012 if len(budgets) > 1 else 0.2 / max(1, len(starts)))
    handles = []
    for index, start in enumerate(starts):
        own = [row for row in rows if row["start"] == start and _is_finite(row["mean"])]
        own.sort(key=lambda row: row["labels"])
        shift = apart ** (index - (len(starts) - 1) / 2)
        places, means = [row["labels"] * shift for row in own], [row["mean"] for row in own]
        colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
        handles += axes.plot(places, means, color=colour, marker=marker, linewidth=1.8)
        for place, row in zip(places, own):
            if _is_finite(row["interval"]):
                axes.errorbar(place, row["mean"], row["interval"], color=colour, capsize=3, lw=1.2)

    margin = spread**0.08 if len(budgets) > 1 else spread**0.2
    axes.set_xlim(budgets[0] / margin, budgets[-1] * margin)
    axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    axes.minorticks_off()
    is_plain = metric in PLAIN_SCORES
    low, high = axes.get_ylim()  # An interval over few seeds can reach past what a score can be.
    axes.set_ylim(*((low, high) if is_plain else (max(low, 0), min(high, 100.5))))
    axes.set_xlabel("Labelled training images", color=_SOFT)
    axes.set_ylabel((score_title(metric) or metric) + ("" if is_plain else " (%)"), color=_SOFT)
    if any(_is_finite(row["interval"]) for row in rows):
        axes.set_title("Mean over seeds, with 95% intervals", loc="left", fontsize=10, color=_SOFT)
    axes.grid(axis="y", color=_RULE)
    axes.tick_params(length=0, pad=6, colors=_SOFT)
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color=_SOFT)
    # Labels are set afterwards, since a legend leaves out one that starts with an underscore.
    legend = figure.legend(handles, ["-"] * len(handles), loc="outside lower center", frameon=False)
    for text, name in zip(legend.get_texts(), names):
        text.set_text(name)
    return figure


def _is_finite(value: Any) -> bool:
    return value is not None and number(float(value)) is not None


def _printable(name: str) -> str:
    return name.encode("utf-8", "backslashreplace").decode("utf-8")
