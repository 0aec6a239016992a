"""Reading a run's folder, which may be half written, and may be read again a minute later."""

from __future__ import annotations

import json
import math
import os
import zlib
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Callable, Sequence

import numpy as np
import yaml

from ..io.files import check_version

RUN_FILES = ("config.yml", "metrics.jsonl", "summary.json", "plan.json", "scores.json")

_FORMAT_VERSION = 1
_MOST_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True)
class RunRecord:
    """A missing or damaged file reads as empty."""

    name: str
    folder: Path
    config: dict[str, Any]
    summary: dict[str, Any]
    plan: dict[str, Any]
    scores: dict[str, Any]
    #: By event and key: [records, 2] of step and value, in the order of steps. Null is NaN.
    curves: dict[tuple[str, str], np.ndarray]
    #: The names of the files that are there and cannot be read.
    damaged: list[str]

    def latest(self, event: str) -> dict[str, Any]:
        """The last record of an event."""
        ends = {key: curve[-1] for (name, key), curve in self.curves.items() if name == event}
        step = max((end[0] for end in ends.values()), default=None)
        record = {key: float(end[1]) for key, end in ends.items() if end[0] == step}
        return {} if step is None else {**record, "step": float(step)}


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Each is named by as much of the end of its path as tells it from the others."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    runs = []
    for path in paths:
        depth = 1
        while sum(other.parts[-depth:] == path.parts[-depth:] for other in paths) > 1:
            depth += 1
        runs.append(_read_run(path, Path(*path.parts[-depth:]).as_posix()))
    return runs


def number(value: Any) -> float | None:
    """`value`, if it is a finite number."""
    return value if type(value) in (int, float) and abs(value) < 1e300 else None


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def items(value: Any, kind: type = dict) -> list[Any]:
    """The items of a list that are of one kind."""
    return [item for item in value if isinstance(item, kind)] if isinstance(value, list) else []


def _read_run(folder: Path, name: str) -> RunRecord:
    damaged = []

    def read(file: str, reader: Callable[[Path], Any]) -> dict[Any, Any]:
        try:
            found = reader(folder / file)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError, yaml.YAMLError):
            found = None
        if not isinstance(found, dict):
            damaged.append(file)
            return {}
        check_version(found.pop("format_version", 1), _FORMAT_VERSION, folder / file)
        return found

    return RunRecord(
        name,
        folder,
        config={str(key): value for key, value in read("config.yml", _read_yaml).items()},
        summary=read("summary.json", _read_json),
        plan=read("plan.json", _read_json),
        scores=read("scores.json", _read_json),
        curves=read("metrics.jsonl", _read_curves),
        damaged=damaged,
    )


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _read_yaml(path: Path) -> Any:
    return yaml.safe_load(path.read_bytes()) if path.stat().st_size < _MOST_CONFIG_BYTES else None


class _Log:
    """The records in the first `size` bytes of a metrics file."""

    def __init__(self) -> None:
        self.size = 0
        self.checksum = 0
        self.pairs: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))

    def is_start_of(self, file: BinaryIO) -> bool:
        checksum = 0
        for start in range(0, self.size, 1 << 20):
            checksum = zlib.crc32(file.read(min(1 << 20, self.size - start)), checksum)
        return checksum == self.checksum and file.tell() == self.size

    def read_on(self, file: BinaryIO) -> None:
        file.seek(self.size)
        for line in file:
            try:
                self._add(mapping(json.loads(line.decode("utf-8", "replace"))))
            except (ValueError, OverflowError, RecursionError):
                if not line.endswith(b"\n"):
                    return  # Its end may yet come.
            self.size += len(line)
            self.checksum = zlib.crc32(line, self.checksum)

    def _add(self, record: dict[str, Any]) -> None:
        event, step = record.pop("event", None), number(record.pop("step", None))
        if not isinstance(event, str) or step is None or step < 0:
            return
        for key, value in record.items():
            if value is None or isinstance(value, (float, int)):
                self.pairs[event, key].fromlist([step, math.nan if value is None else value])


#: The log that was read last. Training rewrites its page often, and then parses only new lines.
_last_log: dict[Path, _Log] = {}


def _read_curves(path: Path) -> dict[tuple[str, str], np.ndarray]:
    log = _last_log.pop(path, None)
    _last_log.clear()
    with path.open("rb") as file:
        if log is None or not log.is_start_of(file):
            log = _Log()
        log.read_on(file)
    curves = {}
    for name, pairs in log.pairs.items():
        curve = np.array(pairs).reshape(-1, 2)
        if (np.diff(curve[:, 0]) <= 0).any():  # Of a step's records, the last one stands.
            curve = curve[::-1][np.unique(curve[::-1, 0], return_index=True)[1]]
        if len(curve):
            curves[name] = curve
    _last_log[path] = log
    return curves
