"""Choosing the model: flags and recipes first, then the starting weights, then the data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Callable, Optional, Tuple

from ..errors import UserError, did_you_mean
from .request import Request
from .settings import Settings
from .spec import CNN_WIDTHS, IMAGENET_MEAN, IMAGENET_STD, MODELS, FlatSpec, ModelSpec

Statistics = Tuple[Tuple[float, ...], Tuple[float, ...]]
Measure = Callable[[int, Optional[Tuple[int, ...]], Optional[float]], Statistics]

DEFAULT_CLASS_COUNT = 1000
#: The fields of a spec that a setting of the same name can set.
SPEC_SETTINGS = tuple(
    sorted(set(FlatSpec.__dataclass_fields__) & set(Settings.__dataclass_fields__))
)
TIMM_PREFIX = "timm:"
_SMALL_SIDE, _LEAST_TIMM_SIDE = 64, 32


@dataclass(frozen=True)
class DataFacts:
    """What planning needs to know about the training data."""

    images: int
    classes: tuple[str, ...]
    size: tuple[int, int]
    file_bands: int
    channels: int
    deep: bool
    #: The mean and standard deviation for a channel count, a band selection and a no-data value.
    measure: Measure
    #: The mean and standard deviation of the labels, if they are numbers.
    target_scale: tuple[float, float] | None = None
    pages_as_bands: bool = False
    white_level: float | None = None
    #: The images that a --selection was made from. They size the model and the batch, so that
    #: every fold of a fit is the same program.
    selected_from: int = 0


def named_model(request: Request, name: str) -> dict[str, Any]:
    """The fields of a spec that a --model settles."""
    others: dict[str, Any] = {"timm_model": "", "cnn_widths": ()}
    if name.startswith(TIMM_PREFIX):
        return {**others, "timm_model": name[len(TIMM_PREFIX) :]}
    task = request.task
    prefix = "mae_" if task == "pretrain" else ""
    if request.settings.teacher and not name.startswith(prefix):  # A student has no decoder.
        prefix = ""
    names: dict[str, Any] = {prefix + key: sizes for key, sizes in MODELS.items()}
    names["cnn"] = {"cnn_widths": CNN_WIDTHS}
    if name not in names:
        raise UserError(
            f"--model {name} is not a model for {task}.{did_you_mean(name, names)} "
            f"The models: {', '.join(names)}, and {TIMM_PREFIX}NAME for any of timm's."
        )
    return {**others, **names[name]}


def choose_spec(request: Request, start: ModelSpec | None, data: DataFacts | None) -> ModelSpec:
    s, labelled = request.settings, request.task == "finetune"
    if s.eval and start:  # Weights that are only run keep their task.
        s = dataclasses.replace(s, regression=start.regression)
    is_mae = not (labelled or s.teacher)
    source = start.flat if start else None
    given = {name: getattr(s, name) for name in SPEC_SETTINGS if getattr(s, name) is not None}
    if s.input_size:
        given["input_size"] = (s.input_size[0], s.input_size[-1])
    if s.cls_token is not None:
        given["global_pool"] = not s.cls_token
    if s.pool:
        given["global_pool"] = False
    elif "global_pool" in given:
        given["pool"] = None

    values: dict[str, Any] = {"norm_pix_loss": is_mae}
    if source:
        values.update(_inherited(source, is_mae))
    elif not s.model:
        values.update(_sized_for(data, given))
    if s.model:
        values.update(named_model(request, s.model))
    if not source and (values.get("timm_model") or values.get("cnn_widths")):
        values.update(_input_for(values["timm_model"], data))
    values.update(given)
    if not source and max(values.get("input_size", (224,))) <= _SMALL_SIDE:
        values.setdefault("crop_pct", 1.0)  # Small images are cropped to their subject already.
    _settle_channels(values, given, source, data)
    values["classes"] = _classes(s, source, data) if labelled else ()
    if not (labelled or is_mae):  # A student of features is a bare encoder.
        values.update(global_pool=False, pool=None)
    values.update(multi_label=bool(s.multi_label), regression=bool(s.regression))
    for name in ("thresholds", "plain_thresholds"):
        values[name] = getattr(source, name) if source and s.eval else None
    values["target_scale"] = _target_scale(source, data) if s.regression else FlatSpec.target_scale
    return ModelSpec.of("mae" if is_mae else "classifier", **values)


def _inherited(source: FlatSpec, is_mae: bool) -> dict[str, Any]:
    values = {name: value for name, value in vars(source).items() if name != "kind"}
    if not source.classes or is_mae:
        both = source.layer_scale and not is_mae  # DINOv2's own classifiers pool that way.
        values.update(
            global_pool=not (both or source.attention_pool), pool="both" if both else None
        )
    if source.kind != "mae" and is_mae:
        nearest = min(MODELS.values(), key=lambda m: abs(m["embed_dim"] - source.embed_dim))
        values.update({key: size for key, size in nearest.items() if key.startswith("decoder")})
        values["norm_pix_loss"] = True
    return values


def _sized_for(data: DataFacts | None, given: dict[str, Any]) -> dict[str, Any]:
    images = (data.selected_from or data.images) if data else 0
    name = "tiny" if images < 20_000 else "small" if images < 200_000 else "base"
    side = min(given.get("input_size") or (data.size if data else (224,)))
    patch = given.get("patch_size") or (16 if side >= 128 else 8 if side >= _SMALL_SIDE else 4)
    side = max(2, round(min(side, 224) / patch)) * patch
    values: dict[str, Any] = {**MODELS[f"vit_{name}_patch16"], "patch_size": patch}
    if side <= _SMALL_SIDE and name == "tiny":
        values.update(depth=6, decoder_depth=2)
    return {**values, "input_size": (side, side)}


def _input_for(timm_model: str, data: DataFacts | None) -> dict[str, Any]:
    """A convolutional network takes the images' own size, up to the one that it was made for."""
    least, most = 8, _SMALL_SIDE
    if timm_model:
        import timm

        if not timm.is_model(timm_model):
            hint = did_you_mean(timm_model, timm.list_models(), TIMM_PREFIX)
            raise UserError(f"timm {timm.__version__} has no model {timm_model}.{hint}")
        try:
            made_for = timm.get_pretrained_cfg(timm_model)
        except RuntimeError as error:
            raise UserError(f"--model {TIMM_PREFIX}{timm_model}: {error}") from error
        most = made_for.input_size[-1] if made_for else 224
        least = most if made_for and made_for.fixed_input_size else _LEAST_TIMM_SIDE
    return {"input_size": (max(least, min(most, *(data.size if data else (most,)))),) * 2}


