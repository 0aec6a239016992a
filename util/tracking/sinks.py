"""W&B and TensorBoard. Whatever goes wrong in one of them, training goes on."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Protocol

from ..io.files import write_text

if TYPE_CHECKING:
    import numpy as np

    from ..config.settings import Settings

log = logging.getLogger("ipumae")
_OPENING_S, _CLOSING_S = 15, 20
_MOST_WAITING = 10_000

#: For a key at the prompt, and then for the server.
_PATIENCE_S = 30


class Sink(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...
    def image(self, step: int, name: str, pixels: np.ndarray) -> None: ...
    def close(self, exit_code: int) -> None: ...


class WandbSink:
    def __init__(self, folder: Path, s: Settings, config: Mapping[str, Any], step: int) -> None:
        import wandb

        id_file = folder / "wandb" / "run-id.txt"
        if not id_file.exists():
            write_text(id_file, uuid.uuid4().hex[:12])
        self.picture = wandb.Image
        start = partial(
            wandb.init,
            project=s.wandb_project_name,
            name=s.wandb_run_name or folder.resolve().name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=str(folder),
            tags=list(s.tags),
            settings=wandb.Settings(console="off", init_timeout=_PATIENCE_S),
        )
        try:
            # With no key, `init` would wait at a terminal's prompt for ever.
            if wandb.setup().settings.mode == "online" and not wandb.login(timeout=_PATIENCE_S):
                raise TimeoutError("it has no API key")
            self.run = start()
        except Exception as error:
            log.warning(
                f"W&B did not start, so it goes on offline; `wandb sync` uploads the run from "
                f"{id_file.parent}. The cause: {error}"
            )
            self.run = start(mode="offline")
        self.run.config.update(dict(config), allow_val_change=True)
        # W&B's own step may never go back, and ours does when a killed run resumes.
        self.run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({"step": step, **values})

    def image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self.run.log({"step": step, name: self.picture(pixels)})

    def close(self, exit_code: int) -> None:
        self.run.finish(exit_code=exit_code)


class TensorboardSink:
    """Writes events itself: the library's writer thread, once dead, would block every caller."""

    def __init__(self, folder: Path, s: Settings, config: Mapping[str, Any], step: int) -> None:
        from tensorboardX import summary
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self.summary, self.event = summary, Event
        (folder / "tensorboard").mkdir(exist_ok=True)
        prefix = str(folder.resolve() / "tensorboard" / "events")
        self.writer = EventsWriter(prefix, f".{time.time_ns()}.{os.getpid()}")
        # TensorBoard hides what a killed run logged from this step on.
        self._write(step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))
        texts = {"tags": s.tags, "settings": [f"{key}: {value}" for key, value in config.items()]}
        for name, lines in texts.items():
            if lines:  # Indented lines are not read as Markdown.
                text = "\n".join(f"    {part}" for line in lines for part in line.splitlines())
                self._write(step, summary=summary.text(name, text))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._write(step, summary=self.summary.scalar(name, value))

    def image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self._write(step, summary=self.summary.image(name, pixels, dataformats="HWC"))

    def close(self, exit_code: int) -> None:
        self.writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self.writer.write_event(self.event(wall_time=time.time(), step=step, **content))
        self.writer.flush()


class _SinkThread(threading.Thread):
    """Runs one sink, so that neither its errors nor its hanging reach the loop."""

    def __init__(self, name: str, make: Callable[[], Sink]) -> None:
        super().__init__(name=name, daemon=True)
        self.make, self.dropped, self.opened = make, False, threading.Event()
        self.waiting: queue.SimpleQueue[Callable[[Sink], None] | None] = queue.SimpleQueue()
        self.exit_code = 0
        self.start()
        # Waiting keeps the sink's imports apart from the forks of loader workers. If it is slower
        # still, its records queue up until it is ready.
        self.opened.wait(_OPENING_S)

    def run(self) -> None:
        try:
            sink = self.make()
            self.opened.set()
            for action in iter(self.waiting.get, None):
                action(sink)
            sink.close(self.exit_code)
        except Exception as error:
            self._drop(str(error))
        self.opened.set()

    def post(self, action: Callable[[Sink], None]) -> None:
        if self.waiting.qsize() >= _MOST_WAITING:
            self._drop(f"it is {_MOST_WAITING:,} records behind")
        if not self.dropped:
            self.waiting.put(action)

    def close(self, exit_code: int) -> None:
        self.exit_code = exit_code
        self.waiting.put(None)
        self.join(0 if self.dropped else _CLOSING_S)
        if self.is_alive():
            self._drop(f"it did not finish within {_CLOSING_S} seconds")

    def _drop(self, reason: str) -> None:
        if not self.dropped:
            self.dropped = True
            log.warning(f"{self.name} failed, and the run goes on without it: {reason}")


class Sinks:
    """Passes everything on to the sinks that still work."""

    def __init__(self, folder: Path, s: Settings, config: Mapping[str, Any], step: int) -> None:
        kinds = {"W&B": s.wandb and WandbSink, "TensorBoard": s.tensorboard and TensorboardSink}
        self.threads = [
            _SinkThread(name, partial(kind, folder, s, config, step))
            for name, kind in kinds.items()
            if kind
        ]

    def each(self, action: Callable[[Sink], None]) -> None:
        for thread in self.threads:
            thread.post(action)

    def close(self, exit_code: int) -> None:
        for thread in self.threads:
            thread.close(exit_code)


def any_is_stuck() -> bool:
    """Whether a sink's thread is still running. Once all are closed, that means it hangs."""
    return any(isinstance(thread, _SinkThread) for thread in threading.enumerate())
