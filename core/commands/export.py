"""`ipumae export`: weights for other tools."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from ...util.config import flags
from ...util.config.fields import setting

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class ExportSettings:
    """Export."""

    weights: str = setting(
        None, "our file or run folder, a hub name or folder, a URL, or a .pth", required=True
    )
    format: str = setting(
        None,
        "the tool to write for; of an MAE, timm and onnx take the encoder",
        choices=("timm", "transformers", "mae", "onnx"),
        required=True,
    )
    output: str = setting(None, "the folder to write", required=True, aliases=("output_dir",))
    overwrite: bool = setting(False, "replace files of the same names in that folder")


def main(argv: list[str]) -> int:
    description = "Write weights for another tool, with their preprocessing and class names."
    settings = flags.parse(ExportSettings, argv, "export", description)

    from ..weights import export_weights, load_weights

    weights, folder = load_weights(settings.weights), Path(settings.output).expanduser()
    call = export_weights(weights, settings.format, folder, settings.overwrite)
    log.info("Wrote %s. Load it with: %s", folder, call)
    return 0