def _settle_channels(
    values: dict[str, Any], given: dict[str, Any], source: FlatSpec | None, data: DataFacts | None
) -> None:
    if source and source.bands and "bands" not in given:
        other_files = data is not None and data.file_bands != source.file_bands
        if other_files or given.get("in_chans", source.in_chans) != source.in_chans:
            values.update(bands=None, file_bands=None)
    bands = values.get("bands")
    if "in_chans" not in given and bands:
        values["in_chans"] = len(bands)
    likely = len(given.get("mean") or given.get("std") or IMAGENET_MEAN)
    channels = values.setdefault("in_chans", data.channels if data else likely)
    if data and bands:
        values["file_bands"] = data.file_bands
    elif data and data.channels != channels and not {data.channels, channels} <= {1, 3}:
        raise UserError(
            f"the images have {data.channels} bands and the model takes {channels}. Pass "
            f"--in_chans {data.channels}, or choose bands with --bands."
        )

    if data and data.white_level:
        values["white_level"] = data.white_level
    if "mean" in given and "std" in given:
        return
    if source and source.in_chans == channels and source.bands == bands:
        if data and data.deep:
            found = data.measure(channels, bands, values.get("nodata"))
            if not _suit((source.mean, source.std), found):
                values.update(mean=given.get("mean", found[0]), std=given.get("std", found[1]))
        return
    ordinary = channels in (1, 3) and not bands and not (data and data.deep)
    mean, std = (source.mean, source.std) if source else (IMAGENET_MEAN, IMAGENET_STD)
    if data and not (ordinary and (source or channels == 3)):
        mean, std = data.measure(channels, bands, values.get("nodata"))
    elif len(mean) != channels:
        mean, std = ((sum(side) / len(side),) * channels for side in (mean, std))
    values.update(mean=given.get("mean", mean), std=given.get("std", std))


def _suit(had: Statistics, found: Statistics) -> bool:
    """Whether values with the `found` means and deviations keep their contrast under `had`."""
    return all(
        abs(new_mean - mean) <= 2 * std and 0.25 < new_std / std < 4
        for mean, std, new_mean, new_std in zip(*had, *found)
    )


def _target_scale(source: FlatSpec | None, data: DataFacts | None) -> tuple[float, float]:
    """The starting weights' scale stands while it suits the labels, so that their head does too."""
    had = source.target_scale if source and source.regression else None
    found = data.target_scale if data else None
    if had and found and not _suit((had[:1], had[1:]), (found[:1], found[1:])):
        return found
    return had or found or FlatSpec.target_scale


def _classes(s: Settings, source: FlatSpec | None, data: DataFacts | None) -> tuple[str, ...]:
    if s.regression:
        if s.nb_classes not in (None, 1):
            raise UserError(
                f"--nb_classes is {s.nb_classes}, but --regression predicts one number."
            )
        return (
            data.classes if data else source.classes if source and source.regression else ("value",)
        )
    if source and source.regression:
        source = None
    if data is None:
        if source and source.classes and s.nb_classes in (None, len(source.classes)):
            return source.classes
        return tuple(str(index) for index in range(s.nb_classes or DEFAULT_CLASS_COUNT))
    count = len(data.classes)
    if s.nb_classes not in (None, count):
        raise UserError(
            f"--nb_classes is {s.nb_classes}, but the data has {count} classes "
            f"({', '.join(data.classes[:5])}{', ...' if count > 5 else ''}). Leave it out."
        )
    if count < 2 and not s.multi_label:
        raise UserError(f"a classifier needs two classes or more, and the data has {count}.")
    return data.classes
