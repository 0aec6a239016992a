"""Turning what a command raises into a message and an exit code."""

from __future__ import annotations

import sys
import traceback
from typing import Callable

from ..errors import Failure
from .launch import Launch


def exit_code_of(command: Callable[[], int]) -> int:
    try:
        return command()
    except KeyboardInterrupt:
        return 130
    except Failure as failure:
        show(failure)
        return failure.exit_code
    except Exception:
        _write(traceback.format_exc())
        return 1


def show(failure: Failure) -> None:
    if not failure.shown and not (failure.on_all_ranks and Launch.detect().rank):
        _write(f"error: {failure}")
    failure.shown = True


def _write(text: str) -> None:
    launch = Launch.detect()
    prefix = f"[rank {launch.rank}] " if launch.size > 1 else ""
    sys.stderr.write("".join(f"{prefix}{line}\n" for line in text.splitlines()))
    sys.stderr.flush()
