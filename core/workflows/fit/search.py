"""The moves that a fit's policy can make, and the models that they have given so far."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from ....util.config.durations import in_words
from ....util.report import formats
from ....util.report.fit_page import score_within
from ....util.tracking.log import quietly
from ...evaluation.held_out import Verdict
from ...training.pace import HEAT_MAP_PASSES
from .evidence import ENOUGH_SCORED, Evidence
from .journal import Journal
from .stages import Flags, Stages

#: Standard errors by which one model is clearly better than another.
CLEARLY = 2.0
#: The shares of the time limit that are planned for, and that scoring the test split may take.
_PLANNED_SHARE, TEST_SHARE = 0.97, 0.15
#: A run that the deadline stops is used if its learning rate has mostly decayed.
_NEARLY_DONE = 0.7
_FEW_SCORED = 100
#: Of the epochs that are left after a short check, those that go on from it on the same fold.
_LONGER_SHARE = 0.6

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Candidate:
    name: str
    title: str
    #: For the judge's images.
    outputs: np.ndarray
    verdict: Verdict
    seconds: float
    #: The folds that its score rests on.
    parts: int
    #: The stage that has its weights, and the one that scored it. A baseline has neither.
    stage: str | None = None
    scored_in: str | None = None
    flags: Flags = dataclasses.field(default_factory=dict)
    seconds_an_image: float = 0.0

    @property
    def is_probe(self) -> bool:
        return "linear_probe" in self.flags


@dataclass(frozen=True)
class Length:
    """How long a kind of training is worth running, in updates."""

    least: int
    enough: int
    #: With many labels, this many epochs are worth running, even if that is more updates.
    epochs: int
    #: The most of a stage's time that a first check on one fold may take.
    check_share: float
    #: Whether a short check understates it, so that the check is trained on and scored again.
    keeps_gaining: bool = False


@dataclass(frozen=True)
class Route:
    name: str
    title: str
    flags: Flags
    length: Length


class Search:
    def __init__(
        self,
        journal: Journal,
        stages: Stages,
        evidence: Evidence,
        limit: float,
        most_epochs: int | None,
        scoring: Flags,
        test_images: int,
    ) -> None:
        """`scoring` are the flags that hold out the validation split, if there is one."""
        self.journal, self.stages, self.evidence, self.judge = (
            journal,
            stages,
            evidence,
            evidence.judge,
        )
        self.limit, self.most_epochs, self.test_images = limit, most_epochs, test_images
        self.scoring = {**(scoring or {"val_split": 0.0}), "test": False}
        self.candidates: dict[str, Candidate] = {}
        self.best: Candidate | None = None
        self.curve: dict[str, Any] = {}
        self.notes: list[str] = []
        #: What more time would have allowed.
        self.unaffordable: list[str] = []
        self.on_change: Callable[[], object] = lambda: None

    @property
    def left(self) -> float:
        """Seconds, after those that the best model will need for the test split."""
        test = self.test_images * self.best.seconds_an_image if self.best else 0
        kept = test if test < TEST_SHARE * self.limit else 0
        return self.stages.ranks.told_by(0, _PLANNED_SHARE * self.limit - kept - self.journal.spent)

    def note(self, text: str) -> None:
        self.notes.append(text)
        log.warning(text)

    def is_possible(self, name: str, title: str, flags: Flags) -> bool:
        obstacle = self.journal.remembered(
            f"obstacle to {name}", lambda: self.stages.obstacle(flags)
        )
        if obstacle:
            log.info(f"{title} is left out: {obstacle}")
        return not obstacle

    def baseline(self, name: str, title: str, work: Callable[[], np.ndarray]) -> None:
        outputs, seconds = self.journal.outputs(name, work)
        verdict, parts = self.judge.verdict(outputs), len(self.evidence.parts)
        self._enter(Candidate(name, title, outputs, verdict, seconds, parts))

    def unbeaten(self, margin: float = CLEARLY) -> list[Candidate]:
        """The baselines that the best model does not lead by this many standard errors."""
        return [
            each
            for each in self.candidates.values()
            if not each.stage
            and not (self.best and self.judge.lead(self.best.outputs, each.outputs) > margin)
        ]

    def probe(
        self, name: str, title: str, flags: Flags, share: float = math.inf
    ) -> Candidate | None:
        """Solve a head on frozen features, if that takes at most this share of the time left."""
        e, flags = self.evidence, {**flags, "linear_probe": True}
        own = {**self.scoring, **flags, "solve_head": True}
        if e.folds is None:
            own["max_labels"] = len(e.train)
        if not self.is_possible(name, title, own):
            return None
        images = len(e.train) + len(self.judge.samples) * (e.folds is None)

        def is_affordable() -> bool:
            if share == math.inf:
                return True
            solving = self.candidates["pixels"].seconds
            if solving >= share * self.left:
                return False
            with quietly():
                began, model = time.monotonic(), self.stages.outputs(self.stages.untrained(own))
                building, speed = time.monotonic() - began, model.seconds_an_image(e.train)
            needed = (images + HEAT_MAP_PASSES) * speed + 2 * solving + 4 * building
            return needed < share * self.left

        def held_out() -> np.ndarray:
            log.info(f"{title}:")
            self.stages.run("finetune", name, own)
            return e.linear(*self._probe_features(name))

        if not self.journal.remembered(f"time for {name}", is_affordable):
            self.unaffordable.append(title)
            return None
        outputs, seconds = self.journal.outputs(name, held_out)
        verdict, parts = self.judge.verdict(outputs), len(e.parts)
        probe = Candidate(name, title, outputs, verdict, seconds, parts, name, name, flags)
        return self._enter(dataclasses.replace(probe, seconds_an_image=self._speed(name)))

    def _probe_features(self, name: str) -> tuple[tuple[np.ndarray, np.ndarray], float]:
        with quietly():
            features = self.evidence.features(
                self.stages.outputs(self.stages.weights(name)).features
            )
        return features, self.stages.summary(name)["logistic_c"]

    def _speed(self, stage: str) -> float:
        def measured() -> float:
            with quietly():
                outputs = self.stages.outputs(self.stages.weights(stage))
                return outputs.seconds_an_image(self.evidence.train)

        return self.journal.remembered(f"speed of {stage}", measured) if self.test_images else 0.0

    def draw_curve(self, probe: Candidate) -> None:
        points = self.journal.remembered(
            "curve", lambda: self.evidence.curve(*self._probe_features(probe.name), probe.verdict)
        )
        self.curve = {"name": probe.name, "title": probe.title, "points": points}

    def train(self, route: Route, until: float = 0.0) -> Candidate | None:
        """Check a route on as many folds as the time allows. If it helps, train on all the labels.

        `until` is the time that must be left afterwards.
        """
        name, e, flags = route.name, self.evidence, {**self.scoring, **route.flags}
        if not self.is_possible(name, route.title, flags):
            return None
        plan = self.journal.remembered(f"plan of {name}", lambda: self._plan(route, until))
        if not plan:
            self.unaffordable.append(route.title)
            return None
        outputs, seconds, parts = e.blank(), 0.0, 0
        while self.journal.remembered(
            f"time for fold {parts + 1} of {name}",
            lambda: not parts or self._is_worth_a_fold(outputs, parts, seconds, plan, until),  # noqa: B023
        ):
            found, spent = self.journal.outputs(
                self._fold_name(name, parts),
                lambda: self._check(route, self._fold_name(name, parts), parts, plan["epochs"]),  # noqa: B023
            )
            if not len(self.judge.rows(found)):
                break
            outputs[e.parts[parts]] = found[e.parts[parts]]
            spent = max(spent, self.stages.busy_seconds(self._fold_name(name, parts)))
            seconds, parts = seconds + spent, parts + 1
        if not parts:
            self.note(f"{route.title} is left out: it diverged, or ran out of time.")
            return None
        first = self._fold_name(name, 0)
        checked = Candidate(
            name, route.title, outputs, self.judge.verdict(outputs), seconds, parts, first, first
        )
        checked = dataclasses.replace(
            checked, flags=route.flags, seconds_an_image=self._speed(first)
        )
        if self._enter(checked) is self.best and e.folds is not None:
            self._finish(route, checked, plan, until)
        return self.candidates[name]

    def _plan(self, route: Route, until: float) -> dict[str, float] | None:
        """The epochs of a check, and the most that are worth running; None if too few fit."""
        if self.left - until < self.limit / 20:
            return None
        first = {"fold": 1} if self.evidence.folds is not None else {}
        timing = self.stages.timing("finetune", {**self.scoring, **route.flags, **first})
        length, updates = route.length, timing["updates"]
        most = max(length.epochs, min(40 * length.epochs, math.ceil(length.enough / updates)))
        most = min(most, self.most_epochs or most)
        seconds = (self.left - until) * (length.check_share if first else 0.95)
        epochs = min(most, int((seconds - timing["fixed"]) / timing["epoch"]))
        return (
            {"epochs": epochs, "most": most, "fixed": timing["fixed"]}
            if epochs >= min(most, length.least / updates)
            else None
        )

    def _fold_name(self, name: str, index: int) -> str:
        return name if self.evidence.folds is None else f"{name}-fold-{index + 1}"

    def _run(self, route: Route, name: str, epochs: int, **more: Any) -> bool:
        own = {**self.scoring, **route.flags, **more, "epochs": epochs, "eval_freq": epochs}
        deadline = time.monotonic() + self.left
        done = self.stages.run("finetune", name, {**own, "keep_checkpoints": 1}, deadline)
        return done >= _NEARLY_DONE

    def _check(self, route: Route, name: str, index: int, epochs: int) -> np.ndarray:
        e, outputs = self.evidence, self.evidence.blank()
        fold = {} if e.folds is None else {"fold": index + 1}
        log.info(f"{route.title}{f', fold {index + 1}' if fold else ''}:")
        if self._run(route, name, epochs, **fold):
            with quietly():
                model = self.stages.outputs(self.stages.weights(name))
                outputs[e.parts[index]] = model.logits(self.judge.samples.subset(e.parts[index]))
        return outputs

    def _epoch_seconds(self, seconds: float, parts: int, plan: dict[str, float]) -> float:
        """On all the labels, from what the checks took."""
        training = max(seconds / parts - plan["fixed"], seconds / parts / 2)
        return training / plan["epochs"] / (1 - 1 / len(self.evidence.parts))

    def _is_worth_a_fold(
        self, outputs: np.ndarray, parts: int, seconds: float, plan: dict[str, float], until: float
    ) -> bool:
        if parts == len(self.evidence.parts) or len(self.judge.rows(outputs)) >= ENOUGH_SCORED:
            return False
        if self.best and self.judge.lead(outputs, self.best.outputs) < -CLEARLY:
            return False
        last_run = plan["fixed"] + plan["most"] * self._epoch_seconds(seconds, parts, plan)
        return seconds / parts + last_run < self.left - until

    def _finish(
        self, route: Route, checked: Candidate, plan: dict[str, float], until: float
    ) -> None:
        """A score should be that of nearly the model that is handed over."""
        epoch = self._epoch_seconds(checked.seconds, checked.parts, plan)

        def longer_epochs() -> int:
            whole = min(plan["most"], (self.left - until - 2 * plan["fixed"]) / epoch)
            is_short = checked.parts == 1 and 2 * plan["epochs"] <= whole
            return int(_LONGER_SHARE * whole) if route.length.keeps_gaining and is_short else 0

        least, name = _NEARLY_DONE * plan["epochs"], f"{checked.stage}-longer"
        if epochs := self.journal.remembered(f"epochs of {name}", longer_epochs):
            onward = self._going_on(route, checked)
            outputs, spent = self.journal.outputs(
                name, lambda: self._check(onward, name, 0, epochs)
            )
            spent = max(spent, self.stages.busy_seconds(name))
            if len(self.judge.rows(outputs)) and (
                self.judge.lead(outputs, checked.outputs) > -CLEARLY
            ):
                verdict, seconds = self.judge.verdict(outputs), checked.seconds + spent
                checked = dataclasses.replace(checked, stage=name, scored_in=name, seconds=seconds)
                checked = self._enter(
                    dataclasses.replace(checked, outputs=outputs, verdict=verdict)
                )
                route, least = self._going_on(route, checked), 1
                plan = {**plan, "epochs": epochs, "most": plan["most"] - epochs}
                epoch = self._epoch_seconds(spent, 1, plan)
            else:  # Longer training harms it.
                plan = {**plan, "most": plan["epochs"]}
        epochs = self.journal.remembered(
            f"epochs of {route.name}",
            lambda: min(plan["most"], int((self.left - until - plan["fixed"]) / epoch)),
        )
        if epochs < least or not self._on_all_labels(route, checked, epochs, epoch):
            self.note(
                f"{route.title} could not be trained on all the labels, so its first fold stands."
            )

    def _going_on(self, route: Route, checked: Candidate) -> Route:
        assert checked.stage
        start = str(self.stages.last_weights(checked.stage))
        return dataclasses.replace(route, flags={**route.flags, "finetune": start})

    def _on_all_labels(self, route: Route, checked: Candidate, epochs: int, epoch: float) -> bool:
        def trained() -> float | None:
            began = time.monotonic()
            log.info(f"{route.title}, on all the labels, for about {in_words(epochs * epoch)}:")
            return time.monotonic() - began if self._run(route, route.name, epochs) else None

        seconds = self.journal.remembered(f"seconds of {route.name}", trained)
        if seconds:
            whole = dataclasses.replace(
                checked, stage=route.name, seconds=checked.seconds + seconds
            )
            self.best = self.candidates[route.name] = whole
            self.on_change()
        return bool(seconds)

    def _enter(self, candidate: Candidate) -> Candidate:
        best, verdict = self.best, candidate.verdict
        helps = candidate.stage and self.journal.remembered(
            f"whether {candidate.name} helps",
            lambda: (
                best is None
                or self.judge.lead(candidate.outputs, best.outputs) > _margin(candidate, best)
            ),
        )
        self.candidates[candidate.name], self.best = candidate, candidate if helps else best
        metric = self.judge.metric
        log.info(
            f"{'  ' if candidate.stage else f'{candidate.title}: '}{formats.score_title(metric)} "
            f"{score_within(metric, verdict.score, verdict.interval)} and loss "
            f"{verdict.loss:.3g}, from {self.evidence.basis(candidate.parts)}"
            + ("" if not candidate.stage else ". The best so far." if helps else ". No gain.")
        )
        self.on_change()
        return candidate


def _margin(candidate: Candidate, best: Candidate) -> float:
    """The standard errors by which a model must lead the best so far."""
    if not best.is_probe:
        return 1
    if candidate.is_probe:
        return 0
    if "finetune" not in best.flags:  # Random features are a stopgap, and a check is a short run.
        return -CLEARLY
    # Training seldom harms its own probe. Any other lead on few images may be luck.
    is_own = all(candidate.flags.get(x) == best.flags.get(x) for x in ("finetune", "input_size"))
    return 0 if is_own or candidate.verdict.images >= _FEW_SCORED else 1
