"""timm's policies, colour jitter and erasing, made repeatable and fit for any depth."""

from __future__ import annotations

import contextlib
import logging
import random
import re
import threading
from functools import partial
from typing import Any, Callable, Iterator

import numpy as np

from ...config.settings import AugmentSettings
from ...errors import UserError
from ..images.pixels import in_pixel_units
from ..images.reader import Reader
from .warp import WARPS

log = logging.getLogger("ipumae")

# timm passes over a part that it cannot parse, so a misspelt policy would run as another one.
_NUMBER = r"\d+(\.\d*)?"
_POLICY = re.compile(
    rf"rand(-((m|n|mmax|inc)\d+|(mstd|p){_NUMBER}|t(weights|3aw|3a)))*"
    rf"|augmix(-([mwdb]\d+|(mstd|a){_NUMBER}))*"
    rf"|(v0r?|originalr?|3a)(-mstd{_NUMBER})?"
)
_GLOBAL_GENERATORS = threading.RLock()


class Policy:
    """RandAugment, colour jitter and random erasing. timm is imported only if one is on."""

    def __init__(self, reader: Reader, settings: AugmentSettings) -> None:
        spec = reader.spec
        self._mean, self._std = np.array([spec.mean, spec.std], np.float32)
        has_colour = reader.pixel_type == "uint8" and spec.in_chans in (1, 3)
        self._auto = self._jitter = self._eraser = None
        left_out: list[str] = []
        if settings.aa.lower() not in ("", "none"):
            self._auto, left_out = _auto_augment(settings.aa, reader, has_colour)
        if settings.color_jitter and has_colour:
            from torchvision.transforms import ColorJitter

            self._jitter = ColorJitter(*[settings.color_jitter] * 3)
        elif settings.color_jitter:
            left_out.append("--color_jitter")
        if settings.reprob:
            from timm.data.random_erasing import RandomErasing

            self._eraser = RandomErasing(
                1.0, mode=settings.remode, max_count=settings.recount, device="cpu"
            )
        if left_out:
            log.info(
                f"Pixels are {spec.in_chans}-channel {reader.pixel_type}, so colour operations "
                f"that need 8-bit grey or RGB are left out: {', '.join(left_out)}."
            )

    def distort(self, view: np.ndarray, seed: int) -> np.ndarray:
        if self._auto is None and self._jitter is None:
            return view
        # An array or a Pillow image: each operation converts it only if it needs the other form.
        image: Any = view
        if self._auto is not None:
            with _seeded(seed, random.getstate, random.seed, random.setstate), _seeded_numpy(seed):
                image = self._auto(image)
        if self._jitter is not None:
            with _seeded_torch(seed):
                image = self._jitter(_as_pillow(image))
        return _as_array(image)

    def erase(self, view: np.ndarray, seed: int) -> None:
        assert self._eraser is not None
        with _seeded(seed, random.getstate, random.seed, random.setstate), _seeded_torch(seed):
            self._eraser(_Normalised(view, self._mean, self._std))


def _auto_augment(name: str, reader: Reader, has_colour: bool) -> tuple[Any, list[str]]:
    """timm's transform with our geometry in it, and the names of the operations left out."""
    if not _POLICY.fullmatch(name):
        raise UserError(
            f"--aa {name!r} is not a timm policy. Use none, RandAugment such as "
            "rand-m9-mstd0.5-inc1, AutoAugment (v0, v0r, original, originalr, 3a), or AugMix "
            "such as augmix-m5-w4-d2."
        )
    from PIL import Image
    from timm.data import auto_augment

    spec = reader.spec
    fill = in_pixel_units(np.array(spec.mean), np.dtype(reader.pixel_type))
    options = {
        "translate_const": int(0.45 * min(spec.input_size)),
        "img_mean": tuple(fill.tolist()),
        "interpolation": Image.Resampling[spec.interpolation.upper()],
    }
    if name.startswith("augmix"):
        if not has_colour:
            raise UserError(
                f"--aa {name} blends 8-bit grey or RGB pictures, and these pixels are "
                f"{spec.in_chans}-channel {reader.pixel_type}. Use a rand-... policy or none."
            )
        mix = auto_augment.augment_and_mix_transform(name, {**options, "translate_pct": 0.3})
        if mix.alpha <= 0 or mix.width < 1:
            raise UserError(f"--aa {name}: AugMix's a and w must be above 0.")
        return partial(_on_pillow, mix), []
    if name.startswith("rand"):
        transform = auto_augment.rand_augment_transform(name, options)
        operations = transform.ops
        if transform.choice_weights is not None and transform.num_layers > len(operations):
            raise UserError(f"--aa {name} has only {len(operations)} operations. Lower its n.")
    else:
        transform = auto_augment.auto_augment_transform(name, options)
        operations = [operation for pair in transform.policy for operation in pair]
    left_out = set()
    for operation in operations:
        if operation.name in WARPS:
            operation.aug_fn = partial(_on_array, WARPS[operation.name])
            operation.kwargs = {"fill": fill, "interpolation": spec.interpolation}
        elif has_colour:
            operation.aug_fn = partial(_on_pillow, operation.aug_fn)
        else:
            # It keeps its place in the draw, so geometry is as frequent as the policy means.
            operation.prob, operation.aug_fn = 0.0, _unchanged
            left_out.add(operation.name.replace("Increasing", ""))
    return transform, sorted(left_out)


def _on_pillow(function: Callable[..., Any], image: Any, *args: Any, **kwargs: Any) -> Any:
    return function(_as_pillow(image), *args, **kwargs)


def _on_array(function: Callable[..., Any], image: Any, *args: Any, **kwargs: Any) -> Any:
    return function(_as_array(image), *args, **kwargs)


def _unchanged(image: Any, *args: Any, **kwargs: Any) -> Any:
    return image


def _as_pillow(image: Any) -> Any:
    from PIL import Image

    if not isinstance(image, np.ndarray):
        return image
    return Image.fromarray(image[:, :, 0] if image.shape[2] == 1 else image)


def _as_array(image: Any) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image
    return np.array(image).reshape(image.height, image.width, -1)


class _Normalised:
    """A proxy for the normalised [C, H, W] tensor that timm erases. Only a box is converted."""

    def __init__(self, view: np.ndarray, mean: np.ndarray, std: np.ndarray) -> None:
        import torch

        self.dtype = torch.float32
        self._planes, self._mean, self._std = view.transpose(2, 0, 1), mean, std

    def size(self) -> tuple[int, ...]:
        return self._planes.shape

    def __setitem__(self, box: Any, noise: Any) -> None:
        values = noise.numpy() * self._std[:, None, None] + self._mean[:, None, None]
        for plane, value in zip(self._planes[box], in_pixel_units(values, self._planes.dtype)):
            plane[...] = value


@contextlib.contextmanager
def _seeded(
    seed: int, save: Callable[[], Any], start: Callable[[int], Any], restore: Callable[[Any], Any]
) -> Iterator[None]:
    """Seed a global generator for this block, since timm and torchvision draw from those."""
    with _GLOBAL_GENERATORS:
        state = save()
        start(seed)
        try:
            yield
        finally:
            restore(state)


def _seeded_numpy(seed: int) -> contextlib.AbstractContextManager[None]:
    return _seeded(seed, np.random.get_state, np.random.seed, np.random.set_state)


def _seeded_torch(seed: int) -> contextlib.AbstractContextManager[None]:
    from torch import default_generator as cpu  # torch.manual_seed would also seed every GPU.

    return _seeded(seed, cpu.get_state, cpu.manual_seed, cpu.set_state)
