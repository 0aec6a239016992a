"""`ipumae pack`: write a data set as one memory-mapped store."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from typing import Optional

from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.config.settings import (
    MAX_PIXELS,
    NOT_NEGATIVE,
    PAGES,
    POSITIVE,
    PROBABILITY,
    SOURCES,
    ReadingSettings,
)
from ...util.errors import UserError

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class PackSettings(ReadingSettings):
    """Packing."""

    data_path: str = setting(None, SOURCES, required=True)
    output: str = setting(None, "the pack's folder: new or empty", required=True)
    regression: bool = setting(False, "the label is a number: look for a column of numbers")
    decoded: Optional[bool] = setting(None, "store pixels in place of the files' own bytes")
    size: Optional[int] = setting(
        None, "store pixels, shrunk so that the shorter side is at most this", within=POSITIVE
    )
    nodata: Optional[float] = setting(None, "pixel value that --size must not blend, like NaN")
    keep_alpha: bool = setting(False, "store alpha as a band, where it is data such as infrared")
    pages_as_bands: bool = setting(False, PAGES)
    overwrite: bool = setting(False, "replace an earlier pack at --output")
    max_bad_fraction: float = setting(
        0.1,
        "keep an earlier pack if more than this share of files is unreadable",
        within=PROBABILITY,
    )
    max_pixels: int = setting(MAX_PIXELS, "leave out an image larger than this", within=POSITIVE)
    num_workers: Optional[int] = setting(
        None, "files read at a time; else one for each core", within=NOT_NEGATIVE
    )


def main(argv: list[str]) -> int:
    description = "Pack a data set for fast loading. The pack is then a --data_path."
    settings = parse(PackSettings, argv, "pack", description)
    if settings.size is not None and settings.decoded is False:
        raise UserError("--size stores decoded pixels, so it cannot go with --no_decoded.")
    if settings.size is None and settings.nodata is not None:
        raise UserError("--nodata matters only with --size: other packs keep every pixel as it is.")
    if settings.keep_alpha and not (settings.decoded or settings.size):
        raise UserError(
            "--keep_alpha needs --decoded or --size: a file's own bytes keep it anyway."
        )
    if settings.pages_as_bands and not (settings.decoded or settings.size):
        raise UserError(
            "--pages_as_bands needs --decoded or --size: a file's own bytes keep every page, so "
            "pass the flag when you train."
        )

    from ...util.data.choices import Choices
    from ...util.data.opening import list_source
    from ...util.data.pack.writer import write_pack

    listing = list_source(settings.data_path, Choices.of(settings, regression=settings.regression))
    if listing.layout.label_problem:
        log.warning(f"The pack will have no labels: {listing.layout.label_problem}")
    if listing.samples.decoded and settings.decoded is False:
        raise UserError(
            f"--no_decoded: {settings.data_path} holds pixels. Pack the original files."
        )
    write_pack(
        os.path.expanduser(settings.output),
        listing,
        settings.size,
        bool(settings.decoded),
        nodata=settings.nodata,
        keep_alpha=settings.keep_alpha,
        pages_as_bands=settings.pages_as_bands,
        max_pixels=settings.max_pixels,
        workers=settings.num_workers,
        overwrite=settings.overwrite,
        max_bad_fraction=settings.max_bad_fraction,
    )
    return 0
