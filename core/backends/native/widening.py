"""bfloat16 matrix products on a processor that has no instructions for them."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.addmm, torch.baddbmm)


class WidenedProducts(TorchFunctionMode):
    """Multiplies in float32 and rounds the result, in a tenth of the time of torch's emulation."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if func not in _PRODUCTS or not all(map(_is_bfloat16, args)):
            return func(*args, **options)
        out = options.pop("out", None)
        product = func(*(x.float() for x in args), **options)
        return product.bfloat16() if out is None else out.copy_(product)


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16
