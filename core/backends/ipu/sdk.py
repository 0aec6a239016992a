"""Finding PopTorch, and what poprun dictates."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from dataclasses import replace
from typing import Any

from ....util.config.request import Request
from ....util.errors import UserError
from ....util.process.launch import Launch
from ...planning.pod import USUAL_POD
from ..installed import NO_POPTORCH, is_installed

log = logging.getLogger("ipumae")


def poptorch_module() -> Any:
    try:
        import poptorch
    except (ImportError, AssertionError) as error:  # It asserts the version of torch.
        raise UserError(f"PopTorch does not import ({error}); {NO_POPTORCH}") from error
    return poptorch


def popdist_module() -> Any:
    """popdist under poprun, and None otherwise."""
    problem = "it is not installed" if not is_installed("popdist") else ""
    try:
        import popdist
    except ImportError as error:
        problem = str(error)
    if problem:
        if any(name.startswith("POPDIST_") for name in os.environ):
            raise UserError(
                f"poprun started us, but popdist does not import ({problem}). Enable the SDK, and "
                "pass its variables on to every instance, as scripts/pod64.sh does."
            )
        return None
    if not popdist.isPopdistEnvSet():
        return None
    importlib.import_module("popdist.poptorch")
    return popdist


def ipus_present() -> int:
    """The largest device that one process could ask for. Other jobs may be using it."""
    poptorch = poptorch_module()
    return next((n for n in (64, 32, 16, 8, 4, 2, 1) if poptorch.ipuHardwareIsAvailable(n)), 0)


def simulator_is_forced() -> bool:
    """Under these variables PopTorch hides the hardware."""
    names = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")
    return any(os.environ.get(name, "0") not in ("", "0") for name in names)


def is_usable(offline: bool) -> bool:
    """Whether `--device auto` should take the IPU."""
    try:
        poptorch = poptorch_module()
    except UserError as error:
        log.warning(f"Not using the IPU: {error}")
        return False
    return bool(
        offline or simulator_is_forced() or popdist_module() or poptorch.ipuHardwareIsAvailable()
    )


def start(request: Request) -> tuple[Request, Launch]:
    poptorch_module()
    popdist, launch = popdist_module(), Launch.detect()
    if simulator_is_forced():
        request = request.changed(ipu_model=True)
    if request.settings.ipu_model and (popdist or launch.size > 1):
        raise UserError("the IPU Model runs in one process. Start it without poprun or mpirun.")
    if popdist is None:
        if launch.size > 1:
            raise UserError(
                f"{launch.size} processes were started without poprun, so their IPUs would not "
                "share gradients. Use poprun, or one process with --replica."
            )
        if request.settings.ipu_model:
            return request, launch
        return request.changed(pod=request.settings.pod or ipus_present() or USUAL_POD), launch
    request = request.without("pod", "poprun lays the job out")
    _initialise(popdist)
    s = request.settings
    ipus, replicas = popdist.getNumIpusPerReplica(), popdist.getNumTotalReplicas()
    if s.ipus not in (None, ipus):
        raise UserError(
            f"poprun gives each replica {ipus} IPUs, and the settings need {s.ipus}. Start it "
            f"with --ipus-per-replica {s.ipus}, or pass --ipus {ipus}."
        )
    if s.replica not in (None, replicas):
        log.info(f"poprun's {replicas} replicas replace the {s.replica} of the settings.")
    launch = replace(launch, rank=popdist.getInstanceIndex(), size=popdist.getNumInstances())
    return request.changed(replica=replicas, ipus=ipus), launch


@functools.lru_cache(maxsize=1)
def _initialise(popdist: Any) -> None:
    """Once, though a process may run several jobs."""
    popdist.init()
