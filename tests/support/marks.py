"""Noise with coloured squares at known places, and small networks that have learnt them."""

import functools

import numpy as np
import torch
from torch.nn import functional as F

from ipumae.core.models import build
from ipumae.util.config.spec import ModelSpec

SIZE, SIDE = (24, 32), 6
_VIT = {"patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2}
_DINOV2 = {**_VIT, "global_pool": False, "registers": 2, "layer_scale": True}
_TIMM_VIT = '{"patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2}'
NETWORKS = {
    "mean": _VIT,
    "cls": {**_VIT, "global_pool": False},
    "both": {**_DINOV2, "pool": "both", "gated_mlp": True},
    "grid": {**_DINOV2, "pool": "grid"},
    "cnn": {"cnn_widths": (8, 16)},
    "timm_cnn": {"timm_model": "test_resnet"},
    "timm_vit": {"timm_model": "test_vit", "timm_args": _TIMM_VIT},
}
_HEADS = {
    "one": {"classes": ("none", "blue", "red")},
    "several": {"classes": ("red", "blue"), "multi_label": True},
    "number": {"classes": ("brightness",), "regression": True},
}
_RED, _GREEN, _BLUE = np.eye(3) * 255
_COLOURS = {
    "one": [(None, _BLUE, _RED), (None, _GREEN)],
    "several": [(None, _RED), (None, _BLUE)],
    "number": [(None, 0, 255), (None, _GREEN)],
}


def marked(count, task, seed):
    """Pixels, the corners [N, 2, 2] of two squares, and labels.

    "one": the first square is absent, blue or red. "number": it is absent (0), dark (-1) or bright
    (1). The second is then green or absent. "several": the first may be red, and the second blue.
    """
    rng = np.random.default_rng(seed)
    pixels = rng.integers(90, 166, (count, *SIZE, 3), np.uint8)
    room = np.subtract(SIZE, SIDE)
    first = rng.integers(0, room, (count, 2))
    places = np.stack([first, (first + room // 2) % room], axis=1)
    choices = _COLOURS[task]
    kinds = rng.integers(0, [len(x) for x in choices], (count, 2))
    for image, corners, kind in zip(pixels, places, kinds):
        for (top, left), colours, which in zip(corners, choices, kind):
            if which:
                image[top : top + SIDE, left : left + SIDE] = colours[which]
    labels = {"one": kinds[:, 0], "several": kinds, "number": np.take([0, -1, 1], kinds[:, :1])}
    return pixels, places, labels[task]


@functools.lru_cache(maxsize=None)
def trained(name, task):
    fields = {"input_size": SIZE, "crop_pct": 1.0, **NETWORKS[name], **_HEADS[task]}
    network = build(ModelSpec.of("classifier", **fields)).train()
    optimizer = torch.optim.Adam(network.parameters(), 4e-3)
    loss = {"one": F.cross_entropy, "several": F.binary_cross_entropy_with_logits}
    for step in range(60):
        pixels, _, labels = marked(12, task, step)
        logits = network.logits()({"images": torch.from_numpy(pixels)})
        targets = torch.tensor(labels, dtype=torch.long if task == "one" else torch.float32)
        optimizer.zero_grad()
        loss.get(task, F.mse_loss)(logits, targets).backward()
        optimizer.step()
    return network.eval()


def peaks_on(maps, corners):
    """The share of maps that are highest within a pixel of their square. Chance is 0.08."""
    peaks = np.stack(np.unravel_index(maps.reshape(len(maps), -1).argmax(1), SIZE), axis=1)
    return ((peaks >= corners - 1) & (peaks <= corners + SIDE)).all(1).mean()
