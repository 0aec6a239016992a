"""`ipumae check`: audit a data set before training on it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.config.settings import (
    MAX_PIXELS,
    NOT_NEGATIVE,
    PAGES,
    POSITIVE,
    SOURCES,
    ReadingSettings,
)
from ...util.errors import UserError
from ...util.io.files import to_json, write_json
from ...util.io.provenance import refuse_to_replace, remember
from ...util.tracking.log import quietly


@dataclass(frozen=True)
class CheckSettings(ReadingSettings):
    """Audit."""

    data_path: str = setting(None, SOURCES, required=True)
    multi_label: Optional[bool] = setting(None, "a cell holds several labels; else by their look")
    regression: bool = setting(False, "the label is a number")
    ignore_labels: Tuple[str, ...] = setting((), "labels that are not classes")
    bands: Optional[Tuple[int, ...]] = setting(
        None, "bands to give statistics for, counted from 0", within=NOT_NEGATIVE
    )
    pages_as_bands: Optional[bool] = setting(None, PAGES)
    nodata: Optional[float] = setting(None, "pixel value that marks no data; else a usual one")
    max_pixels: int = setting(MAX_PIXELS, "refuse an image larger than this", within=POSITIVE)
    num_workers: Optional[int] = setting(
        None, "files read at a time; else one for each core", within=NOT_NEGATIVE
    )
    json: Optional[str] = setting(
        None, "write every finding to this .json file; with no file, print it as JSON", bare="-"
    )
    overwrite: bool = setting(
        False, "replace that file even if you have edited it, or it is not ours"
    )


def main(argv: list[str]) -> int:
    description = "Read every image of a data set, report what is there, and suggest flags."
    settings = parse(CheckSettings, argv, "check", description)
    if settings.json not in (None, "-") and not str(settings.json).lower().endswith(".json"):
        raise UserError(f"--json {settings.json}: give a file name that ends in .json, or none.")

    from ...util.data.audit.findings import audit
    from ...util.data.audit.printing import render
    from ...util.data.choices import Choices
    from ...util.data.folders.patterns import is_read

    output = Path(settings.json).expanduser() if settings.json and settings.json != "-" else None
    if output and output.exists() and is_read(output, settings.data_path):
        raise UserError(f"--json {output} would replace a file that --data_path reads. Rename it.")
    if output and not settings.overwrite:
        refuse_to_replace(output)
    if settings.overwrite and not output:
        raise UserError("--overwrite is refused: without --json FILE, nothing is written.")
    with quietly() if settings.json == "-" else contextlib.nullcontext():
        report = audit(
            settings.data_path,
            choices=Choices.of(settings, regression=settings.regression),
            pages_as_bands=settings.pages_as_bands,
            multi_label=settings.multi_label,
            ignore_labels=settings.ignore_labels,
            bands=settings.bands,
            nodata=settings.nodata,
            max_pixels=settings.max_pixels,
            workers=settings.num_workers,
        )
    print(to_json(report) if settings.json == "-" else render(report))
    if output:
        write_json(output, report)
        remember(output)
    return 0
