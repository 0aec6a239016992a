"""The C kernels as differentiable layers."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ....models.vit.layers import Attention, Mlp, is_plain, split_heads
from . import library


def install(network: nn.Module, precision: str = "fp32") -> None:
    """Change the class of each layer that has a kernel. Names and parameters stay."""
    linear = ZenLinear if precision == "fp32" else ZenBfloat16Linear
    replacements = {nn.Linear: linear, Mlp: ZenMlp, Attention: ZenAttention}
    for module in network.modules():
        module.__class__ = replacements.get(type(module), type(module))


class ZenLinear(nn.Linear):
    result_type = torch.float32

    def forward(self, x: Tensor, gelu: str | None = None) -> Tensor:
        return _Linear.apply(x, self.weight, self.bias, gelu, self.result_type)


class ZenBfloat16Linear(ZenLinear):
    result_type = torch.bfloat16


class ZenMlp(Mlp):
    def forward(self, x: Tensor, pooled: bool) -> Tensor:
        if pooled or not any(is_plain(self.fc2, x) for x in (ZenLinear, ZenBfloat16Linear)):
            return super().forward(x, pooled)
        return self.fc2(self.fc1(x), self.gelu_type)


class ZenAttention(Attention):
    def attend(self, projections: Sequence[Tensor]) -> Tensor:
        if self.width % (self.heads * library.HEAD_UNIT):
            return super().attend(projections)
        return _Attention.apply(self.heads, *projections)


class _Linear(torch.autograd.Function):
    """A linear layer, after a GELU if asked. The GELU's result is never stored."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gelu: str | None,
        dtype: torch.dtype,
    ) -> Tensor:
        rows = x.detach().reshape(-1, x.shape[-1])
        ctx.save_for_backward(rows, weight)
        ctx.gelu = gelu
        ctx.matmul = library.matmul if dtype == torch.float32 else library.matmul_bf16
        out = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)
        ctx.matmul(rows, weight, bias, out.view(len(rows), -1), (gelu, None))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_rows = d_out.reshape(len(x), -1)
        d_x = d_weight = d_bias = None
        if any(ctx.needs_input_grad[1:]):
            d_bias = weight.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
            d_weight = weight.new_empty(weight.shape)
            ctx.matmul(d_rows.T, x.T, None, d_weight, (None, ctx.gelu), d_bias)
        if ctx.needs_input_grad[0]:
            d_x = ctx.matmul(d_rows, weight.T, None, x.new_empty(x.shape))
            if ctx.gelu:
                library.gelu_backward(d_x, x, ctx.gelu)
            d_x = d_x.view(*d_out.shape[:-1], -1)
        return d_x, d_weight, d_bias, None, None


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
