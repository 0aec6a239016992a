"""Running a fit's stages, each an ordinary `pretrain` or `finetune` in a folder of its own."""

from __future__ import annotations

import functools
import logging
import math
import os
import time
from pathlib import Path
from typing import Any, Dict

from ....util.config import rules
from ....util.config.architecture import DataFacts
from ....util.config.auto_defaults import following
from ....util.config.fields import fields_of
from ....util.config.keywords import command_line
from ....util.config.request import Request, request_from
from ....util.config.settings import Settings
from ....util.data.sources.choices import TABLE_FLAGS
from ....util.errors import Diverged, UserError
from ....util.io.run_folder import read_document
from ....util.process.ranks import Ranks
from ....util.tracking.log import quietly
from ...inference.outputs import Outputs
from ...models import outline
from ...planning.plan import Plan, make_plan
from ...training.assembly import planned
from ...training.pace import measure
from ...weights import Weights, adapt, load_weights
from ...weights.remote import is_address, is_hub_name
from .. import preflight

Flags = Dict[str, Any]
_TRIAL_S = 2.0

log = logging.getLogger("ipumae")


class Stages:
    def __init__(
        self, folder: Path, shared: Flags, base: Request, facts: DataFacts, ranks: Ranks
    ) -> None:
        """`base` is the shared flags as a request, with its device settled."""
        self.root, self.shared, self.facts, self.ranks = folder / "stages", shared, facts, ranks
        self.base = base.changed(pixel_type="float32" if facts.deep else "uint8")
        self.start = functools.lru_cache(maxsize=2)(_load)

    def flags(self, task: str, own: Flags) -> Flags:
        fields, flags = fields_of(Settings), {**self.shared, **own}
        is_other_folder = flags["data_path"] != self.shared["data_path"] and os.path.isdir(
            flags["data_path"]
        )
        return {
            name: value
            for name, value in flags.items()
            if fields[name].rule.only in ("", task)
            and not (is_other_folder and name in TABLE_FLAGS)
        }

    def request(self, task: str, own: Flags) -> Request:
        request = rules.consistent(request_from(task, self.flags(task, own)))
        return request.changed(device=self.base.settings.device, replica=self.base.settings.replica)

    def plan(self, own: Flags) -> Plan:
        """Of a fine-tuning, from what is known of the data already."""
        source = self.start(own.get("finetune"))
        spec, published = (source.spec, source.published) if source else (None, False)
        request = following(self.request("finetune", own), spec, published, self.facts.images)
        return make_plan(request, request.settings.device, self.ranks.size, spec, self.facts)

    def untrained(self, own: Flags) -> Weights:
        """The weights that a fine-tuning starts from."""
        plan, source = self.plan(own), self.start(own.get("finetune"))
        assert source
        with quietly():
            return Weights(plan.spec, adapt(source, plan.spec, plan.settings.seed))

    def obstacle(self, own: Flags) -> str | None:
        """Why a fine-tuning cannot run on this data or this device."""
        try:
            outline(self.plan(own).spec).check_linear_head("fit")
            if "finetune" in own:
                self.untrained(own)
        except UserError as error:
            return str(error)
        return None

    def timing(self, task: str, own: Flags) -> dict[str, float]:
        """The measured seconds of an epoch and of all else, and the updates of an epoch."""
        source = self.start(own.get("finetune"))
        spec, published = (source.spec, source.published) if source else (None, False)
        with quietly():
            began = time.monotonic()
            plan, splits = planned(self.request(task, own), self.ranks, spec, published)
            opening = time.monotonic() - began
            tensors = adapt(source, plan.spec, plan.settings.seed) if source else None
            pace = measure(plan, splits, tensors, self.ranks, _TRIAL_S)
        fixed = 1 + opening + pace.setup + 2 * pace.scoring(plan, splits.data.val)
        return {"epoch": pace.epoch(plan), "fixed": fixed, "updates": plan.schedule.steps_per_epoch}

    def run(self, task: str, name: str, own: Flags, deadline: float = math.inf) -> float:
        """The share of its schedule that the stage completed; none of it if it diverged."""
        flags = self.flags(task, {**own, "output": str(self.root / name)})
        log.info(f"  {command_line(task, flags)}")
        try:
            with quietly():
                code = preflight.run(request_from(task, flags), deadline)
        except Diverged:
            return 0.0
        if code:
            raise SystemExit(code)
        summary = self.summary(name)
        return 1.0 if summary["status"] == "finished" else summary["steps"] / summary["total_steps"]

    def summary(self, name: str) -> dict[str, Any]:
        return self.ranks.by_first(lambda: read_document(self.root / name / "summary.json"))

    def busy_seconds(self, name: str) -> float:
        """Over all the calls that a pre-empted stage took."""
        return sum(self.summary(name).get("seconds", {}).values())

    def last_weights(self, name: str) -> Path:
        """Not the best ones, which were chosen by the images that would score them."""
        return self.root / name / "model.safetensors"

    def weights(self, name: str) -> Weights:
        return load_weights(str(self.last_weights(name)))

    def outputs(self, weights: Weights) -> Outputs:
        return Outputs(self.base, self.ranks, weights)


def _load(reference: str | None) -> Weights | None:
    with quietly():
        return load_weights(reference) if reference else None


def is_remote(reference: str) -> bool:
    return is_hub_name(reference) or is_address(reference)
