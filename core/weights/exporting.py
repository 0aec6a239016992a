"""Writing weights for other tools, without harming what a folder already holds."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import logging
import os
import tempfile
from pathlib import Path
from typing import Iterator

from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.io.files import PARTIAL_SUFFIX, sync, writing
from . import weights_file
from .decision import with_thresholds_in_the_head
from .formats import mae_format, onnx_format, onnx_int8, timm_format, transformers_format
from .units import in_label_units
from .weights_file import Weights

log = logging.getLogger("ipumae")

_WRITERS = {
    "timm": timm_format.write,
    "transformers": transformers_format.write,
    "mae": mae_format.write,
    "onnx": onnx_format.write,
}
_SIGNS_OF_A_RUN = ("metrics.jsonl", "best.safetensors", "checkpoints", "fit.json")


def export_weights(
    weights: Weights,
    format: str,
    folder: Path,
    overwrite: bool = False,
    int8: Samples | None = None,
) -> str:
    """Write the format's files into `folder`, and return the Python call that loads them.

    With images as `int8`, an ONNX model is quantised, and checked on them.
    """
    write = functools.partial(onnx_int8.write, images=int8) if int8 else _WRITERS[format]
    if any((folder / name).exists() for name in _SIGNS_OF_A_RUN):
        raise UserError(
            f"{folder} is a run's folder. Export to one of its own: --output {folder / format}"
        )
    if format != "onnx" and weights.spec.classifier.normal_only:
        raise UserError(f"{format} cannot express a bank of patches. Use --format onnx.")
    if format != "onnx" and weights.spec.has_summary:
        log.info(
            f"{format} cannot express the summary that this model's head reads, so it gets the "
            "plain head, whose score is in the fit's report. --format onnx keeps the whole model."
        )
    if format != "onnx":
        weights = in_label_units(weights_file.with_plain_head(weights))
        if weights.spec.classifier.thresholds:
            weights = with_thresholds_in_the_head(weights, format)
            log.info(
                "The thresholds are folded into the head. So the export decides as we do, and its "
                "probability is one half where ours is at the threshold."
            )
    with writing(folder), _scratch_in(folder) as scratch:
        try:
            call = write(weights, Path(scratch))
        except RuntimeError as error:  # How torch.save reports a full disk.
            raise OSError(str(error)) from error
        written = sorted(Path(scratch).iterdir())
        clashes = [path.name for path in written if _differs(path, folder / path.name)]
        if clashes and not overwrite:
            raise UserError(
                f"{folder} already holds another {weights_file.some(clashes)}. Choose another "
                "--output, or pass --overwrite."
            )
        for path in written:
            sync(path)
        for path in written:
            os.replace(path, folder / path.name)
    spec = weights.spec.preprocessing
    if spec.bands is not None or spec.nodata is not None:
        log.warning(
            "Other tools neither select bands (%s) nor fill no-data pixels (%s): do so before "
            "their preprocessing.",
            spec.bands,
            spec.nodata,
        )
    if spec.pages_as_bands:
        log.warning(
            "Other tools read one page of a TIFF: stack the pages before their preprocessing."
        )
    return call.replace("FOLDER", repr(str(folder)))


@contextlib.contextmanager
def _scratch_in(folder: Path) -> Iterator[str]:
    """A refusal leaves no empty folder behind."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", folder) as scratch:
            yield scratch
    finally:
        with contextlib.suppress(OSError):  # It is not empty.
            for path in new:
                path.rmdir()


def _differs(new: Path, old: Path) -> bool:
    return old.exists() and not filecmp.cmp(new, old, shallow=False)
