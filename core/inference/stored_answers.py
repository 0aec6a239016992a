"""Whole predictions in a job's journal, for the results that need more than a table's rows."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from ...util.config.spec import ModelSpec
from ...util.data.samples import Samples
from ...util.io.journal import Part, Row
from ..label_kinds import kind_for
from ..label_kinds.kind import ClassKind
from .predictions import Predictions, Values


def as_part(batch: Predictions | Values, start: int) -> Part:
    """A row has the status, and any numbers, which float32 would round."""
    indices, statuses = (batch.indices + start).tolist(), batch.status or [""] * len(batch)
    if isinstance(batch, Predictions):
        values = batch.probabilities.astype("<f4").tobytes()
        return Part(indices, [[status] for status in statuses], batch.unreadable, values)
    numbers = (x.tolist() for x in (batch.values, batch.low, batch.high) if x is not None)
    rows: list[Row] = [list(row) for row in zip(statuses, *numbers)]
    return Part(indices, rows, batch.unreadable)


def from_parts(parts: Iterable[Part], samples: Samples, spec: ModelSpec) -> Predictions | Values:
    whole = Part.joined(list(parts))
    statuses, *numbers = zip(*whole.rows)
    paths, indices = [samples.name(index) for index in whole.indices], np.array(whole.indices)
    status = list(map(str, statuses)) if statuses[0] else None
    if not isinstance(kind := kind_for(spec), ClassKind):
        values, *ends = map(np.array, numbers)
        return Values(paths, indices, whole.unreadable, values, status, *ends)  # type: ignore[arg-type]
    facts = (spec.classes, whole.features, spec.classifier.thresholds, kind, status)
    return Predictions(paths, indices, whole.unreadable, *facts)
