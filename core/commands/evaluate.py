"""`ipumae evaluate`: score weights on labelled images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple

from ...util.config.fields import fields_of, setting
from ...util.config.flags import typed_flags
from ...util.config.operating_point import THRESHOLD_HELP, read_thresholds
from ...util.config.request import request_from
from ...util.config.settings import SOURCES, WEIGHTS, Settings
from ..training import preflight

_OF_TRAINING = (
    *("eval", "resume", "config", "dry_run", "generated_data"),
    *("model", "nb_classes", "cls_token"),
)
_FEEDING = ("input_size", "crop_pct", "bands", "nodata", "pages_as_bands")


@dataclass(frozen=True)
class EvaluateSettings:
    """Evaluate."""

    weights: str = setting(None, WEIGHTS, required=True)
    data_path: str = setting(
        None,
        f"its validation split is scored, else its test split, else all: {SOURCES}",
        required=True,
    )
    output: str = setting("runs/eval", "the folder for the scores and the report")
    threshold: Optional[Tuple[str, ...]] = setting(None, THRESHOLD_HELP, repeats=True)


def main(argv: list[str]) -> int:
    own = fields_of(EvaluateSettings)
    names = (x for x in (*preflight.SCORING, *_FEEDING) if x not in (*_OF_TRAINING, *own))
    fields = [*own.values(), *(fields_of(Settings)[name] for name in names)]
    given = typed_flags(
        fields, argv, "evaluate", "Score weights on labelled images, with a report."
    )
    threshold = read_thresholds(given.pop("threshold", None))
    given = {
        "output": EvaluateSettings.output,
        "eval": True,
        "resume": given.pop("weights"),
        **given,
    }
    return preflight.run(request_from("finetune", given), threshold=threshold)
