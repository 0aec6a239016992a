"""Turning what a command raises into a message and an exit code."""

from __future__ import annotations

import atexit
import os
import sys
import traceback
from typing import Callable

from ..errors import Failure
from .launch import Launch
from .streams import forgiving_streams, printable

_hurry = False


def exit_code_of(command: Callable[[], int]) -> int:
    code = 1
    try:
        with forgiving_streams():
            code = _run(command)
    except SystemExit as leaving:
        code = code_of(leaving)
        raise
    finally:
        if _hurry:
            atexit.register(os._exit, code)  # The newest hook runs first.
    return code


def _run(command: Callable[[], int]) -> int:
    try:
        return command()
    except Failure as failure:
        show(failure)
        return failure.exit_code
    except KeyboardInterrupt as interrupt:
        return code_of(interrupt)
    except Exception:
        _write(traceback.format_exc())
        return 1


def code_of(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return 130
    return error.exit_code if isinstance(error, Failure) else 1


def skip_exit_hooks() -> None:
    """Exit without running atexit hooks, one of which would wait for a rank that has failed."""
    global _hurry
    _hurry = True


def show(failure: Failure) -> None:
    if not failure.shown and not (failure.on_all_ranks and Launch.detect().rank):
        _write(f"error: {failure}")
    failure.shown = True


def _write(text: str) -> None:
    launch = Launch.detect()
    prefix = f"[rank {launch.rank}] " if launch.size > 1 else ""
    if sys.stderr:
        sys.stderr.write("".join(f"{prefix}{line}\n" for line in printable(text).splitlines()))
        sys.stderr.flush()
