"""The finished model that a refit replaces: what must not replace it, and how the two compare."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ...util.config.devices import traits_of
from ...util.errors import UserError
from ...util.tracking.log import quietly
from ..evaluation.calibration import Calibration
from ..evaluation.held_out import LEAST_RANDOM, Judge, Verdict
from ..evaluation.scores import LOWER_IS_BETTER
from ..features.evidence import Images
from ..features.solved_head import head_of
from ..label_kinds import kind_for
from ..weights import Weights, load_weights
from .folder import MODEL, Folder
from .leaderboard import CLEARLY
from .search import Search

#: A class that the earlier model lacks gets a logit this far below its others.
_BELOW = 10.0


def refuse_to_replace(folder: Folder, unavailable: Sequence[str], has_a_start: bool) -> None:
    """A default start may be passed over, but not if the folder's model owes its worth to it."""
    earlier = folder.summary
    newly_lacking = [name for name in unavailable if name not in earlier.get("unavailable", ())]
    if not newly_lacking or not folder.has_finished_model():
        return
    best = next(x["name"] for x in earlier["leaderboard"] if x["name"] != "student")
    if not has_a_start or any(best.startswith(f"{name}-") for name in newly_lacking):
        raise UserError(
            f"{newly_lacking[0]} cannot be loaded, and a model made without it would replace the "
            f"one in {folder.path}. That one stays. Try again when the weights can be loaded, or "
            "choose another --output."
        )


def compared(search: Search, tests: Sequence[tuple[Judge, Images, Verdict]]) -> dict[str, Any]:
    """The folder's model beside the new one, on the set that has most images that are new to both.

    Each of `tests` has the new model's verdict.
    """
    try:
        with quietly():
            weights = load_weights(str(search.folder.path / MODEL))
        rows = [_new_to(weights, *test) for test in tests]
        number = int(np.argmax(list(map(len, rows))))
        (judge, images, ours), shared = tests[number], rows[number]
        theirs = _verdict(search, weights, judge, images, shared)
    except UserError:  # It takes other images than these.
        theirs = None
    if theirs is None or len(theirs.rows) < LEAST_RANDOM:
        return {"finding": None}
    now = judge.scores(ours.outputs_of(theirs.rows), theirs.rows, ours.calibration.thresholds)
    score, lead = now.summary[judge.metric], judge.lead(ours, theirs)[0]
    if score is None or theirs.score is None:
        return {"finding": None}
    gain = (theirs.score - score) if judge.metric in LOWER_IS_BETTER else (score - theirs.score)
    finding = "no different"
    if abs(lead) > CLEARLY and gain * lead > 0:
        finding = "better" if lead > 0 else "worse"
    return {"finding": finding, "score": score, "before": theirs.score, "images": len(theirs.rows)}


def _new_to(weights: Weights, judge: Judge, images: Images, verdict: Verdict) -> np.ndarray:
    if weights.trained_on is None or kind_for(weights.spec) is not judge.kind:
        return verdict.rows[:0]
    learnt = judge.groups[images.are_among(weights.trained_on)]
    return verdict.rows[~np.isin(judge.groups[verdict.rows], learnt)]


def _verdict(
    search: Search, weights: Weights, judge: Judge, images: Images, rows: np.ndarray
) -> Verdict | None:
    if len(rows) < LEAST_RANDOM:
        return None
    compiles = traits_of(search.request.settings.device).compiles_programs
    seconds = 0.0 if compiles else min(search.budget.for_an_aside, search.budget.left)
    wanted = images[rows]
    features = search.devices.features(weights, wanted.samples, wanted.digests, seconds, 0)
    own, names = head_of(weights)(features.values), weights.spec.classes
    own[~features.found] = math.nan
    outputs, thresholds = judge.blank(), weights.spec.classifier.thresholds
    if names == judge.classes or not judge.kind.has_probabilities:
        outputs[rows] = own
    else:
        own, thresholds = np.c_[own, np.minimum(own.min(1), 0) - _BELOW], None
        outputs[rows] = own[:, [names.index(x) if x in names else -1 for x in judge.classes]]
    return judge.verdict(outputs, given=Calibration(thresholds=thresholds))
