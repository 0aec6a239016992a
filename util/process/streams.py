"""Making stdout and stderr safe against closed pipes and control characters."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from typing import Any, Iterator, TextIO

# Control characters, line separators and the marks that reverse the direction of text.
_UNPRINTABLE = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"
_IN_A_LINE = re.compile(rf"{_UNPRINTABLE}|\n")
_IN_LINES = re.compile(rf"{_UNPRINTABLE}|\n(?=\s*(\[rank \d+\] )?(error|warning):)")
_NO_READER = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)


def printable(text: str, one_line: bool = False) -> str:
    """Escape control characters, so that a file name cannot drive the terminal or fake a line."""
    return (_IN_A_LINE if one_line else _IN_LINES).sub(lambda match: ascii(match[0])[1:-1], text)


class _Forgiving:
    """A stream that discards its output after the first write error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _discard(self._stream.fileno())  # Else Python's own last flush fails, with code 120.
            if error.errno not in _NO_READER:
                print(f"warning: some output was lost: {error.strerror}.", file=sys.stderr)


def _discard(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    """A closed pipe or terminal changes neither the job nor its exit code."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # The next file would take its number, and receive what is printed.
            _discard(descriptor)
    with open(os.devnull, "w", encoding="utf-8", errors="ignore") as nowhere:
        out: Any = _Forgiving(sys.stdout or nowhere)
        err: Any = _Forgiving(sys.stderr or nowhere)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                yield
            finally:
                out.flush()
                err.flush()
