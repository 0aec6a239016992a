"""The training flags that `check` suggests."""

from __future__ import annotations

import shlex
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ...config.settings import MAX_PIXELS
from ..choices import Choices, flag_words
from ..tables.cells import look_like_measurements

STANDARD_SIDE = 224
#: The ratio of the largest class to the smallest at which plain accuracy misleads.
IMBALANCE = 5


class _Advice(NamedTuple):
    words: list[str]
    reason: str
    labelled_only: bool = False


def suggest(
    report: Mapping[str, Any],
    choices: Choices,
    pages_as_bands: bool,
    bands: Sequence[int] | None,
    ignore_labels: Sequence[str],
    max_pixels: int,
) -> dict[str, Any]:
    """Each suggested flag with its reason, and the whole commands, quoted for a shell."""
    source, commands = flag_words("data_path", report["data_path"]), {}
    advice = list(_for_reading(choices))
    if report["needs_pack"]:
        words = [word for item in advice for word in item.words]
        commands["pack"] = shlex.join(["ipumae", "pack", *source, *words, "--output", "data.pack"])
        source, advice = flag_words("data_path", "data.pack"), []
    if pages_as_bands:
        advice.append(_Advice(flag_words("pages_as_bands"), "as given"))
    advice += [*_for_pixels(report, bands), *_for_size(report), *_for_labels(report, ignore_labels)]
    if max_pixels != MAX_PIXELS:
        advice.append(_Advice(flag_words("max_pixels", max_pixels), "as given"))
    for command in ("pretrain",) if report["label_problem"] else ("pretrain", "finetune"):
        fitting = [a for a in advice if command == "finetune" or not a.labelled_only]
        words = [word for item in fitting for word in item.words]
        commands[command] = shlex.join(["ipumae", command, *source, *words])
    flags = [{"flag": shlex.join(item.words), "reason": item.reason} for item in advice]
    return {"suggested_flags": flags, "commands": commands}


def _for_reading(choices: Choices) -> Iterator[_Advice]:
    for name, values in choices.given().items():
        yield _Advice(
            flag_words(name, *values), "as given", name in ("label_column", "label_separator")
        )


def _rounded(values: Sequence[float]) -> list[str]:
    return [np.format_float_positional(v, precision=4, fractional=False, trim="-") for v in values]


def _for_pixels(report: Mapping[str, Any], bands: Sequence[int] | None) -> Iterator[_Advice]:
    statistics = report["statistics"]
    channels = len(statistics["bands"])
    deep = set(report["depths"]) != {"uint8"}
    if bands:
        yield _Advice(flag_words("bands", *bands), "as given")
    if channels != 3:
        reason = "the images are grey" if channels == 1 and not bands else "one for each band"
        yield _Advice(flag_words("in_chans", channels), reason)
    if deep:
        yield _Advice(flag_words("pixel_type", "float32"), "there are files of more than 8 bits")
    if report["nodata"] is not None:
        value = repr(float(report["nodata"]))
        value = value[:-2] if value.endswith(".0") else value
        yield _Advice(
            flag_words("nodata", value), "taken as no data, and left out of the statistics"
        )
    if deep or bands or channels != 3:
        reason = "measured, since ImageNet's suit only 8-bit colour"
        yield _Advice(flag_words("mean", *_rounded(statistics["mean"])), reason)
        yield _Advice(flag_words("std", *_rounded(statistics["std"])), "likewise")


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
    yield _Advice(flag_words("input_size", *(fitted if elongated else fitted[:1])), reason)
    if patch != 16:
        yield _Advice(flag_words("patch_size", patch), "small images need small patches")


def _for_labels(report: Mapping[str, Any], ignore_labels: Sequence[str]) -> Iterator[_Advice]:
    if ignore_labels:
        yield _Advice(flag_words("ignore_labels", *ignore_labels), "as given", True)
    if report["numbers"] or look_like_measurements(list(report["classes"])):
        reason = "as given" if report["numbers"] else "the labels look like measurements"
        yield _Advice(flag_words("regression"), reason, True)
        return
    if report["multi_label"]:
        yield _Advice(flag_words("multi_label"), "an image may have several labels", True)
        return
    counts = [count["train"] for count in report["classes"].values() if count.get("train")]
    if counts and max(counts) >= IMBALANCE * min(counts):
        reason = f"training classes range from {min(counts):,} to {max(counts):,} images"
        yield _Advice(flag_words("loss_weight", "sqrt"), reason, True)
        yield _Advice(
            flag_words("best_metric", "balanced_acc"), "accuracy hides rare classes", True
        )
