"""The settings of running trained weights: flags of three commands, and keywords in Python."""

from dataclasses import dataclass
from typing import Any, Optional, Tuple

from ..errors import UserError
from .fields import fields_of, setting
from .operating_point import THRESHOLD_HELP
from .request import Request
from .settings import (
    DEVICES,
    MAX_PIXELS,
    NOT_NEGATIVE,
    PAGES,
    POSITIVE,
    PRECISIONS,
    Ints,
    ReadingSettings,
    Settings,
)
from .spec import ModelSpec

IPU_ONLY = "ipus replica ipu_model cache_dir"
CASCADE_HELP = "with a fit's student: the images that it is least sure of go to its teacher"
LABELS_HELP = "your own labels. An image that has one there keeps it"


@dataclass(frozen=True)
class Feeding:
    """Images. What is unset comes from the weights."""

    input_size: Ints = setting(None, "one side, or height and width", count=(1, 2), within=POSITIVE)
    crop_pct: Optional[float] = setting(
        None, "share of the image that the centre crop keeps, 1 for no crop", within="(0, 1]"
    )
    bands: Ints = setting(None, "bands to read from each file, counted from 0", within=NOT_NEGATIVE)
    pages_as_bands: Optional[bool] = setting(None, PAGES)
    nodata: Optional[float] = setting(None, "pixel value that marks no data, as NaN always does")
    pixel_type: Optional[str] = setting(
        None,
        "the type that all files are resized in; else each one's own depth",
        choices=("uint8", "float32"),
    )
    fast_decode: bool = setting(True, "decode a JPEG at the smallest scale that covers the input")
    max_pixels: int = setting(MAX_PIXELS, "leave out an image larger than this", within=POSITIVE)

    def applied_to(self, spec: ModelSpec) -> ModelSpec:
        changes: dict = {"crop_pct": self.crop_pct, "nodata": self.nodata}
        changes["pages_as_bands"] = self.pages_as_bands
        changes = {name: value for name, value in changes.items() if value is not None}
        if self.input_size:
            changes["input_size"] = (self.input_size[0], self.input_size[-1])
        if self.bands:
            channels = spec.preprocessing.in_chans
            if len(self.bands) != channels:
                raise UserError(
                    f"--bands selects {len(self.bands)} bands, and these weights take "
                    f"{channels}. Give one band for each channel."
                )
            changes.update(bands=self.bands, file_bands=None)
        return spec.changed(**changes)


@dataclass(frozen=True)
class Placement:
    """Device."""

    device: str = setting(
        "auto", "auto is the IPU, else CUDA, else an Apple GPU or the CPU", choices=DEVICES
    )
    precision: str = setting(
        "auto",
        "auto is fp32, whose results do not move with the batch size. It also takes the features "
        "that a fit has stored in 16 bits",
        choices=PRECISIONS,
    )
    kernels: str = setting(
        "auto",
        "auto uses our own CPU code for long jobs, where it is faster than torch's",
        choices=("auto", "torch"),
    )
    batch_size: Optional[int] = setting(
        None, "images at a time on one replica; else by the device", within=POSITIVE
    )
    num_workers: Optional[int] = setting(
        None, "most loader processes; else by the free cores", within=NOT_NEGATIVE
    )
    timeout: float = setting(1800.0, "seconds to wait for a silent worker or rank", within=POSITIVE)
    ipus: Optional[int] = setting(None, "IPUs in one replica; else planned", within=POSITIVE)
    replica: Optional[int] = setting(None, "replicas on the IPU; else one", within=POSITIVE)
    ipu_model: bool = setting(False, "run on the IPU Model simulator")
    cache_dir: Optional[str] = setting(None, "the IPU's compilation cache; else under ~/.cache")

    def request(self) -> Request:
        """These settings as a training request, so that the same rules choose and refuse."""
        fields = fields_of(Placement)
        given = {n: getattr(self, n) for n, f in fields.items() if getattr(self, n) != f.default}
        return Request("finetune", Settings(**given), frozenset(given), asked=frozenset(given))


@dataclass(frozen=True)
class Running(Feeding, ReadingSettings, Placement):
    """All that loading a model takes."""


@dataclass(frozen=True)
class Deciding:
    """Decisions."""

    threshold: Optional[Tuple[str, ...]] = setting(None, THRESHOLD_HELP, repeats=True)


@dataclass(frozen=True)
class Predicting(Deciding):
    """Predictions."""

    labels: Optional[str] = setting(None, LABELS_HELP)
    per: Optional[str] = setting(
        None, "one answer for each value of this column of the table, or for each folder"
    )
    cascade: bool = setting(False, CASCADE_HELP)
    top_k: int = setting(1, "classes to list for each image, the likeliest first", within=POSITIVE)
    all_classes: bool = setting(False, "add a column with each class's probability")
    heatmaps: Optional[str] = setting(
        None, "a folder for pictures of where each prediction's evidence lies"
    )
    sort_into: Optional[str] = setting(
        None, "a folder for a link to each image, under its class, _unsure or _unfamiliar"
    )
    bom: bool = setting(False, "start with a byte-order mark, which Excel needs beyond ASCII")


@dataclass(frozen=True)
class Embedding:
    """Features."""

    pool: str = setting(
        "mean",
        "the patches' mean or the class token, after the final norm",
        choices=("mean", "cls"),
    )


@dataclass(frozen=True)
class Reconstructing:
    """Picture."""

    count: int = setting(8, "most images to draw, evenly spaced over the data", within="[1, 256]")
    mask_ratio: Optional[float] = setting(
        None, "share of patches that are hidden; else as in training", within="(0, 1)"
    )
    seed: int = setting(0, "seed of the masks", within="[0, 4294967296)")


def check(cls: type, **values: Any) -> Any:
    """An instance of `cls` from Python's keywords, held to the rules of its flags."""
    fields = fields_of(cls)
    if name := min(values.keys() - fields.keys(), default=None):
        raise UserError(f"unknown setting {name!r}. The settings: {', '.join(fields)}.")
    return cls(**{name: fields[name].read(value, name) for name, value in values.items()})
