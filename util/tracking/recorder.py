"""Everything that a run writes about itself, other than weights."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Mapping

import numpy as np

from ..config.settings import Settings
from ..io.files import atomic, to_json, write_json, writing
from .sinks import Sinks

if TYPE_CHECKING:
    from PIL.Image import Image

RECORD_VERSION = 1
_REPORT_EVERY_S = 30
log = logging.getLogger("ipumae")


class Recorder:
    """This base writes nothing, which is the part of every rank but the first."""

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
        """Sync the metrics to disk, and return the length that a resume from here keeps."""
        return 0


class FolderRecorder(Recorder):
    def __init__(self, folder: Path, sinks: Sinks, metrics: int) -> None:
        self.folder, self.sinks, self.metrics = folder, sinks, metrics
        self.reported = time.monotonic()

    def record(self, event: str, step: int, values: Mapping[str, Any]) -> None:
        line = (to_json({"event": event, "step": step, **values}) + "\n").encode()
        with writing(self.folder / "metrics.jsonl"):
            while line:
                line = line[os.write(self.metrics, line) :]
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
        with writing(self.folder / "metrics.jsonl"):
            os.fsync(self.metrics)
        return os.fstat(self.metrics).st_size


@contextlib.contextmanager
def recording(
    folder: Path, s: Settings, config: Mapping[str, Any], step: int = 0, position: int = 0
) -> Iterator[Recorder]:
    """Record into `folder`, first forgetting what came after the checkpoint at `step`."""
    path = folder / "metrics.jsonl"
    with writing(path):
        with open(path, "a+b") as file:
            file.seek(0)
            file.truncate(file.read(position).rfind(b"\n") + 1)
        for picture in folder.glob("pictures/step-*.png"):
            if picture.name > f"step-{step:08d}.png":
                picture.unlink()
        metrics = os.open(path, os.O_WRONLY | os.O_APPEND)
    sinks = Sinks(folder, s, config, step)
    try:
        yield FolderRecorder(folder, sinks, metrics)
    finally:
        os.close(metrics)
        sinks.close()
