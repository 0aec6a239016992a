"""Any weights as a source of features: fed the whole image, and giving all that a head may use."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from ...util.config.architecture import DataFacts, Statistics, choose_spec
from ...util.config.request import Request
from ...util.config.spec import ModelSpec, Preprocessing
from ..label_kinds.one_class import OneClass
from ..models import build, outline
from ..weights import Weights, adapt
from ..weights.weights_file import with_plain_head

#: A longer image is squeezed to this many times its height, so that its short side keeps detail.
_MOST_ASPECT = 4
_STRIDE = 8
#: What an image's oddness weighs in its view, beside all of its oddest tokens.
_ODDNESS_WEIGHT = 0.1


def as_source(
    start: Weights | None,
    request: Request,
    facts: DataFacts,
    scale: float = 1,
    stretch: bool = False,
) -> Weights:
    """`start` as a feature extractor, or else a random --model. `scale` shrinks the input.

    DINOv2 takes the images in their own proportions, and with `stretch` any published start does.
    """
    s, start = request.settings, start and with_plain_head(start)
    asked = request.changed(crop_pct=1.0)
    if start:
        fed = start.spec.preprocessing
        if facts.channels != fed.in_chans and not {facts.channels, fed.in_chans} <= {1, 3}:
            asked = asked.changed(in_chans=facts.channels)
        if start.published and not s.input_size:
            stretch = stretch or (start.spec.is_vit and bool(start.spec.vit.layer_scale))
            asked = asked.changed(input_size=_size(start.spec, facts.size, scale, stretch))
    spec = choose_spec(asked, start.spec if start else None, with_rounded_statistics(facts))
    # Some of timm's networks lose a hidden layer with their last class.
    spec = spec.changed(classes=() if spec.is_vit else ("0", "1"), **OneClass().flags)
    spec = spec.changed(pool="summary" if spec.is_vit else None)
    outline(spec.changed(classes=("0", "1"))).check_linear_head("fit")
    if start is None:
        return Weights(spec, dict(build(spec, seed=s.seed).state_dict()))
    return dataclasses.replace(start, spec=spec, tensors=adapt(start, spec, s.seed))


def thumbnail_preprocessing(request: Request, facts: DataFacts) -> Preprocessing:
    asked = request.changed(model="cnn", input_size=None, crop_pct=1.0)
    return choose_spec(asked, None, with_rounded_statistics(facts)).preprocessing


def with_rounded_statistics(facts: DataFacts) -> DataFacts:
    """Rounds the pixel statistics, so that a few more labels keep the stored features valid."""

    def measure(*arguments: Any) -> Statistics:
        means, stds = facts.measure(*arguments)
        stds = tuple(2.0 ** round(math.log2(std)) for std in stds)
        return tuple(round(mean / std) * std for mean, std in zip(means, stds)), stds

    return dataclasses.replace(facts, measure=measure)


def _size(
    made_for: ModelSpec, images: tuple[int, int], scale: float, stretch: bool
) -> tuple[int, int]:
    """As many pixels as the weights were made for."""
    sides = [scale * side for side in made_for.preprocessing.input_size]
    if stretch and (made_for.is_vit or images[0] != images[1]):
        widening = math.sqrt(min(_MOST_ASPECT, max(1 / _MOST_ASPECT, images[1] / images[0])))
        sides = [math.sqrt(math.prod(sides)) * factor for factor in (1 / widening, widening)]
    elif scale == 1:
        return made_for.preprocessing.input_size
    unit = made_for.vit.patch_size if made_for.is_vit else _STRIDE
    height, width = (max(2, round(side / unit)) * unit for side in sides)
    return height, width


def halved_size(spec: ModelSpec) -> tuple[int, int]:
    return _size(spec, spec.preprocessing.input_size, 0.5, stretch=False)


def part_weights(spec: ModelSpec) -> list[np.ndarray]:
    """The views, as weights of the features: a whole summary, its last block, and its oddest.

    In the first, the last block counts double, and the two extremes count as one statistic.
    """
    if not spec.has_summary:
        return [np.ones(1)]
    parts, last = spec.vit.summary_parts, spec.vit.depth
    whole = [(1 + (block == last)) / (1 + (name in ("max", "min"))) for block, name in parts]
    final = [float(block == last and name in ("whole", "mean")) for block, name in parts]
    views = [np.repeat(weights, spec.vit.embed_dim) for weights in (whole, final)]
    if not spec.has_bank:
        return views
    oddest = np.r_[np.ones(spec.oddest_width), _ODDNESS_WEIGHT * spec.oddest_width, 0, 0]
    return [*(np.r_[x, 0 * oddest] for x in views), np.r_[0 * views[0], oddest]]


def descriptors_in(features: np.ndarray, spec: ModelSpec) -> np.ndarray:
    return np.hstack([features[:, part] for part in spec.descriptor_parts])


def plain_columns(spec: ModelSpec) -> slice:
    """The part of a summary that its plain head reads."""
    part = (spec.vit.depth, "mean" if spec.plain.classifier.pool else "whole")
    start = spec.vit.summary_parts.index(part) * spec.vit.embed_dim
    return slice(start, start + spec.vit.embed_dim)


def with_summary(trained: Weights) -> Weights | None:
    """The same classifier, reading its features from a summary. None if that lacks them."""
    if not trained.spec.is_vit:
        return None
    spec = trained.spec.changed(pool="summary")
    if spec.plain != trained.spec:
        return None
    plain = {f"plain_head.{x}": trained.tensors[f"head.{x}"] for x in ("weight", "bias")}
    weight = torch.zeros(len(spec.classes), spec.pooled_width)
    weight[:, plain_columns(spec)] = trained.tensors["head.weight"]
    tensors = {**trained.tensors, **plain, "head.weight": weight}
    return dataclasses.replace(trained, spec=spec, tensors=tensors)
