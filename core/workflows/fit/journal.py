"""What a fit has measured and decided, and the time that it has spent.

A resumed fit goes through its policy again from the top, and finds its earlier answers here. So it
makes the same choices, whatever the clock says now.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np

from ....util.data.sources import DataSet
from ....util.errors import UserError
from ....util.io.files import atomic, check_version, to_json, write_json
from ....util.io.run_folder import read_document
from ....util.io.tensorfile import read_tensors, write_tensors
from ....util.process.ranks import Ranks
from ...training import file_lists

JOURNAL_VERSION = 1
JOURNAL = "fit.json"


class Journal:
    """Every rank makes every call, and gets the first rank's answer."""

    def __init__(self, folder: Path, ranks: Ranks, began: float) -> None:
        self.folder, self.ranks = folder, ranks
        stored = ranks.by_first(self._read)
        self.answers: dict[str, Any] = stored.get("answers", {})
        self.began = began - stored.get("seconds", 0.0)

    def _read(self) -> dict[str, Any]:
        path = self.folder / JOURNAL
        stored = read_document(path)
        if stored:
            check_version(stored.get("format_version"), JOURNAL_VERSION, path)
        elif any(self.folder.glob("*.safetensors")) or (self.folder / "summary.json").exists():
            raise UserError(
                f"{self.folder} holds another run, or a fit whose {JOURNAL} is lost. Choose "
                "another --output."
            )
        return stored

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    def remembered(self, question: str, work: Callable[[], Any]) -> Any:
        """The answer, as JSON holds it."""
        if question not in self.answers:
            self.answers[question] = self.ranks.told_by(0, json.loads(to_json(work())))
            self.save()
        return self.answers[question]

    def outputs(self, name: str, work: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
        """Held-out outputs, and the seconds that they took."""
        path = self.folder / "held_out" / f"{name}.npy"

        def write(outputs: np.ndarray) -> None:
            with atomic(path) as scratch, scratch.open("wb") as file:
                np.save(file, outputs)

        def timed() -> float:
            began, outputs = time.monotonic(), work()
            self.ranks.by_first(lambda: write(outputs))
            return time.monotonic() - began

        seconds = self.remembered(f"seconds of {name}", timed)
        return self.ranks.by_first(lambda: np.load(path)), seconds

    def check_same(self, now: Mapping[str, Any], data: DataSet) -> None:
        """Refuse to go on with other data or settings than the fit began with."""
        now, path = json.loads(to_json(now)), self.folder / "held_out" / "files.safetensors"

        def first() -> Any:
            self.ranks.by_first(lambda: write_tensors(path, file_lists.as_tensors(data), {}))
            return now

        before = self.remembered("identity", first)
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        if not changed:
            return
        lists = read_tensors(path)[0] if path.exists() else {}
        named = [
            f"\n  {split} images: {line}"
            for split, part in file_lists.parts_of(data).items()
            if (files := file_lists.stored(lists, split))
            for line in file_lists.differences(files, part)
        ]
        raise UserError(
            f"cannot resume the fit in {self.folder}: it began with another {', '.join(changed)}."
            f"{''.join(named)}\nIts scores would no longer compare. Undo the change, or choose "
            "another --output: features are cached, so the probes are quick to repeat."
        ).shared()

    def save(self) -> None:
        document = {
            "format_version": JOURNAL_VERSION,
            "seconds": self.spent,
            "answers": self.answers,
        }
        self.ranks.by_first(lambda: write_json(self.folder / JOURNAL, document))
