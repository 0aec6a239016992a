"""Handling stop signals at a point where the job can save its state."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from multiprocessing import resource_tracker
from typing import Any, Callable, Iterator

# SLURM warns of a time limit or pre-emption with a user signal.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_REPEAT_AFTER_S = 2.0  # Launchers pass a signal on, so one key press can arrive twice.
_GRACE_S = 1.0  # A wait that ends by itself is never cut in the middle of other work.


class Interrupted(BaseException):
    """Raised after a stop signal. It is no Exception, so no reader takes it for a bad file."""


def exit_code(number: int) -> int:
    return 130 if number == signal.SIGINT else 143


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = set(STOP_SIGNALS if _on_main_thread() else ())
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # As nohup asks.
        numbers.discard(signal.SIGHUP)
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous or signal.SIG_DFL)


class StopRequest:
    """Remembers a stop signal for the loop to act on. A second Ctrl-C does not wait."""

    #: The one that now receives the signals.
    current: StopRequest | None = None

    def __init__(self) -> None:
        self.exit_code = 0
        self._since = 0.0
        self._is_waiting = False
        self._borrowed_alarm: tuple[Any, tuple[float, float]] | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if not _on_main_thread():
            yield
            return
        outer, StopRequest.current = StopRequest.current, self
        try:
            with _handled_by(self._note):
                if outer and outer.exit_code:
                    self.exit_code, self._since = outer.exit_code, outer._since
                yield
        finally:
            StopRequest.current = outer
            if outer and self.exit_code:
                outer.exit_code, outer._since = self.exit_code, self._since

    def _note(self, number: int, _: Any) -> None:
        if not self.exit_code:
            self.exit_code, self._since = exit_code(number), time.monotonic()
            self._set_alarm()
        elif number == signal.SIGINT and time.monotonic() - self._since > _REPEAT_AFTER_S:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            self._is_waiting = True
            self._set_alarm()
            yield
        finally:
            self._end_wait()

    def _set_alarm(self) -> None:
        if self._is_waiting and self.exit_code and not self._borrowed_alarm:
            handler = signal.signal(signal.SIGALRM, self._cut_wait)
            self._borrowed_alarm = (handler, signal.setitimer(signal.ITIMER_REAL, _GRACE_S))

    def _cut_wait(self, *_: Any) -> None:
        self._end_wait()
        raise Interrupted

    def _end_wait(self) -> None:
        self._is_waiting = False
        if self._borrowed_alarm:
            handler, timer = self._borrowed_alarm
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
            self._borrowed_alarm = None


def waiting() -> contextlib.AbstractContextManager[None]:
    """Wrap a wait for data, which may never end: a stop signal then raises `Interrupted`."""
    stop = StopRequest.current
    if stop is None or stop._is_waiting or not _on_main_thread():
        return contextlib.nullcontext()
    return stop._waiting()


class _ExitAtOnce(StopRequest):
    def _note(self, number: int, _: Any) -> None:
        if not self.exit_code or time.monotonic() - self._since > _REPEAT_AFTER_S:
            self.exit_code, self._since = exit_code(number), time.monotonic()
            raise SystemExit(self.exit_code)

    def _set_alarm(self) -> None:
        """Python drops an exception that is raised in a destructor, so it is raised again."""
        if self.exit_code:
            raise SystemExit(self.exit_code)


def exiting_at_once() -> contextlib.AbstractContextManager[None]:
    """Make a stop signal raise SystemExit at once, for when there is nothing to save."""
    return _ExitAtOnce().listening()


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
