"""`ipumae review`: which labels look wrong, and which images to label next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from ...util.config.fields import fields_of, setting
from ...util.config.fitting import DATA_FLAGS, DEVICE_FLAGS
from ...util.config.flags import typed_flags
from ...util.config.paths import check_exists
from ...util.config.request import request_from
from ...util.config.rules import consistent
from ...util.config.settings import SOURCES, Settings


@dataclass(frozen=True)
class ReviewSettings:
    """Review."""

    weights: str = setting(
        None, "a fit's or run's folder, or other weights to take features from", required=True
    )
    data_path: str = setting(None, f"the labelled images: {SOURCES}", required=True)
    output: str = setting("runs/review", "the folder for the tables and the page")
    unlabelled: Optional[str] = setting(
        None, "the images to choose from; else the table's blank rows", aliases=("unlabeled",)
    )
    count: int = setting(50, "images to label next, and suspects to show", within="[1, 1000]")
    bom: bool = setting(
        False, "start tables with a byte-order mark, which Excel needs beyond ASCII"
    )


def main(argv: list[str]) -> int:
    description = "List the labels that look wrong and the images to label next, with pictures."
    own = fields_of(ReviewSettings)
    shared = (fields_of(Settings)[name] for name in (*DATA_FLAGS, *DEVICE_FLAGS))
    given = typed_flags([*own.values(), *shared], argv, "review", description)
    s = ReviewSettings(**{name: given.pop(name) for name in own if name in given})
    request = consistent(request_from("finetune", {**given, "data_path": s.data_path}))
    check_exists("data_path", s.data_path)
    check_exists("unlabelled", s.unlabelled)

    from ..workflows.review import review

    review(request, s.weights, s.unlabelled, s.count, s.output, s.bom)
    return 0
