"""The kinds of label: one file for each, and a line in the table below."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from .kind import ClassKind, LabelKind
from .number import Number
from .one_class import OneClass
from .several_labels import SeveralLabels

#: Labels are of the first kind that matches.
KINDS: list[LabelKind] = [Number(), SeveralLabels(), OneClass()]


class Declaring(Protocol):
    """A model's spec, or a command's settings."""

    @property
    def regression(self) -> bool | None: ...

    @property
    def multi_label(self) -> bool | None: ...


def kind_for(source: Declaring) -> LabelKind:
    return next(kind for kind in KINDS if not kind.flag or getattr(source, kind.flag))


def class_kind_for(source: Declaring) -> ClassKind:
    kind = kind_for(source)
    assert isinstance(kind, ClassKind), "a number has no classes"
    return kind


def kind_of(labels: np.ndarray) -> LabelKind:
    """Each kind has an array of its own shape and type, so a data set's labels carry their kind."""
    return next(kind for kind in KINDS if kind.matches(labels))
