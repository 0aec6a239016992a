"""Messages for people: on the console, and in a run's text log."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections import deque
from pathlib import Path
from typing import Iterator

from ..errors import Failure
from ..io.files import writing
from ..process.launch import Launch
from ..process.streams import printable

log = logging.getLogger("ipumae")
#: The `extra` of a message that is no warning, and that `quietly` lets through.
ALOUD = {"aloud": True}


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), one_line=record.levelno == logging.WARNING)


class _Console(logging.Handler):
    """Also remembers what was said before a run's folder was ours to write in."""

    def __init__(self) -> None:
        super().__init__()
        self.earlier: deque[logging.LogRecord] = deque(maxlen=200)
        self.quiet = self.muted = False

    def hushes(self, record: logging.LogRecord) -> bool:
        return self.quiet and record.levelno < logging.WARNING and not hasattr(record, "aloud")

    def emit(self, record: logging.LogRecord) -> None:
        self.earlier.append(record)
        is_warning = record.levelno >= logging.WARNING
        if getattr(record, "file_only", False) or self.hushes(record):
            return
        stream = sys.stderr if is_warning else sys.stdout
        if stream is None or self.muted:
            return
        text = ("warning: " if is_warning else "") + _Printable().format(record)
        encoding = stream.encoding or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        with contextlib.suppress(OSError):  # A closed pipe must not end a run.
            if sys.stderr and sys.stderr.isatty():
                from ..io.bar import Bar

                Bar.write(text, stream)
                stream.flush()
            else:
                print(text, file=stream, flush=True)


_console = _Console()


def start_console() -> None:
    """Only the first rank speaks; any rank's error is shown as it exits."""
    log.setLevel(logging.INFO)
    _console.earlier.clear()
    if Launch.detect().rank:
        log.addHandler(logging.NullHandler())
    else:
        log.addHandler(_console)


@contextlib.contextmanager
def console() -> Iterator[None]:
    """`start_console` for a block. A program that shows our messages itself gets no second copy."""
    level, handlers, parent = log.level, list(log.handlers), logging.getLogger()
    theirs = [*handlers, *(parent.handlers if log.propagate else ())]
    is_shown = log.isEnabledFor(logging.INFO) and any(
        isinstance(x, logging.StreamHandler) and x.level <= logging.INFO for x in theirs
    )
    propagate, was_muted = log.propagate, _console.muted
    start_console()
    _console.muted, log.propagate = is_shown, propagate and is_shown
    try:
        yield
    finally:
        log.setLevel(level)
        log.handlers[:], log.propagate, _console.muted = handlers, propagate, was_muted


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep all but warnings off the console. A run's text log still gets everything."""
    _console.earlier.clear()
    earlier, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = earlier


@contextlib.contextmanager
def logging_to(path: Path, muted_by_quietly: bool = False) -> Iterator[None]:
    """A job made of runs, which have logs of their own, mutes its log while they are quiet."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
    handler.stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler.setFormatter(_Printable("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    for record in _console.earlier:
        handler.emit(record)
    if muted_by_quietly:
        handler.addFilter(lambda record: not _console.hushes(record))
    log.addHandler(handler)
    try:
        yield
    except Exception as error:
        trace = not isinstance(error, Failure)
        log.error(f"error: {error}", exc_info=trace, extra={"file_only": True})
        raise
    finally:
        log.removeHandler(handler)
        _console.earlier.clear()
        with contextlib.suppress(OSError):
            handler.close()
