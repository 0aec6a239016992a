"""Where in an image the evidence for an output lies.

At the input of every linear and convolutional layer, a place's evidence is its gradient times its
difference from the image's mean place. That is added up over the layers, and a place that speaks
against the output on the whole gets none. One layer would not do: the last has too few places in a
CNN, and in a ViT a class token has by then drawn the evidence out of the patches. A network that is
certain has almost no gradient where the evidence is, so the same is added for a faded copy of the
image.
"""

from __future__ import annotations

import math
from typing import Any, Sequence, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..label_kinds import kind_for
from ..models.backbone import Backbone

_PIXELS_AT_ONCE = 4 * 224 * 224  # The backward pass keeps every layer's input.
_BEYOND = 1.25
_CONTRASTS = (1, 0.25)
_BLUR = 1 / 32  # A standard deviation, as a share of the image's side.


def heatmaps(
    network: Backbone, pixels: np.ndarray | Tensor, outputs: Sequence[int] | np.ndarray
) -> np.ndarray:
    """float32 [N, H, W] from 0 to 1, for pixels [N, H, W, C] and one output's index for each.

    It runs on the network's own device. A map is all 0 where no place matters more than another.
    """
    if network.spec.classifier.normal_only:  # Its head holds its limit.
        limit = math.exp(-float(network.get_parameter("head.bias")[1].detach()))
        return oddness_maps(network, pixels, [limit] * len(pixels))
    images = torch.as_tensor(pixels)
    chosen = torch.as_tensor(np.array(outputs, np.int64))
    device, was_training = next(network.parameters()).device, network.training
    maps = np.zeros(images.shape[:3], np.float32)
    step = max(1, _PIXELS_AT_ONCE // math.prod(images.shape[1:3]))
    network.eval()
    try:
        for part in (slice(start, start + step) for start in range(0, len(images), step)):
            x = images[part].to(device).float() / (1 if images.is_floating_point() else 255)
            copies = (torch.lerp(x.mean((1, 2), keepdim=True), x, share) for share in _CONTRASTS)
            found = [_evidence(network, copy, chosen[part].to(device)) for copy in copies]
            maps[part] = _from_0_to_1(_blurred(torch.stack(found).sum(0).cpu()).relu()).numpy()
    finally:
        network.train(was_training)
    return maps


@torch.no_grad()
def oddness_maps(network: Any, pixels: np.ndarray | Tensor, limits: Sequence[float]) -> np.ndarray:
    """As `heatmaps`, by a patch bank. 0 is a usual patch, and 1 lies beyond the image's limit."""
    images, device = torch.as_tensor(pixels), next(network.parameters()).device
    step = max(1, _PIXELS_AT_ONCE // math.prod(images.shape[1:3]))
    oddness = torch.cat([network.oddness(part.to(device)).cpu() for part in images.split(step)])
    brightest = torch.maximum(oddness.amax((1, 2)), _BEYOND * torch.as_tensor(limits).float())
    shares = ((oddness - 1) / (brightest - 1).clamp(min=1e-3)[:, None, None]).clamp(0, 1)
    return F.interpolate(shares[:, None] ** 2, images.shape[1:3], mode="bilinear")[:, 0].numpy()


def _evidence(network: Backbone, images: Tensor, chosen: Tensor) -> Tensor:
    size = images.shape[1], images.shape[2]
    by_grid: dict[torch.Size, Tensor] = {}

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        x = inputs[0]
        planes = _planes(network, layer, x.detach())
        if planes is None or len(planes) != len(images) or not x.requires_grad:
            return None
        difference = planes - planes.mean((2, 3), keepdim=True)

        def add(gradient: Tensor) -> None:
            slopes = cast(Tensor, _planes(network, layer, gradient))
            found = (difference * slopes).sum(1, keepdim=True)
            # What lowers a number explains it as much as what raises it.
            found = found if kind_for(network.spec).has_probabilities else found.abs()
            by_grid[found.shape] = found + by_grid.get(found.shape, 0)

        x = x.clone()  # So that the gradient is this layer's alone.
        x.register_hook(add)
        return (x, *inputs[1:])

    layers = [x for x in network.modules() if isinstance(x, (nn.Linear, nn.Conv2d))]
    hooks = [layer.register_forward_pre_hook(watch) for layer in layers]
    try:
        with torch.inference_mode(False), torch.enable_grad():
            images = images.clone().requires_grad_()
            logits = network.logits()({"images": images})
            torch.autograd.grad(_score(network, logits, chosen.clone()[:, None]).sum(), images)
    finally:
        for hook in hooks:
            hook.remove()
    total = torch.zeros(len(images), *size, device=images.device)
    for found in by_grid.values():  # Each place's evidence is spread over its pixels.
        total += F.interpolate(found, size, mode="bilinear")[:, 0] * found[0].numel()
    return total


def _score(network: Backbone, logits: Tensor, chosen: Tensor) -> Tensor:
    """A class's log odds, or a number itself."""
    own = logits.gather(1, chosen)[:, 0]
    if not kind_for(network.spec).is_exclusive or logits.shape[1] == 1:
        return own
    return own - logits.scatter(1, chosen, -math.inf).logsumexp(1)


def _planes(network: Backbone, layer: nn.Module, x: Tensor) -> Tensor | None:
    """A layer's input as [N, width, down, across], if its places cover the image."""
    height, width = network.spec.preprocessing.input_size
    if x.ndim == 3:
        if network.spec.is_vit:
            down, across = network.spec.grid
            if x.shape[1] < down * across:
                return None
        else:
            count = x.shape[1] - getattr(getattr(network, "model", None), "num_prefix_tokens", 0)
            down = round(math.sqrt(max(count, 0) * height / width))
            if not down or count % down:
                return None
            across = count // down
        return x[:, -down * across :].transpose(1, 2).unflatten(2, (down, across))
    if x.ndim != 4:
        return None
    planes = x if isinstance(layer, nn.Conv2d) else x.permute(0, 3, 1, 2)
    down, across = planes.shape[2:]
    # Strides round each side by up to one place.
    return planes if abs(down * width - across * height) <= height + width else None


def _blurred(maps: Tensor) -> Tensor:
    def weights(side: int) -> Tensor:
        places = torch.arange(side) / (side * _BLUR)
        return (-0.5 * (places[:, None] - places) ** 2).softmax(1)

    return weights(maps.shape[1]) @ maps @ weights(maps.shape[2]).T


def _from_0_to_1(maps: Tensor) -> Tensor:
    maps = maps - maps.amin((1, 2), keepdim=True)
    return (maps / maps.amax((1, 2), keepdim=True)).nan_to_num(0.0)
