"""A small convolutional network, for images of 64 pixels or fewer."""

from __future__ import annotations

from collections import OrderedDict
from typing import Sequence

from torch import Tensor, nn

from ...util.config.spec import GRID_SIDE, CnnSpec, ModelSpec
from ...util.errors import UserError
from .backbone import Backbone
from .pixels import Pixels, as_tokens, region_means
from .program import Batch, Segment


class SmallCnn(Backbone):
    """Its head reads the means of 3 x 3 regions, so it sees where a feature is."""

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec)
        assert isinstance(spec.backbone, CnnSpec)
        widths, (height, width) = spec.backbone.cnn_widths, spec.preprocessing.input_size
        self.width, self.head_width = widths[-1], widths[-1] * GRID_SIDE**2
        shrink = 2 ** (len(widths) - 1)
        self.grid = -(-height // shrink), -(-width // shrink)
        self.pixels, self.blocks = Pixels(spec.preprocessing), nn.Sequential()
        for before, after in zip((spec.preprocessing.in_chans, *widths), widths):
            layers: OrderedDict[str, nn.Module] = OrderedDict()
            layers["conv"] = nn.Conv2d(before, after, 3, padding=1, bias=False)
            layers["norm"] = nn.BatchNorm2d(after)
            if len(self.blocks) < len(widths) - 1:  # Before the ReLU, which then has less to do.
                layers["pool"] = nn.MaxPool2d(2, ceil_mode=True)
            layers["act"] = nn.ReLU()
            self.blocks.append(nn.Sequential(layers))
        self.dropout = nn.Dropout(dropout)
        if spec.classes:
            self.head = nn.Linear(self.head_width, len(spec.classes))

    def initialise(self) -> None:
        """torch's own start stands."""

    def layer_groups(self) -> list[Sequence[str]]:
        return [[f"blocks.{index}"] for index in range(len(self.blocks))]

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def feature_segments(self, pool: str | None = None) -> list[Segment]:
        if pool == "cls":
            raise UserError("--pool cls is refused: a CNN has no class token.")

        def pooled(images: Tensor, batch: Batch) -> Tensor:
            planes = self.blocks(self.pixels(batch["images"])).float()
            if pool == "mean":
                return planes.mean((2, 3))
            return self.dropout(region_means(planes, self.grid, GRID_SIDE))

        return [Segment("head", pooled, ["blocks"], ["images"])]

    def token_segments(self) -> list[Segment]:
        def tokens(_: Tensor, batch: Batch) -> Tensor:
            return as_tokens(self.blocks(self.pixels(batch["images"])))

        return [Segment("head", tokens, ["blocks"], ["images"])]

    def token_layout(self) -> tuple[tuple[int, int], int]:
        return self.grid, self.width
