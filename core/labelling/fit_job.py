"""The `fit` that the page starts, as a process of its own."""

from __future__ import annotations

import os
import shlex
import subprocess
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, Callable, Mapping

from ...util.config.keywords import command_line
from ..fit.folder import REPORT

_SHOWN_LINES, _STOPPING_S = 8, 20


class FitJob:
    def __init__(self, flags: Callable[[], Mapping[str, Any]]) -> None:
        """`flags` are those that suit the table as it is."""
        self.flags = flags
        self._process: subprocess.Popen[str] | None = None
        self._lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        self._began, self._lock = 0.0, threading.Lock()

    @property
    def command(self) -> str:
        return command_line("fit", self.flags())

    @property
    def report(self) -> Path:
        return Path(self.flags()["output"], REPORT)

    def start(self) -> None:
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self._lines, self._began = deque(maxlen=_SHOWN_LINES), time.monotonic()
            self._process = process = subprocess.Popen(
                shlex.split(self.command),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                errors="replace",
            )
        threading.Thread(target=_follow, args=(process, self._lines), daemon=True).start()

    def stop(self) -> None:
        """The same command goes on from where it was."""
        if self._process and self._process.poll() is None:
            self._process.terminate()
            try:
                self._process.wait(_STOPPING_S)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def state(self) -> dict[str, Any]:
        status = "unstarted"
        if self._process:
            code = self._process.poll()
            status = "running" if code is None else "failed" if code else "finished"
        return {
            "status": status,
            "seconds": time.monotonic() - self._began,
            "lines": list(self._lines),
            "command": self.command,
            "folder": str(self.report.parent),
        }


def _follow(process: subprocess.Popen[str], lines: deque[str]) -> None:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            lines.extend(filter(None, [line.strip()]))
