"""`finetune --eval`: score weights on the validation split, and train nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from pathlib import Path

from ..util.config.architecture import SPEC_SETTINGS, choose_spec
from ..util.config.request import Request, as_plain
from ..util.config.settings import Settings
from ..util.config.spec import ModelSpec
from ..util.data.generated import generated_data
from ..util.data.images import Reader
from ..util.data.sources import Samples, open_data
from ..util.errors import UserError
from ..util.ranks import Ranks
from ..util.run_folder import claimed, holds_training, read_document, write_config
from ..util.tracking.log import logging_to
from ..util.tracking.recorder import recording
from .evaluate import Runner
from .inference import inference_backend
from .models import build
from .models.vit import Classifier
from .splits import with_held_out
from .tasks.scoring import Scored, Scorer
from .weights import Weights, adapt, load_weights

_GENERATED_IMAGES = 256
_RESHAPING = ("input_size", "crop_pct", "mean", "std", "bands", "nodata", "gelu_type", "in_chans")
log = logging.getLogger("ipumae")


def score_only(request: Request, ranks: Ranks) -> int:
    s = request.settings
    weights = _as_asked(request, load_weights(s.resume or ""))
    backend = inference_backend(request, weights.spec, ranks)
    network = build(weights.spec, weights.tensors)
    assert isinstance(network, Classifier)
    reader = Reader(weights.spec, s.pixel_type or "float32", s.max_pixels, s.fast_decode)
    with backend.in_use():
        runner = Runner(backend, network.logits(), reader)
        if s.compile_only:
            runner.compile()
            log.info(f"Compiled. Cache: {backend.plan.cache_dir}")
            return 0
        samples = ranks.by_first(lambda: _validation_images(request, weights.spec))
        scored = Scorer(runner, s)(samples, weights.tensors)
    log.info(f"Validation: {scored}")
    ranks.by_first(lambda: _write(request, scored, backend.precision, backend.plan.batch.total))
    return 0


def _as_asked(request: Request, weights: Weights) -> Weights:
    """Flags may change how the weights are fed. A recipe's model settings do not count."""
    s, spec = request.settings, weights.spec
    if not spec.classes:
        raise UserError(
            f"{s.resume} has no classifier head to score. Train one with --finetune {s.resume}."
        )
    typed = {n: getattr(s, n) for n in request.typed & {*SPEC_SETTINGS, "model", "cls_token"}}
    asked = choose_spec(
        Request("finetune", Settings(**{"multi_label": spec.multi_label, **typed})), spec, None
    )
    differing = [
        n for n in SPEC_SETTINGS if n not in _RESHAPING and getattr(asked, n) != getattr(spec, n)
    ]
    if s.nb_classes not in (None, len(spec.classes)) and "nb_classes" in request.typed:
        differing.append("nb_classes")
    if differing:
        raise UserError(
            f"the flags give another {', '.join(differing)} than {s.resume} has. --eval needs no "
            "model flags: leave them out."
        )
    return weights if asked == spec else Weights(asked, adapt(weights, asked, s.seed))


def _validation_images(request: Request, spec: ModelSpec) -> Samples:
    s = request.settings
    if s.generated_data:
        return generated_data(spec, _GENERATED_IMAGES, 1).train
    data = open_data(
        s.data_path or "",
        labelled=True,
        multi_label=spec.multi_label,
        ignore_labels=s.ignore_labels,
        nodata=spec.nodata,
    )
    if data.val is None and len(data.train):
        place = Path(s.resume or "")
        stored = (
            read_document(p / "split.json") for p in (place, place.parent, place.parent.parent)
        )
        split = next((x for x in stored if x.get("fingerprint") == data.train.fingerprint()), None)
        if s.val_split and "val_split" in request.typed:
            data, _ = with_held_out(data, s.val_split, s.seed)
        elif split:  # These weights learnt from the rest.
            data, _ = with_held_out(data, split["fraction"], split["seed"])
    samples = data.val or data.test or data.train
    if data.val is None:
        which = "test split" if data.test else "whole data set"
        log.info(f"There is no validation split, so the {which} is scored.")
    return (
        dataclasses.replace(data, train=samples, val=None, test=None)
        .with_classes(spec.classes)
        .train
    )


def _write(request: Request, scored: Scored, precision: str, rows: int) -> None:
    s, folder = request.settings, request.output
    if holds_training(folder):
        folder = folder / "eval"
    config = as_plain(s, request.task)
    with contextlib.ExitStack() as stack:
        stack.enter_context(claimed(folder))
        stack.enter_context(logging_to(folder / s.log))
        recorder = stack.enter_context(recording(folder, s, config))
        write_config(folder, request.task, config)
        recorder.record("eval", 0, scored.summary)
        recorder.document("scores.json", scored.details("val", 0))
        summary = {"task": request.task, "status": "evaluated", "steps": 0, "weights": s.resume}
        summary.update(global_batch_size=rows, device=s.device, precision=precision)
        recorder.document("summary.json", {**summary, "eval": scored.summary})
        recorder.report()
        log.info(f"The scores are in {folder}.")
