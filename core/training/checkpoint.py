"""A checkpoint: a weights file that also holds all that a resume needs."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator

import torch

from ...util.errors import UserError
from ...util.io.files import check_version, writing
from ...util.io.run_folder import checkpoint_path, checkpoints_in
from ...util.io.tensorfile import read_tensors
from ..backends.protocol import Tensors, TrainerState
from ..weights import Weights, save_weights
from ..weights.weights_file import from_header

CHECKPOINT_VERSION = 1
# These grow with the data set, and would outgrow a header.
_TALLY_LISTS = {"epoch_losses": torch.double, "epoch_norms": torch.double, "unreadable": torch.long}


@dataclass
class Tally:
    """How far a run has come. All ranks hold the same."""

    step: int = 0
    loss: float | None = None
    skipped: int = 0
    skipped_in_a_row: int = 0
    #: Whether the evaluation that falls due at `step` has yet to be made.
    owes_evaluation: bool = False
    epoch_losses: list[float] = field(default_factory=list)
    epoch_norms: list[float] = field(default_factory=list)
    unreadable: list[int] = field(default_factory=list)
    timed_updates: int = 0
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("train", "validation", "data_wait", "saving"), 0.0)
    )
    #: The scores so far, as they stand in summary.json.
    results: dict[str, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] = self.seconds.get(activity, 0) + time.perf_counter() - start


@dataclass(frozen=True)
class Record:
    """A checkpoint's header."""

    task: str
    settings: dict[str, Any]
    #: A digest of the training and validation files.
    data: dict[str, Any]
    tally: Tally
    #: The length of metrics.jsonl at this step.
    metrics_bytes: int
    #: The --resume path that this folder's run branched from, if any.
    origin: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    record: Record
    #: As users get them.
    weights: Weights
    #: The objective's host state, and the trained tensors that `weights` lacks or has changed.
    objective_state: Tensors
    trainer_state: TrainerState
    #: The data's file lists, an epoch's length, and any records that a full disk refused.
    files: Tensors = field(default_factory=dict)

    def save(self, folder: Path, keep: int) -> Path:
        """The new checkpoint is on disk before an old one goes."""
        path = checkpoint_path(folder, self.record.tally.step)
        header = {"format_version": CHECKPOINT_VERSION, **dataclasses.asdict(self.record)}
        header["trainer"] = self.trainer_state.facts
        extra = {f"state/task/{name}": t for name, t in self.objective_state.items()}
        extra.update({f"state/trainer/{n}": t for n, t in self.trainer_state.tensors.items()})
        extra.update({f"state/files/{name}": t for name, t in self.files.items()})
        for name, dtype in _TALLY_LISTS.items():
            extra[f"state/tally/{name}"] = torch.tensor(header["tally"].pop(name), dtype=dtype)
        save_weights(path, self.weights, {"checkpoint": header}, extra)
        with writing(path.parent):
            for old in checkpoints_in(folder)[:-keep]:
                old.unlink()
        return path

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        tensors, header = read_tensors(path)
        if "checkpoint" not in header:
            raise UserError(
                f"{path} holds weights, and nothing to resume. To start from them, pass "
                f"--finetune {path}."
            )
        values = dict(header["checkpoint"])
        check_version(values.pop("format_version"), CHECKPOINT_VERSION, path)
        trainer = TrainerState(_under("state/trainer/", tensors), values.pop("trainer"))
        lists = {name: t.tolist() for name, t in _under("state/tally/", tensors).items()}
        record = Record(**{**values, "tally": Tally(**{**values["tally"], **lists})})
        plain = {name: t for name, t in tensors.items() if not name.startswith("state/")}
        weights = from_header(header, plain, path)
        own, files = _under("state/task/", tensors), _under("state/files/", tensors)
        return cls(record, weights, own, trainer, files)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}
