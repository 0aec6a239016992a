"""The geometry of a line chart.

Places are percentages of the plot, from its top left. The lines stretch with the page while the
labels, which are HTML, keep their size: one drawing reads at every width.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np

from . import formats

_BUCKETS = 120  # A curve with more than twice as many records is thinned to these.
_MOST_DOTS = 30
_LOG_FROM_RATIO = 30

Scale = Callable[[np.ndarray], np.ndarray]
Ticks = Sequence["tuple[float, str]"]


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    curve: np.ndarray  # [records, 2] of step and value.
    dashed: bool = False


@dataclass(frozen=True)
class Line:
    series: Series
    last: str
    path: str
    #: For a thinned curve, an outline through the least and greatest value of each bucket.
    band: str
    #: Place across, place down and description, of each record of a short curve.
    dots: list[tuple[float, float, str]]
    #: The places across where a value was not finite.
    failures: list[float]


@dataclass(frozen=True)
class Chart:
    title: str
    logarithmic: bool
    x_ticks: Ticks
    y_ticks: Ticks
    lines: list[Line]


def draw(title: str, unit: str, series: Sequence[Series], last_step: float) -> Chart | None:
    """None if there is nothing to draw.

    `unit` is "%" for a percentage, "share" for one drawn from 0 to 100, "amount" for an axis from
    zero, "magnitude" for one that turns logarithmic where the values spread widely, or else "".
    """
    values = np.concatenate([[], *(each.curve[:, 1] for each in series)])
    values = values[_usable(values)]
    if not series or (unit != "magnitude" and not len(values)):
        return None
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    if unit == "share":
        unit, low, high = "%", min(low, 0), max(high, 100)
    logarithmic = unit == "magnitude" and 0 < _LOG_FROM_RATIO * low < high
    if logarithmic:
        down, y_ticks = _log_axis(low, high)
    else:
        down, y_ticks = _linear_axis(min(low, 0) if unit == "amount" else low, high, unit)

    end = max(1.0, last_step)
    stride = max(1.0, _round_stride(end / 5))
    x_ticks = [
        (100 * step / end, formats.short(float(step))) for step in np.arange(0, end + 0.5, stride)
    ]
    write = formats.percent if unit == "%" else formats.figure
    return Chart(title, logarithmic, x_ticks, y_ticks, [_line(s, end, down, write) for s in series])


def scatter(points: np.ndarray) -> dict[str, Any] | None:
    """[label, prediction] pairs on equal axes, which count from an offset for close values."""
    if not len(points):
        return None
    low, high, offset = float(points.min()), float(points.max()), 0.0
    if 0 < 20 * (spread := high - low) < abs(high):
        stride = 10.0 ** math.ceil(math.log10(spread))
        offset = math.floor(low / stride) * stride
    down, ticks = _linear_axis(low - offset, high - offset, "")
    places = down(points - offset).tolist()
    texts = [[formats.label_value(x, spread) for x in pair] for pair in points.tolist()]
    dots = [(100 - x, y, "Label {}, predicted {}".format(*t)) for (x, y), t in zip(places, texts)]
    return {"ticks": ticks, "dots": dots, "offset": offset and formats.label_value(offset, spread)}


def _usable(values: np.ndarray) -> np.ndarray:
    return np.abs(values) < 1e300  # False for NaN, and leaves room for an axis to round up.


def _round_stride(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999)


def _linear_axis(low: float, high: float, unit: str) -> tuple[Scale, Ticks]:
    least_span = 1.0 if unit == "%" else max(abs(high) / 50, 1e-30) if high else 1.0
    if high - low < least_span:  # Closer ticks would have equal labels.
        low = max(low - least_span / 2, min(low, 0))
        high = min(low + 1.5 * least_span, max(high, 100) if unit == "%" else math.inf)
    stride = _round_stride((high - low) / 5)
    marks = np.arange(math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9) + 1) * stride

    def down(values: np.ndarray) -> np.ndarray:
        return 100 * (marks[-1] - values) / (marks[-1] - marks[0])

    labels = [formats.short(mark) + ("%" if unit == "%" else "") for mark in marks.tolist()]
    return down, list(zip(down(marks).tolist(), labels))


def _log_axis(low: float, high: float) -> tuple[Scale, Ticks]:
    bottom, top = math.log10(low) - 0.05, math.log10(high) + 0.05

    def down(values: np.ndarray) -> np.ndarray:
        return 100 * (top - np.log10(values)) / (top - bottom)

    powers = range(math.floor(bottom), math.ceil(top), math.ceil((top - bottom) / 6))
    factors = (1, 3) if top - bottom < 3 else (1,)
    marks = np.array([factor * 10.0**power for power in powers for factor in factors])
    marks = marks[(marks >= 10**bottom) & (marks <= 10**top)]
    return down, list(zip(down(marks).tolist(), map(formats.short, marks.tolist())))


def _line(series: Series, end: float, down: Scale, write: Callable[[float], str]) -> Line:
    steps, values = series.curve.T
    usable, across = _usable(values), 100 * steps / end
    failures = np.unique(np.round(across[~usable])).tolist()
    last = write(float(values[-1]))
    steps, values, across = steps[usable], values[usable], across[usable]

    band, dots = "", []
    if len(values) > 2 * _BUCKETS:
        starts = np.unique((across * _BUCKETS / across[-1]).astype(int), return_index=True)[1]
        sizes = np.diff(starts, append=len(values))
        across = np.add.reduceat(across, starts) / sizes
        edges = np.maximum.reduceat(values, starts), np.minimum.reduceat(values, starts)[::-1]
        band = _path(np.concatenate([across, across[::-1]]), down(np.concatenate(edges))) + "Z"
        values = np.add.reduceat(values, starts) / sizes
    elif (len(values) <= _MOST_DOTS and not series.dashed) or len(values) == 1:
        dots = [
            (x, y, f"{series.label}: {write(value)} at step {formats.count(step)}")
            for x, y, value, step in np.stack([across, down(values), values, steps], 1).tolist()
        ]
    return Line(series, last, _path(across, down(values)), band, dots, failures)


def _path(across: np.ndarray, down: np.ndarray) -> str:
    """An SVG path in a box of 1000 by 1000."""
    points = np.rint(10 * np.stack([across, down], 1)).astype(int).tolist()
    return "M" + " ".join(f"{x},{y}" for x, y in points) if points else ""
