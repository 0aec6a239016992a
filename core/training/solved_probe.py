"""`finetune --linear_probe` on a small set: no updates, and an ordinary run folder."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any

from ...util.config.request import as_plain
from ...util.data.selection import Selection
from ...util.errors import UserError
from ...util.io.run_folder import read_document, write_config
from ...util.process.ranks import Ranks
from ...util.tracking.log import logging_to
from ...util.tracking.recorder import recording
from ..backends.protocol import Tensors
from ..evaluation.ridge import Linear
from ..evaluation.scorer import Scored
from ..features.solved_head import SolvedHead, with_head
from ..models import outline
from ..planning.plan import Plan
from ..weights import Weights, save_weights
from .assembly import starting_tensors
from .splits import Splits
from .summary import RunSummary, write_summary

_TITLES = {"cross_validation": "Cross-validation", "eval": "Validation", "test": "Test"}
log = logging.getLogger("ipumae")


def solve_head(
    plan: Plan, splits: Splits, start: Tensors | None, ranks: Ranks
) -> tuple[Tensors | None, dict[str, Any] | None]:
    """A fine-tuning run's starting tensors with a solved head, and its cross-validated scores."""
    try:
        outline(plan.spec).check_linear_head("--solve_head")
    except UserError as error:
        plan.request.without("solve_head", str(error))
        log.info(f"The head is not solved first: {error}")
        return start, None
    selection = plan.settings.selection
    if start and selection and len(given := Selection.load(Path(selection)).head):
        return with_head(plan.spec, start, Linear.of_matrix(given)), None
    head = SolvedHead(plan, ranks, start)
    with head.backend.in_use():
        head.solve(splits.data.train)
    return head.tensors, head.cross_validated.summary if head.cross_validated else None


def solved_probe(plan: Plan, splits: Splits, source: Weights | None, ranks: Ranks) -> None:
    began, data, folder = time.monotonic(), splits.data, plan.request.output
    if ranks.on_rank_0(lambda: _is_solved(plan, splits)):
        log.info(f"The run in {folder} has already finished. Nothing to do.")
        return
    start = starting_tensors(plan, source)
    head = SolvedHead(plan, ranks, start)
    with head.backend.in_use():
        head.solve(data.train)
        held = {n: head.score(x) for n, x in (("eval", data.val), ("test", data.test)) if x}
        scored = {"cross_validation": head.cross_validated, **held}
    summary: RunSummary = {
        "task": plan.request.task,
        "status": "finished",
        "steps": 0,
        "total_steps": 0,
        "train_images": len(data.train),
        "device": plan.settings.device,
        "precision": head.backend.precision,
        "bad_files": head.unreadable + sum(len(x.unreadable) for x in held.values()),
        "parameters": sum(x.numel() for x in outline(plan.spec).parameters()),
        "trainable_parameters": head.solution.head.as_matrix().size,
        "seconds": {"train": time.monotonic() - began},
        "solved_for": _identity(plan, splits),
    }
    weights = Weights(plan.spec, head.tensors, trained_on=plan.trained_on)
    found = {name: scores for name, scores in scored.items() if scores}
    ranks.on_rank_0(lambda: _write(plan, splits, weights, summary, found))
    log.info(f"Finished; see {folder}.")


def _is_solved(plan: Plan, splits: Splits) -> bool:
    """Whether the output holds this very probe. Any other run there is left alone."""
    folder = plan.request.output
    summary = read_document(folder / "summary.json")
    if summary.get("solved_for") == _identity(plan, splits):
        return summary["status"] == "finished" and (folder / "model.safetensors").exists()
    if any(folder.glob("*.safetensors")):
        raise UserError(
            f"{folder} holds weights from other settings or data, and a new run would overwrite "
            "them. Choose another --output."
        )
    return False


def _identity(plan: Plan, splits: Splits) -> dict[str, Any]:
    s = plan.settings
    model = plan.spec.flat.to_dict()
    return {"start": s.finetune, "seed": s.seed, "model": model, "data": splits.digest()}


def _write(
    plan: Plan, splits: Splits, weights: Weights, summary: RunSummary, scored: dict[str, Scored]
) -> None:
    s, folder, task = plan.settings, plan.request.output, plan.request.task
    config = as_plain(s, task)
    with logging_to(folder / s.log), recording(folder, s, config) as recorder:
        write_summary(recorder, summary, {"status": "running"})
        write_config(folder, task, config)
        if splits.held_out:
            recorder.document("split.json", splits.held_out)
        results = {name: scores.summary for name, scores in scored.items()}
        for name, scores in scored.items():
            recorder.record(name, 0, scores.summary)
            log.info(f"{_TITLES[name]}: {scores}")
        save_weights(folder / "model.safetensors", weights, {"step": 0})
        if scored:
            name, scores = list(scored.items())[-1]
            scores.warn_of_doubts(_TITLES[name])
            details = scores.details("val" if name == "eval" else name, 0, weights.tensors)
            recorder.document("scores.json", details)
        if "eval" in results:
            results["best"] = {"step": 0, "metric": s.best_metric, **results["eval"]}
        save_weights(folder / "best.safetensors", weights, {"step": 0})
        write_summary(recorder, summary, results)
        recorder.report()
