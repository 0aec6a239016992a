"""The settings of `label` and `review`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple

from ..errors import UserError
from .fields import setting
from .settings import SOURCES

#: The flags for reading data that `label` lacks.
NOT_FOR_LABELLING = ("seed", "regression", "ignore_labels", "label_separator")
_FIND = "offer the images that are likeliest to be of this class. One labelled example is enough"
_CHECK = "offer only random picks, which measure the model"
_BOM = "start tables with a byte-order mark, which Excel needs beyond ASCII"


@dataclass(frozen=True)
class LabelSettings:
    """Label."""

    data_path: str = setting(None, "the images: a folder, a pattern or a table", required=True)
    output: str = setting("labels.csv", "the label table. One that exists is continued")
    classes: Tuple[str, ...] = setting((), "the classes to begin with. The page can add more")
    weights: Optional[str] = setting(
        None,
        "a fit to start from, or other weights to take features from; else DINOv2. The word none "
        "downloads nothing",
        none_is_word=True,
    )
    find: Optional[str] = setting(None, _FIND, none_is_word=True)
    check: bool = setting(False, _CHECK)
    fit: Optional[str] = setting(None, "the folder for the fit; else one in runs/ beside the table")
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
    find: Optional[str] = setting(None, _FIND, none_is_word=True)
    check: bool = setting(False, _CHECK)
    bom: bool = setting(False, _BOM)


def refuse_both_ways(settings: LabelSettings | ReviewSettings) -> None:
    if settings.check and settings.find is not None:
        raise UserError("give --find or --check: an image that is sought is no random pick.")
