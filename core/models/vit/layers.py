"""The transformer block."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....util.config.spec import VitSpec
from ..kernels import Tunable


def split_heads(projections: Sequence[Tensor], heads: int) -> list[Tensor]:
    """Views of q, k and v as [rows, tokens, heads, size], from tensors that hold them in order."""
    size = sum(x.shape[-1] for x in projections) // (3 * heads)
    parts = [x.view(*x.shape[:2], -1, heads, size) for x in projections]
    return [view for x in parts for view in (x.unbind(2) if x.shape[2] > 1 else [x.squeeze(2)])]


def is_plain(layer: nn.Module, cls: type) -> bool:
    """Whether a shortcut through its weights would hide the call from nobody."""
    return type(layer) is cls and not (layer._forward_hooks or layer._forward_pre_hooks)


class Attention(Tunable):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, queries: slice | None, ids: Tensor | None) -> Tensor:
        if queries is not None:
            projections = self._project_some(x, queries)
        else:
            projections = [self.qkv(x) if ids is None else _once_for_each(ids, self.qkv, x)]
        return self.proj(self.attend(projections))

    def _project_some(self, x: Tensor, queries: slice) -> list[Tensor]:
        width, layer = self.width, self.qkv
        if not is_plain(layer, nn.Linear):
            whole = layer(x)
            return [whole[:, queries, :width], whole[..., width:]]
        return [
            F.linear(x[:, queries], layer.weight[:width], layer.bias[:width]),
            F.linear(x, layer.weight[width:], layer.bias[width:]),
        ]

    def attend(self, projections: Sequence[Tensor]) -> Tensor:
        """[rows, queries, width], from what `split_heads` takes."""
        q, k, v = (x.transpose(1, 2) for x in split_heads(projections, self.heads))
        if self.kernels.fused_attention:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            scale = (self.width // self.heads) ** -0.5
            mixed = ((q * scale) @ k.transpose(2, 3)).softmax(-1) @ v
        return mixed.transpose(1, 2).flatten(2)


def _once_for_each(ids: Tensor, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """One token stands in for all that have its id, and takes the sum of their gradients."""
    _, places, counts = ids.flatten().unique(return_inverse=True, return_counts=True)
    chosen = places.argsort(stable=True)[counts.cumsum(0) - 1]
    results = layer(x.flatten(0, 1).index_select(0, chosen))
    return results.index_select(0, places).view(*ids.shape, -1)


class Mlp(Tunable):
    def __init__(self, width: int, hidden: int, gelu_type: str) -> None:
        super().__init__()
        self.gelu_type = gelu_type
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor, pooled: bool) -> Tensor:
        x = self.fc1(x)
        if self.gelu_type == "erf" and self.kernels.composed_gelu:
            x = x * 0.5 * (torch.erf(x * math.sqrt(0.5)) + 1)
        else:
            x = F.gelu(x, approximate="none" if self.gelu_type == "erf" else "tanh")
        # The mean commutes with the linear layer, which then sees one token.
        return self.fc2(x.mean(1, keepdim=True) if pooled else x)


class GatedMlp(nn.Module):
    """SwiGLU, with the gate and the value from one layer."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden // 2, width)

    def forward(self, x: Tensor, pooled: bool) -> Tensor:
        gate, value = self.fc1(x).chunk(2, -1)
        x = gate * gate.sigmoid() * value
        return self.fc2(x.mean(1, keepdim=True) if pooled else x)


class AttentionPool(Attention):
    """One learnt query reads the tokens, and an MLP follows. Gives [rows, 1, width]."""

    def __init__(self, spec: VitSpec) -> None:
        super().__init__(width := spec.embed_dim, spec.num_heads)
        del self.qkv
        self.latent = nn.Parameter(torch.zeros(1, 1, width))
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.norm = nn.LayerNorm(width, eps=spec.norm_eps)
        self.mlp = Mlp(width, round(width * spec.mlp_ratio), spec.gelu_type)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        query = self.q(self.latent).expand(x.shape[0], -1, -1)
        x = self.proj(self.attend([query, self.kv(x)]))
        return x + self.mlp(self.norm(x), False)


class LayerScale(nn.Module):
    #: A scale of 1e-5 is subnormal in float16.
    keeps_float32 = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gamma).to(x.dtype)


class Block(Tunable):
    """A pre-norm transformer block. A last block computes only what its reader needs."""

    def __init__(self, width: int, heads: int, spec: VitSpec) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=spec.norm_eps)
        self.attn = Attention(width, heads)
        self.ls1 = LayerScale(width) if spec.layer_scale else nn.Identity()
        self.norm2 = nn.LayerNorm(width, eps=spec.norm_eps)
        hidden = round(width * spec.mlp_ratio)
        self.mlp = GatedMlp(width, hidden) if spec.gated_mlp else Mlp(width, hidden, spec.gelu_type)
        self.ls2 = LayerScale(width) if spec.layer_scale else nn.Identity()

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
        first, second = (None, None) if keep is None else keep.unbind(1)
        kept = x if queries is None else x[:, queries]
        x = self._add(kept, lambda t: self.ls1(self.attn(self.norm1(t), queries, ids)), x, first)
        kept = x.mean(1, keepdim=True) if pooled else x
        return self._add(kept, lambda t: self.ls2(self.mlp(self.norm2(t), pooled)), x, second)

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
