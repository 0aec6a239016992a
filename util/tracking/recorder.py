"""Everything that a run writes about itself, other than weights."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping

import numpy as np

from ..config.settings import Settings
from ..errors import Failure
from ..io.background import BackgroundWriter
from ..io.files import atomic, to_json, write_json, writing
from ..process.exits import code_of
from .sinks import Sinks

if TYPE_CHECKING:
    from PIL.Image import Image

RECORD_VERSION = 1
_REPORT_EVERY_S = 30
log = logging.getLogger("ipumae")


class Recorder:
    """Records a run's metrics and files. This base class, for ranks other than 0, writes none."""

    def __init__(self) -> None:
        self.writer = BackgroundWriter()
        #: Of a job that ends without an exception, for W&B.
        self.exit_code = 0
        #: Records that a full disk has refused. They count in `position`.
        self.unwritten = b""

    def in_background(self, name: str, write: Callable[[], object]) -> None:
        """Write large files while training goes on. A newer `write` replaces one that waits."""

    def record(self, event: str, step: int, values: Mapping[str, Any]) -> None:
        """Add a line to metrics.jsonl."""

    def picture(self, step: int, image: Image) -> None:
        """Keep a picture of reconstructions."""

    def document(self, name: str, values: Mapping[str, Any]) -> None:
        """Replace a JSON file."""

    def report_is_due(self) -> bool:
        return False

    def report(self) -> None:
        """Write report.html again."""

    def position(self) -> int:
        """The length of metrics.jsonl that a resume from here keeps."""
        return 0

    def forget_from(self, position: int) -> None:
        """Drop the records made since `position`."""

    def sync(self) -> None:
        """Put the records on the disk."""


class FolderRecorder(Recorder):
    def __init__(self, folder: Path, sinks: Sinks, metrics: int) -> None:
        super().__init__()
        self.folder, self.sinks, self.metrics = folder, sinks, metrics
        self.reported = time.monotonic()

    def in_background(self, name: str, write: Callable[[], object]) -> None:
        self.writer.submit(name, write)

    def _write_records(self) -> None:
        with writing(self.folder / "metrics.jsonl"):
            while self.unwritten:
                self.unwritten = self.unwritten[os.write(self.metrics, self.unwritten) :]

    def record(self, event: str, step: int, values: Mapping[str, Any]) -> None:
        self.unwritten += (to_json({"event": event, "step": step, **values}) + "\n").encode()
        self._write_records()
        self.tell_sinks(event, step, values)

    def tell_sinks(self, event: str, step: int, values: Mapping[str, Any]) -> None:
        numbers = {
            f"{event}/{name}": value
            for name, value in values.items()
            if isinstance(value, (int, float)) and math.isfinite(value)
        }
        self.sinks.each(lambda sink: sink.scalars(step, numbers))

    def picture(self, step: int, image: Image) -> None:
        with atomic(self.folder / "pictures" / f"step-{step:08d}.png") as scratch:
            image.save(scratch, "PNG")
        pixels = np.array(image)
        self.sinks.each(lambda sink: sink.image(step, "reconstructions", pixels))

    def document(self, name: str, values: Mapping[str, Any]) -> None:
        write_json(self.folder / name, {"format_version": RECORD_VERSION, **values})

    def report_is_due(self) -> bool:
        return time.monotonic() - self.reported > _REPORT_EVERY_S

    def report(self) -> None:
        from ..report import write_report

        try:
            write_report([self.folder], self.folder / "report.html")
        except Exception as error:  # A page is not worth a run.
            log.warning(f"report.html could not be written: {error}")
        self.reported = time.monotonic()

    def position(self) -> int:
        with contextlib.suppress(Failure):  # Records are not worth a checkpoint.
            self._write_records()
        return os.fstat(self.metrics).st_size + len(self.unwritten)

    def forget_from(self, position: int) -> None:
        with contextlib.suppress(OSError):
            written = min(position, os.fstat(self.metrics).st_size)
            self.unwritten = self.unwritten[: position - written]
            os.ftruncate(self.metrics, written)

    def sync(self) -> None:
        with contextlib.suppress(OSError):
            os.fsync(self.metrics)


@contextlib.contextmanager
def recording(
    folder: Path,
    s: Settings,
    config: Mapping[str, Any],
    step: int = 0,
    position: int = 0,
    unscored: bool = False,
) -> Iterator[Recorder]:
    """Record into `folder`, first forgetting what came after the checkpoint at `step`.

    An `unscored` checkpoint was saved before that step's evaluation, which will be made again.
    """
    path = folder / "metrics.jsonl"
    with writing(path):
        with open(path, "a+b") as file:
            file.seek(0)
            kept = file.read(position)
            kept = kept[: kept.rfind(b"\n") + 1]
            file.truncate(len(kept))
        for picture in folder.glob("pictures/step-*.png"):
            if picture.name > f"step-{step:08d}.png":
                picture.unlink()
        metrics = os.open(path, os.O_WRONLY | os.O_APPEND)
    sinks = Sinks(folder, s, config, step - unscored if step else 0)
    recorder = FolderRecorder(folder, sinks, metrics)
    try:
        for line in kept.splitlines() if unscored else ():  # The sinks forget whole steps.
            if f'"step": {step},'.encode() in line:
                with contextlib.suppress(ValueError, KeyError):
                    values = json.loads(line)
                    recorder.tell_sinks(values.pop("event"), values.pop("step"), values)
        yield recorder
        recorder.writer.wait()
    except BaseException as error:
        recorder.exit_code = code_of(error)
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):
                recorder.writer.wait()
        raise
    finally:
        recorder.writer.abandon()
        os.close(metrics)
        sinks.close(recorder.exit_code)
