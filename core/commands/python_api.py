"""Commands inside somebody else's process, which is left as it was found."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import torch

from ...util.config.fields import fields_of
from ...util.config.fitting import checked, fit_fields
from ...util.config.inference import Running
from ...util.config.keywords import read_keywords
from ...util.config.request import request_from
from ...util.config.settings import Settings
from ...util.process import clock
from ...util.tracking.log import console, quietly
from ..backends.native.allocator import return_freed_memory
from ..counting.counter import Counts
from ..fit import job
from ..inference.model import Model
from ..training import preflight
from .count import CountSettings
from .count import count as count_images

#: The settings of a training that also say where its model runs.
_PLACEMENT = ("device", "ipu_model")
_CTRL_C = 130


def fit(keywords: Mapping[str, Any]) -> Model | None:
    began = clock.now()
    own, shared = checked(read_keywords(fit_fields(), keywords))
    with _as_a_guest():
        job.fit(own, shared, began)
        return None if own.compile_only else _model(own.output, shared)


def count(keywords: Mapping[str, Any]) -> Counts | None:
    settings = CountSettings(**read_keywords(fields_of(CountSettings).values(), keywords))
    with _as_a_guest():
        return count_images(settings)


def train(task: str, keywords: Mapping[str, Any]) -> Model | None:
    fields = [field for field in fields_of(Settings).values() if field.rule.only in ("", task)]
    request = request_from(task, read_keywords(fields, keywords))
    s = request.settings
    with _as_a_guest():
        if code := preflight.run(request):
            raise SystemExit(code)
        if s.dry_run or s.compile_only:
            return None
        return _model(str(s.resume if s.eval else request.output), vars(s))


def _model(reference: str, settings: Mapping[str, Any]) -> Model:
    with quietly():
        return Model(reference, Running(**{n: settings[n] for n in _PLACEMENT if n in settings}))


@contextlib.contextmanager
def _as_a_guest() -> Iterator[None]:
    """A run saves before it stops, and then Ctrl-C is what it is to any Python program."""
    try:
        with console(), torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    except SystemExit as stop:
        if stop.code == _CTRL_C:
            raise KeyboardInterrupt from None
        raise
    finally:
        return_freed_memory()
