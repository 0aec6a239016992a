"""The tensors of a batch: each one's shape for one row, and its type. Imports no torch."""

from __future__ import annotations

import math
from typing import Dict, Tuple

from ..config.settings import Settings
from ..config.spec import ModelSpec

Layout = Dict[str, Tuple[Tuple[int, ...], str]]

#: These stay on the host. `sample` is the image in a row, and `unread` the one that should have
#: been there but could not be read; -1 means none.
HOST_ONLY = ("sample", "unread")
_BYTES = {"uint8": 1, "int32": 4, "float32": 4}


def evaluation_layout(spec: ModelSpec, pixel_type: str, masked: bool = False) -> Layout:
    layout: Layout = dict.fromkeys(HOST_ONLY, ((), "int32"))
    layout["images"] = ((*spec.input_size, spec.in_chans), pixel_type)
    if masked:
        layout["order"] = ((spec.patches,), "int32")
    return layout


def training_layout(spec: ModelSpec, s: Settings, exclusions: bool = False) -> Layout:
    layout = evaluation_layout(spec, s.pixel_type or "uint8", masked=spec.kind == "mae")
    if s.drop_path and spec.depth > 1:
        layout["drop_path"] = ((spec.depth, 2), "float32")
    if spec.kind == "classifier":
        layout["target"] = ((len(spec.classes),), "float32")
        if exclusions or s.loss == "bce":
            layout["allowed"] = layout["target"]
    return layout


def model_inputs(layout: Layout) -> tuple[str, ...]:
    return tuple(name for name in layout if name not in HOST_ONLY)


def row_bytes(layout: Layout) -> int:
    """What goes to the device for one image."""
    inputs = (layout[name] for name in model_inputs(layout))
    return sum(math.prod(shape) * _BYTES[kind] for shape, kind in inputs)
