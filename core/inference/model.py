"""Trained weights with their preprocessing: the Python API, which the commands also use."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import logging
from typing import Any, Callable, Generator, Iterable, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...util.config.inference import (
    IPU_ONLY,
    Embedding,
    Reconstructing,
    Running,
    check,
    refuse_several,
)
from ...util.config.spec import FlatSpec
from ...util.data.images import BadImage, Reader
from ...util.data.sources import Choices, Images, Samples, given_images
from ...util.errors import UserError
from ...util.process.launch import Launch
from ...util.process.ranks import Ranks
from ...util.report.pictures import masked_pixels, rebuild, reconstruction_picture
from ...util.tracking.counter import counting
from ..backends.choice import choose_device
from ..evaluation.reconstruction import are_8_bit, evenly_spaced
from ..evaluation.runner import Rows, Runner, refuse_if_none_read
from ..models import build
from ..models.backbone import Backbone
from ..models.program import Program
from ..models.vit.mae import MaskedAutoencoder
from ..weights import adapt, load_weights
from .placement import inference_backend
from .predictions import Embeddings, Predictions, Reconstructions, Result

R = TypeVar("R", Predictions, Embeddings)
# In deviations from the mean. Real pixels stay far below; 0-to-255 floats and -9999 do not.
_IMPLAUSIBLE = 300
log = logging.getLogger("ipumae")


class Model:
    """Made by `load`. Each call that takes `images` holds the device only until it returns."""

    #: The architecture and the preprocessing.
    spec: FlatSpec
    #: The torch module, in float32, with timm's parameter names. Changes to it count everywhere.
    network: Backbone

    def __init__(self, reference: str, settings: Running) -> None:
        request, launch = choose_device(settings.request())
        if request.settings.device == "ipu":
            refuse_several(launch)
        else:
            device = request.settings.device
            request.without(IPU_ONLY, f"it applies to the IPU, and the device is {device}")
        self._reference, self._settings, self._request = reference, settings, request
        self._ranks = Ranks(Launch(local_rank=launch.local_rank))
        weights = load_weights(reference)
        spec, tensors = settings.applied_to(weights.spec), weights.tensors
        if spec.preprocessing.input_size != weights.spec.preprocessing.input_size:
            tensors = adapt(weights, spec, seed=0)
        self.network = build(spec, tensors).eval()
        self.spec = self.network.spec.flat

    def __repr__(self) -> str:
        return f"Model({self._reference!r}, {self.spec.kind}, {len(self.classes)} classes)"

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty for an MAE or a bare encoder."""
        return self.spec.classes

    def predict(self, images: Images) -> Predictions:
        """Each image's probability of each class."""
        return _joined(self.predict_batches(images), "probabilities")

    def predict_batches(self, images: Images) -> Generator[Predictions, None, None]:
        """`predict`, a batch at a time."""
        program = self._classifier(self._twin()).logits()
        return self._results(images, program, self._predictions)

    def embed(self, images: Images, pool: str = "mean") -> Embeddings:
        """Features of the whole, unmasked image: the patches' "mean", or the "cls" token."""
        return _joined(self.embed_batches(images, pool), "features")

    def embed_batches(
        self, images: Images, pool: str = "mean"
    ) -> Generator[Embeddings, None, None]:
        """`embed`, a batch at a time."""
        program = _features(self._twin(), pool)
        return self._results(images, program, lambda x, rows: Embeddings(**vars(x), features=rows))

    def reconstruct(
        self, images: Images, count: int = 8, mask_ratio: float | None = None, seed: int = 0
    ) -> Reconstructions:
        """Mask and rebuild up to `count` of the images, evenly spaced among them."""
        asked = check(Reconstructing, count=count, mask_ratio=mask_ratio, seed=seed)
        network = self._twin(mask_ratio=asked.mask_ratio or self.spec.mask_ratio)
        spec = network.spec.flat
        if not isinstance(network, MaskedAutoencoder):
            raise UserError(
                f"{self._reference} has no decoder to reconstruct with. Give the weights of a "
                "pre-training run, or a whole MAE such as facebook/vit-mae-base; these serve for "
                f"{'predict and ' if self.classes else ''}embed."
            )
        samples = self._given(images)
        places = evenly_spaced(len(samples), asked.count)
        samples = samples.subset(places)
        plain = are_8_bit(samples, self._settings.max_pixels)
        reader = self._reader("uint8" if plain else "float32")
        parts, inputs = zip(*self._run(samples, network.predictions(), reader, asked.seed))
        pixels, order = (np.concatenate([x[name] for x in inputs]) for name in ("images", "order"))
        predicted = np.concatenate([part.outputs for part in parts])
        shown = np.concatenate([part.indices for part in parts])
        return Reconstructions(
            paths=[samples.name(index) for index in shown],
            indices=places[shown],
            unreadable=[complaint for part in parts for complaint in part.unreadable],
            original=pixels.astype(np.float32) / (255 if pixels.dtype == np.uint8 else 1),
            rebuilt=rebuild(spec, pixels, order, predicted),
            masked=masked_pixels(spec, order),
            picture=reconstruction_picture(spec, pixels, order, predicted),
        )

    def preprocess(self, images: Images) -> Tensor:
        """[N, H, W, C] for `logits` and `features`, which normalise it. Every image must load."""
        samples, reader, rows = self._given(images), self._reader(), []
        for index in range(len(samples)):
            try:
                rows.append(reader.evaluation(samples.read(index)))
            except (BadImage, OSError) as error:
                raise UserError(f"cannot use {samples.name(index)}: {error}") from error
        return torch.from_numpy(np.stack(rows))

    def logits(self, pixels: Tensor) -> Tensor:
        """[N, classes], in plain torch: on `network`'s device, and with gradients."""
        return self._classifier(self.network).logits()({"images": pixels})

    def features(self, pixels: Tensor, pool: str = "mean") -> Tensor:
        """[N, width], in plain torch: on `network`'s device, and with gradients."""
        return _features(self.network, pool)({"images": pixels})

    def _given(self, images: Images) -> Samples:
        return given_images(images, self.spec.nodata, Choices.of(self._settings))

    def _classifier(self, network: Backbone) -> Backbone:
        if not self.classes:
            kind = "a masked autoencoder" if self.spec.kind == "mae" else "a bare encoder"
            raise UserError(
                f"{self._reference} is {kind}, and has no classes to predict. Train a classifier "
                f"with `ipumae finetune --finetune {self._reference} --data_path LABELLED`, or "
                "get features with embed."
            )
        return network

    def _twin(self, **changes: Any) -> Backbone:
        """A network over the same memory, for a backend to move, halve and mark as it needs."""
        shared = {id(p): nn.Parameter(p.data.cpu(), False) for p in self.network.parameters()}
        twin = copy.deepcopy(self.network, shared).cpu()
        twin.spec = twin.spec.changed(**changes)
        return twin

    def _reader(self, pixel_type: str = "float32") -> Reader:
        """Each file is read as training would read its kind, whatever the other files are."""
        s = self._settings
        pixel_type = s.pixel_type or pixel_type
        return Reader(self.spec, pixel_type, s.max_pixels, s.fast_decode, not s.pixel_type)

    def _predictions(self, result: Result, logits: np.ndarray) -> Predictions:
        values = torch.from_numpy(logits)
        shares = values.sigmoid() if self.spec.multi_label else values.softmax(1)
        return Predictions(**vars(result), classes=self.classes, probabilities=shares.numpy())

    def _results(
        self, images: Images, program: Program, finish: Callable[[Result, np.ndarray], R]
    ) -> Generator[R, None, None]:
        samples = self._given(images)
        for rows, _ in self._run(samples, program, self._reader()):
            paths = [samples.name(index) for index in rows.indices]
            yield finish(Result(paths, rows.indices, rows.unreadable), rows.outputs)

    def _run(
        self, samples: Samples, program: Program, reader: Reader, seed: int = 0
    ) -> Generator[tuple[Rows, dict[str, np.ndarray]], None, None]:
        """Each batch's usable rows, and the program's inputs for them."""
        backend = inference_backend(self._request, self.network.spec, self._ranks)
        weights = {name: values.cpu() for name, values in self.network.state_dict().items()}
        unreadable: list[str] = []
        doubted = False
        with backend.in_use(), counting(len(samples)) as advance:
            runner = Runner(backend, program, reader, seed)
            for rows, batch in runner.with_inputs(samples, weights):
                rows = _finite(rows, samples, backend.precision)
                used = np.isin(batch["sample"].numpy(), rows.indices)
                inputs = {name: batch[name].numpy()[used] for name in program.inputs}
                doubted = doubted or self._doubt(samples, rows.indices, inputs["images"])
                runner.report(rows.unreadable)
                unreadable += rows.unreadable
                advance(len(rows.indices) + len(rows.unreadable))
                yield rows, inputs
        refuse_if_none_read(len(samples), unreadable)

    def _doubt(self, samples: Samples, indices: np.ndarray, images: np.ndarray) -> bool:
        """Warn of the first image whose values are on another scale than the weights expect."""
        if images.dtype == np.uint8:
            return False
        mean, std = np.array(self.spec.mean), np.array(self.spec.std)
        least, most = min(0, *(mean - _IMPLAUSIBLE * std)), max(2, *(mean + _IMPLAUSIBLE * std))
        for index, pixels in zip(indices, images):
            low, high = pixels.min(), pixels.max()
            if low < least or high > most:
                log.warning(
                    f"{samples.name(index)} has values from {low:g} to {high:g}, far outside what "
                    f"the weights expect (about {mean.mean():.3g}), and later images may too. If "
                    "one marks missing data, pass --nodata; else scale them as in training."
                )
                return True
        return False


def _features(network: Backbone, pool: str) -> Program:
    return network.features(check(Embedding, pool=pool).pool)


def _finite(rows: Rows, samples: Samples, precision: str) -> Rows:
    good = np.isfinite(rows.outputs).all(axis=tuple(range(1, rows.outputs.ndim)))
    remedy = "try --precision fp32" if precision == "fp16" else "check its values and the weights"
    reason = f"the model's output for it is not finite; {remedy}"
    complaints = [f"{samples.name(index)}: {reason}" for index in rows.indices[~good]]
    return Rows(rows.indices[good], rows.outputs[good], rows.unreadable + complaints)


def _joined(batches: Iterable[R], values: str) -> R:
    parts = list(batches)
    whole: dict[str, Any] = {}
    for name in ("paths", "unreadable"):
        whole[name] = list(itertools.chain.from_iterable(getattr(part, name) for part in parts))
    for name in ("indices", values):
        whole[name] = np.concatenate([getattr(part, name) for part in parts])
    return dataclasses.replace(parts[0], **whole)
