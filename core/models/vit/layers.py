"""The transformer block, and the choice of kernels that run it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....util.config.spec import ModelSpec


def split_heads(projections: Sequence[Tensor], heads: int) -> list[Tensor]:
    """Views of q, k and v as [rows, tokens, heads, size], from tensors that hold them in order."""
    size = sum(x.shape[-1] for x in projections) // (3 * heads)
    parts = [x.view(*x.shape[:2], -1, heads, size) for x in projections]
    return [view for x in parts for view in (x.unbind(2) if x.shape[2] > 1 else [x.squeeze(2)])]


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
    #: Project a position's mask token once, not once a row. Shapes then depend on the data.
    shared_mask_tokens: bool = False

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(x, weight, bias)

    def gelu(self, x: Tensor, form: str) -> Tensor:
        if form == "erf" and self.composed_gelu:
            return x * 0.5 * (torch.erf(x * math.sqrt(0.5)) + 1)
        return F.gelu(x, approximate="none" if form == "erf" else "tanh")

    def gelu_linear(self, x: Tensor, form: str, weight: Tensor, bias: Tensor) -> Tensor:
        return self.linear(self.gelu(x, form), weight, bias)

    def attend(self, projections: Sequence[Tensor], heads: int) -> Tensor:
        """[rows, queries, width], from what `split_heads` takes."""
        q, k, v = (x.transpose(1, 2) for x in split_heads(projections, heads))
        rows, _, queries, size = q.shape
        if self.fused_attention:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = ((q * size**-0.5) @ k.transpose(2, 3)).softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(rows, queries, -1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(
        self, x: Tensor, queries: slice | None, ids: Tensor | None, kernels: Kernels
    ) -> Tensor:
        linear, weight, bias, width = kernels.linear, self.qkv.weight, self.qkv.bias, x.shape[-1]
        if queries is not None:
            projections = [
                linear(x[:, queries], weight[:width], bias[:width]),
                linear(x, weight[width:], bias[width:]),
            ]
        elif ids is not None:
            projections = [_once_for_each(ids, lambda t: linear(t, weight, bias), x)]
        else:
            projections = [linear(x, weight, bias)]
        return linear(kernels.attend(projections, self.heads), self.proj.weight, self.proj.bias)


def _once_for_each(ids: Tensor, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """One token stands in for all that have its id, and takes the sum of their gradients."""
    _, places, counts = ids.flatten().unique(return_inverse=True, return_counts=True)
    chosen = places.argsort(stable=True)[counts.cumsum(0) - 1]
    results = layer(x.flatten(0, 1).index_select(0, chosen))
    return results.index_select(0, places).view(*ids.shape, -1)


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, gelu_type: str) -> None:
        super().__init__()
        self.gelu_type = gelu_type
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor, pooled: bool, kernels: Kernels) -> Tensor:
        x = kernels.linear(x, self.fc1.weight, self.fc1.bias)
        if not pooled:
            return kernels.gelu_linear(x, self.gelu_type, self.fc2.weight, self.fc2.bias)
        # The mean commutes with the linear layer, which then sees one token.
        x = kernels.gelu(x, self.gelu_type).mean(1, keepdim=True)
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
        ids: Tensor | None = None,
    ) -> Tensor:
        """Return the tokens in `queries`, or their mean as one token if `pooled`.

        `keep` is [rows, 2]: each branch's drop-path factor, 0 or one over the chance to stay.
        `ids` is [rows, tokens], and equal for tokens that are copies of each other.
        """
        kernels = self.kernels
        first, second = (None, None) if keep is None else keep.unbind(1)
        kept = x if queries is None else x[:, queries]
        x = self._add(kept, lambda t: self.attn(self.norm1(t), queries, ids, kernels), x, first)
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
