"""Finding a teacher, and fitting it to a student's pixels and classes."""

from __future__ import annotations

import logging
from typing import Any, Mapping

import torch
from torch import Tensor

from ...util.config.request import Request
from ...util.config.settings import Settings
from ...util.config.spec import LUMA, ModelSpec, Preprocessing
from ...util.errors import UserError
from ...util.tracking.log import quietly
from ..models import build
from ..models.teacher import Teacher
from . import classes, load
from .transfer import adapt
from .weights_file import Weights, encoder_of

log = logging.getLogger("ipumae")

_LEAST_SIDE = 112


def load_teacher(reference: str, student: ModelSpec) -> Teacher:
    """A frozen classifier that gives logits of the student's classes."""
    weights = load.load_weights(reference)
    names = weights.spec.classes
    if not names:
        raise UserError(f"the teacher {reference} has no classes. Fine-tune it first.")
    if weights.spec.regression:
        raise UserError(f"the teacher {reference} predicts a number, and has no classes to teach.")
    columns = classes.match_classes(names, student.classes, f"the teacher {reference}")
    teacher = _fed(weights, weights.spec, student, reference)
    log.info(f"The data has {len(columns)} of its {len(names)} classes.")
    return teacher.giving_logits(columns)


def load_feature_teacher(s: Settings, student: ModelSpec, grid: tuple[int, int]) -> Teacher:
    """Any frozen network, giving its tokens on the student's grid."""
    assert s.teacher
    weights = load.load_weights(s.teacher)
    spec = _sized(weights.spec, s.teacher_size, student.preprocessing.input_size)
    return _fed(weights, spec, student, s.teacher).giving_tokens(grid)


def planned_teacher(request: Request) -> ModelSpec:
    """The teacher's spec, at the largest size that it may be fed at."""
    s = request.settings
    with quietly():
        spec = load.load_weights(s.teacher or "").spec
    if spec.has_decoder:
        spec = spec.changed(kind="classifier", global_pool=False)
    given = (s.input_size[0], s.input_size[-1]) if s.input_size else spec.preprocessing.input_size
    return _sized(spec, s.teacher_size, given) if request.task == "pretrain" else spec


def _sized(teacher: ModelSpec, asked: int | None, student: tuple[int, int]) -> ModelSpec:
    """Features cost the square of the side, and a small student cannot use the detail."""
    own = teacher.preprocessing.input_size
    side = asked or max(*student, _LEAST_SIDE)
    if not asked and (side >= max(own) or not teacher.is_vit):
        return teacher
    if teacher.is_vit and not asked:
        side = -(-side // teacher.vit.patch_size) * teacher.vit.patch_size
    return teacher.changed(input_size=(side, side))


def _fed(weights: Weights, spec: ModelSpec, student: ModelSpec, reference: str) -> Teacher:
    with quietly():
        resized = Weights(
            spec, weights.tensors if spec == weights.spec else adapt(weights, spec, 0)
        )
    encoder, fed = encoder_of(resized), spec.preprocessing
    channels = _channels(vars(fed), student.preprocessing, reference)
    log.info("Teacher: %s at %dx%d.", reference, *fed.input_size)
    return Teacher(build(encoder.spec, encoder.tensors), student.preprocessing.input_size, channels)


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
        return torch.tensor(LUMA)[:, None]
    raise UserError(
        f"the teacher {source} takes {wanted} channels and the student {student.in_chans}. Only "
        "grey and colour convert into each other: use a teacher of the student's bands."
    )
