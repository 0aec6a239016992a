"""A program that does not fit its IPUs. The planner only estimates, so more are tried."""

from __future__ import annotations

import logging
from typing import Callable, TypeVar

from ....util.config.request import Request
from ....util.errors import UserError

T = TypeVar("T")
log = logging.getLogger("ipumae")


class DoesNotFit(UserError):
    #: The IPUs of a replica that are worth trying instead; 0 if no more can be had.
    more_ipus = 0


def with_enough_ipus(request: Request, attempt: Callable[[Request], T]) -> T:
    """Tries again with twice the IPUs, unless the user has chosen the layout."""
    is_free = not request.asked & {"ipus", "pipeline"}
    while True:
        try:
            return attempt(request)
        except DoesNotFit as error:
            if not (is_free and error.more_ipus):
                raise
            log.warning(f"The model does not fit, so {error.more_ipus} IPUs a replica are tried.")
            request = request.changed(ipus=error.more_ipus, pipeline=None)
