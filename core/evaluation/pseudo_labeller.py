"""Self-training's teacher: its weights, its rounds, and the labels that it has given."""

from __future__ import annotations

import logging
import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...util.config.devices import traits_of
from ...util.data.batches.views import PoolViews
from ...util.data.dataset import DataSet
from ...util.data.splitting import take_labels
from ...util.data.strings import some
from ..backends.protocol import Tensors
from ..label_kinds import kind_of
from ..label_kinds.kind import ClassKind
from ..models import build
from ..planning.plan import Plan
from .validation import Validation

#: On the IPU, each round loads two programs.
_ROUNDS, _IPU_ROUNDS, _LEAST_ROUND = 50, 8, 10
#: Labelled images that the teacher is tried on, and that the pool is compared with.
_REFERENCES = 256
_IMAGES_AT_A_TIME = 8192
#: A teacher is followed once its recall is this far from chance to perfect.
_LEAST_RECALL = 1 / 3
#: An image is of no known class if its squared distance to the labelled images is this many times
#: that of all but a few of them to each other.
_FAR, _FEW = 2.0, 0.95
_ROUNDS_IN_THE_LOG, _CLASSES_IN_THE_LOG = 10, 20
log = logging.getLogger("ipumae")


class Labeller:
    def __init__(self, plan: Plan, data: DataSet, views: PoolViews) -> None:
        self.plan, self.views, self.classes = plan, views, plan.spec.classes
        s, total, calls = plan.settings, plan.schedule.total_steps, plan.batch.iterations
        self.references = data.train.subset(take_labels(data.train, _REFERENCES, s.seed))
        self.kind = cast(ClassKind, kind_of(np.asarray(data.train.labels)))
        usual = max(
            _LEAST_ROUND,
            total / (_IPU_ROUNDS if traits_of(s.device).compiles_programs else _ROUNDS),
        )
        self.round = math.ceil((s.pseudo_round or usual) / calls) * calls
        self.teacher: Tensors = {}
        #: The labels hold for the steps before this one.
        self.until = 1 + int(s.pseudo_warmup * total)
        self.labels, self.soft_targets = self._none(), data.soft_targets
        self.files = torch.tensor(list(views.samples.fingerprint().encode()), dtype=torch.uint8)

    def _none(self) -> np.ndarray:
        like = np.asarray(self.references.labels)
        return np.full((len(self.views.samples), *like.shape[1:]), -1, like.dtype)

    def join(self, validation: Validation) -> None:
        self.context = validation.context
        if self.plan.settings.pseudo_warmup == 1:  # It never labels, so it needs no program.
            return
        self.runner = validation.runner(build(self.plan.spec).logits_and(lambda x: x))
        self.runner.hflip = self.plan.settings.hflip

    def is_due(self, step: int) -> bool:
        has_rounds = self.plan.settings.pseudo_warmup < 1
        return has_rounds and step + self.plan.batch.iterations > self.until

    def start_round(self, step: int, student: Tensors) -> None:
        s, count = self.plan.settings, len(self.classes)
        old = self.teacher or student
        teacher = {
            name: x.lerp(old[name], s.pseudo_decay) if x.is_floating_point() else x
            for name, x in student.items()
        }
        self.runner.seed = (s.seed + step) % 2**32
        known = self.runner.collect(self.references, teacher)
        truth = np.asarray(self.references.labels)[known.indices]
        labels, shown, unfamiliar = self._none(), np.unique(self._shown(step, self.round)), 0
        if self.kind.recall_over_chance(known.outputs[:, :count], truth) >= _LEAST_RECALL:
            parts = math.ceil(len(shown) / _IMAGES_AT_A_TIME)
            for part in (shown[start::parts] for start in range(parts)):
                rows = self.runner.collect(self.views.samples.subset(part), teacher)
                familiar = _are_familiar(rows.outputs[:, count:], known.outputs[:, count:])
                unfamiliar += int((~familiar).sum())
                if familiar.any():
                    labels[part[rows.indices[familiar]]] = self.kind.pseudo_labels(
                        rows.outputs[familiar, :count], s.pseudo_threshold
                    )
        self.teacher, self.labels, self.until = teacher, labels, step + self.round
        self._record(step - 1, labels[shown], unfamiliar)

    def _shown(self, step: int, updates: int, rows: range | None = None) -> np.ndarray:
        steps = np.arange(step, step + updates)[:, None]
        return self.views.at(steps, np.array(rows or range(self.plan.batch.total)))

    def targets(self, step: int) -> tuple[Tensor, Tensor]:
        """This rank's `target` and `allowed` for the call that starts at `step`."""
        share, rank = self.plan.batch.share, self.context.backend.ranks.rank
        first = rank // self.plan.settings.pipeline_ranks * share
        shown = self._shown(step, self.plan.batch.iterations, range(first, first + share))
        if self.soft_targets is not None and not self.teacher:
            soft = torch.from_numpy(self.soft_targets[shown]).float()
            return soft, torch.ones_like(soft)
        labels = self.labels[shown.ravel()]
        target = self.kind.targets(labels, len(self.classes))
        allowed = np.broadcast_to(labels.reshape(len(labels), -1) >= 0, target.shape)
        both = torch.tensor(np.stack([target * allowed, allowed])).float()
        return both[0].unflatten(0, shown.shape), both[1].unflatten(0, shown.shape)

    def _record(self, step: int, labels: np.ndarray, unfamiliar: int) -> None:
        counts = self.kind.counts(labels, len(self.classes))
        record: dict[str, Any] = {
            "images": len(self.views.samples),
            "seen": len(labels),
            "used": float((labels >= 0).mean()),
            "unfamiliar": unfamiliar / len(labels),
            "class_counts": dict(zip(self.classes, counts.tolist())),
        }
        is_first = "pool" not in self.context.results
        self.context.recorder.record("pool", step, record)
        self.context.results["pool"] = record
        every = max(1, self.plan.schedule.total_steps // self.round // _ROUNDS_IN_THE_LOG)
        if is_first or step // self.round % every == 0:
            ranked = [f"{self.classes[n]} {counts[n]}" for n in np.argsort(-counts, kind="stable")]
            log.info(
                f"Step {step}, pool: {record['used']:.0%} in use and {record['unfamiliar']:.0%} "
                f"like no labelled image, of {len(labels):,}. Classes: "
                + some(ranked, _CLASSES_IN_THE_LOG)
            )

    def state(self) -> Tensors:
        own = {
            "pool/until": torch.tensor([self.until]),
            "pool/labels": torch.from_numpy(self.labels),
            "pool/files": self.files,
        }
        return {**own, **{f"teacher/{name}": x for name, x in self.teacher.items()}}

    def load(self, state: Tensors) -> None:
        self.until, self.labels = int(state["pool/until"]), state["pool/labels"].numpy()
        self.teacher = {
            n.partition("/")[2]: x for n, x in state.items() if n.startswith("teacher/")
        }
        same_files = torch.equal(state.get("pool/files", self.files), self.files)
        if not same_files or len(self.labels) != len(self.views.samples):
            # After --accept_changed_data the labels are of other images, so a round begins now.
            self.labels, self.until = self._none(), 0 if self.teacher else self.until


def _are_familiar(features: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """By each image's distance to the nearest labelled one."""
    own, centre = labelled - labelled.mean(0), labelled.mean(0)

    def squared_distances(x: np.ndarray) -> np.ndarray:
        return np.square(x).sum(1)[:, None] + np.square(own).sum(1) - 2 * x @ own.T

    apart = squared_distances(own) + np.diag(np.full(len(own), np.inf))
    usual = np.sort(apart.min(1))[int(_FEW * (len(own) - 1))]
    return squared_distances(features - centre).min(1) <= _FAR * usual
