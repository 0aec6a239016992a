"""Finding a teacher, and fitting it to a student's pixels and classes."""

from __future__ import annotations

import logging
from typing import Any, Mapping

import torch
from torch import Tensor

from ...util.config.spec import ModelSpec, Preprocessing
from ...util.errors import UserError
from ..models import build
from ..models.teacher import OurNetwork, Teacher
from . import classes, load

log = logging.getLogger("ipumae")

_LUMA = (0.299, 0.587, 0.114)


def load_teacher(reference: str, student: ModelSpec) -> Teacher:
    """A frozen classifier from any WEIGHTS."""
    weights = load.load_weights(reference)
    names, fed = weights.spec.classes, weights.spec.preprocessing
    if not names:
        raise UserError(f"the teacher {reference} has no classes. Fine-tune it first.")
    columns = classes.match_classes(names, student.classes, f"the teacher {reference}")
    channels = _channels(vars(fed), student.preprocessing, reference)
    size = fed.input_size
    log.info(
        "Teacher: %s at %dx%d, for %d of its %d classes.",
        reference,
        *size,
        len(columns),
        len(names),
    )
    given = student.preprocessing.input_size
    network = OurNetwork(build(weights.spec, weights.tensors))
    return Teacher(network, given, size, fed.interpolation, channels, columns)


def _channels(teacher: Mapping[str, Any], student: Preprocessing, source: str) -> Tensor | None:
    """The matrix from the student's channels to the teacher's, if they differ."""
    wanted, bands = teacher["in_chans"], teacher.get("bands")
    if bands and (student.bands or student.in_chans == teacher["file_bands"]):
        given = student.bands or tuple(range(student.in_chans))
        if not set(bands) <= set(given):
            raise UserError(
                f"the teacher {source} reads bands {bands}, and the student only {given}. Pass "
                "--bands that include the teacher's."
            )
        return torch.eye(len(given))[:, [given.index(band) for band in bands]]
    if wanted == student.in_chans:
        return None
    if (student.in_chans, wanted) == (1, 3):
        return torch.ones(1, 3)
    if (student.in_chans, wanted) == (3, 1):
        return torch.tensor(_LUMA)[:, None]
    raise UserError(
        f"the teacher {source} takes {wanted} channels and the student {student.in_chans}. Only "
        "grey and colour convert into each other: use a teacher of the student's bands."
    )
