"""The work that takes every rank. The first rank alone decides, and the others follow its calls."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from typing import Any, Callable, Dict, Iterator, TypeVar, cast

import numpy as np
from threadpoolctl import threadpool_limits

from ...util.config import rules
from ...util.config.batch import usable_cores
from ...util.config.devices import traits_of
from ...util.config.request import Request, request_from
from ...util.config.settings import Settings
from ...util.data.samples import Samples
from ...util.errors import Diverged, UserError
from ...util.io.run_folder import read_document
from ...util.process import clock
from ...util.process.ranks import Ranks
from ...util.tracking.log import ALOUD, quietly
from ..backends.choice import choose_device
from ..backends.ipu.overflow import DoesNotFit, with_enough_ipus
from ..features.extraction import NotFinite
from ..features.frozen_model import FrozenModel, in_fastest_precision
from ..features.store import Features
from ..planning.costs import training_flops
from ..planning.explain import layout
from ..training import preflight
from ..training.assembly import planned_from_start, starting_tensors
from ..training.timing import measure
from ..weights import Weights

Flags = Dict[str, Any]
F = TypeVar("F", bound=Callable[..., Any])
_TRIAL_S = 1.5
#: What one of a host's cores computes in a second, at the least.
_CORE_FLOPS = 2e10
#: On a processor, a batch of this many pixels is fast and ends soon after a deadline.
_CPU_PIXELS, _CPU_IMAGES = 8 * 224 * 224, (8, 256)
_TOO_LARGE = "the model does not fit the IPUs. Name smaller --weights, or a smaller --input_size."
log = logging.getLogger("ipumae")


def _on_all_ranks(method: F) -> F:
    @functools.wraps(method)
    def call(self: Devices, *arguments: Any) -> Any:
        if self.ranks.is_first:
            self.ranks.broadcast(0, (method.__name__, arguments))
        with quietly():
            return method(self, *arguments)

    return cast(F, call)


class Devices:
    def __init__(self, request: Request, ranks: Ranks) -> None:
        """`request` has its device settled."""
        self.request, self.ranks = request, ranks
        self.source: Weights | None = None
        self.held = contextlib.ExitStack()

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Wraps rank 0's work, while the other ranks are in `follow`."""
        # torchrun gives each rank one thread, and the others are idle while this one solves heads.
        threads = usable_cores() if self.ranks.size > 1 else None
        with self.ranks.together(lambda: True), self.held, threadpool_limits(threads, "blas"):
            yield
            self.ranks.broadcast(0, None)

    def follow(self) -> None:
        with self.ranks.together(lambda: True), self.held:
            while call := cast(Any, self.ranks.broadcast(0, None)):
                with contextlib.suppress(NotFinite):  # The first rank tries again, or ends the job.
                    getattr(self, call[0])(*call[1])

    @_on_all_ranks
    def take_pixels_as(self, pixel_type: str) -> None:
        self.request = self.request.changed(pixel_type=pixel_type)

    def features(
        self, source: Weights, samples: Samples, digests: np.ndarray, seconds: float, least: int
    ) -> Features:
        """Runs the source's `Extractor`. It stays loaded until other work needs the devices."""

        def attempt(request: Request) -> Features:
            if source is not self.source or request is not self.request:
                self._load(source, request)
            with self.model.backend.explaining():
                return self._features(samples, digests, seconds, least)

        try:
            return with_enough_ipus(self.request, attempt)
        except DoesNotFit as error:
            raise UserError(_TOO_LARGE) from error
        except NotFinite as error:
            if self.model.backend.precision != "fp16" or self.request.settings.precision != "auto":
                raise UserError(str(error)) from error
        log.info("These weights overflow in float16, so features are now computed in float32.")
        self._take_float32()
        return self.features(source, samples, digests, seconds, least)

    @_on_all_ranks
    def _take_float32(self) -> None:
        self._release()
        self.request = self.request.changed(half=False)

    @_on_all_ranks
    def _load(self, source: Weights, request: Request) -> None:
        self._release()
        request = in_fastest_precision(request)
        if request.settings.device == "cpu":
            images = _CPU_PIXELS // math.prod(source.spec.preprocessing.input_size)
            request = request.changed(batch_size=int(np.clip(images, *_CPU_IMAGES)))
        self.source, self.model = source, FrozenModel(request, self.ranks, source, whole_pod=True)
        self.held.enter_context(self.model.backend.in_use())
        self.model.extractor.staying = self.held
        if traits_of(request.settings.device).drives_replicas:
            log.info(f"Features: {layout(self.model.backend.plan)}", extra=ALOUD)

    @_on_all_ranks
    def compile_features(self, source: Weights) -> None:
        model = FrozenModel(in_fastest_precision(self.request), self.ranks, source, whole_pod=True)
        log.info(f"Features: {layout(model.backend.plan)}", extra=ALOUD)
        model.compile_features()

    @_on_all_ranks
    def compile_run(self, task: str, flags: Flags) -> None:
        preflight.run(request_from(task, {**flags, "compile_only": True}))

    @_on_all_ranks
    def _features(self, samples: Samples, keys: np.ndarray, seconds: float, least: int) -> Features:
        return self.model.extractor(samples, keys, seconds, least)

    def _release(self) -> None:
        self.held.close()
        self.source = None

    @_on_all_ranks
    def logits(self, weights: Weights, samples: Samples) -> np.ndarray:
        return self._trained(weights).logits(samples)

    @_on_all_ranks
    def described(self, weights: Weights, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        return self._trained(weights).described(samples)

    @_on_all_ranks
    def bank_tokens(self, weights: Weights, samples: Samples) -> np.ndarray:
        return self._trained(weights).bank_tokens(samples)

    def _trained(self, weights: Weights) -> FrozenModel:
        self._release()
        request, s = self.request, self.request.settings
        if traits_of(s.device).compiles_programs:  # The host scores a few images sooner.
            kept = {name: getattr(s, name) for name in ("pixel_type", "max_pixels", "timeout")}
            request = Request(request.task, Settings(device="cpu", **kept))
        return FrozenModel(in_fastest_precision(request), self.ranks, weights)

    @_on_all_ranks
    def timing(self, task: str, flags: Flags) -> dict[str, float]:
        """A run's measured seconds for an epoch, an image and all else; and an epoch's updates."""
        self._release()
        request, _ = choose_device(rules.consistent(request_from(task, flags)))
        try:
            return with_enough_ipus(request, self._timing)
        except DoesNotFit as error:
            raise UserError(_TOO_LARGE) from error

    def _timing(self, request: Request) -> dict[str, float]:
        s, began = self.request.settings, clock.now()
        plan, splits, start = planned_from_start(request, self.ranks)
        if traits_of(s.device).drives_replicas:
            log.info(f"Training: {layout(plan)}", extra=ALOUD)
        tensors = starting_tensors(plan, start)
        opening = clock.now() - began
        pace = measure(plan, splits, tensors, self.ranks, _TRIAL_S)
        found = {"epoch": pace.epoch(plan), "image": pace.image, "fixed": 1 + opening + pace.setup}
        found["scoring"] = pace.image
        if traits_of(s.device).compiles_programs:
            found["scoring"] = (training_flops(plan.spec) or 0) / 3 / (_CORE_FLOPS * usable_cores())
        if request.settings.ipus:
            found["ipus"] = request.settings.ipus
        return {**found, "updates": plan.schedule.steps_per_epoch}

    @_on_all_ranks
    def run(self, task: str, flags: Flags, seconds: float) -> float:
        """The share of its schedule that a run completed in this time; none if it diverged."""
        self._release()
        request = request_from(task, flags)
        try:
            if code := preflight.run(request, clock.now() + seconds):
                raise SystemExit(code)
        except Diverged:
            return 0.0
        summary = self.ranks.on_rank_0(lambda: read_document(request.output / "summary.json"))
        return 1.0 if summary["status"] == "finished" else summary["steps"] / summary["total_steps"]
