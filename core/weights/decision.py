"""From a model's outputs to its answers. `predict`, `evaluate`, the API and ONNX all come here.

It is torch, with no branch on a value, so that the ONNX file is traced from this very code.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from ...util.config.spec import ModelSpec
from ...util.errors import UserError
from ..label_kinds import class_kind_for, kind_for
from ..label_kinds.kind import ClassKind
from ..models import outline
from .limits import Limits
from .weights_file import Weights


def decided(
    spec: ModelSpec, limits: Limits | None, outputs: Tensor, descriptors: Tensor | None
) -> dict[str, Tensor]:
    """By name: `probabilities` and `label`, or a number's range; and with limits a `status`.

    `outputs` are logits, or values in the labels' units. An anomaly's place is in the pixels of the
    model's input.
    """
    found: dict[str, Tensor] = {}
    kind = kind_for(spec)
    if isinstance(kind, ClassKind):
        found["probabilities"] = chances = kind.chances(outputs)
        found["label"] = kind.decide(chances, spec.classifier.thresholds)
    elif limits and limits.error is not None:
        error = torch.tensor([limits.error], dtype=outputs.dtype)
        found.update(value_low=outputs - error, value_high=outputs + error)
    if limits:
        assert descriptors is not None
        status = 2 * limits.are_unfamiliar(descriptors, found.get("label")).long()
        if isinstance(kind, ClassKind):
            sure = are_sure(limits, outputs, found["label"], kind)
            if limits.most_sure_oddness:
                sure = sure & (limits.excess_oddness(descriptors, found["label"], True) <= 0)
            status = torch.max(status, (~sure).long())
        found["status"] = status
        if spec.classifier.normal_only:
            found["status"] = 2 * found["label"]  # So a threshold moves both.
            height, width = spec.preprocessing.input_size
            found["anomaly_score"] = limits.excess_oddness(descriptors, None).exp()
            found["anomaly_x"] = descriptors[:, -2] * width
            found["anomaly_y"] = descriptors[:, -1] * height
    return found


def are_sure(limits: Limits, logits: Tensor, labels: Tensor, kind: ClassKind) -> Tensor:
    """bool [N]: the answer is likely enough, and no class that it leaves out is plausible."""
    sure = confidence(logits, labels, kind, limits.offsets) >= limits.least_probability
    if limits.least_margins is None:
        return sure
    return sure & ~are_plausible(logits, labels, kind, limits.least_margins).any(1)


def confidence(
    logits: Tensor, labels: Tensor, kind: ClassKind, offsets: tuple[float, ...] | None = None
) -> Tensor:
    """The probability of each image's whole answer, once the logits have these offsets."""
    if offsets:
        logits = logits + torch.tensor(offsets, dtype=logits.dtype)
    return kind.chance_of(labels, kind.chances(logits))


def are_plausible(
    logits: Tensor, labels: Tensor, kind: ClassKind, least_margins: tuple[float, ...]
) -> Tensor:
    """bool [N, classes]: the classes that are not in an answer, and yet reach their margins."""
    reach = kind.leads(logits) >= torch.tensor(least_margins, dtype=logits.dtype)
    return reach & ~kind.marks(labels, len(least_margins))


def with_thresholds_in_the_head(weights: Weights, tool: str) -> Weights:
    """For a tool that takes the likeliest class, or each label above one half."""
    spec = weights.spec
    if not spec.classifier.thresholds:
        return weights
    shifts = class_kind_for(spec).threshold_shifts(spec.classifier.thresholds)
    if shifts is None:
        raise UserError(
            f"{tool} cannot express a threshold for one of {len(spec.classes)} classes, so it "
            "would decide otherwise than we do. Use --format onnx."
        )
    network = outline(spec)
    network.check_linear_head("a threshold")
    name = f"{network.head_name}.bias"
    tensors = {**weights.tensors, name: weights.tensors[name] + torch.from_numpy(shifts).float()}
    return dataclasses.replace(weights, spec=spec.changed(thresholds=None), tensors=tensors)
