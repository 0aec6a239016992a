"""`ipumae fit`: the best model that the time allows."""

from __future__ import annotations

from ...util.config.fitting import checked, fit_fields
from ...util.config.flags import typed_flags
from ...util.process import clock

_DESCRIPTION = (
    "Find the best model for your images in the time given, and say how good it is. The same "
    "command, run again, resumes."
)


def main(argv: list[str]) -> int:
    began = clock.now()
    own, shared = checked(typed_flags(fit_fields(), argv, "fit", _DESCRIPTION))

    from ..fit.job import fit

    fit(own, shared, began)
    return 0
