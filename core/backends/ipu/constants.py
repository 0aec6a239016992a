"""A digest of the numbers that a program's graph has compiled into it."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from ...models.program import Program
from ...planning.plan import Plan


class _Noting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.digest = hashlib.sha256()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_flatten((args, kwargs))[0]:
            if isinstance(value, (int, float, slice)):
                self.digest.update(f"{value!r},".encode())
            elif (
                isinstance(value, Tensor) and not value.is_meta
            ):  # Neither a variable nor an input.
                self.digest.update(repr(value.tolist()).encode())
        return function(*args, **(kwargs or {}))


def constants_digest(program: Program, plan: Plan) -> str:
    """PopART's cache knows a constant by its name, type and shape, and not by its value.

    So a run with another --smoothing would get the old executable. A pass on the meta device
    finds the values.
    """
    inputs = {name: (field.shape, field.dtype) for name, field in program.fields.items()}
    inputs["images"] = (plan.spec.preprocessing.image_shape, plan.settings.pixel_type or "uint8")
    batch = {
        name: torch.zeros(plan.batch.micro, *shape, dtype=getattr(torch, kind), device="meta")
        for name, (shape, kind) in inputs.items()
    }
    variables = [*program.named_parameters(), *program.named_buffers()]
    stand_ins = {name: torch.empty_like(tensor, device="meta") for name, tensor in variables}
    # PopTorch makes a constant of an integer buffer, such as a teacher's order of classes.
    integers = [x.tolist() for x in program.buffers() if not x.is_floating_point()]
    with torch.no_grad(), _Noting() as noting:
        noting.digest.update(repr(integers).encode())
        torch.func.functional_call(program, stand_ins, (batch,))
    return noting.digest.hexdigest()[:16]
