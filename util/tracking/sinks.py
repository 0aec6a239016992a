"""W&B and TensorBoard. Whatever goes wrong in one of them, training goes on."""

from __future__ import annotations

import logging
import threading
import uuid
from pathlib import Path
from typing import Any, Callable, Mapping, Protocol

import numpy as np

from ..config.settings import Settings
from ..files import write_text

log = logging.getLogger("ipumae")
_CLOSING_S = 20


class Sink(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...
    def image(self, step: int, name: str, pixels: np.ndarray) -> None: ...
    def close(self) -> None: ...


class WandbSink:
    def __init__(self, folder: Path, s: Settings, config: Mapping[str, Any], step: int) -> None:
        import wandb

        id_file = folder / "wandb" / "run-id.txt"
        if not id_file.exists():
            write_text(id_file, uuid.uuid4().hex[:12])
        self.picture = wandb.Image
        self.run = wandb.init(
            project=s.wandb_project_name,
            name=s.wandb_run_name or folder.resolve().name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=str(folder),
            tags=list(s.tags),
            settings=wandb.Settings(console="off", init_timeout=30),
        )
        self.run.config.update(dict(config), allow_val_change=True)
        # W&B's own step may never go back, and ours does when a killed run resumes.
        self.run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({"step": step, **values})

    def image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self.run.log({"step": step, name: self.picture(pixels)})

    def close(self) -> None:
        self.run.finish()


class TensorboardSink:
    def __init__(self, folder: Path, s: Settings, config: Mapping[str, Any], step: int) -> None:
        from tensorboardX import SummaryWriter

        # Purging hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0)
        for name, lines in (
            ("tags", s.tags),
            ("settings", [f"{k}: {v}" for k, v in config.items()]),
        ):
            if lines:  # Indented lines are not read as Markdown.
                text = "\n".join(f"    {part}" for line in lines for part in line.splitlines())
                self.writer.add_text(name, text, step + 1)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def image(self, step: int, name: str, pixels: np.ndarray) -> None:
        self.writer.add_image(name, pixels, step, dataformats="HWC")

    def close(self) -> None:
        self.writer.close()


class Sinks:
    """Passes everything on to the sinks that still work."""

    def __init__(self, folder: Path, s: Settings, config: Mapping[str, Any], step: int) -> None:
        self.live: dict[str, Sink] = {}
        kinds = {"W&B": s.wandb and WandbSink, "TensorBoard": s.tensorboard and TensorboardSink}
        for name, kind in kinds.items():
            try:
                if kind:
                    self.live[name] = kind(folder, s, config, step)
            except Exception as error:
                self._drop(name, error)

    def each(self, action: Callable[[Sink], None]) -> None:
        for name, sink in list(self.live.items()):
            try:
                action(sink)
            except Exception as error:
                self._drop(name, error)

    def close(self) -> None:
        if self.live:  # An unreachable server must not hold up the exit.
            closing = threading.Thread(target=self.each, args=(lambda x: x.close(),), daemon=True)
            closing.start()
            closing.join(_CLOSING_S)

    def _drop(self, name: str, error: Exception) -> None:
        self.live.pop(name, None)
        log.warning(f"{name} failed, and the run goes on without it: {error}")
