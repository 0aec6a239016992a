"""`ipumae label`: label images in the browser."""

from __future__ import annotations

import time

from ...util.config.fields import fields_of
from ...util.config.fitting import DATA_FLAGS, DEVICE_FLAGS
from ...util.config.flags import typed_flags
from ...util.config.labelling import NOT_FOR_LABELLING, LabelSettings, refuse_both_ways
from ...util.config.paths import check_exists
from ...util.config.request import request_from
from ...util.config.rules import consistent
from ...util.config.settings import Settings


def main(argv: list[str]) -> int:
    began, own = time.monotonic(), fields_of(LabelSettings)
    names = (x for x in (*DATA_FLAGS, *DEVICE_FLAGS) if x not in NOT_FOR_LABELLING)
    fields = [*own.values(), *(fields_of(Settings)[name] for name in names)]
    description = "Label the images that teach a model most, in the browser."
    given = typed_flags(fields, argv, "label", description)
    s = LabelSettings(**{name: given.pop(name) for name in own if name in given})
    refuse_both_ways(s)
    request = consistent(request_from("finetune", {**given, "data_path": s.data_path}))
    check_exists("data_path", s.data_path)

    from ..labelling.job import label

    label(s, request, given, began)
    return 0
