"""The C kernels as differentiable layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ....models.vit.layers import Kernels, split_heads
from . import library


@dataclass(frozen=True)
class ZenKernels(Kernels):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _Linear.apply(x, weight, bias, None)

    def gelu_linear(self, x: Tensor, form: str, weight: Tensor, bias: Tensor) -> Tensor:
        return _Linear.apply(x, weight, bias, form)

    def attend(self, projections: Sequence[Tensor], heads: int) -> Tensor:
        if sum(x.shape[-1] for x in projections) % (3 * heads * library.HEAD_UNIT):
            return super().attend(projections, heads)
        return _Attention.apply(heads, *projections)


class _Linear(torch.autograd.Function):
    """A linear layer, after a GELU if asked. The GELU's result is never stored."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, gelu: str | None) -> Tensor:
        rows = x.detach().reshape(-1, x.shape[-1])
        ctx.save_for_backward(rows, weight)
        ctx.parameters, ctx.gelu = (weight, bias), gelu
        out = x.new_empty(*x.shape[:-1], len(weight))
        library.matmul(rows, weight, bias, out.view(len(rows), -1), (gelu, None))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_rows = d_out.reshape(len(x), -1)
        d_x = d_weight = d_bias = None
        if any(ctx.needs_input_grad[1:]):
            # An earlier pass's gradient is added to as the product is written, where it lies.
            held, held_bias = (p.grad if p.is_leaf else None for p in ctx.parameters)
            d_bias = x.new_zeros(len(weight)) if held_bias is None else None
            totals = d_bias if held_bias is None else held_bias
            product = library.matmul(d_rows.T, x.T, held, held, (None, ctx.gelu), totals)
            d_weight = product if held is None else None
        if ctx.needs_input_grad[0]:
            d_x = library.matmul(d_rows, weight.T)
            if ctx.gelu:
                library.gelu_backward(d_x, x, ctx.gelu)
            d_x = d_x.view(*d_out.shape[:-1], -1)
        return d_x, d_weight, d_bias, None


class _Attention(torch.autograd.Function):
    """Gradients are written in the projections' own layout, so nothing is concatenated."""

    @staticmethod
    def forward(ctx: Any, heads: int, *projections: Tensor) -> Tensor:
        ctx.save_for_backward(*projections)
        ctx.heads = heads
        qkv = split_heads(projections, heads)
        out = qkv[0].new_empty(qkv[0].flatten(2).shape)
        library.attention(qkv, out.view(qkv[0].shape))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        projections = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in projections]
        qkv, d_qkv = (split_heads(x, ctx.heads) for x in (projections, gradients))
        library.attention(qkv, d_out.contiguous().view(qkv[0].shape), d_qkv)
        return (None, *gradients)
