"""Numbers and settings as people read them. What is missing or not a number becomes a dash."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

from ..config.flags import show
from .runs import number

MISSING = "\N{EN DASH}"
_SCORE_TITLES = {
    "loss": "Loss",
    "acc1": "Accuracy",
    "balanced_acc": "Balanced accuracy",
    "macro_f1": "Macro-F1",
    "auroc": "AUROC",
    "map": "Mean average precision",
    "parent_acc": "Accuracy by parent",
    "ece": "Calibration error",
    "rmse": "RMSE",
    "mae": "Mean absolute error",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "spearman": "Rank correlation",
}
#: The other scores are percentages.
PLAIN_SCORES = ("loss", "rmse", "mae", "r2", "spearman")


def _of_number(write: Callable[[float], str]) -> Callable[[Any], str]:
    @functools.wraps(write)
    def checked(value: Any) -> str:
        return MISSING if number(value) is None else write(value)

    return checked


@_of_number
def count(value: float) -> str:
    return f"{value:,.0f}"


@_of_number
def percent(value: float) -> str:
    return f"{value:.1f}%"


@_of_number
def figure(value: float) -> str:
    """Four significant digits at most."""
    if value and not 1e-2 <= abs(value) < 1e9:
        digits, exponent = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return count(value) if abs(value) >= 1000 else f"{value:.4g}"


def label_value(value: Any, spread: float) -> str:
    """A regression's value, with the digits that tell it from others this far away."""
    if number(value) is None:
        return MISSING
    extra = math.log10(abs(value)) - math.log10(spread) if value and spread else 0
    digits = 3 + min(13, max(0, math.ceil(extra)))
    return f"{value:,.{max(digits, len(f'{abs(value):.0f}')) if abs(value) < 1e12 else digits}g}"


@_of_number
def short(value: float) -> str:
    """Such as 86.57M."""
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.4g}{letter}"
    return figure(value)


@_of_number
def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 3599.5:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))


def setting(value: Any) -> str:
    """A setting as it would be typed."""
    if value is None:
        return "unset"
    parts = value if isinstance(value, (list, tuple)) else [value]
    if any(isinstance(part, (list, tuple, dict)) for part in parts):
        return "\N{HORIZONTAL ELLIPSIS}"
    # `show` rounds to six digits, and two runs may differ in the seventh.
    words = [f"{part:.12g}" if isinstance(part, float) else show(part) for part in parts]
    return " ".join(words) or "none"


def score_title(key: str) -> str | None:
    """None for a key that is not a score."""
    if key not in _SCORE_TITLES and key.startswith("acc") and key[3:].isdecimal():
        return f"Top-{key[3:]} accuracy"
    return _SCORE_TITLES.get(key)


def score(key: str, value: Any) -> str:
    return figure(value) if key in PLAIN_SCORES else percent(value)


def score_within(key: str, value: Any, interval: Sequence[float] | None) -> str:
    ends = " to ".join(score(key, end).rstrip("%") for end in interval or ())
    return score(key, value) + (f" ({ends})" if ends else "")


def aligned(rows: Sequence[Sequence[str]], pad: Callable[[str, int], str] = str.ljust) -> str:
    """A table for the console. Its first column is on the left, and `pad` places the others."""
    cells = [[x if x.isprintable() else ascii(x) for x in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    lines = ("  ".join([x[0].ljust(first), *map(pad, x[1:], widths)]) for x in cells)
    return "\n".join(line.rstrip() for line in lines)
