"""Trained weights from Python. docs/results.md is the manual.

>>> from ipumae.api import load
>>> model = load("runs/shoes")
>>> model.predict(["a.jpg", "b.jpg"]).labels
['sandal', 'boot']
"""

from __future__ import annotations

import os
from typing import Any

from ipumae.core.inference.model import Model
from ipumae.core.inference.predictions import Embeddings, Predictions, Reconstructions
from ipumae.util.config.inference import Running, check
from ipumae.util.errors import UserError

__all__ = ["Embeddings", "Model", "Predictions", "Reconstructions", "UserError", "load"]


def load(weights: str | os.PathLike[str], **settings: Any) -> Model:
    """A model with its classes and preprocessing.

    `weights` is our file or run folder, a Hugging Face name or folder, an https address or a
    `.pth`. `settings` are the flags that the commands share, by the same names: `device`,
    `precision`, `batch_size`, `num_workers`, `crop_pct`, `bands`, `nodata` and the rest. Bad
    settings, weights or images raise `UserError`.
    """
    return Model(os.fspath(weights), check(Running, **settings))
