"""Whether left and right decide the label, as with arrows, letters or an offset."""

from __future__ import annotations

import numpy as np

from ..label_kinds import kind_of
from .neighbours import nearest

_DIRECTIONS = 16
#: A mirror image could be a real one if it is at most this much further from the others.
_PLAUSIBLE = 1.3
#: Of all the images or of a class, the share that mirroring must harm; and by how many errors.
_SHARE, _CLEARLY = 0.4, 3.0


def mirroring_misleads(images: np.ndarray, labels: np.ndarray) -> bool:
    """Whether mirror images pass for real images of another label. They are [N, H, W, C]."""
    if len(images) < 4:
        return False
    mirrored = images[:, :, ::-1]
    return any(_harms(view(images), view(mirrored), labels) for view in (_pixels, _edges))


def _pixels(images: np.ndarray) -> np.ndarray:
    return (images - images.mean((1, 2), keepdims=True)).reshape(len(images), -1)


def _edges(images: np.ndarray) -> np.ndarray:
    """How much contrast faces each direction, wherever in the image it lies."""
    down, across = (
        (x[:, 1:, 1:] + x[:, 1:, :-1] + x[:, :-1, 1:] + x[:, :-1, :-1]).reshape(len(x), -1)
        for x in np.gradient(images.mean(3), axis=(1, 2))
    )
    angles, energy = np.arctan2(down, across), np.square(np.square(down) + np.square(across))
    directions = np.arange(_DIRECTIONS) * 2 * np.pi / _DIRECTIONS
    found = np.stack([(energy * np.cos(angles - x).clip(0) ** 32).sum(1) for x in directions], 1)
    return np.sqrt(found / found.sum(1, keepdims=True).clip(1e-30))


def _harms(own: np.ndarray, mirrored: np.ndarray, labels: np.ndarray) -> bool:
    rows = np.arange(len(own))

    def judged(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distance to the nearest other image, and whether that has the same label."""
        distances, others = nearest(queries, own, 2)
        place = (others[:, 0] == rows).astype(int)
        said = labels[others[rows, place]]
        return distances[rows, place], kind_of(labels).agree(said, labels)

    (distance, is_right), (mirrored_distance, stays_right) = judged(own), judged(mirrored)
    is_plausible = mirrored_distance <= _PLAUSIBLE * distance
    harm = (is_right & ~stays_right & is_plausible).astype(int) - (~is_right & stays_right)
    classes = np.unique(labels, axis=0, return_inverse=True)[1].reshape(-1)

    def is_harmed(part: np.ndarray) -> bool:
        return part.mean() > _SHARE and part.sum() > _CLEARLY * np.sqrt(np.abs(part).sum())

    # Mirroring swaps two classes, such as b and d, so it harms both.
    return is_harmed(harm) or sum(is_harmed(harm[classes == n]) for n in np.unique(classes)) > 1
