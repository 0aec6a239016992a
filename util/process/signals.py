"""Stopping on a signal, at a moment of our choosing."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from multiprocessing import resource_tracker
from typing import Any, Callable, Iterator

# SLURM warns of a time limit or pre-emption with a user signal.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_IMPATIENCE_S = 2.0  # Launchers pass a signal on, so one key press can arrive twice.


def exit_code(number: int) -> int:
    return 130 if number == signal.SIGINT else 143


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous or signal.SIG_DFL)


def exiting_at_once() -> contextlib.AbstractContextManager[None]:
    """For when there is nothing to save: a stop signal unwinds, with the documented code."""

    def leave(number: int, _: Any) -> None:
        raise SystemExit(exit_code(number))

    return _handled_by(leave)


class StopRequest:
    """Remembers a stop signal for the loop to act on. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.exit_code = 0
        self._since = 0.0

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return _handled_by(self._note)

    def _note(self, number: int, _: Any) -> None:
        if not self.exit_code:
            self.exit_code, self._since = exit_code(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _IMPATIENCE_S:
            raise KeyboardInterrupt


@contextlib.contextmanager
def shielding_children(forked: bool = False) -> Iterator[None]:
    """Processes started here never see a stop signal, even one sent to the whole group.

    They inherit the blocked signals from their first instruction, which no handler could do.
    """
    if not forked:  # Spawning needs this process, and starting it later would unblock them again.
        resource_tracker.ensure_running()
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
