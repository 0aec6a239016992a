"""What a model is: a backbone, its preprocessing and a head."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Optional, Tuple

from ..errors import UserError

#: The least probability at which a class is given: the second's alone of two classes, and else
#: each class's. Of three or more exclusive classes, some have none.
Thresholds = Optional[Tuple[Optional[float], ...]]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
#: The shares of red, green and blue in grey.
LUMA = (0.299, 0.587, 0.114)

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
#: The named models, without the `mae_` prefix, as flat fields.
MODELS = {name: dict(zip(_SIZE_KEYS, sizes)) for name, sizes in _SIZES.items()}
CNN_WIDTHS = (24, 48, 96)
GRID_SIDE = 3
SUMMARY_BLOCKS = 4
#: A patch bank's shelves; and how sharply each pooling of a block's tokens favours the oddest.
BANK_SHELVES, ODDEST_POOLINGS = 8, (1.0, 3.0)
#: With a bank, the features end in the logarithm of the image's oddness, and its x and y.
ODDNESS_VALUES = 3
#: These are stored only where a model uses them, so a new field leaves models' digests alone.
OPTIONAL_FIELDS = (
    *("layer_scale", "registers", "gated_mlp", "position_resizing", "attention_pool", "pool"),
    *("timm_model", "timm_args", "cnn_widths", "pages_as_bands", "white_level"),
    *("regression", "target_scale", "thresholds", "plain_thresholds", "patch_bank", "normal_only"),
)


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes a model's input."""

    input_size: tuple[int, int] = (224, 224)  # Height, width.
    in_chans: int = 3
    # Of values that are scaled by their integer type's maximum.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    bands: tuple[int, ...] | None = None  # Which of a file's bands are read, counted from 0.
    file_bands: int | None = None  # With `bands`: how many bands a file must have.
    nodata: float | None = None  # In the file's own units.
    crop_pct: float = 0.875  # At 1 the whole image is resized, with no centre crop.
    interpolation: str = "bicubic"  # Or "bilinear".
    pages_as_bands: bool = False  # Whether a TIFF's equal pages are the bands of one image.
    #: The brightest value of the usual DICOM file. One with other BitsStored is scaled to match.
    white_level: float | None = None

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return (*self.input_size, self.in_chans)

    def check_channels(self) -> None:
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


