"""`ipumae review`: which labels look wrong, and which images to label next."""

from __future__ import annotations

from ...util.config.fields import fields_of
from ...util.config.fitting import DATA_FLAGS, DEVICE_FLAGS
from ...util.config.flags import typed_flags
from ...util.config.labelling import ReviewSettings, refuse_both_ways
from ...util.config.paths import check_exists
from ...util.config.request import request_from
from ...util.config.rules import consistent
from ...util.config.settings import Settings
from ...util.errors import UserError


def main(argv: list[str]) -> int:
    description = "List the labels that look wrong and the images to label next, with pictures."
    own = fields_of(ReviewSettings)
    shared = (fields_of(Settings)[name] for name in (*DATA_FLAGS, *DEVICE_FLAGS))
    given = typed_flags([*own.values(), *shared], argv, "review", description)
    s = ReviewSettings(**{name: given.pop(name) for name in own if name in given})
    refuse_both_ways(s)
    if not (s.data_path or s.unlabelled):
        raise UserError("give --unlabelled to choose images from, --data_path to check, or both.")
    request = consistent(
        request_from("finetune", {**given, "data_path": s.data_path or s.unlabelled})
    )
    check_exists("data_path", s.data_path)
    check_exists("unlabelled", s.unlabelled)

    from ..labelling.review import review

    review(s, request)
    return 0
