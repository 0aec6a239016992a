"""Making a source's patch bank from a few images, and finding it again for the same data.

Stored features hold only for their bank. So a bank is kept beside them, and serves any later job
that still has some of its images, however many labels and images have come since.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import time
from pathlib import Path
from typing import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...util.config.spec import BANK_SHELVES
from ...util.data.digests import UNREADABLE, Unchanged, digests
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.io.tensorfile import read_tensors, write_tensors
from ..backends.protocol import Tensors
from ..models.vit.patch_bank import IMAGES_A_SHELF, PatchBank, signature
from ..weights import Weights
from .extraction import digest_of_backbone
from .store import folder_for

#: From weights and images to their unit-length tokens [images, blocks, patches, width].
#: An image that cannot be read has NaN.
Tokenise = Callable[[Weights, Samples], np.ndarray]

#: More images or centres than these gain a head nothing.
_IMAGES, _CENTRES_A_SHELF = 32, 64
#: A kept bank serves a job that has this share of its images among so many of each set's first.
_SHARED, _SEARCHED = 1 / 3, 2048
_ROUNDS, _LEAST_RADIUS = 5, 1e-3


def with_settled_bank(source: Weights, sets: Sequence[Samples], tokenise: Tokenise) -> Weights:
    """With the bank of these images, if it has patches and there are enough of them.

    Any first part of each set is a fair sample.
    """
    if not source.spec.has_summary:
        return source
    key = ("banks", digest_of_backbone(source.spec, source.tensors), source.spec.preprocessing)
    folder = folder_for(repr(key))
    tensors = _kept(folder, sets) or _made(source, sets, tokenise, folder)
    return with_bank(source, tensors) if tensors else source


def with_bank(source: Weights, bank: Tensors) -> Weights:
    """If it has a head, that gives the new features no weight."""
    centres = len(bank[f"banks.{source.spec.vit.depth}.centres"]) // BANK_SHELVES
    spec = source.spec.changed(patch_bank=centres)
    tensors = {**source.tensors, **bank}
    if spec.classes:
        added = spec.pooled_width - source.spec.pooled_width
        tensors["head.weight"] = F.pad(tensors["head.weight"], (0, added))
    return dataclasses.replace(source, spec=spec, tensors=tensors)


def bank_of(
    tokens: np.ndarray, shelves: np.ndarray, blocks: Sequence[int], centres: int
) -> Tensors:
    """`shelves` has each image's. Every shelf has from one to `IMAGES_A_SHELF` images."""
    tensors = {}
    for number, block in enumerate(blocks):
        bank = _filled(torch.from_numpy(tokens[:, number]), shelves, centres)
        tensors.update(bank.state_dict(prefix=f"banks.{block}."))
    return tensors


def _kept(folder: Path, sets: Sequence[Samples]) -> Tensors | None:
    """The first that was made, of those that serve, so a later job never takes a pile's bank."""
    known: dict[tuple[int, int], int] = {}
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob("*.safetensors")):
            try:
                tensors, header = read_tensors(path)
            except UserError:  # It is damaged.
                continue
            for number, samples in enumerate(sets):
                alike = np.flatnonzero(np.isin(samples.sizes, header["sizes"]))[:_SEARCHED]
                new = [row for row in alike.tolist() if (number, row) not in known]
                keys = digests(samples.subset(np.array(new, int))).tolist()
                known.update(((number, row), key) for row, key in zip(new, keys))
            shared = set(header["digests"]).intersection(known.values())
            if len(shared) >= _SHARED * len(header["digests"]):
                with contextlib.suppress(OSError):  # Another user's bank is still of use.
                    os.utime(path)  # The store drops what was used least recently.
                return tensors
    return None


def _made(
    source: Weights, sets: Sequence[Samples], tokenise: Tokenise, folder: Path
) -> Tensors | None:
    """From as many of each set's first images. None if too few can be read."""
    keys: list[int] = []
    tokens, sizes = [], []
    for done, samples in enumerate(sets := sorted(filter(len, sets), key=len)):
        wanted = (_IMAGES - len(keys)) // (len(sets) - done)
        samples = samples.subset(np.arange(min(wanted, len(samples))))
        own = digests(samples)
        found_tokens = tokenise(source, Unchanged(samples, own))
        for key, size, found in zip(own.tolist(), samples.sizes, found_tokens):
            if key != UNREADABLE and key not in keys and np.isfinite(found).all():
                tokens.append(found)
                keys.append(key)
                sizes.append(int(size))
    if len(keys) < BANK_SHELVES:
        return None
    shelves = np.arange(len(keys)) % BANK_SHELVES
    tensors = bank_of(np.stack(tokens), shelves, source.spec.vit.bank_blocks, _CENTRES_A_SHELF)
    path = folder / f"{time.time_ns():020d}.safetensors"
    with contextlib.suppress(UserError):  # The store says so if the cache cannot be written.
        write_tensors(path, tensors, {"digests": keys, "sizes": sizes})
    return tensors


@torch.no_grad()
def _filled(unit: Tensor, shelves: np.ndarray, centres: int) -> PatchBank:
    bank, signatures = PatchBank(centres, unit.shape[2]), signature(unit)
    # An image is told from those of other shelves by half of the way to the nearest.
    apart = torch.cdist(signatures.double(), signatures.double()).float()
    apart[torch.from_numpy(shelves[:, None] == shelves)] = torch.inf
    radii = (apart.amin(1) / 2).clamp(min=_LEAST_RADIUS)
    for shelf in range(BANK_SHELVES):
        rows, first = np.flatnonzero(shelves == shelf).tolist(), shelf * IMAGES_A_SHELF
        means = _spherical_k_means(unit[rows].flatten(0, 1), centres)
        bank.centres[shelf * centres : (shelf + 1) * centres] = means
        bank.signatures[first : first + len(rows)] = signatures[rows]
        bank.radii[first : first + len(rows)] = radii[rows]
    bank.usual[:] = torch.cat([bank(part) for part in unit.split(4)]).mean()
    return bank


def _spherical_k_means(unit: Tensor, count: int) -> Tensor:
    """With fewer patches than centres, some centres are the same."""
    order = np.random.default_rng(0).permutation(len(unit)).tolist()
    centres = unit[list(itertools.islice(itertools.cycle(order), count))]
    for _ in range(_ROUNDS):
        nearest = (unit @ centres.T).argmax(1)
        # A centre that no patch chose stays where it is.
        centres = F.normalize((1e-3 * centres).index_add_(0, nearest, unit))
    return centres
