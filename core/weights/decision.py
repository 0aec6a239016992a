"""From a model's outputs to its answers. `predict`, `evaluate`, the API and ONNX all come here.

It is torch, with no branch on a value, so that the ONNX file is traced from this very code.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from torch import Tensor

from ...util.config.spec import ModelSpec, Thresholds
from ...util.errors import UserError
from ..label_kinds.answers import answers
from ..models import outline
from .limits import Limits
from .weights_file import Weights

_BELOW_ANY_LOGIT = -1e30


def decided(
    spec: ModelSpec, limits: Limits | None, outputs: Tensor, descriptors: Tensor | None
) -> dict[str, Tensor]:
    """By name: `probabilities` and `label`, or a number's range; and with limits a `status`.

    `outputs` are logits, or values in the labels' units. An anomaly's place is in the pixels of the
    model's input.
    """
    found: dict[str, Tensor] = {}
    if spec.regression:
        if limits and limits.error is not None:
            error = torch.tensor([limits.error], dtype=outputs.dtype)
            found.update(value_low=outputs - error, value_high=outputs + error)
    else:
        found["probabilities"] = chances = _probabilities(outputs, spec.multi_label)
        found["label"] = answers(chances, spec.classifier.thresholds, spec.multi_label)
    if limits:
        assert descriptors is not None
        status = 2 * limits.are_unfamiliar(descriptors, found.get("label")).long()
        if not spec.regression:
            sure = are_sure(limits, outputs, found["label"], spec.multi_label)
            if limits.most_sure_oddness:
                sure = sure & (limits.excess_oddness(descriptors, found["label"], True) <= 0)
            status = torch.max(status, (~sure).long())
        found["status"] = status
        if spec.classifier.normal_only:
            height, width = spec.preprocessing.input_size
            found["anomaly_score"] = limits.excess_oddness(descriptors, None).exp()
            found["anomaly_x"] = descriptors[:, -2] * width
            found["anomaly_y"] = descriptors[:, -1] * height
    return found


def are_sure(limits: Limits, logits: Tensor, labels: Tensor, multi_label: bool) -> Tensor:
    """bool [N]: the answer is likely enough, and no class that it leaves out is plausible."""
    sure = confidence(logits, labels, multi_label, limits.offsets) >= limits.least_probability
    if limits.least_margins is None:
        return sure
    return sure & ~are_plausible(logits, labels, multi_label, limits.least_margins).any(1)


def confidence(
    logits: Tensor, labels: Tensor, multi_label: bool, offsets: tuple[float, ...] | None = None
) -> Tensor:
    """The probability of each image's whole answer, once the logits have these offsets."""
    if offsets:
        logits = logits + torch.tensor(offsets, dtype=logits.dtype)
    chances = _probabilities(logits, multi_label)
    if multi_label:
        return torch.where(labels > 0, chances, 1 - chances).prod(1)
    return chances.gather(1, labels[:, None])[:, 0]


def are_plausible(
    logits: Tensor, labels: Tensor, multi_label: bool, least_margins: tuple[float, ...]
) -> Tensor:
    """bool [N, classes]: the classes that are not in an answer, and yet reach their margins."""
    reach = margins(logits, multi_label) >= torch.tensor(least_margins, dtype=logits.dtype)
    return reach & (labels == 0 if multi_label else ~_is_class(labels, len(least_margins)))


def margins(logits: Tensor, multi_label: bool) -> Tensor:
    """Each class's logit less its best rival's. One of several labels has no rival."""
    if multi_label:
        return logits
    is_best = _is_class(logits.argmax(1), int(logits.shape[1]))
    best = logits.max(1, keepdim=True).values
    second = logits.masked_fill(is_best, _BELOW_ANY_LOGIT).max(1, keepdim=True).values
    return logits - torch.where(is_best, second, best)


def _is_class(labels: Tensor, classes: int) -> Tensor:
    return labels[:, None] == torch.arange(classes)


def _probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    return logits.sigmoid() if multi_label else logits.softmax(1)


def threshold_shifts(thresholds: Thresholds, multi_label: bool) -> np.ndarray | None:
    """What to add to the logits, so that the usual decision is the one at these thresholds.

    None if there is no such shift: of three classes, a threshold bends the boundary.
    """
    if not thresholds:
        return np.zeros(1)
    if len(thresholds) > 1 and not multi_label:
        return None
    least = np.clip(np.array(thresholds, np.float64), 1e-12, 1 - 1e-12)
    shifts = np.log1p(-least) - np.log(least)
    return shifts if multi_label else np.append(0.0, shifts)


def with_thresholds_in_the_head(weights: Weights, tool: str) -> Weights:
    """For a tool that takes the likeliest class, or each label above one half."""
    spec = weights.spec
    if not spec.classifier.thresholds:
        return weights
    shifts = threshold_shifts(spec.classifier.thresholds, spec.multi_label)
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
