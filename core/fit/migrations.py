"""The model of a version 1 fit in this folder, as a candidate of the new search."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from ...util.errors import UserError
from ...util.io.run_folder import read_document
from ..evaluation.held_out import Verdict
from ..weights import Weights
from .folder import EARLIER, MODEL, STATE, SUMMARY
from .leaderboard import Candidate
from .routes import Network
from .search import Search

_UNTIMED = {"image": 0.1, "scoring": 0.1}


def earlier_candidate(search: Search, fingerprints: list[str]) -> Candidate | None:
    """None unless its held-out outputs are of these same images, and no copies flatter them."""
    folder, folds = search.folder.path / EARLIER, search.folds
    answers = read_document(folder / STATE).get("answers", {})
    summary = read_document(folder / SUMMARY)
    is_same = answers.get("identity", {}).get("set of labelled images") == fingerprints
    if not (is_same and summary.get("chosen")) or search.evidence.has_copies:
        return None
    entry, split = summary["leaderboard"][0], search.evidence.data.splits[folds.split]
    is_from_val = entry["basis"] == "the validation split"
    names = tuple(summary["classes"])
    if (names, is_from_val) != (folds.judge.classes, folds.split == "val"):
        return None
    with contextlib.suppress(OSError, ValueError, EOFError, UserError):
        outputs = np.load(folder / "held_out" / f"{entry['scored_in'].rpartition('/')[2]}.npy")
        model = _Earlier(search, folder / MODEL, _UNTIMED, (summary["labels"], 0))
        model.weights()
        if len(outputs) == len(split):  # Its temperature is in its head already.
            verdict = folds.judge.verdict(outputs[folds.scored.places] / summary["temperature"])
            title = f"{entry['title']}, from the earlier fit"
            if verdict:
                return Candidate("earlier", title, verdict, entry["basis"], model=model)
    return None


class _Earlier(Network):
    def weights(self) -> tuple[Weights, Verdict | None]:
        learnt = self.search.evidence.train.digests
        return dataclasses.replace(super().weights()[0], trained_on=learnt), None
