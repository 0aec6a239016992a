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
    #: With a patch bank, an image is also unfamiliar, or unsure, if the logarithm of its oddness is
    #: above these: that of its predicted class, or the only one.
    most_oddness: tuple[float, ...] | None = None
    most_sure_oddness: tuple[float, ...] | None = None
    #: In a cascade, a student's answer of a lower probability goes to its teacher.
    cascade_below: float | None = None
    #: What the fit claimed and expected, for `evaluate` and `predict` to compare with.
    claims: Mapping[str, Any] | None = None

    def are_unfamiliar(self, descriptors: Tensor, labels: Tensor | None) -> Tensor:
        look = descriptors[:, : len(self.centre)]
        apart = torch.nn.functional.normalize(look) - torch.tensor(self.centre)
        usual = apart @ torch.tensor(self.directions.T)
        is_far = (apart * apart).sum(1) - (usual * usual).sum(1) > self.most_distance
        if self.most_oddness is None:
            return is_far
        return is_far | (self.excess_oddness(descriptors, labels) > 0)

    def excess_oddness(
        self, descriptors: Tensor, labels: Tensor | None, of_sure: bool = False
    ) -> Tensor:
        """The logarithm of each image's oddness over its limit."""
        most = self.most_sure_oddness if of_sure else self.most_oddness
        assert most
        own = torch.tensor(most)[labels] if len(most) > 1 else torch.tensor(most)
        return descriptors[:, len(self.centre)] - own

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).astype("<f4").tobytes() for name in _ARRAYS}
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {**given, **{name: base64.b64encode(x).decode() for name, x in arrays.items()}}

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Limits:
        centre, flat = (np.frombuffer(base64.b64decode(stored[x]), "<f4") for x in _ARRAYS)
        values: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
        return cls(**{**values, "centre": centre, "directions": flat.reshape(-1, len(centre))})
