"""The kinds of label: one file for each, and a line in the table below."""

from __future__ import annotations

import numpy as np

from .kind import LabelKind
from .number import Number
from .one_class import OneClass
from .several_labels import SeveralLabels

#: Labels are of the first kind that matches their array.
KINDS: list[type[LabelKind]] = [Number, SeveralLabels, OneClass]


def kind_of(labels: np.ndarray) -> LabelKind:
    return next(kind for kind in KINDS if kind.matches(labels))()
