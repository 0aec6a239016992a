"""Rendezvous through files in a shared folder, for ranks that have no MASTER_ADDR."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Callable, Iterator

from ..errors import Failure
from ..io.files import write_text
from ..io.run_folder import RENDEZVOUS_PREFIX
from .launch import Launch

_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")
_PATIENCE_S = 20
log = logging.getLogger("ipumae")


@contextlib.contextmanager
def warning_if_slow(launch: Launch) -> Iterator[None]:
    """Warn if this takes long: `srun -n8 --pty bash` sets 8 ranks' variables but starts one."""
    message = (
        f"{launch.size_variable or 'The launcher'} announces {launch.size} ranks; waiting for the "
        "others. To run this process alone, put RANK=0 WORLD_SIZE=1 before the command."
    )
    timer = threading.Timer(_PATIENCE_S, log.warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def fresh_store(folder: Path, launch: Launch, timeout_s: float) -> Path:
    """A path for a file store that all ranks agree on, and that no killed job has used.

    Each rank writes a new random token to a file of its own. Rank 0 lists the tokens that it sees
    after its own, and a rank that finds itself in that list confirms by adding rank 0's token to
    its file. The store is named after that token, so files from an earlier job cannot mislead.
    """
    job = hashlib.sha256(str([os.environ.get(name) for name in _JOB_VARIABLES]).encode())
    files = [folder / f"{RENDEZVOUS_PREFIX}{job.hexdigest()[:12]}-{n}" for n in range(launch.size)]
    token = uuid.uuid4().hex

    def all_have_confirmed() -> str | None:
        others = [_words(file) for file in files[1:]]
        listing = [token, *(words[0] for words in others if words)]
        if _words(files[0]) != listing:
            write_text(files[0], " ".join(listing))
        return token if all(words[1:] == [token] for words in others) else None

    def is_listed() -> str | None:
        listing = _words(files[0])
        return listing[0] if token in listing else None

    if launch.rank == 0:
        name = _wait(all_have_confirmed, folder, launch, timeout_s)
        for file in files:
            file.unlink(missing_ok=True)
    else:
        write_text(files[launch.rank], token)
        name = _wait(is_listed, folder, launch, timeout_s)
        write_text(files[launch.rank], f"{token} {name}")
    return folder / f"{RENDEZVOUS_PREFIX}{name}"


def _words(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().split()
    return []


def _wait(ready: Callable[[], str | None], folder: Path, launch: Launch, timeout_s: float) -> str:
    began = time.monotonic()
    while (name := ready()) is None:
        waited = time.monotonic() - began
        if waited > timeout_s:
            raise Failure(
                f"the {launch.size} ranks did not all appear in {folder} within {timeout_s:g} "
                "seconds (--timeout). All hosts must share that folder, or set MASTER_ADDR and "
                "MASTER_PORT."
            )
        time.sleep(0.05)
    return name