@dataclass(frozen=True)
class VitSpec:
    """Our Vision Transformer, as a backbone."""

    patch_size: int = 16
    embed_dim: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_ratio: float = 4.0
    gelu_type: str = "erf"
    norm_eps: float = 1e-6
    layer_scale: bool = False
    registers: int = 0
    #: SwiGLU. `mlp_ratio` then counts the gate and the value.
    gated_mlp: bool = False
    #: How its makers fit the position table to another grid: "bicubic", "antialiased" or "offset".
    position_resizing: str = "bicubic"
    #: As in SigLIP: there is no class token, and a learnt query pools the patches in its place.
    attention_pool: bool = False

    def check(self, preprocessing: Preprocessing) -> None:
        patch, size = self.patch_size, preprocessing.input_size
        if any(side < patch or side % patch for side in size):
            below = [max(patch, side // patch * patch) for side in size]
            above = [-(-side // patch) * patch for side in size]
            raise UserError(
                f"--input_size {size[0]} {size[1]} is not a multiple of the patch size {patch}. "
                f"The nearest valid sizes are {below[0]}x{below[1]} and {above[0]}x{above[1]}."
            )
        _check_heads("", self.embed_dim, self.num_heads)

    @property
    def prefix_tokens(self) -> int:
        """The class token and the registers, which come before the patches."""
        return (not self.attention_pool) + self.registers

    @property
    def summary_parts(self) -> list[tuple[int, str]]:
        """The block, counted from 1, and the statistic of each `embed_dim` values of a summary."""
        shares = range(1, SUMMARY_BLOCKS + 1)
        return [
            (block, name)
            for block in sorted({math.ceil(self.depth * n / SUMMARY_BLOCKS) for n in shares})
            for name in ("whole", "mean", "std", "max", "min")
            if name != "whole" or self.prefix_tokens or block == self.depth
        ]

    @property
    def bank_blocks(self) -> list[int]:
        """The middle block sees odd colours and textures, and the last one odd shapes."""
        return sorted({math.ceil(self.depth / 2), self.depth})

    @property
    def as_decoder(self) -> VitSpec:
        """A decoder has plain blocks, whatever its encoder has."""
        ratio = VitSpec.mlp_ratio if self.gated_mlp else self.mlp_ratio
        return VitSpec(mlp_ratio=ratio, gelu_type=self.gelu_type, norm_eps=self.norm_eps)

    def __str__(self) -> str:
        return f"width {self.embed_dim}, {self.depth} blocks, patch {self.patch_size}"


@dataclass(frozen=True)
class TimmSpec:
    """Any of timm's networks, as a backbone."""

    timm_model: str = ""
    #: The further arguments of `timm.create_model`, as JSON.
    timm_args: str = "{}"

    def __str__(self) -> str:
        return f"timm's {self.timm_model}"


@dataclass(frozen=True)
class CnnSpec:
    """Our small convolutional network, as a backbone."""

    cnn_widths: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"a CNN of {', '.join(map(str, self.cnn_widths))} channels"


@dataclass(frozen=True)
class DecoderSpec:
    """The head of a masked autoencoder."""

    decoder_embed_dim: int = 512
    decoder_depth: int = 8
    decoder_num_heads: int = 16
    mask_ratio: float = 0.75
    norm_pix_loss: bool = False


@dataclass(frozen=True)
class ClassifierSpec:
    """A linear head. With no classes there is none, and the model is a bare encoder."""

    global_pool: bool = True  # The patches' mean, or else the class token.
    #: In place of either: "mean", the patches' mean after the norm; "both", that beside the class
    #: token; "grid", the means of 3 x 3 regions; or a fit's "summary" of several blocks.
    pool: str | None = None
    classes: tuple[str, ...] = ()
    multi_label: bool = False
    #: The one output is a number, and `classes` holds its name.
    regression: bool = False
    #: The mean and standard deviation by which that output is standardised. They stay outside the
    #: network, since fp16 cannot hold 1e-6, nor float32 tell 1e9 from 1e9 + 1.
    target_scale: tuple[float, float] = (0.0, 1.0)
    thresholds: Thresholds = None
    #: Those of the plain head, which a summary's has beside it for tools that have no summary.
    plain_thresholds: Thresholds = None
    #: The centres on each shelf of a summary's bank of usual patches; 0 if it has no bank.
    patch_bank: int = 0
    #: It has learnt only normal images, and its second class is whatever is odder than those.
    normal_only: bool = False


@dataclass(frozen=True)
class FlatSpec(ClassifierSpec, DecoderSpec, Preprocessing, CnnSpec, TimmSpec, VitSpec):
    """Every part's fields side by side, as files, flags and `api.Model.spec` have them."""

    #: Which head there is: "mae" or "classifier". The fields of absent parts mean nothing.
    kind: str = "classifier"

    @property
    def grid(self) -> tuple[int, int]:
        return self.input_size[0] // self.patch_size, self.input_size[1] // self.patch_size

    def to_dict(self) -> dict[str, Any]:
        unused = {x for x in OPTIONAL_FIELDS if getattr(self, x) == getattr(FlatSpec, x)}
        values = {name: value for name, value in vars(self).items() if name not in unused}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    def part(self, cls: Any) -> Any:
        return cls(**{field.name: getattr(self, field.name) for field in dataclasses.fields(cls)})


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to rebuild a model and feed it. Stored in every weights file."""

    backbone: VitSpec | TimmSpec | CnnSpec
    preprocessing: Preprocessing
    head: ClassifierSpec | DecoderSpec
    #: Only for reading and writing files and flags. All other code asks the parts.
    flat: FlatSpec = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, kind: str, **fields: Any) -> ModelSpec:
        """Builds and checks a spec from flat fields, as flags and files give them."""
        values: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
        flat = FlatSpec(kind=kind, **values)
        backbone = flat.part(
            TimmSpec if flat.timm_model else CnnSpec if flat.cnn_widths else VitSpec
        )
        spec = cls(backbone, flat.part(Preprocessing), flat.part(_HEADS[kind]), flat)
        if spec.is_vit:
            backbone.check(spec.preprocessing)
        if spec.has_decoder:
            _check_decoder(spec)
        spec.preprocessing.check_channels()
        _check_head(spec.classifier)
        return spec

    def changed(self, **fields: Any) -> ModelSpec:
        return self.of(**{**vars(self.flat), **fields})

    @property
    def is_vit(self) -> bool:
        return isinstance(self.backbone, VitSpec)

    @property
    def is_timm(self) -> bool:
        return isinstance(self.backbone, TimmSpec)

    @property
    def vit(self) -> VitSpec:
        assert isinstance(self.backbone, VitSpec), f"{self.backbone} is no ViT"
        return self.backbone

    @property
    def timm(self) -> TimmSpec:
        assert isinstance(self.backbone, TimmSpec), f"{self.backbone} is not timm's"
        return self.backbone

    @property
    def classifier(self) -> ClassifierSpec:
        """An MAE has one with no classes."""
        return self.head if isinstance(self.head, ClassifierSpec) else ClassifierSpec()

    @property
    def decoder(self) -> DecoderSpec:
        assert isinstance(self.head, DecoderSpec), "this is no masked autoencoder"
        return self.head

    @property
    def has_decoder(self) -> bool:
        return isinstance(self.head, DecoderSpec)

    @property
    def has_summary(self) -> bool:
        return self.classifier.pool == "summary"

    @property
    def has_bank(self) -> bool:
        return self.has_summary and self.classifier.patch_bank > 0

    @property
    def plain(self) -> ModelSpec:
        """The spec with its plain head, which timm and transformers can express."""
        if not self.has_summary:
            return self
        pool, least = "mean" if self.vit.attention_pool else None, self.classifier.plain_thresholds
        dropped = {"plain_thresholds": None, "patch_bank": 0, "normal_only": False}
        return self.changed(pool=pool, thresholds=least, **dropped)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.classifier.classes

    @property
    def multi_label(self) -> bool:
        return self.classifier.multi_label

    @property
    def regression(self) -> bool:
        return self.classifier.regression

    def in_label_units(self, outputs: Any) -> Any:
        """A regression's NumPy outputs as float64 values. Logits stay as they are."""
        mean, std = self.classifier.target_scale
        return outputs.astype("float64") * std + mean if self.regression else outputs

    @property
    def descriptor_parts(self) -> list[slice]:
        """The head's features that measure novelty.

        Of a summary they are the last token and mean patch, and then what its bank finds.
        """
        if not self.has_summary:
            return [slice(None)]
        start = self.vit.summary_parts.index((self.vit.depth, "whole")) * self.vit.embed_dim
        look = slice(start, start + 2 * self.vit.embed_dim)
        return [look, slice(self.pooled_width - ODDNESS_VALUES, None)] if self.has_bank else [look]

    # The rest are sizes of our own ViT.

    @property
    def grid(self) -> tuple[int, int]:
        height, width = self.preprocessing.input_size
        return height // self.vit.patch_size, width // self.vit.patch_size

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def visible_patches(self) -> int:
        return int(self.patches * (1 - self.decoder.mask_ratio))

    @property
    def patch_values(self) -> int:
        return self.vit.patch_size**2 * self.preprocessing.in_chans

    @property
    def pooled_width(self) -> int:
        parts = {"both": 2, "grid": GRID_SIDE**2, "summary": len(self.vit.summary_parts)}
        width = self.vit.embed_dim * parts.get(self.classifier.pool or "", 1)
        return width + self.oddest_width + ODDNESS_VALUES if self.has_bank else width

    @property
    def oddest_width(self) -> int:
        """Of the oddest tokens, which follow a summary's statistics."""
        return len(self.vit.bank_blocks) * len(ODDEST_POOLINGS) * self.vit.embed_dim


_HEADS = {"mae": DecoderSpec, "classifier": ClassifierSpec}


def _check_decoder(model: ModelSpec) -> None:
    if not model.is_vit:
        raise UserError(
            f"MAE masks the tokens of our own ViT, and this is {model.backbone}. Use a ViT, such "
            "as --model mae_vit_small_patch16 or --finetune facebook/dinov2-small; or keep this "
            "network, and pre-train it with --teacher."
        )
    if model.vit.attention_pool:
        raise UserError(
            "MAE needs a class token, and SigLIP has none. Fine-tune it as it is, or pre-train "
            "another ViT with it as --teacher."
        )
    _check_heads("decoder_", model.decoder.decoder_embed_dim, model.decoder.decoder_num_heads)
    if not 0 < model.visible_patches < model.patches:
        raise UserError(
            f"--mask_ratio {model.decoder.mask_ratio} leaves {model.visible_patches} of "
            f"{model.patches} patches visible. At least one must be visible and one masked."
        )


def _check_head(spec: ClassifierSpec) -> None:
    """These come from files, never from flags."""
    (mean, std), count = spec.target_scale, len(spec.classes)
    if not (math.isfinite(mean) and 0 < std < math.inf) or (spec.regression and count > 1):
        raise UserError("the weights do not describe one number with a finite, positive scale.")
    wanted = 1 if count == 2 and not spec.multi_label else count
    for least in filter(None, (spec.thresholds, spec.plain_thresholds)):
        given = [x for x in least if x is not None]
        may_lack = count > 2 and not spec.multi_label
        is_whole = len(least) == wanted and (may_lack or len(given) == wanted)
        if not (is_whole and all(0 <= x <= 1 for x in given)):
            raise UserError(
                f"the weights' thresholds must be {wanted} probabilities for their classes."
            )


def _check_heads(prefix: str, width: int, heads: int) -> None:
    if width % heads or width % 4:
        raise UserError(
            f"--{prefix}embed_dim {width} must be a multiple of --{prefix}num_heads {heads}, "
            "and of 4 for the sin-cos positions."
        )
