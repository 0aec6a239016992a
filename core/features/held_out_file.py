"""A fit's outputs for its labelled images, each from a head that had not learnt that image."""

from __future__ import annotations

import contextlib
import hashlib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ...util.io.files import atomic, check_version
from ..weights import Weights
from .evidence import Images
from .solved_head import head_of

NAME, VERSION = "held_out.npz", 1


def save(
    folder: Path, weights: Weights, images: Images, outputs: np.ndarray, cascade: np.ndarray | None
) -> None:
    """`cascade` has the outputs of a student together with its teacher."""
    keys = np.stack([images.digests, images.pixel_digests], 1)
    arrays: Any = {"outputs": outputs, **({} if cascade is None else {"cascade": cascade})}
    with atomic(folder / NAME) as scratch, scratch.open("wb") as file:
        np.savez(file, format_version=VERSION, model=_mark(weights), keys=keys, **arrays)


def outputs_for(
    reference: str, weights: Weights, images: Images, cascade: bool = False
) -> np.ndarray:
    """NaN for an image that has none, as all do unless the file lies beside this very model."""
    found = np.full((len(images), len(weights.spec.classes)), np.nan)
    path = Path(reference).expanduser()
    path = (path if path.is_dir() else path.parent) / NAME
    with contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile), np.load(
        path
    ) as stored:
        check_version(int(stored["format_version"]), VERSION, path)
        if str(stored["model"]) == _mark(weights):
            rows = {key: row for row, keys in enumerate(stored["keys"].tolist()) for key in keys}
            outputs = stored["cascade" if cascade else "outputs"]
            keys = zip(images.digests.tolist(), images.pixel_digests.tolist())
            for n, (of_file, of_pixels) in enumerate(keys):
                if (row := rows.get(of_file, rows.get(of_pixels))) is not None:
                    found[n] = outputs[row]
    return found


def _mark(weights: Weights) -> str:
    return hashlib.sha256(head_of(weights).as_matrix().tobytes()).hexdigest()
