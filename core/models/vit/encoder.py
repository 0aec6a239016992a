"""The Vision Transformer encoder that the MAE and the classifier share."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch
from torch import Tensor, nn

from ....util.config.settings import Settings
from ....util.config.spec import GRID_SIDE, ModelSpec
from ....util.data.batches.batch_fields import DropPath, Fields
from ..backbone import Backbone
from ..kernels import Tunable
from ..pixels import region_means
from ..program import Batch, Segment, ending_in
from . import summary
from .layers import AttentionPool, Block
from .patch_bank import PatchBank, unit_length
from .patches import PatchEmbed, sincos_positions

_EMBEDDING = ("cls_token", "reg_token", "pos_embed", "patch_embed")


class Encoder(Backbone, Tunable):
    """Parameter names are timm's."""

    #: The norm after the blocks. `fc_norm` follows the patches' mean, and `norm` precedes it.
    final_norm = "norm"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        vit = spec.vit
        self.width, self.head_width = vit.embed_dim, spec.pooled_width
        self.prefix = vit.prefix_tokens
        if self.prefix:
            self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width))
        if vit.registers:
            self.reg_token = nn.Parameter(torch.zeros(1, vit.registers, self.width))
        self.pos_embed = nn.Parameter(sincos_positions(spec.grid, self.width))
        self.patch_embed = PatchEmbed(spec)
        self.blocks = nn.ModuleList(Block(self.width, vit.num_heads, vit) for _ in range(vit.depth))
        if vit.attention_pool:
            self.attn_pool = AttentionPool(vit)
        if spec.has_bank:
            centres = spec.classifier.patch_bank
            self.banks = nn.ModuleDict(
                {str(block): PatchBank(centres, self.width) for block in vit.bank_blocks}
            )

    def initialise(self) -> None:
        """The paper's start: Xavier for every matrix, the patch projection included."""
        for name, parameter in self.named_parameters():
            if name.endswith(("_token", ".latent")):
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
        own, pools_first = self.spec.classifier.pool, self.final_norm == "fc_norm"
        if not pool and self.spec.has_summary:
            banks = {int(n): x for n, x in self.banks.items()} if self.spec.has_bank else {}
            return summary.segments(self.trunk(), self.token_segments()[-1], self.spec, banks)
        if not pool and own == "both":
            return ending_in(self.token_segments(), _whole_and_mean)
        if not pool and own == "grid":
            return [*self.trunk(), Segment("head", self._regions, ["norm"])]
        mean = (pool or own) == "mean" or (not pool and pools_first)
        if self.spec.vit.attention_pool and not mean:
            return ending_in(self.token_segments(), lambda x, _: x[:, 0])
        trunk = self.trunk(
            slice(self.prefix, None) if mean else slice(0, 1), pooled=mean and pools_first
        )
        return [*trunk, Segment("head", self._normed_mean, [self.final_norm])]

    def token_segments(self) -> list[Segment]:
        def tokens(x: Tensor, _: Batch) -> Tensor:
            norm, patches = self.get_submodule(self.final_norm), x[:, self.prefix :]
            if self.final_norm == "norm" and not self.prefix:
                patches = norm(patches)
                return torch.cat([self.attn_pool(patches).float(), patches.float()], dim=1)
            whole = patches.mean(1, keepdim=True) if self.final_norm == "fc_norm" else x[:, :1]
            return norm(torch.cat([whole, patches], dim=1)).float()

        owns = ["norm", "attn_pool"] if self.final_norm == "norm" else ["fc_norm"]
        return [*self.trunk(), Segment("head", tokens, owns)]

    def bank_tokens(self, images: Tensor) -> Tensor:
        """[rows, blocks, patches, width], at unit length: what a patch bank is made of."""
        vit, batch, found = self.spec.vit, {"images": images}, []
        *trunk, head = self.token_segments()
        x = images
        for number, segment in enumerate(trunk):
            x = segment(x, batch)
            if number in vit.bank_blocks[:-1]:
                found.append(summary.plainly_normed(x, vit.norm_eps)[:, self.prefix :])
        return torch.stack([unit_length(y) for y in (*found, head(x, batch)[:, 1:])], dim=1)

    def oddness(self, images: Tensor) -> Tensor:
        """[rows, down, across], where a usual patch has 1."""
        tokens = self.bank_tokens(images).unbind(1)
        maps = [bank(unit) for bank, unit in zip(self.banks.values(), tokens)]
        return torch.stack(maps).mean(0).unflatten(1, self.spec.grid)

    def token_layout(self) -> tuple[tuple[int, int], int]:
        return self.spec.grid, self.width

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
        if not self.prefix:
            return tokens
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

    def _regions(self, x: Tensor, _: Batch) -> Tensor:
        patches, grid = self.get_submodule("norm")(x).float()[:, self.prefix :], self.spec.grid
        return region_means(patches.transpose(1, 2).reshape(-1, self.width, *grid), grid, GRID_SIDE)


def _whole_and_mean(tokens: Tensor, _: Batch) -> Tensor:
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)
