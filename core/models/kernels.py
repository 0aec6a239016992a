"""Ways to compute the same numbers, among which a backend chooses."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Kernels:
    """The defaults run everywhere."""

    fused_attention: bool = False
    #: PopTorch lowers the built-in exact GELU to the tanh form, so the IPU composes it from erf.
    composed_gelu: bool = False
    #: Leave out the rows that drop path drops. Shapes then depend on the data.
    skip_dropped: bool = False
    #: Look patches up before widening them. That the IPU can gather uint8 is unconfirmed.
    integer_lookup: bool = False
    #: Project a position's mask token once, not once a row. Shapes then depend on the data.
    shared_mask_tokens: bool = False
    #: Copy the mask token by a matmul. PopART would keep plain copies on the token's few tiles.
    spread_mask_tokens: bool = False

    def apply(self, root: nn.Module) -> None:
        for module in root.modules():
            if isinstance(module, Tunable):
                module.kernels = self


class Tunable(nn.Module):
    """A module that heeds the backend's choice."""

    kernels = Kernels()
