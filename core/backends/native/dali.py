"""`--dali`: NVIDIA DALI decodes, crops and flips JPEGs, by the boxes that our workers draw."""

from __future__ import annotations

import importlib
import logging
from functools import partial
from typing import Any, Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ....util.config.batch import cores_of_a_rank
from ....util.data.batches.collate import TrainingCollater
from ....util.data.batches.crops import CROP, JPEG, JPEG_BYTES
from ....util.data.batches.sampler import Key
from ....util.data.codecs.picture import BadImage
from ....util.errors import UserError
from ...planning.plan import Plan
from ..protocol import Tensors
from .gpu_memory import OutOfGpuMemory
from .transfers import Uploader, sent_to

log = logging.getLogger("ipumae")
#: These work on decoded pixels in the workers, which then never see any.
_ON_THE_HOST = "rot90 shift tone cutout aa color_jitter reprob mixup cutmix cutmix_minmax"
#: Images in one run of the pipeline, which holds each at its full size.
_MOST_IMAGES = 256


def check_dali(plan: Plan) -> None:
    s, fed = plan.settings, plan.spec.preprocessing
    unsuited = [f"--{x}" for x in _ON_THE_HOST.split() if getattr(s, x) not in (None, 0, "none")]
    if unsuited:
        raise UserError(
            f"--dali only crops and flips, and this run also has {', '.join(unsuited)}. Turn "
            "those off, or leave --dali out."
        )
    if s.pixel_type != "uint8" or fed.in_chans != 3 or fed.bands or fed.nodata is not None:
        raise UserError("--dali gives 8-bit RGB pixels, with no --bands or --nodata. Leave it out.")
    try:
        importlib.import_module("nvidia.dali")
    except ImportError as error:
        raise UserError(
            f"--dali needs NVIDIA DALI, which cannot be imported ({error}). Install the "
            "nvidia-dali package for your CUDA version, or leave --dali out."
        ) from error


class DaliDecoder:
    """Completes the batches of a `CropCollater`, which must come in the order of `batches`."""

    def __init__(
        self, whole: TrainingCollater, batches: Iterable[Sequence[Key]], uploader: Uploader | None
    ) -> None:
        self.whole, self.batches, self.uploader = whole, iter(batches), uploader
        self.pipeline, self.has_warned = self._built(), False

    def __call__(self, batch: Tensors) -> Tensors:
        keys, batch = next(self.batches), dict(batch)
        crops, jpegs, lengths = (batch.pop(name).numpy() for name in (CROP, JPEG, JPEG_BYTES))
        samples, images = batch["sample"].tolist(), batch.pop("images")

        def file(row: int) -> np.ndarray:
            if lengths[row]:
                return jpegs[row, : lengths[row]]
            return np.frombuffer(self.whole.samples.read(samples[row]), np.uint8)

        decode = partial(self._decode, file, crops, images)
        try:
            return self._sent(batch, decode)
        except OutOfGpuMemory:
            raise
        except (RuntimeError, BadImage, OSError) as error:
            if not self.has_warned:
                reason = " ".join(str(error).split())[:300]
                log.warning(f"Batches that DALI cannot decode are loaded without it: {reason}")
            self.pipeline, self.has_warned = self._built(), True  # An error ends a pipeline.
            return self._sent(self.whole(keys), lambda _: None)

    def _sent(self, batch: Tensors, decode: Callable[[Tensors], None]) -> Tensors:
        if self.uploader:
            return self.uploader.send(batch, decode)
        decode(batch)
        return batch

    def _decode(
        self, file: Callable[[int], np.ndarray], crops: np.ndarray, decoded: Tensor, batch: Tensors
    ) -> None:
        """`decoded` has the images that the workers decoded. Only those are sent."""
        feed: Any = importlib.import_module("nvidia.dali.plugin.pytorch").feed_ndarray
        device = self.uploader.device if self.uploader else decoded.device
        images = batch["images"] = torch.empty_like(decoded, device=device)
        wanted, others = np.flatnonzero(crops[:, 2]), np.flatnonzero(crops[:, 2] == 0)
        if len(others):
            images[others.tolist()] = sent_to(device, decoded[others.tolist()])
        for start in range(0, len(wanted), _MOST_IMAGES):
            rows = wanted[start : start + _MOST_IMAGES]
            (views,) = self.pipeline.run(files=list(map(file, rows)), crops=crops[rows])
            pixels = images.new_empty(len(rows), *images.shape[1:])
            # DALI copies on a stream of its own, and the memory may be the last chunk's.
            if images.is_cuda:
                torch.cuda.current_stream().synchronize()
            images[torch.from_numpy(rows)] = feed(views.as_tensor(), pixels)

    def _built(self) -> Any:
        dali: Any = importlib.import_module("nvidia.dali")
        fn, fed = dali.fn, self.whole.reader.spec
        filters = {"bicubic": dali.types.INTERP_CUBIC, "bilinear": dali.types.INTERP_LINEAR}
        pipeline = dali.Pipeline(
            _MOST_IMAGES,
            num_threads=max(1, min(8, cores_of_a_rank())),
            device_id=self.uploader.device.index if self.uploader else None,
            prefetch_queue_depth=1,
        )
        with pipeline:
            files, crops = (fn.external_source(name=name) for name in ("files", "crops"))
            parts = fn.decoders.image_slice(
                files,
                crops[0:2],
                crops[2:4],
                axis_names="HW",
                normalized_anchor=False,
                normalized_shape=False,
                device="mixed" if self.uploader else "cpu",
            )
            views = fn.resize(parts, size=fed.input_size, interp_type=filters[fed.interpolation])
            pipeline.set_outputs(fn.flip(views, horizontal=crops[4], vertical=crops[5]))
        pipeline.build()
        return pipeline
