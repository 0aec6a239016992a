"""Watching pre-training: held-out loss, reconstructions and a quick probe."""

from __future__ import annotations

import logging
import math
from typing import Callable

from ...util.config.schedule import passes
from ...util.data.choices import Choices
from ..backends.protocol import Tensors
from ..models import build
from ..models.program import Program
from ..models.vit.mae import MaskedAutoencoder
from .reconstruction import draw, spread
from .ridge_probe import RidgeProbe
from .validation import Context, Validation

_PICTURES_IN_A_RUN, _IMAGES_IN_A_PICTURE = 12, 6
log = logging.getLogger("ipumae")


class PretrainingValidation(Validation):
    def __init__(self, context: Context, row_losses: Callable[[], Program] | None = None) -> None:
        """`row_losses` makes the program that gives each held-out image's loss."""
        super().__init__(context)
        s = self.plan.settings
        self.held_out = self.runner(row_losses()) if row_losses and context.data.val else None
        self.probe, self.wants_baseline = None, bool(s.probe_data)
        if s.probe_data:
            features = self.runner(build(self.plan.spec).features("mean"))
            choices = Choices.of(s, shared=True)
            self.probe = RidgeProbe(s.probe_data, choices, s.seed, features, context.backend.ranks)

    def evaluate(self, step: int, weights: dict[str, Tensors], interim: bool) -> None:
        c, epoch = self.context, self.plan.schedule.epoch_of(step)
        scored = {}
        if self.held_out and c.data.val:
            for suffix, tensors in weights.items():
                rows = self.held_out.collect(c.data.val, tensors)
                scored[f"eval{suffix}"] = {
                    "n": len(rows.outputs),
                    "loss": float(rows.outputs.mean(dtype=float)),
                    "unreadable": len(rows.unreadable),
                }
        if self.probe:
            scored["probe"] = self.probe.score(weights[""])

        for event, scores in scored.items():
            c.recorder.record(event, step, {"epoch": epoch, **scores})
            where = f"on {scores['n']:,} images"
            if event == "probe":
                probes = c.results.setdefault("probe", {})
                probes["step_0" if step == 0 else "latest"] = scores
                first = probes.get("step_0", {})
                is_like = step and first.get("n") == scores["n"]
                start = f", from {first['acc1']:.1f}%" if is_like else ""
                log.info(f"Step {step}: probe accuracy {scores['acc1']:.1f}%{start}, {where}")
            else:
                c.results[event] = scores
                whose = " of the averaged weights" if event == "eval_ema" else ""
                log.info(f"Step {step}: held-out loss{whose} {scores['loss']:.4f}, {where}")
        if c.backend.ranks.is_first and step and (interim or self._picture_is_due(epoch)):
            self._draw(step, weights[""])

    def _picture_is_due(self, epoch: int) -> bool:
        s = self.plan.settings
        every = math.ceil((s.epochs or 1) / _PICTURES_IN_A_RUN)
        return epoch >= (s.epochs or 1) or passes(epoch - s.eval_freq, epoch, every)

    def _draw(self, step: int, weights: Tensors) -> None:
        """On the host, so that a few pictures cost the device no memory and no compilation."""
        c = self.context
        network = build(self.plan.spec, weights)
        samples = spread(c.data.val or c.data.train, _IMAGES_IN_A_PICTURE)
        if isinstance(network, MaskedAutoencoder) and (picture := draw(network, samples, c.reader)):
            c.recorder.picture(step, picture)
