"""What a model is: its architecture, its preprocessing and its classes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Mapping

from ..errors import UserError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_SIZE_KEYS = (
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
    "decoder_embed_dim",
    "decoder_depth",
    "decoder_num_heads",
)
_SIZES = {
    "vit_tiny_patch16": (16, 192, 12, 3, 128, 4, 4),
    "vit_small_patch16": (16, 384, 12, 6, 256, 4, 8),
    "vit_base_patch16": (16, 768, 12, 12, 512, 8, 16),
    "vit_large_patch16": (16, 1024, 24, 16, 512, 8, 16),
    "vit_huge_patch14": (14, 1280, 32, 16, 512, 8, 16),
}
#: The named models, without the `mae_` prefix, as `ModelSpec` fields.
MODELS = {name: dict(zip(_SIZE_KEYS, sizes)) for name, sizes in _SIZES.items()}


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to rebuild a model and feed it. Stored in every weights file."""

    #: "mae", or "classifier". A bare encoder is a classifier with no classes.
    kind: str
    input_size: tuple[int, int] = (224, 224)  # Height, width.
    patch_size: int = 16
    in_chans: int = 3
    embed_dim: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_ratio: float = 4.0
    gelu_type: str = "erf"
    norm_eps: float = 1e-6

    # An MAE only.
    decoder_embed_dim: int = 512
    decoder_depth: int = 8
    decoder_num_heads: int = 16
    mask_ratio: float = 0.75
    norm_pix_loss: bool = False

    # A classifier only. Global pooling ends in `fc_norm`, the class token in `norm`.
    global_pool: bool = True
    classes: tuple[str, ...] = ()
    multi_label: bool = False

    # Preprocessing. Mean and deviation are of values scaled by their integer type's maximum.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    bands: tuple[int, ...] | None = None  # Which of a file's bands are read, counted from 0.
    file_bands: int | None = None  # With `bands`: how many bands a file must have.
    nodata: float | None = None  # In the file's own units.
    crop_pct: float = 0.875  # At 1 the whole image is resized, with no centre crop.
    interpolation: str = "bicubic"  # Or "bilinear".

    def __post_init__(self) -> None:
        patch = self.patch_size
        if any(side < patch or side % patch for side in self.input_size):
            below = [max(patch, side // patch * patch) for side in self.input_size]
            above = [-(-side // patch) * patch for side in self.input_size]
            raise UserError(
                f"--input_size {self.input_size[0]} {self.input_size[1]} is not a multiple of the "
                f"patch size {patch}. The nearest valid sizes are {below[0]}x{below[1]} and "
                f"{above[0]}x{above[1]}."
            )
        _check_heads("", self.embed_dim, self.num_heads)
        if self.kind == "mae":
            _check_heads("decoder_", self.decoder_embed_dim, self.decoder_num_heads)
            if not 0 < self.visible_patches < self.patches:
                raise UserError(
                    f"--mask_ratio {self.mask_ratio} leaves {self.visible_patches} of "
                    f"{self.patches} patches visible. At least one must be visible and one masked."
                )
        for name in ("mean", "std"):
            if len(getattr(self, name)) != self.in_chans:
                raise UserError(
                    f"--{name} has {len(getattr(self, name))} values for {self.in_chans} "
                    "channels. Give one for each channel."
                )
        if self.bands is not None and len(self.bands) != self.in_chans:
            raise UserError(
                f"--bands selects {len(self.bands)} bands for a model of {self.in_chans} channels. "
                f"Pass --in_chans {len(self.bands)}."
            )

    @property
    def grid(self) -> tuple[int, int]:
        return self.input_size[0] // self.patch_size, self.input_size[1] // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def visible_patches(self) -> int:
        return int(self.patches * (1 - self.mask_ratio))

    @property
    def patch_values(self) -> int:
        return self.patch_size**2 * self.in_chans

    def to_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ModelSpec:
        fields: dict[str, Any] = {
            key: tuple(v) if isinstance(v, list) else v for key, v in values.items()
        }
        return cls(**fields)


def _check_heads(prefix: str, width: int, heads: int) -> None:
    if width % heads or width % 4:
        raise UserError(
            f"--{prefix}embed_dim {width} must be a multiple of --{prefix}num_heads {heads}, "
            "and of 4 for the sin-cos positions."
        )
