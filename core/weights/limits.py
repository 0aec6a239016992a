"""The limits within which a fit's model can be trusted. `decision.py` applies them."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor

#: In the order of their numbers in an ONNX file.
STATUSES = ("ok", "unsure", "unfamiliar")
#: No answer reaches this probability.
NEVER = 2.0
_ARRAYS = ("centre", "directions")


@dataclass(frozen=True, eq=False)
class Limits:
    """Weights of version 3 have only the first four."""

    #: An answer with a lower probability is unsure.
    least_probability: float
    #: An image is unfamiliar if its descriptor, at unit length, is farther than `most_distance`
    #: from `centre`: by its squared distance, less its squared products with the `directions`.
    centre: np.ndarray
    directions: np.ndarray
    most_distance: float
    #: Added to the logits for that probability. They undo the favour that rare classes get.
    offsets: tuple[float, ...] | None = None
    #: An answer is also unsure if a class that it leaves out reaches its margin here.
    least_margins: tuple[float, ...] | None = None
    #: A true number lies within this of its value, 95 times in 100.
    error: float | None = None
    #: What the fit claimed and expected, for `evaluate` and `predict` to compare with.
    claims: Mapping[str, Any] | None = None

    def are_unfamiliar(self, descriptors: Tensor) -> Tensor:
        apart = torch.nn.functional.normalize(descriptors) - torch.tensor(self.centre)
        usual = apart @ torch.tensor(self.directions.T)
        return (apart * apart).sum(1) - (usual * usual).sum(1) > self.most_distance

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).astype("<f4").tobytes() for name in _ARRAYS}
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {**given, **{name: base64.b64encode(x).decode() for name, x in arrays.items()}}

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Limits:
        centre, flat = (np.frombuffer(base64.b64decode(stored[x]), "<f4") for x in _ARRAYS)
        values: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
        return cls(**{**values, "centre": centre, "directions": flat.reshape(-1, len(centre))})
