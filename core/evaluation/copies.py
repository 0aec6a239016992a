"""Images that must stay on one side of a split: copies, near copies and variants of one photo."""

from __future__ import annotations

import math
import os
import re
from typing import Sequence

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from ..label_kinds import kind_of
from .neighbours import nearest

#: Near copies correlate this well, and the next image is at least twice as far.
_CORRELATION_AT_A_GAP, _GAP = 0.8, 0.5
#: Frames that drift leave no gap. They correlate this well, at this share of the usual distance.
_CORRELATION, _NEAR = 0.95, 0.15
_DISTANCES_HELD, _LEAST_NEIGHBOURS, _REFERENCES = 1 << 22, 64, 256
#: A turned copy correlates this well, at this share of the nearest upright image's distance.
_TURNED_CORRELATION, _TURNED_GAP, _TURNED_SIDE = 0.98, 0.25, 16
_MANY, _DIMENSIONS = 4000, 512
#: Roboflow names each variant of `img5.jpg` so.
_VARIANT = re.compile(r"(.+_[a-z]{3,4})\.rf\.\w+\.\w+", re.IGNORECASE)


def joined(*groupings: np.ndarray) -> np.ndarray:
    """Group numbers from 0: images share one if a chain of the groupings connects them."""
    count, firsts = len(groupings[0]), []
    for grouping in groupings:
        _, first, member = np.unique(grouping, return_index=True, return_inverse=True)
        firsts.append(first[member])
    return _components(np.tile(np.arange(count), len(groupings)), np.concatenate(firsts), count)


def by_name(names: Sequence[str]) -> np.ndarray:
    found = (_VARIANT.fullmatch(os.path.basename(name)) for name in names)
    return np.array([match[1] if match else f"/{n}" for n, match in enumerate(found)])


def copies_among(thumbnails: np.ndarray, channels: int, labels: np.ndarray) -> np.ndarray:
    """Groups of near copies, turned or mirrored ones too, from flattened square thumbnails."""
    groups = near_copies(thumbnails, labels)
    side = math.isqrt(thumbnails.shape[1] // channels)
    grey = thumbnails.reshape(-1, side, side, channels).mean(3, dtype=np.float32)
    return joined(groups, _turned_copies(grey, groups, labels))


def _turned_copies(grey: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Turned, a copy is far nearer than any other upright image is. A look-alike is not."""
    count, side = grey.shape[:2]
    if side % 2 == 0 and side > _TURNED_SIDE:
        grey = grey.reshape(count, side // 2, 2, side // 2, 2).mean((2, 4))
    grey = grey - grey.mean((1, 2), keepdims=True)
    grey /= np.linalg.norm(grey, axis=(1, 2), keepdims=True).clip(1e-4)
    forms = [np.rot90(x, n, (1, 2)) for x in (grey, grey[:, :, ::-1]) for n in range(4)]
    upright, *turned = (x.reshape(count, -1) for x in forms)
    pairs = []
    for rows in np.array_split(np.arange(count), 1 + count**2 // _DISTANCES_HELD):
        is_own = groups[rows, None] == groups
        other = np.where(is_own, -1, upright[rows] @ upright.T).max(1, initial=-1)
        least = np.maximum(_TURNED_CORRELATION, 1 - _TURNED_GAP**2 * (1 - other))
        for form in turned:
            first, second = np.nonzero(form[rows] @ upright.T > least[:, None])
            pairs.append(np.c_[rows[first], second])
    first, second = np.concatenate(pairs).T
    labels = labels.reshape(count, -1)  # A mirror image with another label is another image.
    is_alike = (labels[first] == labels[second]).all(1)
    return _components(first[is_alike], second[is_alike], count)


def near_copies(pixels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Groups of any size that differ by noise, size or compression, from small flattened images.

    Look-alikes whose labels differ, such as the parts on one production line, are no copies: what
    tells them apart is what a model has to learn.
    """
    alone = np.arange(len(pixels))
    centred = pixels.astype(np.float32)
    centred -= centred.mean(1, keepdims=True)
    if len(pixels) > _MANY and pixels.shape[1] > _DIMENSIONS:
        shape = (pixels.shape[1], _DIMENSIONS)
        centred = centred @ np.random.default_rng(0).standard_normal(shape, np.float32)
    norms = np.linalg.norm(centred, axis=1, keepdims=True)
    textured = np.flatnonzero(norms[:, 0] > 1e-4)
    if len(textured) < 3:
        return alone
    unit = centred[textured] / norms[textured]
    distances, others = nearest(unit, unit, max(_LEAST_NEIGHBOURS, _DISTANCES_HELD // len(unit)))
    references = unit[:: -(-len(unit) // _REFERENCES)]
    usual = np.sqrt((2 - 2 * np.median(unit @ references.T, axis=1, keepdims=True)).clip(0))
    inner, correlations = distances[:, :-1], 1 - np.square(distances[:, :-1]) / 2
    is_gap = (inner <= _GAP * distances[:, 1:]) & (correlations > _CORRELATION_AT_A_GAP)
    is_gap &= distances[:, 1:] > 0.01  # Below that is rounding.
    is_gap[:, 0] = False  # That is the image itself.
    before_last = np.cumsum(is_gap[:, ::-1], 1)[:, ::-1] > 0
    before_first = before_last & (np.cumsum(is_gap, 1) - is_gap == 0)
    drifting = (inner <= _NEAR * usual) & (correlations > _CORRELATION)

    def grouped(is_copy: np.ndarray) -> np.ndarray:
        rows, places = np.nonzero(is_copy)
        groups = _components(textured[rows], textured[others[rows, places]], len(pixels))
        is_mixed = kind_of(labels).dissenters(groups, labels)[groups] > 1
        return np.where(is_mixed, len(pixels) + alone, groups)

    return joined(grouped(before_last | drifting), grouped(before_first))


def _components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    graph = coo_matrix((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1]


def conflicts(digests: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each image that is there several times, with different labels."""
    order = np.argsort(digests, kind="stable")
    copies = np.split(order, 1 + np.flatnonzero(np.diff(digests[order])))
    return [rows for rows in copies if len(rows) > 1 and (labels[rows] != labels[rows[0]]).any()]
