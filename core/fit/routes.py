"""Candidates that are trained: each an ordinary `finetune` or `pretrain` in a folder of its own."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Sequence

import numpy as np

from ...util.config.devices import traits_of
from ...util.config.fields import fields_of
from ...util.config.keywords import command_line
from ...util.config.settings import Settings
from ...util.data.batches.batch_fields import are_known
from ...util.data.choices import TABLE_FLAGS
from ...util.data.selection import Selection
from ...util.errors import UserError
from ...util.io.run_folder import checkpoints_in
from ...util.tracking.log import quietly
from ..evaluation.held_out import Verdict
from ..evaluation.ridge import Linear
from ..features.evidence import Images
from ..features.folds import Fold
from ..features.solved_head import head_of
from ..features.sources import with_summary
from ..training.checkpoint import Checkpoint
from ..weights import Weights, load_weights
from .devices import Flags
from .folder import MODEL
from .leaderboard import CLEARLY, ENOUGH_TO_REPLACE, Candidate, Seen
from .search import Search

_FOLDS = 5
#: A run that the deadline stops is used if its learning rate has mostly decayed.
_NEARLY_DONE = 0.7
#: The last run's time, beside a check's: going on from it, or starting anew with every label.
_GOING_ON, _ANEW = 0.6, 1.25
#: A short check is unsure of itself. Making up for that would overdo a network that has gone on.
_LEAST_TEMPERATURE = 0.6

log = logging.getLogger("ipumae")


class Teacher(Protocol):
    pool: Images

    def soft_targets(self, rows: np.ndarray) -> np.ndarray:
        """Soft targets for `pool`, from a model that learns from only these training rows."""


class Beginning(Protocol):
    source: Weights
    #: The judge's images whose labels it has learnt already.
    barred: np.ndarray

    def plain_head(self, rows: np.ndarray) -> Linear:
        """A first head from only these training rows."""


class Length(NamedTuple):
    """How long a route is worth training."""

    #: The fewest updates that are worth running, and those beyond which little is gained.
    least: int
    enough: int
    #: With many labels, this many epochs are worth running, even if that is more updates.
    epochs: int
    #: A new network keeps gaining, so its last run goes on from its last check.
    keeps_gaining: bool


#: For a published start; and for a network that is new, or was pre-trained by this fit.
NUDGE = Length(least=60, enough=300, epochs=5, keeps_gaining=False)
FULL = Length(least=100, enough=6000, epochs=30, keeps_gaining=True)


@dataclass(frozen=True)
class Route:
    name: str
    title: str
    flags: Flags
    length: Length
    #: Whose soft targets the pool starts with. Without one, the pool is not used.
    teacher: Teacher | None = None
    #: Its start's features, which give it a head to begin with.
    start: Beginning | None = None
    #: The least that an update can take, where that is known without a trial.
    seconds_an_update: float = 0.0
    #: A student is trained whatever the time, and only once: what is shipped is what was scored.
    is_student: bool = False


class Training:
    """Checks a route on held-out images. If it wins, it is trained on all the labels."""

    def __init__(self, search: Search, route: Route, parts: Sequence[Fold] = ()) -> None:
        """`parts` stand in for the usual folds."""
        self.search, self.route = search, route
        #: The IPUs that its trial has found it to need.
        self.layout: Flags = {}
        self.parts = parts or search.folds.parts(np.ones(len(search.evidence.train), bool), _FOLDS)
        sizes = np.cumsum([len(scored) for _, scored in self.parts])
        #: The folds that it takes to replace a model.
        self.checks = min(len(sizes), 1 + int(np.searchsorted(sizes, ENOUGH_TO_REPLACE)))

    def run(self, seconds: float) -> None:
        search, route, board = self.search, self.route, self.search.board
        began = search.budget.spent
        plan = search.length(route.name, lambda: self._plan(seconds))
        if not plan:
            search.notes.unaffordable.append(route.title)
            return
        self.layout = {"ipus": plan["ipus"]} if "ipus" in plan else {}
        outputs, checked, name = search.folds.judge.blank(), None, route.name
        for number, (rows, scored) in enumerate(self.parts[: plan["checks"]], 1):
            name = f"{route.name}-fold-{number}"
            found = self._check(name, rows, scored, plan["epochs"], number == plan["checks"])
            outputs[scored] = found
            outputs[route.start.barred if route.start else []] = np.nan
            verdict = search.folds.judge.verdict(outputs)
            if verdict is None or np.isnan(found).all():
                search.notes.warn(f"{route.title} is left out: it diverged, or ran out of time.")
                return
            model = self._network(name, plan, len(rows))
            basis = search.folds.basis(number, self.parts)
            seconds = search.budget.spent - began
            checked = Candidate(
                route.name,
                route.title,
                verdict,
                basis,
                seconds,
                model,
                (name, name),
                is_student=route.is_student,
            )
            if board.best and board.lead(checked, board.best) < -CLEARLY:
                break
        assert checked
        board.enter(checked)
        if board.best is checked and self._has_last_run:
            self._on_all_labels(checked, plan)

    @property
    def _has_last_run(self) -> bool:
        return self.search.folds.split == "train" and not self.route.is_student

    def _network(self, run: str, plan: dict[str, Any], labels: int) -> Network:
        path, teacher = self.search.folder.stages / run / MODEL, self.route.teacher
        learnt_from = labels, len(teacher.pool) if teacher else 0
        return Network(self.search, path, plan, learnt_from, self.route.is_student)

    def _plan(self, seconds: float) -> dict[str, Any] | None:
        """The checks and their epochs, if enough of both fit."""
        search, route = self.search, self.route
        ends = search.budget.spent + seconds
        last = self._has_last_run * (_GOING_ON if route.length.keeps_gaining else _ANEW)
        least: float = 1 if search.asked.epochs else route.length.least
        needed = (
            self.checks + last
        ) * least * route.seconds_an_update + search.budget.for_compiling
        if seconds < max(search.budget.limit / 20, needed) and not route.is_student:
            return None
        rows, scored = self.parts[0]
        try:
            pace = search.devices.timing("finetune", self._flags(f"{route.name}-fold-1", rows))
        except UserError as error:
            if search.devices.ranks.size > 1:  # The other ranks have left with it.
                raise
            search.notes.warn(f"{route.title} is left out: {error}")
            return None
        most = math.ceil(route.length.enough / pace["updates"])
        most = (
            most
            if route.is_student
            else max(route.length.epochs, min(40 * route.length.epochs, most))
        )
        most = min(most, search.asked.epochs or most)
        fixed, seconds = pace["fixed"] + len(scored) * pace["scoring"], ends - search.budget.spent

        def epochs(checks: int) -> int:
            training = seconds - (checks + bool(last)) * fixed
            return min(
                most, max(int(route.is_student), int(training / (checks + last) / pace["epoch"]))
            )

        # A program that has been compiled is worth any length.
        least = (
            1
            if traits_of(search.request.settings.device).compiles_programs
            else route.length.least / pace["updates"]
        )
        if epochs(self.checks) < min(most, least):
            return None
        more = [n for n in range(self.checks, len(self.parts) + 1) if epochs(n) == most]
        checks = max(more, default=self.checks)
        return {"checks": checks, "epochs": epochs(checks), "ends": ends, **pace}

    def _check(
        self, name: str, rows: np.ndarray, scored: np.ndarray, epochs: int, is_last: bool
    ) -> np.ndarray:
        search = self.search
        blank = search.folds.judge.blank()[scored]
        outputs = search.folder.held_out(name, blank)
        if outputs is None or (is_last and not _weights_of(search, name)):
            outputs = None
            if self._run(name, {**self._flags(name, rows), "epochs": epochs}):
                images, weights = search.folds.scored[scored], _weights_of(search, name)
                outputs = search.devices.logits(weights, images.samples)
                search.folder.keep_held_out(name, outputs)
            search.checkpoint()
        return blank if outputs is None else outputs

    def _on_all_labels(self, checked: Candidate, plan: dict[str, Any]) -> None:
        search, route, began = self.search, self.route, self.search.budget.spent
        assert checked.runs and checked.model
        everything = np.arange(len(search.evidence.train))
        flags = self._flags(route.name, everything)
        labels = len(Selection.load(Path(flags["selection"])).train)

        def epochs() -> int:
            epoch = plan["epoch"] * labels / len(self.parts[0][0])
            if (
                route.length.keeps_gaining
            ):  # The checks have shown the pace better than the trial did.
                taken = (checked.seconds / plan["checks"] - plan["fixed"]) / plan["epochs"]
                epoch *= min(1.5, max(0.7, taken / plan["epoch"]))
            left = min(search.budget.left, plan["ends"] - search.budget.spent) - plan["fixed"]
            count = min(plan["epochs"], int(left / epoch))
            return (
                count if route.length.keeps_gaining or count >= _NEARLY_DONE * plan["epochs"] else 0
            )

        flags["epochs"] = search.length(f"{route.name} on all the labels", epochs)
        if route.length.keeps_gaining:
            flags["finetune"] = str(search.folder.stages / checked.runs[0] / MODEL)
        if flags.get("solve_head"):  # It goes on from the head that it has.
            selection, weights = Path(flags["selection"]), _weights_of(search, checked.runs[0])
            head = head_of(weights).as_matrix()
            dataclasses.replace(Selection.load(selection), head=head).save(selection)
        if flags["epochs"] < 1 or not self._run(route.name, flags):
            search.notes.warn(
                f"{route.title} had no time for all the labels, so its last fold stands."
            )
            return
        model = self._network(route.name, plan, labels)
        seconds, runs = checked.seconds + search.budget.spent - began, (checked.runs[0], route.name)
        verdict, fitted = checked.verdict, checked.verdict.calibration
        if route.length.keeps_gaining and fitted.temperature < _LEAST_TEMPERATURE:
            fitted = dataclasses.replace(fitted, temperature=_LEAST_TEMPERATURE)
            verdict = dataclasses.replace(verdict, calibration=fitted)
        whole = dataclasses.replace(checked, model=model, seconds=seconds, runs=runs)
        search.board.enter(dataclasses.replace(whole, verdict=verdict))

    def _run(self, name: str, flags: Flags) -> bool:
        flags = {**flags, **self.layout}
        return run(self.search, "finetune", name, flags, has_deadline=not self.route.is_student)

    def _flags(self, name: str, rows: np.ndarray) -> Flags:
        """Of a run that learns from these training images."""
        search, teacher, evidence = self.search, self.route.teacher, self.search.evidence
        whole, places = evidence.data.train, evidence.train.places[rows]
        if len(rows) == len(evidence.train):  # Also those that there was no time to look at.
            known = np.flatnonzero(are_known(np.asarray(whole.labels)))
            places = np.setdiff1d(known, evidence.conflicting)
        path = search.folder.stages / f"{name}.npz"
        try:
            Selection.load(path)
        except UserError:
            selection = Selection([whole.names[n] for n in np.sort(places).tolist()])
            if teacher:
                pool, targets = list(teacher.pool.samples.names), teacher.soft_targets(rows)
                selection = dataclasses.replace(selection, pool=pool, targets=targets)
            goes_on = self.route.length.keeps_gaining and name == self.route.name
            if (start := self.route.start) and start.source.published and not goes_on:
                selection = dataclasses.replace(selection, head=start.plain_head(rows).as_matrix())
            selection.save(path)
        pool_flag = {"unlabelled": search.request.settings.unlabelled} if teacher else {}
        return {**search.flags, **pool_flag, **self.route.flags, "selection": str(path)}


def pretraining_flags(shared: Flags, pool: str, images: Images, path: Path) -> Flags:
    """Flags to pre-train an MAE on the pool's `images`, which are listed at `path`."""
    Selection(list(images.samples.names)).save(path)
    is_other_folder = pool != shared["data_path"] and os.path.isdir(pool)
    flags = {
        name: value
        for name, value in shared.items()
        if not fields_of(Settings)[name].rule.only and not (is_other_folder and name in TABLE_FLAGS)
    }
    return {**flags, "data_path": pool, "selection": str(path)}


