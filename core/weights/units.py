"""A regression for other tools, whose output must be in the labels' own units."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np

from ...util.config.spec import ClassifierSpec, ModelSpec
from ...util.errors import UserError
from ..models import outline
from .weights_file import Weights

#: Of the labels' standard deviation: rounding below this goes unnoticed.
_NEGLIGIBLE = 1e-3
_FLOAT32_RANGE = (1e-25, 1e30)  # With room for a head's weights on either side.
log = logging.getLogger("ipumae")


def fits_float32(spec: ModelSpec) -> bool:
    std = spec.classifier.target_scale[1]
    return _is_in_range(spec) and _step(spec) <= _NEGLIGIBLE * std


def in_label_units(weights: Weights) -> Weights:
    """The weights, with the labels' mean and standard deviation folded into the head."""
    spec, (mean, std) = weights.spec, weights.spec.classifier.target_scale
    if spec.classifier.target_scale == ClassifierSpec.target_scale:
        return weights
    if not _is_in_range(spec):
        raise UserError(
            f"float32 cannot hold labels near {abs(mean) + std:.0e}. Use --format onnx."
        )
    if not fits_float32(spec):
        log.warning(
            f"The export computes in float32, which rounds values near {mean:g} to steps of "
            f"{_step(spec):g}, and the labels' standard deviation is {std:.3g}. --format onnx "
            "gives float64 values."
        )
    network = outline(spec)
    network.check_linear_head("this --format, for a regression,")
    weight, bias = (f"{network.head_name}.{name}" for name in ("weight", "bias"))
    tensors = {
        **weights.tensors,
        weight: (weights.tensors[weight].double() * std).float(),
        bias: (weights.tensors[bias].double() * std + mean).float(),
    }
    spec = spec.changed(target_scale=ClassifierSpec.target_scale)
    return dataclasses.replace(weights, spec=spec, tensors=tensors)


def _is_in_range(spec: ModelSpec) -> bool:
    (mean, std), (least, most) = spec.classifier.target_scale, _FLOAT32_RANGE
    return least < std and abs(mean) + std < most


def _step(spec: ModelSpec) -> float:
    return float(np.spacing(np.float32(abs(spec.classifier.target_scale[0]))))
