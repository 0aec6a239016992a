"""The transformer block, and the choice of kernels that run it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...util.config.spec import ModelSpec

Linear = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Kernels:
    """Ways to compute the same numbers. The defaults run everywhere; a backend picks its own."""

    fused_attention: bool = False
    #: PopTorch lowers the built-in exact GELU to the tanh form, so the IPU composes it from erf.
    composed_gelu: bool = False
    #: Leave out the rows that drop path drops. Shapes then depend on the data.
    skip_dropped: bool = False
    #: Look patches up before widening them. That the IPU can gather uint8 is unconfirmed.
    integer_lookup: bool = False
    linear: Linear = F.linear


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, queries: slice | None, kernels: Kernels) -> Tensor:
        rows, tokens, width = x.shape
        size = width // self.heads
        linear, weight, bias = kernels.linear, self.qkv.weight, self.qkv.bias
        if queries is None:
            q, k, v = linear(x, weight, bias).view(rows, tokens, 3, self.heads, size).unbind(2)
        else:
            q = linear(x[:, queries], weight[:width], bias[:width]).view(rows, -1, self.heads, size)
            pairs = linear(x, weight[width:], bias[width:])
            k, v = pairs.view(rows, tokens, 2, self.heads, size).unbind(2)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # [rows, heads, tokens, size]
        if kernels.fused_attention:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = ((q * size**-0.5) @ k.transpose(2, 3)).softmax(-1) @ v
        mixed = mixed.transpose(1, 2).reshape(rows, -1, width)
        return linear(mixed, self.proj.weight, self.proj.bias)


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, gelu_type: str) -> None:
        super().__init__()
        self.exact = gelu_type == "erf"
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor, pooled: bool, kernels: Kernels) -> Tensor:
        x = kernels.linear(x, self.fc1.weight, self.fc1.bias)
        if self.exact and kernels.composed_gelu:
            x = x * 0.5 * (torch.erf(x * math.sqrt(0.5)) + 1)
        else:
            x = F.gelu(x, approximate="none" if self.exact else "tanh")
        if pooled:  # The mean commutes with the linear layer, which then sees one token.
            x = x.mean(1, keepdim=True)
        return kernels.linear(x, self.fc2.weight, self.fc2.bias)


class Block(nn.Module):
    """A pre-norm transformer block. A last block computes only what its reader needs."""

    def __init__(self, width: int, heads: int, spec: ModelSpec) -> None:
        super().__init__()
        self.kernels = Kernels()
        self.norm1 = nn.LayerNorm(width, eps=spec.norm_eps)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, eps=spec.norm_eps)
        self.mlp = Mlp(width, round(width * spec.mlp_ratio), spec.gelu_type)

    def forward(
        self,
        x: Tensor,
        keep: Tensor | None = None,
        queries: slice | None = None,
        pooled: bool = False,
    ) -> Tensor:
        """Return the tokens in `queries`, or their mean as one token if `pooled`.

        `keep` is [rows, 2]: each branch's drop-path factor, 0 or one over the chance to stay.
        """
        kernels = self.kernels
        first, second = (None, None) if keep is None else keep.unbind(1)
        kept = x if queries is None else x[:, queries]
        x = self._add(kept, lambda t: self.attn(self.norm1(t), queries, kernels), x, first)
        kept = x.mean(1, keepdim=True) if pooled else x
        return self._add(kept, lambda t: self.mlp(self.norm2(t), pooled, kernels), x, second)

    def _add(
        self, base: Tensor, branch: Callable[[Tensor], Tensor], x: Tensor, keep: Tensor | None
    ) -> Tensor:
        if keep is None:
            return base + branch(x)
        factor = keep.to(base.dtype)[:, None, None]
        if self.kernels.skip_dropped:
            rows = keep.nonzero()[:, 0]
            # With no row left the branch still runs: its gradients must be zero, not absent.
            if 0 < len(rows) < len(keep):
                return base.index_add(0, rows, branch(x.index_select(0, rows)) * factor[rows])
        return base + branch(x) * factor


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """The fixed table [1, 1 + patches, width]: zeros for the class token, then column and row."""
    quarter = width // 4
    frequencies = 10000.0 ** -(torch.arange(quarter, dtype=torch.float64) / quarter)
    index = torch.arange(grid[0] * grid[1])
    angles = [place[:, None] * frequencies for place in (index % grid[1], index // grid[1])]
    table = torch.cat([wave for angle in angles for wave in (angle.sin(), angle.cos())], dim=1)
    return F.pad(table, (0, 0, 1, 0)).float()[None]
