"""Pre-training, and watching it: held-out loss, reconstructions and a quick probe."""

from __future__ import annotations

import logging
import math

import torch

from ...util.config.schedule import passes
from ...util.data.layout import model_inputs
from ..backends.protocol import Tensors
from ..evaluation.reconstruction import draw, masked_batch, spread
from ..evaluation.ridge_probe import Probe
from ..models import build
from ..models.segments import Program
from ..models.vit.encoder import Encoder
from ..models.vit.mae import MaskedAutoencoder
from .objective import Context, Task

_PICTURES_IN_A_RUN, _IMAGES_IN_A_PICTURE = 12, 6
log = logging.getLogger("ipumae")


class Pretraining(Task):
    def __init__(self, context: Context, network: Encoder) -> None:
        super().__init__(context, network)
        assert isinstance(network, MaskedAutoencoder)
        s, spec = self.plan.settings, self.plan.spec
        self.program = network.training_program(model_inputs(context.layout))
        self.held_out = self.probe = None
        if context.data.val:
            twin = build(spec)
            assert isinstance(twin, MaskedAutoencoder)
            self.held_out = self.runner(twin.row_losses(), mask_seed=s.seed)
        if s.probe_data:
            encoder = build(spec)
            features = self.runner(Program(encoder, encoder.feature_segments("mean")))
            self.probe = Probe(s.probe_data, s.seed, features, context.backend.ranks)

    def wants_baseline(self) -> bool:
        return self.probe is not None

    def evaluate(self, step: int, weights: dict[str, Tensors], interim: bool) -> None:
        c, epoch = self.context, self.plan.schedule.epoch_of(step)
        scored = {}
        if self.held_out and c.data.val:
            for suffix, tensors in weights.items():
                losses = self.held_out.collect(c.data.val, tensors).outputs
                scored[f"eval{suffix}"] = {
                    "n": len(losses),
                    "loss": float(losses.mean(dtype=float)),
                }
        if self.probe:
            scored["probe"] = self.probe.score(weights[""])

        for event, scores in scored.items():
            c.recorder.record(event, step, {"epoch": epoch, **scores})
            if event == "probe":
                probes = c.results.setdefault("probe", {})
                probes["step_0" if step == 0 else "latest"] = scores
                start = f", from {probes['step_0']['acc1']:.1f}%" if "step_0" in probes else ""
                log.info(
                    f"Step {step}: probe accuracy {scores['acc1']:.1f}%{start if step else ''}"
                )
            else:
                c.results[event] = scores
                whose = " of the averaged weights" if event == "eval_ema" else ""
                log.info(f"Step {step}: held-out loss{whose} {scores['loss']:.4f}")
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
        assert isinstance(network, MaskedAutoencoder)
        samples = spread(c.data.val or c.data.train, _IMAGES_IN_A_PICTURE)
        batch = masked_batch(samples, c.reader, seed=0)
        if len(batch["images"]):
            with torch.no_grad():
                c.recorder.picture(step, draw(network.spec, batch, network.predictions()(batch)))
