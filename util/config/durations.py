"""Lengths of time, as people type and read them."""

from __future__ import annotations

import math
import re

from ..errors import UserError

_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPOKEN = (("second", 1, 100), ("minute", 60, 100), ("hour", 3600, 72), ("day", 86400, math.inf))
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(sec|min|s|m|h|d) ?"


def seconds_in(text: str, flag: str = "--time_limit") -> float:
    """Reads 90s, 15m, 1.5h or 1h30m. A bare number is refused: SLURM means minutes by it."""
    words = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART}){{1,4}}", words):
        raise UserError(f"{flag} takes a time with its unit, such as 90s, 15m or 2h, not {text!r}.")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, words))
    if not seconds:
        raise UserError(f"{flag} must be above zero.")
    return seconds


def in_words(seconds: float) -> str:
    unit, size = next((unit, size) for unit, size, most in _SPOKEN if seconds < most * size)
    count = seconds / size
    count = round(count, 1) if size > 1 and count < 10 else max(1, round(count))
    return f"{count:,g} {unit}{'s' * (count != 1)}"
