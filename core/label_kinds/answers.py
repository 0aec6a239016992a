"""From probabilities to labels. It is torch, so that an ONNX file is traced from this very code."""

from __future__ import annotations

import torch
from torch import Tensor

from ...util.config.spec import Thresholds


def answers(chances: Tensor, thresholds: Thresholds, multi_label: bool) -> Tensor:
    """int64: each image's class, or for several labels a 0 or a 1 for each.

    A class with a threshold is the answer where it reaches that, and nowhere else.
    """
    if multi_label:
        return (chances >= torch.tensor(thresholds or 0.5, dtype=chances.dtype)).long()
    if not thresholds:
        return chances.argmax(1)
    each = (None, *thresholds) if len(thresholds) == 1 else thresholds
    has_one = torch.tensor([float(x is not None) for x in each], dtype=chances.dtype)
    is_met = chances >= torch.tensor([x or 0.0 for x in each], dtype=chances.dtype)
    return (chances + has_one * (4 * is_met.to(chances.dtype) - 2)).argmax(1)
