"""A fit's folder. It remembers little: a resume finds its features and its runs on disk."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from ...util.errors import UserError
from ...util.io.files import atomic, check_version, write_json, writing
from ...util.io.run_folder import read_document
from ...util.io.tensorfile import read_tensors
from ...util.report.fit_page import SUMMARY_VERSION

VERSION = 2
STATE, MODEL, SUMMARY, REPORT = "fit.json", "model.safetensors", "summary.json", "report.html"
#: The model that a refit replaced, if that was the better one.
REPLACED = "replaced.safetensors"
#: Where a fit of version 1 is kept, whole.
EARLIER = "earlier"
_SEARCH = ("stages", "held_out")


class Folder:
    def __init__(self, path: Path, normal_only: bool = False) -> None:
        """Refuses another kind of run, and writes nothing."""
        self.path, self.stages = path, path / "stages"
        self.stored, self.summary = read_document(path / STATE), read_document(path / SUMMARY)
        if self.stored:
            check_version(self.stored.get("format_version"), VERSION, path / STATE)
        elif self.summary.get("task") != "fit" and not (path / STATE).exists():
            ours = (SUMMARY, REPORT, *_SEARCH)
            if any(path.glob("*.safetensors")) or any((path / name).exists() for name in ours):
                raise UserError(f"{path} holds another run. Choose another --output.")
        if self.summary and self.summary.get("normal_only", False) != normal_only:
            kind = "with labels" if normal_only else "with --normal_only"
            raise UserError(f"{path} holds a fit {kind}. Choose another --output.")
        self.identity, self.seconds = "", 0.0
        #: What was decided by the clock: each start's size, each run's epochs, and the like.
        self.lengths: dict[str, Any] = {}

    def has_finished(self, identity: str, limit: float) -> bool:
        """Whether this very fit is complete: no start was unreachable, and its files are whole."""
        summary = self.summary
        return (
            (self.stored.get("identity"), self.stored.get("finished")) == (identity, True)
            and (summary.get("status"), summary.get("time_limit")) == ("finished", limit)
            and summary.get("format_version") == SUMMARY_VERSION
            and not summary.get("unavailable")
            and (self.path / REPORT).exists()
            and self.has_finished_model()
        )

    def has_finished_model(self) -> bool:
        with contextlib.suppress(UserError, OSError):
            return self.summary.get("status") == "finished" and bool(
                read_tensors(self.path / MODEL)
            )
        return False

    def _is_stopped(self, identity: str) -> bool:
        return (self.stored.get("identity"), self.stored.get("finished")) == (identity, False)

    def lengths_for(self, identity: str) -> dict[str, Any]:
        return self.stored["lengths"] if self._is_stopped(identity) else {}

    def begin(self, identity: str) -> None:
        """Go on with a stopped search of the same data. Else clear the way for a new one."""
        self.identity = identity
        if self._is_stopped(identity):
            self.seconds, self.lengths = self.stored["seconds"], self.stored["lengths"]
            return
        with writing(self.path):
            if self.stored.get("format_version") == 1:
                self._set_aside()
            for name in _SEARCH:
                shutil.rmtree(self.path / name, ignore_errors=True)
        self.save(0.0)

    def _set_aside(self) -> None:
        (earlier := self.path / EARLIER).mkdir(exist_ok=True)
        for name in (x for x in (STATE, MODEL, SUMMARY, REPORT) if (self.path / x).exists()):
            shutil.copy2(self.path / name, earlier / name)
        for name in (x for x in _SEARCH if (self.path / x).exists()):
            (self.path / name).rename(earlier / name)

    def save(self, seconds: float, finished: bool = False) -> None:
        state = {"identity": self.identity, "seconds": seconds, "finished": finished}
        write_json(self.path / STATE, {"format_version": VERSION, **state, "lengths": self.lengths})

    def held_out(self, run: str, like: np.ndarray) -> np.ndarray | None:
        """A finished run's outputs, unless they are missing or damaged."""
        with contextlib.suppress(OSError, ValueError, EOFError):
            outputs = np.load(self.path / "held_out" / f"{run}.npy")
            return outputs if outputs.shape == like.shape else None
        return None

    def keep_held_out(self, run: str, outputs: np.ndarray) -> None:
        with atomic(self.path / "held_out" / f"{run}.npy") as scratch, scratch.open("wb") as file:
            np.save(file, outputs)

    def drop_weights(self, keep: str) -> None:
        """The runs keep their logs and reports, and the run `keep` its last weights too."""
        for path in list(self.stages.glob("*/**/*.safetensors")):
            if path != self.stages / keep / MODEL:
                path.unlink()
