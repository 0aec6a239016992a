"""`ipumae export`: weights for other tools."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from ...util.config import flags
from ...util.config.fields import setting
from ...util.config.inference import Deciding
from ...util.config.operating_point import read_thresholds, with_thresholds
from ...util.config.settings import WEIGHTS
from ...util.errors import UserError

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class ExportSettings(Deciding):
    """Export."""

    weights: str = setting(None, WEIGHTS, required=True)
    format: str = setting(
        None,
        "the tool to write for; of an MAE, timm and onnx take the encoder",
        choices=("timm", "transformers", "mae", "onnx"),
        required=True,
    )
    output: str = setting(None, "the folder to write", required=True, aliases=("output_dir",))
    overwrite: bool = setting(False, "replace files of the same names in that folder")
    int8: bool = setting(False, "quantise an ONNX model, and check it on --data_path")
    data_path: Optional[str] = setting(
        None, "images like those that the model will see, of every class"
    )


def main(argv: list[str]) -> int:
    description = "Write weights for another tool, with their preprocessing and class names."
    settings = flags.parse(ExportSettings, argv, "export", description)
    if settings.int8 and settings.format != "onnx":
        raise UserError("--int8 is refused: it is for --format onnx.")
    if settings.int8 != bool(settings.data_path):
        raise UserError("--int8 is checked on the images of --data_path, so give both or neither.")
    threshold = read_thresholds(settings.threshold)

    from ...util.data.opening import open_images
    from ..weights import export_weights, load_weights

    weights, folder = load_weights(settings.weights), Path(settings.output).expanduser()
    weights = dataclasses.replace(weights, spec=with_thresholds(weights.spec, threshold))
    images = open_images(settings.data_path) if settings.data_path else None
    call = export_weights(weights, settings.format, folder, settings.overwrite, images)
    log.info("Wrote %s. Load it with: %s", folder, call)
    return 0
