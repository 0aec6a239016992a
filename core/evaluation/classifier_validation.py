"""Scoring a classifier as it trains: its best weights, early stopping and its test score."""

from __future__ import annotations

from .regression_scores import METRICS
import logging
from pathlib import Path
from typing import Any

from ...util.errors import UserError
from ...util.io.tensorfile import DamagedFile, read_header
from ..backends.protocol import Tensors
from ..models import build
from ..weights import Weights, load_weights, save_weights
from .scorer import Scored, Scorer
from .scores import LOWER_IS_BETTER
from .validation import Context, Validation

log = logging.getLogger("ipumae")


def _beats(scores: dict[str, Any], best: dict[str, Any], metric: str) -> bool:
    """While the best score is undefined, the latest weights are kept."""
    new, old = scores[metric], best[metric]
    if new is None or old is None:
        return old is None
    return bool(new < old if metric in LOWER_IS_BETTER else new > old)


class ClassifierValidation(Validation):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        s, spec = self.plan.settings, self.plan.spec
        self.metric = s.best_metric or "acc1"
        self._check_metric()
        if context.data.val or context.data.test:
            self.scorer = Scorer(self.runner(build(spec).logits()), spec.classes, s)
        # The best files themselves remember their scores, so the two cannot fall out of step.
        for suffix in ("", "_ema"):
            best = context.backend.ranks.by_first(lambda: self._stored_best(suffix))  # noqa: B023
            context.results.pop(f"best{suffix}", None)
            if best:
                context.results[f"best{suffix}"] = best

    def _check_metric(self) -> None:
        s, spec = self.plan.settings, self.plan.spec
        lacking = {
            "acc5": (len(spec.classes) <= 5 or spec.multi_label) and "more than five classes",
            "parent_acc": not s.class_parents and "--class_parents",
            "map": not spec.multi_label and "--multi_label",
            "ece": spec.multi_label and "one label an image",
            **dict.fromkeys(METRICS, not spec.regression and "--regression"),
        }.get(self.metric)
        if spec.regression and self.metric not in (*METRICS, "loss"):
            lacking = f"classes. With --regression it takes {', '.join(METRICS)} or loss"
        if lacking:
            raise UserError(f"--best_metric {self.metric} needs {lacking}.")
        data, typed = self.context.data, self.plan.request.typed
        if not (data.val or data.test):
            self.plan.request.without("top_k class_parents", "there are no images to score")
        if not data.val and (s.early_stopping or "best_metric" in typed):
            flag = "--early_stopping" if s.early_stopping else "--best_metric"
            raise UserError(f"{flag} needs validation images: raise --val_split.")

    def evaluate(self, step: int, weights: dict[str, Tensors], interim: bool) -> None:
        c = self.context
        if not c.data.val:
            return
        everything = {suffix: self.scorer(c.data.val, w) for suffix, w in weights.items()}
        for suffix, scored in everything.items():
            epoch = self.plan.schedule.epoch_of(step)
            c.recorder.record(f"eval{suffix}", step, {"epoch": epoch, **scored.summary})
            c.results[f"eval{suffix}"] = scored.summary
            best = c.results.get(f"best{suffix}")
            improved = best is None or _beats(scored.summary, best, self.metric)
            # A small validation set ties often. Its loss then decides, but buys no patience.
            tied = best is not None and scored.summary[self.metric] == best[self.metric]
            is_best = improved or (tied and best and _beats(scored.summary, best, "loss"))
            note = " (best so far)" if is_best and best else ""
            if note and interim:
                is_best, note = False, " (between evaluations, so only in the latest weights)"
            log.info(
                f"Step {step}, validation{suffix.replace('_ema', ' of the EMA')}: {scored}{note}"
            )
            if is_best:
                since = best["improved_at"] if best and not improved else step
                record = {"step": step, "metric": self.metric, "improved_at": since}
                c.results[f"best{suffix}"] = {**record, **scored.summary}
                self._keep(suffix, weights[suffix], scored, interim)

    def _keep(self, suffix: str, weights: Tensors, scored: Scored, interim: bool) -> None:
        """An interim best only holds the place until the first scheduled evaluation."""
        c = self.context
        best = c.results[f"best{suffix}"]

        def write() -> None:
            header = {} if interim else {"best": best}
            save_weights(self._best_path(suffix), Weights(self.plan.spec, weights), header)
            if not suffix:
                c.recorder.document("scores.json", scored.details("val", best["step"]))

        c.backend.ranks.by_first(write)

    def _best_path(self, suffix: str) -> Path:
        return self.plan.request.output / f"best{suffix}.safetensors"

    def _stored_best(self, suffix: str) -> dict[str, Any] | None:
        path = self._best_path(suffix)
        try:
            return read_header(path).get("best") if path.exists() else None
        except DamagedFile as damage:
            log.warning(f"The best weights start again: {damage}")
            return None

    def has_converged(self, step: int) -> bool:
        s, results = self.plan.settings, self.context.results
        bests = [results[name] for name in ("best", "best_ema") if name in results]
        if not s.early_stopping or not bests:
            return False
        improved_at = max(best["improved_at"] for best in bests)
        between = self.plan.schedule.steps_per_epoch * s.eval_freq
        return bool(step // between - improved_at // between >= s.early_stopping)

    def finish(self, step: int, weights: dict[str, Tensors]) -> None:
        c = self.context
        if self.plan.settings.solve_head and not c.data.val:  # Every label was trained on.
            last = Weights(self.plan.spec, weights[""])
            c.backend.ranks.by_first(lambda: save_weights(self._best_path(""), last))
        if not c.data.test:
            return
        for suffix, tensors in weights.items():
            best = c.results.get(f"best{suffix}")
            if best:
                tensors = load_weights(str(self._best_path(suffix))).tensors
            scored, at = self.scorer(c.data.test, tensors), best["step"] if best else step
            c.recorder.record(f"test{suffix}", step, {"weights_step": at, **scored.summary})
            c.results[f"test{suffix}"] = scored.summary
            log.info(f"Test{suffix.replace('_ema', ' of the EMA')}, weights of step {at}: {scored}")
            if not suffix and c.backend.ranks.is_first:
                c.recorder.document("scores.json", scored.details("test", at))
