"""Trained weights with their preprocessing: the Python API."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Any, Generator, Iterable, Mapping, Sequence, TypeVar, Union

import numpy as np
import torch
from torch import Tensor

from ...util.config.inference import Deciding, Embedding, Predicting, Reconstructing, Running, check
from ...util.config.operating_point import read_thresholds
from ...util.config.spec import FlatSpec
from ...util.data.choices import Choices
from ...util.data.codecs.picture import BadImage
from ...util.data.folders.storage import FileSamples
from ...util.data.pile import Pile
from ...util.data.python_inputs import Images
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.report.pictures import masked_pixels, rebuild, reconstruction_picture
from ...util.tracking.counter import counting
from ..evaluation.reconstruction import are_8_bit, evenly_spaced
from ..evaluation.runner import none_read
from ..models.backbone import Backbone
from ..models.vit.mae import MaskedAutoencoder
from .cascade import Cascade
from .combining import groups_of, per_group, with_known
from .engine import Engine, Source, Task
from .known import Known
from .predictions import Embeddings, Heatmaps, Predictions, Reconstructions, Result, Values, joined

R = TypeVar("R", bound=Result)
Threshold = Union[None, float, str, Mapping[str, float]]
log = logging.getLogger("ipumae")


class Model:
    """Made by `load`. Each call that takes `images` holds the device only until it returns."""

    #: The architecture and the preprocessing.
    spec: FlatSpec

    def __init__(self, reference: str, settings: Running) -> None:
        self._engine = Engine(reference, settings)
        self.spec = self._engine.spec.flat

    def __repr__(self) -> str:
        gives = "regression" if self.spec.regression else f"{len(self.classes)} classes"
        return f"Model({self._engine.reference!r}, {self.spec.kind}, {gives})"

    @property
    def network(self) -> Backbone:
        """The torch module, in float32, with timm's parameter names. Changes to it count."""
        return self._engine.network

    @network.setter
    def network(self, network: Backbone) -> None:
        self._engine.network = network

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty for an MAE or a bare encoder. For regression, the name of the one output."""
        return self.spec.classes

    def predict(
        self,
        images: Images,
        threshold: Threshold = None,
        labels: str | os.PathLike[str] | None = None,
        per: str | None = None,
        cascade: bool = False,
    ) -> Predictions | Values:
        """Each image's probability of each class, or for regression weights its value.

        `threshold` replaces the weights' own. It is by class, as in {"defect": 0.1}; or one number,
        for the second of two classes or for each of several labels. An image that has a label in
        the table `labels` keeps it. `per` gives one answer for each value of a column, or folder.
        With `cascade`, a fit's student hands its least sure images to its teacher.
        """
        if not (labels or per):
            return joined(list(self.predict_batches(images, threshold, cascade)))
        check(Predicting, labels=labels, per=per)
        engine, choices = self._engine, Choices.of(self._engine.settings, shared=True)
        engine.check_combinable("per" if per else "labels")
        is_path = isinstance(images, (str, os.PathLike))
        pile = Pile.open(os.fspath(images), choices) if is_path else Pile(engine.given(images))  # type: ignore[arg-type]
        known = Known.read(os.fspath(labels), pile.samples, engine, choices) if labels else None
        if per and not (is_path or isinstance(pile.samples, FileSamples)):
            raise UserError("per needs a folder, a table or paths, and these images are no files.")
        groups = groups_of(pile, per) if per else None
        said: Any = joined(list(self.predict_batches(pile.samples, threshold, cascade)))
        said = with_known(said, known) if known else said
        return per_group(said, *groups) if groups else said

    def predict_batches(
        self, images: Images, threshold: Threshold = None, cascade: bool = False
    ) -> Generator[Predictions | Values, None, None]:
        """`predict`, a batch at a time."""
        asked = read_thresholds(check(Deciding, threshold=threshold).threshold)
        task: Any = Cascade(self._engine, asked) if cascade else self._engine.predicting(asked)
        return self._batches(task, images)

    def embed(self, images: Images, pool: str = "mean") -> Embeddings:
        """Features of the whole, unmasked image: the patches' "mean", or the "cls" token."""
        return joined(list(self.embed_batches(images, pool)))

    def embed_batches(
        self, images: Images, pool: str = "mean"
    ) -> Generator[Embeddings, None, None]:
        """`embed`, a batch at a time."""
        return self._batches(self._engine.embedding(pool), images)

    def heatmaps(self, images: Images, label: str | None = None) -> Heatmaps:
        """Where the evidence lies for each image's prediction, or for the class `label`."""
        return joined(list(self._batches(self._engine.mapping(label=label), images)))

    def reconstruct(
        self, images: Images, count: int = 8, mask_ratio: float | None = None, seed: int = 0
    ) -> Reconstructions:
        """Mask and rebuild up to `count` of the images, evenly spaced among them."""
        engine = self._engine
        asked = check(Reconstructing, count=count, mask_ratio=mask_ratio, seed=seed)
        network = engine.network_view(mask_ratio=asked.mask_ratio or self.spec.mask_ratio)
        spec = network.spec
        if not isinstance(network, MaskedAutoencoder):
            raise UserError(
                f"{engine.reference} has no decoder to reconstruct with. Give the weights of a "
                "pre-training run, or a whole MAE such as facebook/vit-mae-base; these serve for "
                f"{'predict and ' if self.classes else ''}embed."
            )
        samples = engine.given(images)
        places = evenly_spaced(len(samples), asked.count)
        samples = samples.subset(places)
        plain = are_8_bit(samples, engine.settings.max_pixels)
        reader = engine.reader("uint8" if plain else "float32")
        batches = engine.run(samples, network.predictions(), reader, asked.seed, keep=True)
        results, outputs, inputs = zip(*batches)
        shown = joined(list(_reported(results, len(samples))))
        pixels, order = (np.concatenate([x[name] for x in inputs]) for name in ("images", "order"))
        predicted = np.concatenate(outputs)
        return Reconstructions(
            paths=shown.paths,
            indices=places[shown.indices],
            unreadable=shown.unreadable,
            original=pixels.astype(np.float32) / (255 if pixels.dtype == np.uint8 else 1),
            rebuilt=rebuild(spec, pixels, order, predicted),
            masked=masked_pixels(spec, order),
            picture=reconstruction_picture(spec, pixels, order, predicted),
        )

    def preprocess(self, images: Images) -> Tensor:
        """[N, H, W, C] for `logits` and `features`, which normalise it. Every image must load."""
        samples, reader, rows = self._engine.given(images), self._engine.reader(), []
        for index in range(len(samples)):
            try:
                rows.append(reader.evaluation(samples.read(index)))
            except (BadImage, OSError) as error:
                raise UserError(f"cannot use {samples.name(index)}: {error}") from error
        return torch.from_numpy(np.stack(rows))

    def logits(self, pixels: Tensor) -> Tensor:
        """[N, classes], in plain torch: on `network`'s device, and with gradients.

        For regression weights, float64 [N, 1] in the labels' units.
        """
        outputs = self._engine.classifier(self.network).logits()({"images": pixels})
        mean, std = self.spec.target_scale
        return outputs.double() * std + mean if self.spec.regression else outputs

    def features(self, pixels: Tensor, pool: str = "mean") -> Tensor:
        """[N, width], in plain torch: on `network`'s device, and with gradients."""
        return self.network.features(check(Embedding, pool=pool).pool)({"images": pixels})

    def _batches(self, task: Task[R], images: Images) -> Generator[R, None, None]:
        in_memory = isinstance(images, Sequence) or hasattr(images, "__array__")
        source: Source
        if isinstance(images, Iterable) and not in_memory:
            source = iter(images)
        else:
            source = self._engine.given(images)
        with contextlib.closing(task(source)) as batches:
            yield from _reported(batches, len(source) if isinstance(source, Samples) else 0)


def _reported(batches: Iterable[R], total: int) -> Generator[R, None, None]:
    """With progress and warnings. It is an error if no image could be used."""
    used, left_out, first = 0, 0, ""
    with counting(total) as advance:
        for batch in batches:
            for complaint in batch.unreadable:
                log.warning(f"Left out: {complaint}")
                left_out, first = left_out + 1, first or complaint
            used += len(batch)
            advance(len(batch) + len(batch.unreadable))
            yield batch
    if not used:
        raise none_read(left_out, first)
