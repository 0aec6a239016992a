"""The settings of `label` and `review`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple

from .fields import setting
from .settings import SOURCES

#: The flags for reading data that `label` lacks.
NOT_FOR_LABELLING = ("seed", "regression", "ignore_labels", "label_separator")
_BOM = "start tables with a byte-order mark, which Excel needs beyond ASCII"


@dataclass(frozen=True)
class LabelSettings:
    """Label."""

    data_path: str = setting(None, "the images: a folder, a pattern or a table", required=True)
    output: str = setting("labels.csv", "the label table. One that exists is continued")
    classes: Tuple[str, ...] = setting((), "the classes to begin with. The page can add more")
    weights: Optional[str] = setting(
        None,
        "the weights to take features from; else DINOv2. The word none downloads nothing",
        none_is_word=True,
    )
    fit: str = setting(
        "runs/fit", "the folder for the fit command that it prints, which keeps that fit's flags"
    )
    port: int = setting(0, "the port to listen on; 0 takes a free one", within="[0, 65535]")
    browser: bool = setting(True, "open the page in a browser")
    bom: bool = setting(False, _BOM)


@dataclass(frozen=True)
class ReviewSettings:
    """Review."""

    weights: Optional[str] = setting(
        None,
        "a fit's or run's folder, or other weights to take features from; else DINOv2. The word "
        "none downloads nothing",
        none_is_word=True,
    )
    data_path: Optional[str] = setting(None, f"the labelled images, if there are any: {SOURCES}")
    output: str = setting("runs/review", "the folder for the tables and the page")
    unlabelled: Optional[str] = setting(
        None, "the images to choose from; else the table's blank rows", aliases=("unlabeled",)
    )
    count: int = setting(50, "images to label next, and suspects to show", within="[1, 1000]")
    bom: bool = setting(False, _BOM)