def run(search: Search, task: str, name: str, flags: Flags, has_deadline: bool = True) -> bool:
    """Whether it gave weights. It goes on from its checkpoint, if it has one that will do."""
    folder = search.folder.stages / name
    flags = {**flags, "keep_checkpoints": 1, "output": str(folder)}
    if _can_resume(folder) and _weights_of(search, name):
        flags.pop("finetune", None)  # The run remembers it, and its path changes with the fit's.
        log.info(f"Going on with {folder}.")
    else:
        shutil.rmtree(folder, ignore_errors=True)
        log.info(command_line(task, flags))
    return (
        search.devices.run(task, flags, search.budget.left if has_deadline else math.inf)
        >= _NEARLY_DONE
    )


def _can_resume(folder: Path) -> bool:
    try:
        return any(map(Checkpoint.load, checkpoints_in(folder)[-1:]))
    except UserError:
        return False


def _weights_of(search: Search, name: str) -> Any:
    """A run's last weights; None if they are missing or damaged."""
    try:
        with quietly():
            return load_weights(str(search.folder.stages / name / MODEL))
    except UserError:
        return None


class Network:
    """A run's last weights, as a leaderboard's `Model`."""

    def __init__(
        self,
        search: Search,
        path: Path,
        pace: dict[str, float],
        learnt_from: tuple[int, int],
        is_student: bool = False,
    ) -> None:
        self.search, self.path, self.is_student = search, path, is_student
        self.seconds_an_image, self.scoring_pace = pace["image"], pace["scoring"]
        self.learnt_from = learnt_from
        self.megabytes = 1e-6 * self.path.stat().st_size if self.path.exists() else math.nan

    @functools.cached_property
    def _with_bank(self) -> Weights:
        """A ViT gets a patch bank. Its head ignores it, but `unfamiliar` then sees an odd spot."""
        trained = load_weights(str(self.path))
        summarised = None if self.is_student else with_summary(trained)
        return self.search.with_bank(summarised) if summarised else trained

    def weights(self) -> tuple[Weights, Verdict | None]:
        return self._with_bank, None

    def seen(self) -> Seen:
        return self.search.seen_by(self.weights()[0], self.scoring_pace)

    def outputs(self, images: Images, seconds: float) -> np.ndarray:
        count = max(self.search.evidence.least, int(seconds / self.scoring_pace))
        outputs = self.search.devices.logits(self.weights()[0], images[:count].samples)
        return np.pad(outputs, ((0, len(images) - len(outputs)), (0, 0)), constant_values=np.nan)
