"""A bank of a user's usual patches, and how odd each patch of an image is beside them.

The bank has shelves, each made from other images. A patch's oddness is its cosine distance to the
two shelves that it is nearest to, so a defect in one of those images does not become usual. An
image that helped to make a shelf is recognised, and is measured without that shelf.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....util.config.spec import BANK_SHELVES, ODDEST_POOLINGS

IMAGES_A_SHELF = 16
_NEAREST_SHELVES = 2
#: An image's oddness is the mean of so many patches. One alone is noisier.
_ODDEST_PATCHES = 3
_LEAST_DISTANCE = 1e-4


class PatchBank(nn.Module):
    """Of one block. `features/banks.py` fills it."""

    def __init__(self, centres_a_shelf: int, width: int) -> None:
        super().__init__()
        images = BANK_SHELVES * IMAGES_A_SHELF
        self.centres = nn.Parameter(torch.zeros(BANK_SHELVES * centres_a_shelf, width), False)
        #: An image whose signature lies within one of these radii helped to make that shelf.
        self.signatures = nn.Parameter(torch.zeros(images, width), False)
        self.radii = nn.Parameter(torch.full((images,), 1e-3), False)
        #: The mean distance of a patch, which is the unit of oddness.
        self.usual = nn.Parameter(torch.ones(1), False)

    def forward(self, unit: Tensor) -> Tensor:
        """float32 [rows, patches], from unit-length tokens [rows, patches, width]."""
        # As a bias, the -1 is added before the product is rounded to 16 bits.
        less_one = -torch.ones(len(self.centres), dtype=self.centres.dtype, device=unit.device)
        nearness = F.linear(unit.to(self.centres.dtype), self.centres, less_one)
        by_shelf = nearness.reshape(-1, unit.shape[1], BANK_SHELVES, len(less_one) // BANK_SHELVES)
        nearness = by_shelf.amax(3).float() - 2 * self._own_shelves(unit)[:, None]
        distances = -nearness.topk(_NEAREST_SHELVES, dim=2).values.mean(2)
        return distances.clamp(min=_LEAST_DISTANCE) / self.usual.float()

    def _own_shelves(self, unit: Tensor) -> Tensor:
        """[rows, shelves]: 1 for the image's own. It fades out, so rounding flips no answer."""
        apart = (signature(unit)[:, None] - self.signatures.float()).square().sum(2)
        is_own = (2 - 2 * apart / self.radii.float().square()).clamp(0, 1)
        return is_own.reshape(-1, BANK_SHELVES, IMAGES_A_SHELF).amax(2)


def signature(unit: Tensor) -> Tensor:
    """Extremes tell the parts of a production line apart, where means are too alike."""
    return unit.amax(1)


def unit_length(patches: Tensor) -> Tensor:
    return patches * (patches.square().sum(2, keepdim=True) + 1e-12).rsqrt()


def oddest_tokens(unit: Tensor, oddness: Tensor) -> Tensor:
    """[rows, poolings, width]: means of the tokens, in which the oddest count most."""
    apart = oddness - oddness.mean(1, keepdim=True)
    z = apart * (apart.square().mean(1, keepdim=True) + 1e-6).rsqrt()
    weights = torch.stack([(sharpness * z).softmax(1) for sharpness in ODDEST_POOLINGS], dim=1)
    return (weights @ unit).float()


def oddest_place(oddness: Tensor, grid: tuple[int, int]) -> Tensor:
    """[rows, 3]: the logarithm of the image's oddness, and its oddest patch's x and y, of 1."""
    down, across = grid
    most, places = oddness.topk(min(_ODDEST_PATCHES, down * across), dim=1)
    middles = [((x + 0.5) / across, (y + 0.5) / down) for y in range(down) for x in range(across)]
    place = torch.tensor(middles, device=oddness.device).index_select(0, places[:, 0])
    return torch.cat([most.mean(1, keepdim=True).log(), place], dim=1)
