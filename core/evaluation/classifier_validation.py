"""Scoring a model as it trains: its best weights, early stopping and its test score."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ...util.errors import UserError
from ...util.io.tensorfile import DamagedFile, read_header
from ..backends.protocol import Tensors
from ..label_kinds import KINDS, kind_of
from ..models import build
from ..weights import Weights, load_weights, save_weights
from .scorer import Scored, Scorer
from .scores import LOWER_IS_BETTER
from .validation import Context, Validation

#: Among fewer images, the epoch with the best score is mostly the luckiest one.
LEAST_TO_CHOOSE = 50
_NAMED = 10
log = logging.getLogger("ipumae")


def _same_images(scores: dict[str, Any], other: dict[str, Any]) -> bool:
    """The first releases recorded only how many."""
    key = "measured_on" if "measured_on" in other else "n"
    return bool(scores[key] == other.get(key))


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
        #: The scores of the best weights, if this process has made them.
        self.best_scored: Scored | None = None
        self.said: set[str] = set()
        if context.data.val or context.data.test:
            self.scorer = Scorer(self.runner(build(spec).logits()), spec.classes, s)
        # The best files themselves remember their scores, so the two cannot fall out of step.
        for suffix in ("", "_ema"):
            best = context.backend.ranks.on_rank_0(lambda: self._stored_best(suffix))  # noqa: B023
            context.results.pop(f"best{suffix}", None)
            if best:
                context.results[f"best{suffix}"] = best

    def _check_metric(self) -> None:
        s, data, typed = self.plan.settings, self.context.data, self.plan.request.typed
        kind = kind_of(np.asarray(data.train.labels))
        if self.metric not in (own := (*kind.metrics, *kind.further_metrics)):
            others = (x.asked_by for x in KINDS if self.metric in x.metrics + x.further_metrics)
            raise UserError(
                f"--best_metric {self.metric} needs {' or '.join(others)}. For "
                f"{kind.description} it takes {', '.join(own)}."
            )
        if self.metric == "acc5" and len(self.plan.spec.classes) <= 5:
            raise UserError("--best_metric acc5 needs more than five classes.")
        if self.metric == "parent_acc" and not s.class_parents:
            raise UserError("--best_metric parent_acc needs --class_parents.")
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
            best, now = c.results.get(f"best{suffix}"), scored.summary
            if best and not _same_images(now, best):
                best = None if interim else self._on_these_images(suffix, scored)
                if best is None:
                    self._record(step, suffix, scored, " (on other images, so not compared)", True)
                    continue
            unfit = self._why_it_cannot_choose(now)
            improved = best is None or bool(unfit) or _beats(now, best, self.metric)
            # A small validation set ties often. Its loss then decides, but buys no patience.
            tied = best is not None and now[self.metric] == best[self.metric]
            is_best = improved or (tied and best and _beats(now, best, "loss"))
            note = " (best so far)" if is_best and best and not unfit else ""
            if is_best and best and interim:
                is_best, note = False, " (between evaluations, so only in the latest weights)"
            self._record(step, suffix, scored, note, set_aside=False)
            if unfit and unfit not in self.said:
                self.said.add(unfit)
                log.warning(
                    f"The validation set does not choose the weights: {unfit}. The latest are kept."
                )
            if is_best:
                since = best["improved_at"] if best and not improved else step
                record = {"step": step, "metric": self.metric, "improved_at": since}
                record.update({"not_chosen": unfit} if unfit else {})
                self._keep(suffix, weights[suffix], scored, record, interim)

    def _why_it_cannot_choose(self, scores: dict[str, Any]) -> str | None:
        if not scores["labels_vary"]:
            return "its images are all of one class, or have the same label"
        if scores["n"] < LEAST_TO_CHOOSE and not self.plan.settings.early_stopping:
            return f"{scores['n']} images are too few to choose by, which takes {LEAST_TO_CHOOSE}"
        return None

    def _on_these_images(self, suffix: str, scored: Scored) -> dict[str, Any] | None:
        """The best record, scored again on the images that there are now; None if too few are.

        Images that have come back, or a changed set, count at once. A few that have gone count
        from their second absence, so that one lost file does not freeze the best weights.
        """
        c, now = self.context, scored.summary
        best, previous = c.results[f"best{suffix}"], c.results.get(f"eval{suffix}", {})
        if now["unreadable"] > best.get("unreadable", 0):
            few = now["unreadable"] <= self.plan.settings.max_bad_fraction * len(scored.split)
            if not (few and _same_images(now, previous)):
                return None
        tensors = self._best_tensors(suffix)
        again = self.scorer(scored.split, tensors)
        if not _same_images(now, again.summary):
            return None
        log.info(f"The validation images have changed. The weights of step {best['step']}: {again}")
        record = {key: best[key] for key in ("step", "metric", "improved_at")}
        self._keep(suffix, tensors, again, record, interim=False)
        return dict(c.results[f"best{suffix}"])

    def _record(self, step: int, suffix: str, scored: Scored, note: str, set_aside: bool) -> None:
        c, epoch = self.context, self.plan.schedule.epoch_of(step)
        c.recorder.record(f"eval{suffix}", step, {"epoch": epoch, **scored.summary})
        c.results[f"eval{suffix}"] = scored.summary
        log.info(f"Step {step}, validation{suffix.replace('_ema', ' of the EMA')}: {scored}{note}")
        if set_aside:
            c.results["not_compared"] = sorted({*c.results.get("not_compared", ()), step})
        self._note_missing("validation", step, scored)

    def _note_missing(self, split: str, step: int, scored: Scored) -> None:
        """One entry in summary.json for each set of files that an evaluation lacked."""
        if not scored.unreadable:
            return
        entries = self.context.results.setdefault("missing", [])
        facts = {key: scored.summary[key] for key in ("n", "unreadable", "measured_on")}
        entry = next((x for x in entries if facts.items() <= x.items()), None)
        if entry is None:
            entry = {"split": split, **facts, "files": scored.unreadable[:_NAMED], "steps": []}
            entries.append(entry)
        entry["steps"] = sorted({*entry["steps"], step})

    def _keep(
        self, suffix: str, weights: Tensors, scored: Scored, record: dict[str, Any], interim: bool
    ) -> None:
        """An interim best only holds the place until the first scheduled evaluation."""
        c = self.context
        best = c.results[f"best{suffix}"] = {**record, **scored.summary}
        self.best_scored = self.best_scored if suffix else scored

        def write() -> None:
            header = {} if interim else {"best": best}
            save_weights(self._best_path(suffix), self._weights(weights), header)
            if not suffix:
                c.recorder.document("scores.json", scored.details("val", best["step"]))

        c.recorder.in_background(f"best{suffix}", write)

    def _weights(self, tensors: Tensors) -> Weights:
        return Weights(self.plan.spec, tensors, trained_on=self.plan.trained_on)

    def _best_tensors(self, suffix: str) -> Tensors:
        self.context.backend.ranks.on_rank_0(self.context.recorder.writer.wait)
        return load_weights(str(self._best_path(suffix))).tensors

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
        blind = sum(improved_at < at <= step for at in results.get("not_compared", ()))
        return bool(step // between - improved_at // between - blind >= s.early_stopping)

    def finish(self, step: int, weights: dict[str, Tensors]) -> None:
        c = self.context
        if self.plan.settings.solve_head and not c.data.val:  # Every label was trained on.
            last = self._weights(weights[""])
            c.backend.ranks.on_rank_0(lambda: save_weights(self._best_path(""), last))
        if not c.data.test:
            self._finish_without_test()
            return
        for suffix, tensors in weights.items():
            best = c.results.get(f"best{suffix}")
            if best:
                tensors = self._best_tensors(suffix)
            scored, at = self.scorer(c.data.test, tensors), best["step"] if best else step
            c.recorder.record(f"test{suffix}", step, {"weights_step": at, **scored.summary})
            c.results[f"test{suffix}"] = scored.summary
            log.info(f"Test{suffix.replace('_ema', ' of the EMA')}, weights of step {at}: {scored}")
            self._note_missing("test", step, scored)
            if not suffix:
                self._conclude(scored, "test", at, tensors)

    def _finish_without_test(self) -> None:
        c, best = self.context, self.context.results.get("best")
        if c.data.val and best:
            tensors = self._best_tensors("")
            scored = self.best_scored or self.scorer(c.data.val, tensors)
            if _same_images(scored.summary, best):
                self._conclude(scored, "val", best["step"], tensors)

    def _conclude(self, scored: Scored, split: str, step: int, weights: Tensors) -> None:
        """Heat maps cost several passes on the host, so only the final weights get them."""
        c = self.context
        scored.warn_of_doubts("Test" if split == "test" else "Validation")
        c.backend.ranks.on_rank_0(
            lambda: c.recorder.document("scores.json", scored.details(split, step, weights))
        )
