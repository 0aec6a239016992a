"""The limits within which a fit's model can be trusted, and each prediction's status by them."""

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
    #: An answer with a lower probability is unsure.
    least_probability: float
    #: An image is unfamiliar if its descriptor, at unit length, is farther than `most_distance`
    #: from `centre`: by its squared distance, less its squared products with the `directions`.
    centre: np.ndarray
    directions: np.ndarray
    most_distance: float

    def status(self, descriptors: Tensor, probability: Tensor | None) -> Tensor:
        """int64 [N]. `probability` is that of each image's answer, which a number lacks."""
        apart = torch.nn.functional.normalize(descriptors) - torch.tensor(self.centre)
        usual = apart @ torch.tensor(self.directions.T)
        distance = (apart * apart).sum(1) - (usual * usual).sum(1)
        status = 2 * (distance > self.most_distance).long()
        if probability is None:
            return status
        return torch.max(status, (probability < self.least_probability).long())

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).astype("<f4").tobytes() for name in _ARRAYS}
        return {**vars(self), **{name: base64.b64encode(x).decode() for name, x in arrays.items()}}

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Limits:
        centre, flat = (np.frombuffer(base64.b64decode(stored[x]), "<f4") for x in _ARRAYS)
        directions = flat.reshape(-1, len(centre))
        return cls(stored["least_probability"], centre, directions, stored["most_distance"])
