"""Weights at work on images, a batch at a time. The commands and the Python API both use it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
from typing import Any, Callable, Dict, Generator, Iterator, TypeVar, Union

import numpy as np
import torch
from torch import nn

from ...util.config.inference import IPU_ONLY, Embedding, Running, check
from ...util.config.operating_point import Asked, with_thresholds
from ...util.config.request import Request
from ...util.config.settings import MAX_PIXELS
from ...util.config.spec import ODDNESS_VALUES, ModelSpec
from ...util.data.choices import Choices
from ...util.data.images.reader import IMPLAUSIBLE, Reader
from ...util.data.python_inputs import Images, given_images
from ...util.data.samples import Samples
from ...util.errors import UserError, did_you_mean
from ...util.process.launch import Launch
from ...util.process.ranks import Ranks
from ...util.tracking.log import quietly
from ..backends.choice import choose_device
from ..backends.protocol import Tensors
from ..evaluation.heatmaps import heatmaps, oddness_maps
from ..evaluation.runner import Rows
from ..features.frozen_model import FrozenModel, in_fastest_precision
from ..label_kinds import class_kind_for
from ..models import build, outline
from ..models.backbone import Backbone
from ..models.program import Batch, Program, is_under
from ..weights import Weights, adapt, load_weights
from ..weights.decision import decided
from ..weights.limits import STATUSES
from .predictions import ANOMALY_COLUMNS, Embeddings, Heatmaps, Predictions, Result, Values
from .stored_outputs import StoredOutputs

R = TypeVar("R")
Arrays = Dict[str, np.ndarray]
#: An iterator's images are taken only as they are needed.
Source = Union[Samples, Iterator[Any]]
#: From images to this rank's batches of results.
Task = Callable[[Source], Generator[R, None, None]]
NOT_FINITE = "the model's output for it is not finite"
_MOST_BATCHES_OF_PATHS = 256
log = logging.getLogger("ipumae")


class Engine:
    """Runs weights on images. Without `ranks` it works alone, even under a launcher."""

    def __init__(self, reference: str, settings: Running, ranks: Ranks | None = None) -> None:
        request, launch = choose_device(settings.request())
        device = request.settings.device
        if device != "ipu":
            request.without(IPU_ONLY, f"it applies to the IPU, and the device is {device}")
        elif launch.size > 1:
            raise UserError(
                f"on the IPU, weights run in one process, and the launcher started {launch.size}. "
                "Start one, and pass --replica to use more IPUs."
            )
        self.reference, self.settings, self.request = reference, settings, request
        self.ranks = ranks or Ranks(Launch(local_rank=launch.local_rank))
        weights = load_weights(reference)
        spec, tensors = settings.applied_to(weights.spec), weights.tensors
        if spec.preprocessing.input_size != weights.spec.preprocessing.input_size:
            tensors = adapt(weights, spec, seed=0)
        #: What the file says of them, with only the head's tensors.
        self.stored = dataclasses.replace(weights, tensors=_head_tensors(weights))
        self.network = _holding(spec, tensors).eval()
        self.spec, self.fed, self.limits = spec, spec.preprocessing, weights.limits
        own, fed = weights.spec.preprocessing, self.fed
        if self.limits and (fed.input_size, fed.crop_pct) != (own.input_size, own.crop_pct):
            if spec.classifier.normal_only:
                raise UserError(f"the limit of {reference} holds only for its own size and crop.")
            log.info("There is no status: its limits hold for the weights' own size and crop.")
            self.limits = None
        #: The images of a job that is run in parts, so that each part gets the same kernels.
        self.job_size = 0

    def predicting(self, threshold: Asked = None) -> Task[Predictions | Values]:
        return self.deciding(self.deciding_spec(threshold))

    def deciding(self, spec: ModelSpec) -> Task[Predictions | Values]:
        """By the thresholds of `spec`."""
        finish, program = functools.partial(self._predicted, spec), self._deciding()
        return lambda source: (finish(*batch) for batch in self._outputs(source, program))

    def embedding(self, pool: str) -> Task[Embeddings]:
        program = self.network_view().features(check(Embedding, pool=pool).pool)
        return lambda source: (
            Embeddings(**vars(x), features=y) for x, y, _ in self.run(source, program)
        )

    def mapping(self, threshold: Asked = None, label: str | None = None) -> Task[Heatmaps]:
        """The evidence for `label`. Else that for the answer, or the spot that is too odd."""
        spec, program = self.deciding_spec(threshold), self._deciding()
        classes = self.spec.classes
        if label is not None and label not in classes:
            raise UserError(f"there is no class {label!r}.{did_you_mean(str(label), classes)}")
        # The backward pass runs in plain torch, so beside the IPU it runs on the host.
        network = self.network_view().eval()
        on_gpu = self.request.settings.device == "cuda"

        def batches(source: Source) -> Generator[Heatmaps, None, None]:
            for result, outputs, inputs in self.run(source, program, keep=True):
                predicted = self._predicted(spec, result, outputs, inputs)
                pixels, maps = inputs["images"], np.zeros(inputs["images"].shape[:3], np.float32)
                explained = _explained(predicted, label)
                network.to("cuda" if on_gpu else "cpu")
                if label is None and len(odd := self._odd_spots(predicted, outputs)):
                    maps[list(odd)] = oddness_maps(network, pixels[list(odd)], [*odd.values()])
                    explained[list(odd)] = False
                rows, chosen = np.nonzero(explained)
                step = max(1, len(pixels))  # Several labels an image take no more memory than one.
                for part in (slice(n, n + step) for n in range(0, len(rows), step)):
                    found = heatmaps(network, pixels[rows[part]], chosen[part])
                    for row, one in zip(rows[part], found):
                        maps[row] = np.maximum(maps[row], one)
                yield Heatmaps(**vars(result), maps=maps, pixels=pixels, predictions=predicted)

        return batches

    def _odd_spots(self, said: Predictions | Values, outputs: np.ndarray) -> dict[int, float]:
        """By row, the limit of each image whose oddness is beyond that."""
        if not (self.limits and self.limits.most_oddness):
            return {}
        labels = torch.from_numpy(said.label_indices) if isinstance(said, Predictions) else None
        descriptors = torch.from_numpy(outputs[:, len(self.spec.classes) :])
        of_sure = bool(self.limits.most_sure_oddness)
        excess = self.limits.excess_oddness(descriptors, labels, of_sure).numpy()
        limits = np.exp(outputs[:, -ODDNESS_VALUES] - excess)
        return {row: limits[row] for row in np.flatnonzero(excess > 0).tolist()}

    def _outputs(
        self, source: Source, program: Program
    ) -> Generator[tuple[Result, np.ndarray, Arrays], None, None]:
        """Of the deciding program: from the store, as far as that has the features."""
        stored = self._stored(source, self.request) if isinstance(source, Samples) else None
        if not stored and self.settings.precision == "auto":
            fastest = in_fastest_precision(self.request.changed(half=None))
            stored = self._stored(source, fastest) if isinstance(source, Samples) else None
        rest = stored.samples.subset(stored.missing) if stored else source
        with contextlib.closing(self.run(rest, program)) as batches:
            if not stored:
                yield from batches
                return
            log.info(f"The features of {len(stored.indices):,} images are stored.")
            computed = ((result, outputs) for result, outputs, _ in batches)
            for result, outputs in stored.merged(computed if len(stored.missing) else ()):
                yield result, outputs, {}

    def _stored(self, samples: Samples, request: Request) -> StoredOutputs | None:
        """Only a fit stores features. They lack timm's descriptors, and an image's own size."""
        s = self.settings
        is_enough = self.limits and not (self.spec.is_timm or self.spec.classifier.normal_only)
        if not is_enough or self.ranks.size > 1 or s.max_pixels < MAX_PIXELS:
            return None
        with quietly():
            model = FrozenModel(request, self.ranks, self._weights())
        model.reader = Reader(self.fed, s.pixel_type or "uint8", s.max_pixels, s.fast_decode)
        return StoredOutputs.find(model.extractor.store, model.weights, samples)

    def _weights(self) -> Weights:
        """As they are now: the API's user may have changed the network."""
        tensors = {name: values.cpu() for name, values in self.network.state_dict().items()}
        return Weights(self.network.spec, tensors)

    def _deciding(self) -> Program:
        network = self.classifier(self.network_view())
        return (
            network.describing().logits_and(network.descriptor) if self.limits else network.logits()
        )

    def check_combinable(self, flag: str) -> None:
        if self.spec.classifier.normal_only:
            raise UserError(
                f"{flag} is refused: an anomaly's score and place are one image's own, and no "
                "group or given label has them. To total the answers, use count."
            )

    def deciding_spec(self, threshold: Asked) -> ModelSpec:
        """With the caller's thresholds in place of the weights' own."""
        return with_thresholds(self.classifier(self.network).spec, threshold)

    def classifier(self, network: Backbone) -> Backbone:
        if not network.spec.classes:
            kind = "a masked autoencoder" if self.spec.has_decoder else "a bare encoder"
            raise UserError(
                f"{self.reference} is {kind}, and has no classes to predict. Train a classifier "
                f"with `ipumae finetune --finetune {self.reference} --data_path LABELLED`, or "
                "get features with embed."
            )
        return network

    def network_view(self, **changes: Any) -> Backbone:
        """A network over the same memory, for a backend to move, halve and mark as it needs."""
        shared = {id(p): nn.Parameter(p.data.cpu(), False) for p in self.network.parameters()}
        view = copy.deepcopy(self.network, shared).cpu()
        view.spec = view.spec.changed(**changes)
        return view

    def reader(self, pixel_type: str = "float32") -> Reader:
        """Each file is read as training would read its kind, whatever the other files are."""
        s = self.settings
        pixel_type = s.pixel_type or pixel_type
        return Reader(self.fed, pixel_type, s.max_pixels, s.fast_decode, not s.pixel_type)

    def given(self, images: Images, start: int = 0) -> Samples:
        return given_images(images, self.fed.nodata, Choices.of(self.settings), start)

    def identity(self) -> dict[str, str]:
        """What a result depends on, beside its image and float32 rounding."""
        weights = hashlib.sha256(repr(sorted(self.spec.flat.to_dict().items())).encode())
        for _, values in sorted(self.network.state_dict().items()):
            weights.update(values.cpu().contiguous().numpy().data)
        if self.limits:
            weights.update(repr(self.limits.to_dict()).encode())
        s = self.settings
        reading = (s.pixel_type, s.max_pixels, s.fast_decode)
        return {
            "weights or preprocessing": weights.hexdigest()[:32],
            "decoding flags": repr(reading),
            "--precision": s.precision.replace("auto", "fp32"),
        }

    def run(
        self,
        source: Source,
        program: Program,
        reader: Reader | None = None,
        seed: int = 0,
        keep: bool = False,
    ) -> Generator[tuple[Result, np.ndarray, Arrays], None, None]:
        """This rank's batches: the usable images, their outputs and, with `keep`, their inputs."""
        model = FrozenModel(self.request, self.ranks, self._weights())
        model.reader, doubted = reader or self.reader(), False
        images = max(self.job_size, len(source) if isinstance(source, Samples) else 0)

        def look(samples: Samples, batch: Batch) -> Arrays:
            nonlocal doubted
            doubted = doubted or self._doubt(samples, batch)
            kept = {x: batch[x].numpy().copy() for x in ("sample", *program.inputs * keep)}
            if self.spec.classifier.normal_only:
                kept["sizes"] = _sizes(model.reader, samples, kept["sample"])
            return kept

        with model.running(program, images, seed) as runner, runner.holding(model.weights.tensors):
            for start, samples in self._chunks(source, runner.evaluator.rows):
                batches = runner.run(samples, functools.partial(look, samples))
                with contextlib.closing(batches):
                    for rows, kept in batches:
                        rows = _finite(rows, samples, model.backend.precision)
                        used = np.isin(kept.pop("sample"), rows.indices)
                        paths = [samples.name(index) for index in rows.indices]
                        result = Result(paths, rows.indices + start, rows.unreadable)
                        yield result, rows.outputs, {n: x[used] for n, x in kept.items()}

    def _chunks(self, source: Source, batch: int) -> Iterator[tuple[int, Samples]]:
        """Each with its first image's place. Paths take no room, and many keep workers busy."""
        if isinstance(source, Samples):
            yield 0, source
            return
        start, batches = 0, 1
        while items := list(itertools.islice(source, batch)):
            while len(items) < batches * batch and _are_paths(items[-batch:]):
                more = list(itertools.islice(source, batch))
                if not more:
                    break
                items += more
            yield start, self.given(items, start)
            start, batches = start + len(items), min(4 * batches, _MOST_BATCHES_OF_PATHS)
        if not start:
            raise UserError("there are no images: the iterator is empty.")

    def _predicted(
        self, spec: ModelSpec, result: Result, outputs: np.ndarray, kept: Arrays
    ) -> Predictions | Values:
        outputs, descriptors = np.split(outputs, [len(spec.classes)], axis=1)
        outputs = spec.in_label_units(outputs)
        tensors = decided(spec, self.limits, *map(torch.from_numpy, (outputs, descriptors)))
        found = {name: x.numpy() for name, x in tensors.items()}
        status = [STATUSES[n] for n in found["status"]] if self.limits else None
        if "probabilities" not in found:
            low, high = (found.get(f"value_{end}") for end in ("low", "high"))
            if low is not None and high is not None:
                low, high = low[:, 0], high[:, 0]
            return Values(**vars(result), values=outputs[:, 0], status=status, low=low, high=high)
        anomalies: Any = {name: found[name] for name in ANOMALY_COLUMNS if name in found}
        for axis, name in enumerate(("anomaly_y", "anomaly_x")) if anomalies else ():
            zoom = kept["sizes"][:, axis] / self.fed.input_size[axis]
            anomalies[name] = (found[name] * zoom).astype(np.int64)
        return Predictions(
            **vars(result),
            **anomalies,
            classes=spec.classes,
            probabilities=found["probabilities"],
            thresholds=spec.classifier.thresholds,
            kind=class_kind_for(spec),
            status=status,
        )

    def _doubt(self, samples: Samples, batch: Batch) -> bool:
        """Warn of the first image that has a few values far beyond what the weights expect."""
        images = batch["images"].numpy()
        if images.dtype == np.uint8:
            return False
        mean, std = np.array(self.fed.mean), np.array(self.fed.std)
        least, most = min(0, *(mean - IMPLAUSIBLE * std)), max(2, *(mean + IMPLAUSIBLE * std))
        for index, pixels in zip(batch["sample"].tolist(), images):
            low, high = (pixels.min(), pixels.max()) if index >= 0 else (0, 0)
            if low < least or high > most:
                log.warning(
                    f"{samples.name(index)} has values from {low:g} to {high:g}, far outside what "
                    f"the weights expect (about {mean.mean():.3g}), and later images may too. If "
                    "one marks missing data, pass --nodata; else scale them as in training."
                )
                return True
        return False


