"""A run's folder: who may write in it, and what it holds."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import time
from pathlib import Path
from typing import Any, Iterator, Mapping

import yaml

from ..errors import UserError
from .files import PARTIAL_SUFFIX, write_text, writing

CONFIG_VERSION = 1
MEETING_PREFIX = ".meeting-"
_STALE_MEETING_S = 3600
_REPLACED = ("config.yml", "summary.json", "split.json", "scores.json", "report.html")
_HOLDER_BYTES = 100
_claims: dict[str, object] = {}
log = logging.getLogger("ipumae")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The kernel frees it when we die, and no child inherits it."""
    with _claimed_in_this_process(folder), _locked(folder):
        _refuse_others_files(folder)
        yield


def _refuse_others_files(folder: Path) -> None:
    """A project's own folder may well have files of the names that a run writes."""
    is_run = "task" in read_document(folder / "summary.json") or checkpoints_in(folder)
    if is_run or (folder / "fit.json").exists():
        return
    with contextlib.suppress(OSError), (folder / "config.yml").open("rb") as file:
        if file.read(15) == b"format_version:":
            return
    for path in (folder / name for name in _REPLACED if (folder / name).exists()):
        raise UserError(f"{path} is not a run's, and would be replaced. Choose another --output.")


@contextlib.contextmanager
def _claimed_in_this_process(folder: Path) -> Iterator[None]:
    """The kernel's lock does not keep a process's own threads apart."""
    place, token = os.path.realpath(folder), object()
    if _claims.setdefault(place, token) is not token:
        raise UserError(
            f"{folder} is in use by another job in this process. Wait, or choose a new output."
        )
    try:
        yield
    finally:
        del _claims[place]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    path = folder / ".lock"
    while True:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor, folder)
            if _is_at(descriptor, path):  # Else its last holder removed it as we arrived.
                try:
                    with writing(folder):
                        holder = f"process {os.getpid()} on {socket.gethostname()}"
                        os.write(descriptor, holder.ljust(_HOLDER_BYTES).encode())
                        _sweep(folder)
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                return
        finally:
            os.close(descriptor)


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(descriptor, _HOLDER_BYTES).decode(errors="replace").strip()
            raise UserError(
                f"{folder} is in use by another job ({holder}). Stop it, or choose a new --output."
            ) from None
        log.warning(f"{folder} is on a file system without locks: start only one job in it.")


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _sweep(folder: Path) -> None:
    """Remove what a killed job left half written."""
    for place in (folder, folder / "checkpoints", folder / "pictures"):
        for leftover in [*place.glob(f".*{PARTIAL_SUFFIX}"), *place.glob(".tmp??????")]:
            if leftover.is_file():
                leftover.unlink(missing_ok=True)
    for leftover in folder.glob(f"{MEETING_PREFIX}*"):  # A young one may be this job's own.
        with contextlib.suppress(FileNotFoundError):
            if time.time() - leftover.stat().st_mtime > _STALE_MEETING_S:
                leftover.unlink()


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:08d}.safetensors"


def checkpoints_in(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(folder.glob(f"checkpoints/step-{'[0-9]' * 8}.safetensors"))


def read_document(path: Path) -> dict[str, Any]:
    """A JSON file that a run wrote; empty if it is missing or unreadable."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def holds_training(folder: Path) -> bool:
    status = read_document(folder / "summary.json").get("status", "evaluated")
    return status != "evaluated" or (folder / "checkpoints").exists()


def write_config(folder: Path, task: str, settings: Mapping[str, Any]) -> None:
    """`config` and `resume` are left out: they say where this call began, not what the run is."""
    kept = {k: v for k, v in settings.items() if k not in ("config", "resume", "local_rank")}
    document = {"format_version": CONFIG_VERSION, "task": task, **kept}
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_text(folder / "config.yml", text)
