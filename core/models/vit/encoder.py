"""The Vision Transformer encoder that the MAE and the classifier share."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch
from torch import Tensor, nn

from ....util.config.settings import Settings
from ....util.config.spec import GRID_SIDE, ModelSpec
from ....util.data.fields import DropPath, Fields
from ..backbone import Backbone
from ..kernels import Tunable
from ..pixels import region_means
from ..program import Batch, Segment
from .layers import Block
from .patches import PatchEmbed, sincos_positions

_EMBEDDING = ("cls_token", "reg_token", "pos_embed", "patch_embed")


class Encoder(Backbone, Tunable):
    """Parameter names are timm's."""

    #: The norm after the blocks. `fc_norm` follows the patches' mean, and `norm` precedes it.
    final_norm = "norm"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        vit = spec.flat
        self.width, self.head_width, self.prefix = (
            vit.embed_dim,
            vit.pooled_width,
            vit.prefix_tokens,
        )
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width))
        if vit.registers:
            self.reg_token = nn.Parameter(torch.zeros(1, vit.registers, self.width))
        self.pos_embed = nn.Parameter(sincos_positions(vit.grid, self.width))
        self.patch_embed = PatchEmbed(vit)
        self.blocks = nn.ModuleList(Block(self.width, vit.num_heads, vit) for _ in range(vit.depth))

    def initialise(self) -> None:
        """The paper's start: Xavier for every matrix, the patch projection included."""
        for name, parameter in self.named_parameters():
            if name.endswith("_token"):
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith(".bias"):
                nn.init.zeros_(parameter)
            elif name.endswith(".weight") and parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter.detach().flatten(1))

    def layer_groups(self) -> list[Sequence[str]]:
        return [_EMBEDDING, *([f"blocks.{index}"] for index in range(len(self.blocks)))]

    def repeated_blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def training_fields(self, s: Settings) -> Fields:
        if not s.drop_path or len(self.blocks) == 1:
            return {}
        return {"drop_path": DropPath(len(self.blocks), s.drop_path, s.seed)}

    def feature_segments(self, pool: str | None = None) -> list[Segment]:
        if not pool and self.spec.flat.pool:
            return [*self.trunk(), Segment("head", self._side_by_side, ["norm"])]
        pools_first = self.final_norm == "fc_norm"
        mean = pool == "mean" if pool else pools_first
        trunk = self.trunk(
            slice(self.prefix, None) if mean else slice(0, 1), pooled=mean and pools_first
        )
        return [*trunk, Segment("head", self._normed_mean, [self.final_norm])]

    def token_segments(self) -> list[Segment]:
        def tokens(x: Tensor, _: Batch) -> Tensor:
            patches = x[:, self.prefix :]
            whole = patches.mean(1, keepdim=True) if self.final_norm == "fc_norm" else x[:, :1]
            return self.get_submodule(self.final_norm)(torch.cat([whole, patches], dim=1)).float()

        return [*self.trunk(), Segment("head", tokens, [self.final_norm])]

    def token_layout(self) -> tuple[tuple[int, int], int]:
        return self.spec.flat.grid, self.width

    def trunk(self, queries: slice | None = None, pooled: bool = False) -> list[Segment]:
        """The embedding and the blocks. `queries` and `pooled` go to the last block."""
        segments = [Segment("embed", self.embed, _EMBEDDING, ["images"])]
        for index in range(len(self.blocks)):
            last, name = index == len(self.blocks) - 1, f"blocks.{index}"
            run = partial(self._block, index, queries if last else None, pooled and last)
            segments.append(Segment(name, run, [name], ["drop_path"]))
        return segments

    def embed(self, _: Tensor, batch: Batch) -> Tensor:
        return self.with_prefix(self.patch_embed(batch["images"]) + self.pos_embed[:, 1:])

    def with_prefix(self, tokens: Tensor) -> Tensor:
        first = self.cls_token + self.pos_embed[:, :1]
        if self.prefix > 1:  # Indexing gives the gradient its parameter's strides.
            first = torch.cat([first[0], self.reg_token[0]])[None]
        return torch.cat([first.expand(tokens.shape[0], -1, -1), tokens], dim=1)

    def _block(
        self, index: int, queries: slice | None, pooled: bool, x: Tensor, batch: Batch
    ) -> Tensor:
        keep = batch["drop_path"][:, index] if "drop_path" in batch else None
        return self.blocks[index](x, keep, queries, pooled)

    def _normed_mean(self, x: Tensor, _: Batch) -> Tensor:
        return self.get_submodule(self.final_norm)(x).float().mean(1)

    def _side_by_side(self, x: Tensor, _: Batch) -> Tensor:
        x, vit = self.get_submodule("norm")(x).float(), self.spec.flat
        patches = x[:, self.prefix :]
        if vit.pool == "both":
            return torch.cat([x[:, 0], patches.mean(1)], dim=1)
        planes = patches.transpose(1, 2).reshape(-1, self.width, *vit.grid)
        return region_means(planes, vit.grid, GRID_SIDE)
