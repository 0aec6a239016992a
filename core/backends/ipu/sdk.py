"""Finding PopTorch, and what poprun dictates."""

from __future__ import annotations

import importlib
import logging
import os
from typing import Any

from ....util.config.request import Request
from ....util.errors import UserError
from ....util.launch import Launch
from .. import NO_POPTORCH

log = logging.getLogger("ipumae")


def poptorch_module() -> Any:
    try:
        import poptorch
    except (ImportError, AssertionError) as error:  # It asserts the version of torch.
        raise UserError(f"PopTorch does not import ({error}); {NO_POPTORCH}") from error
    return poptorch


def popdist_module() -> Any:
    """popdist under poprun, and None otherwise."""
    try:
        import popdist
    except ImportError as error:
        if any(name.startswith("POPDIST_") for name in os.environ):
            raise UserError(
                "poprun started us, but popdist does not import: enable the SDK."
            ) from error
        return None
    if not popdist.isPopdistEnvSet():
        return None
    importlib.import_module("popdist.poptorch")
    return popdist


def is_usable(offline: bool) -> bool:
    """Whether `--device auto` should take the IPU."""
    try:
        poptorch = poptorch_module()
    except UserError as error:
        log.warning(f"Not using the IPU: {error}")
        return False
    return offline or popdist_module() is not None or bool(poptorch.ipuHardwareIsAvailable())


def start(request: Request) -> tuple[Request, Launch]:
    poptorch_module()
    popdist, launch = popdist_module(), Launch.detect()
    if popdist is None:
        if launch.size > 1:
            raise UserError(
                f"{launch.size} processes were started without poprun, so their IPUs would not "
                "share gradients. Use poprun, or one process with --replica."
            )
        return request, launch
    popdist.init()
    s, ipus, replicas = (
        request.settings,
        popdist.getNumIpusPerReplica(),
        popdist.getNumTotalReplicas(),
    )
    if s.ipus not in (None, ipus):
        raise UserError(
            f"poprun gives each replica {ipus} IPUs, and the settings need {s.ipus}. Start it "
            f"with --ipus-per-replica {s.ipus}, or pass --ipus {ipus}."
        )
    if s.replica not in (None, replicas):
        log.info(f"poprun's {replicas} replicas replace the {s.replica} of the settings.")
    launch = Launch(popdist.getInstanceIndex(), popdist.getNumInstances(), launch.local_rank)
    return request.changed(replica=replicas, ipus=ipus), launch
