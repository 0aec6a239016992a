"""Classification losses, written out in float32 so that they compile on the IPU too.

A batch's `target` [rows, classes] is one-hot, many-hot or mixed, and zero for an ignored row.
Its `allowed`, where present, is zero for a class that cannot apply to a row.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
from torch import Tensor, nn

from ...util.config.settings import LossSettings
from .program import Batch

_IMPOSSIBLE = -1e9  # Not -inf, whose product with a zero target is NaN.
_LEAST_LOG_PROBABILITY = math.log(1e-7)  # Bounds the Baikal loss's 1/p.
_RARITY: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "sqrt": torch.sqrt,
    "log": torch.log1p,
}


def class_weights(counts: Sequence[int], rows: int, kind: str, binary: bool) -> Tensor:
    """A function of each class's rarity. A class with no example counts as having one.

    For a softmax the weights average 1 over the examples, so that rates carry over. For
    independent labels they weigh the positives by the ratio of negatives to positives.
    """
    seen = torch.tensor(counts, dtype=torch.float64)
    if kind == "none" or not seen.any():
        return torch.ones(len(counts))
    if binary:
        return _RARITY[kind]((rows - seen).clamp(min=1) / seen.clamp(min=1)).float()
    weights = _RARITY[kind](seen.sum() / seen.clamp(min=1))
    return (weights * seen.sum() / (weights * seen).sum()).float()


class Criterion(nn.Module):
    """Returns the loss and then each of its terms, all as means over the micro-batch's rows."""

    weights: Tensor

    def __init__(
        self, s: LossSettings, weights: Tensor, multi_label: bool, taught: bool = False
    ) -> None:
        super().__init__()
        self.settings, self.multi_label, self.taught = s, multi_label, taught
        self.register_buffer("weights", weights, persistent=False)
        self.terms = ("loss", f"loss_{s.loss}", *(["loss_distill"] if taught else []))

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        target, allowed = batch["target"], batch.get("allowed")
        if self.settings.loss == "bce":
            own = self._binary(logits, target, batch["allowed"]).mean()
        else:
            own = self._softmax(_masked(logits, allowed), target, allowed).mean()
        if not self.taught:
            return torch.stack([own, own])
        taught = self._distilled(logits, batch["teacher"], batch).mean()
        share = self.settings.distill_alpha
        return torch.stack([(1 - share) * own + share * taught, own, taught])

    def _softmax(self, logits: Tensor, target: Tensor, allowed: Tensor | None) -> Tensor:
        log_p, smoothing = logits.log_softmax(-1), self.settings.smoothing
        possible = torch.ones_like(target) if allowed is None else (allowed > 0).float()
        mass = target.sum(-1, keepdim=True)
        spread = possible / possible.sum(-1, keepdim=True).clamp(min=1)
        weighted = (target * (1 - smoothing) + smoothing * mass * spread) * self.weights
        if self.settings.loss == "ce":
            return -(weighted * log_p).sum(-1)
        # Baikal (Gonzalez and Miikkulainen, 2020): the mean over classes of target/p - log p.
        inverse = (-log_p.clamp(min=_LEAST_LOG_PROBABILITY)).exp()
        return (weighted * inverse).sum(-1) / possible.sum(-1).clamp(min=1) - (
            weighted.sum(-1) * (spread * log_p).sum(-1)
        )

    def _binary(self, logits: Tensor, target: Tensor, allowed: Tensor) -> Tensor:
        smoothing, outcomes = self.settings.smoothing, 2 if self.multi_label else logits.shape[-1]
        target = target * (1 - smoothing) + allowed * (smoothing / outcomes)
        positive = self.weights * target * _log_sigmoid(logits)
        return -(positive + (allowed - target) * _log_sigmoid(-logits)).mean(-1)

    def _distilled(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        """The teacher needs no label, so samples whose label is ignored count here too."""
        allowed = batch.get("allowed")
        if allowed is not None:
            allowed = allowed + (allowed.sum(-1, keepdim=True) == 0)
        logits, teacher = _masked(logits, allowed), _masked(teacher, allowed)
        if self.settings.distill_type == "hard":
            top = teacher.argmax(-1, keepdim=True) == torch.arange(
                logits.shape[-1], device=logits.device
            )
            return -(top * logits.log_softmax(-1)).sum(-1)
        heat = self.settings.distill_temperature
        log_q = (teacher / heat).log_softmax(-1)
        return heat**2 * (log_q.exp() * (log_q - (logits / heat).log_softmax(-1))).sum(-1)


def _log_sigmoid(x: Tensor) -> Tensor:
    """PopTorch lowers torch's own to log(sigmoid(x)), which is infinite below about -88."""
    size = x.abs()
    return (x - size) / 2 - (-size).exp().log1p()


def _masked(logits: Tensor, allowed: Tensor | None) -> Tensor:
    return logits if allowed is None else logits.masked_fill(allowed == 0, _IMPOSSIBLE)
