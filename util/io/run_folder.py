"""A run's folder: its lock, its checkpoints and its config."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any, Iterator, Mapping

import yaml

from ..errors import UserError
from .files import PARTIAL_SUFFIX, write_text, writing
from .lock import locked

CONFIG_VERSION = 1
RENDEZVOUS_PREFIX = ".meeting-"
_STALE_RENDEZVOUS_S = 3600
_REPLACED = ("config.yml", "summary.json", "split.json", "scores.json", "report.html")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock the folder for this job, and clear away what a killed job left in it."""
    with locked(folder, folder / ".lock"):
        with writing(folder):
            _sweep(folder)
        _refuse_others_files(folder)
        yield


def holds_a_run(folder: Path) -> bool:
    """Or a fit, or an evaluation."""
    has_summary = "task" in read_document(folder / "summary.json")
    return has_summary or bool(checkpoints_in(folder)) or (folder / "fit.json").exists()


def _refuse_others_files(folder: Path) -> None:
    """Refuse a folder that is not a run's, but has files with the names that a run writes."""
    if holds_a_run(folder):
        return
    with contextlib.suppress(OSError), (folder / "config.yml").open("rb") as file:
        if file.read(15) == b"format_version:":
            return
    if taken := [folder / name for name in _REPLACED if (folder / name).exists()]:
        raise UserError(
            f"{taken[0]} is not a run's, and would be replaced. Choose another --output."
        )


def _sweep(folder: Path) -> None:
    """Remove what a killed job left half written."""
    for place in (folder, folder / "checkpoints", folder / "pictures"):
        for leftover in [*place.glob(f".*{PARTIAL_SUFFIX}"), *place.glob(".tmp??????")]:
            if leftover.is_file():
                leftover.unlink(missing_ok=True)
    for leftover in folder.glob(f"{RENDEZVOUS_PREFIX}*"):  # A young one may be this job's own.
        with contextlib.suppress(FileNotFoundError):
            if time.time() - leftover.stat().st_mtime > _STALE_RENDEZVOUS_S:
                leftover.unlink()


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:08d}.safetensors"


def checkpoints_in(folder: Path) -> list[Path]:
    """The run's checkpoints, the oldest first."""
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
    """Write config.yml, without `config` and `resume`, which describe only this call."""
    kept = {k: v for k, v in settings.items() if k not in ("config", "resume", "local_rank")}
    document = {"format_version": CONFIG_VERSION, "task": task, **kept}
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_text(folder / "config.yml", text)
