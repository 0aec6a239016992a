"""The flags that an audit's findings call for."""

from __future__ import annotations

import shlex
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ..config.settings import MAX_PIXELS

STANDARD_SIDE = 224
#: The ratio of the largest class to the smallest at which plain accuracy misleads.
IMBALANCE = 5


class _Advice(NamedTuple):
    words: list[str]
    reason: str
    labelled_only: bool = False


def suggest(
    report: Mapping[str, Any],
    bands: Sequence[int] | None,
    ignore_labels: Sequence[str],
    max_pixels: int,
) -> dict[str, Any]:
    """Each suggested flag with its reason, and the whole commands, quoted for a shell."""
    advice = [*_for_pixels(report, bands), *_for_size(report), *_for_labels(report, ignore_labels)]
    if max_pixels != MAX_PIXELS:
        advice.append(_Advice(_flag("max_pixels", max_pixels), "as given"))
    commands = {}
    for command in ("pretrain", "finetune") if report["classes"] else ("pretrain",):
        fitting = [a for a in advice if command == "finetune" or not a.labelled_only]
        words = ["ipumae", command, *_flag("data_path", report["data_path"])]
        commands[command] = shlex.join(words + [word for a in fitting for word in a.words])
    flags = [{"flag": shlex.join(item.words), "reason": item.reason} for item in advice]
    return {"suggested_flags": flags, "commands": commands}


def _flag(name: str, *values: object) -> list[str]:
    words = [str(value) for value in values]
    if len(words) == 1 and words[0].startswith("-"):  # Or it could be taken for another flag.
        return [f"--{name}={words[0]}"]
    return [f"--{name}", *words]


def _rounded(values: Sequence[float]) -> list[str]:
    return [np.format_float_positional(v, precision=4, fractional=False, trim="-") for v in values]


def _for_pixels(report: Mapping[str, Any], bands: Sequence[int] | None) -> Iterator[_Advice]:
    statistics = report["statistics"]
    channels = len(statistics["bands"])
    deep = set(report["depths"]) != {"uint8"}
    if bands:
        yield _Advice(_flag("bands", *bands), "as given")
    if channels != 3:
        reason = "the images are grey" if channels == 1 and not bands else "one for each band"
        yield _Advice(_flag("in_chans", channels), reason)
    if deep:
        yield _Advice(_flag("pixel_type", "float32"), "there are files of more than 8 bits")
    if report["nodata"] is not None:
        value = repr(float(report["nodata"]))
        value = value[:-2] if value.endswith(".0") else value
        yield _Advice(_flag("nodata", value), "taken as no data, and left out of the statistics")
    if deep or bands or channels != 3:
        reason = "measured, since ImageNet's suit only 8-bit colour"
        yield _Advice(_flag("mean", *_rounded(statistics["mean"])), reason)
        yield _Advice(_flag("std", *_rounded(statistics["std"])), "likewise")


def _for_size(report: Mapping[str, Any]) -> Iterator[_Advice]:
    height, width = report["height"]["median"], report["width"]["median"]
    shorter, longer = sorted((height, width))
    elongated = longer >= 2 * shorter
    if shorter >= STANDARD_SIDE and not elongated:
        return
    # At most the standard area, in the images' own shape if that is far from square.
    sides = (height, width) if elongated else (shorter, shorter)
    scale = min(1.0, STANDARD_SIDE / (sides[0] * sides[1]) ** 0.5)
    least = min(sides) * scale
    patch = 16 if least >= 112 else 8 if least >= 56 else 4 if least >= 8 else 2
    fitted = [max(2, round(side * scale / patch)) * patch for side in sides]
    reason = f"the median image is {height}x{width}"
    yield _Advice(_flag("input_size", *(fitted if elongated else fitted[:1])), reason)
    if patch != 16:
        yield _Advice(_flag("patch_size", patch), "small images need small patches")


def _for_labels(report: Mapping[str, Any], ignore_labels: Sequence[str]) -> Iterator[_Advice]:
    if ignore_labels:
        yield _Advice(_flag("ignore_labels", *ignore_labels), "as given", True)
    if report["multi_label"]:
        yield _Advice(_flag("multi_label"), "cells hold several labels", True)
        return
    counts = [count["train"] for count in report["classes"].values() if count.get("train")]
    if counts and max(counts) >= IMBALANCE * min(counts):
        reason = f"training classes range from {min(counts):,} to {max(counts):,} images"
        yield _Advice(_flag("loss_weight", "sqrt"), reason, True)
        yield _Advice(_flag("best_metric", "balanced_acc"), "accuracy hides rare classes", True)
