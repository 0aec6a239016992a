"""The settings of `fit`. Those that it shares with `finetune` go to every stage."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Optional, Tuple

from ..errors import UserError
from . import rules
from .durations import seconds_in
from .fields import Field, fields_of, setting
from .paths import check_exists
from .request import request_from
from .settings import METRICS, POSITIVE, SOURCES, Ints, ReadingSettings, Settings, tagged

DATA_FLAGS = (*tagged("reading"), *fields_of(ReadingSettings))
DEVICE_FLAGS = tagged("device")
_SHARED = (*DATA_FLAGS, *tagged("fit"), *DEVICE_FLAGS)
_NEED_LABELS = (
    *("unlabelled", "best_metric", "epochs", "student", "target_accuracy", "catch"),
    *("regression", "multi_label", "max_labels"),
)
_CHOOSING = tuple(name for name in METRICS if name not in ("acc5", "parent_acc", "loss", "ece"))


@dataclass(frozen=True)
class FitSettings:
    """Fit."""

    data_path: str = setting(None, f"the labelled images: {SOURCES}", required=True)
    output: str = setting(
        "runs/fit", "the folder for the model, the report and the stages", aliases=("output_dir",)
    )
    unlabelled: Optional[str] = setting(
        None, "also learn from these images", aliases=("unlabeled",)
    )
    time_limit: str = setting("15m", "the most time to spend: 90s, 15m or 2h")
    weights: Tuple[str, ...] = setting(
        (),
        "the pre-trained weights to try; else DINOv2 and SigLIP. The word none downloads nothing",
    )
    input_size: Ints = setting(
        None,
        "one side, or height and width; else by the weights and the images' shape",
        count=(1, 2),
        within=POSITIVE,
    )
    best_metric: Optional[str] = setting(
        None, "the score to show, and that decisions maximise; else F1 decides", choices=_CHOOSING
    )
    epochs: Optional[int] = setting(
        None, "the most epochs of any network that is trained", within=POSITIVE
    )
    student: Optional[str] = setting(
        None,
        "ship these weights, taught by the best model. The word small is MobileNetV3-small, and "
        "quick is a head on a cheap start at half the size",
    )
    target_accuracy: float = setting(
        95.0,
        "the accuracy, in percent, wanted of the answers that are called ok. At most the rest of "
        "any class may be wrong and ok",
        within="(1, 100)",
    )
    catch: Optional[Tuple[str, ...]] = setting(
        None,
        "CLASS=R answers that class for at least R percent of its images, with as few false alarms "
        "as that allows. CLASS alone means 95",
        repeats=True,
    )
    false_alarms: float = setting(
        2.0,
        "the percentage of the fit's own images that may be called unfamiliar, or an anomaly",
        within="(0, 50]",
    )
    normal_only: bool = setting(
        False, "learn from good images alone, and call anything odder an anomaly"
    )
    compile_only: bool = setting(
        False, "compile the IPU programs that this fit may run, and stop. It needs no IPU"
    )


def fit_fields() -> list[Field]:
    return [*fields_of(FitSettings).values(), *(fields_of(Settings)[name] for name in _SHARED)]


def checked(given: Mapping[str, Any]) -> tuple[FitSettings, dict[str, Any]]:
    """Validates `fit`'s flags. Returns its own settings, and those that it gives to its runs."""
    own = FitSettings(**{name: value for name, value in given.items() if name not in _SHARED})
    shared = {name: value for name, value in given.items() if name in _SHARED}
    shared = {"data_path": own.data_path, **shared}
    seconds_in(own.time_limit)
    if not own.output:
        raise UserError("--output cannot be empty: the model is always saved.")
    if "none" in map(str.lower, own.weights) and len(own.weights) > 1:
        raise UserError("--weights none stands alone: nothing that you do not name is downloaded.")
    for name in ("target_accuracy", "catch"):
        if shared.get("regression") and name in given:
            raise UserError(f"--{name} is refused: a number is never right or wrong.")
    if own.normal_only:
        _check_normal_only(own, given)
    output = Path(own.output).expanduser().resolve()
    replaced = {output / f"{x}.safetensors" for x in ("model", "teacher", "replaced")}
    replaced.add(output / "stages")
    for name in filter(None, (*own.weights, own.student)):
        path = Path(name).expanduser().resolve()
        if path.exists() and (path == output or replaced & {path, *path.parents}):
            raise UserError(f"{name} lies in --output, where it would be replaced. Choose another.")
    rules.consistent(request_from("finetune", shared))
    check_exists("data_path", own.data_path)
    check_exists("unlabelled", own.unlabelled)
    return own, shared


def _check_normal_only(own: FitSettings, given: Mapping[str, Any]) -> None:
    for name in (x for x in _NEED_LABELS if given.get(x) not in (None, False)):
        raise UserError(f"--{name} is refused: --normal_only learns no labels, from good images.")
    if len(own.weights) > 1:
        raise UserError("--normal_only takes one --weights: it has no defects to choose by.")
