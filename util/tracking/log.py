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

log = logging.getLogger("ipumae")


class _Console(logging.Handler):
    """Also remembers what was said before a run's folder was ours to write in."""

    def __init__(self) -> None:
        super().__init__()
        self.earlier: deque[logging.LogRecord] = deque(maxlen=200)
        self.quiet = False

    def emit(self, record: logging.LogRecord) -> None:
        self.earlier.append(record)
        is_warning = record.levelno >= logging.WARNING
        if getattr(record, "file_only", False) or (self.quiet and not is_warning):
            return
        stream = sys.stderr if is_warning else sys.stdout
        text = ("warning: " if is_warning else "") + record.getMessage()
        encoding = stream.encoding or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        with contextlib.suppress(OSError):  # A closed pipe must not end a run.
            if sys.stderr.isatty():
                from tqdm import tqdm

                tqdm.write(text, stream)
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
def quietly() -> Iterator[None]:
    """Keep all but warnings off the console. A run's text log still gets everything."""
    _console.earlier.clear()
    earlier, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = earlier


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
    handler.stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    for record in _console.earlier:
        handler.emit(record)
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