def _sizes(reader: Reader, samples: Samples, indices: np.ndarray) -> np.ndarray:
    """[images, 2]: the height and width of each upright image. An index of -1 is padding."""
    sizes = np.zeros((len(indices), 2))
    for row in np.flatnonzero(indices >= 0):
        header = reader.open(samples.read(int(indices[row]))).header
        sizes[row] = header.height, header.width
    return sizes


def _head_tensors(weights: Weights) -> Tensors:
    parts = outline(weights.spec).head_parts()
    return {name: values for name, values in weights.tensors.items() if is_under(name, parts)}


def _holding(spec: ModelSpec, tensors: Tensors) -> Backbone:
    """As `build`, which would spend seconds on a large ViT's random start."""
    if not spec.is_vit:
        return build(spec, tensors)
    network = outline(spec)
    for name, values in tensors.items():
        owner, _, leaf = name.rpartition(".")
        own = nn.Parameter(values.clone(), network.get_parameter(name).requires_grad)
        setattr(network.get_submodule(owner), leaf, own)
    return network


def _are_paths(items: list[Any]) -> bool:
    return all(isinstance(item, (str, os.PathLike)) for item in items)


def _explained(predicted: Predictions | Values, label: str | None) -> np.ndarray:
    """bool [N, outputs]: what each image's map shows."""
    if isinstance(predicted, Values):
        return np.ones((len(predicted), 1), bool)
    if label is not None:
        return np.tile([name == label for name in predicted.classes], (len(predicted), 1))
    first = predicted.label_indices[:, None] == np.arange(len(predicted.classes))
    if predicted.kind.is_exclusive:
        return first
    given = predicted.given()
    return np.where(given.any(1, keepdims=True), given, first)


def _finite(rows: Rows, samples: Samples, precision: str) -> Rows:
    good = np.isfinite(rows.outputs).all(axis=tuple(range(1, rows.outputs.ndim)))
    remedy = "try --precision fp32" if precision == "fp16" else "check its values and the weights"
    complaints = [f"{samples.name(n)}: {NOT_FINITE}; {remedy}" for n in rows.indices[~good]]
    return Rows(rows.indices[good], rows.outputs[good], rows.unreadable + complaints)
