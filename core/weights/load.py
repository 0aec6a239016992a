"""From whatever a user calls WEIGHTS to a spec and its tensors."""

from __future__ import annotations

from pathlib import Path

from . import native
from .native import Weights


def load_weights(reference: str) -> Weights:
    path = Path(reference)
    if path.is_dir():
        best = path / "best.safetensors"
        path = best if best.exists() else path / "model.safetensors"
    return native.checked(native.read(path), reference)
