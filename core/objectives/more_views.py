"""Running a network on further views of each row, as if they were further rows."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ...util.data.batches.batch_fields import Field, Fields
from ...util.data.batches.views import ForEachView
from ..models.program import Batch, Segment

#: Field X of the further views is `more_X`, with an axis for the views after the rows.
MORE = "more_"
#: A batch may hold this: the only further views to run, numbered along both axes.
WANTED = "wanted_views"


def more_fields(images: Field, drawn: Fields, seed: int) -> dict[str, Field]:
    """`drawn` are the network's own random inputs, which each view needs."""
    fields = {
        MORE + name: ForEachView(field, images.shape[0], seed) for name, field in drawn.items()
    }
    return {f"{MORE}images": images, **fields}


def further(batch: Batch, name: str) -> Tensor:
    rows = batch[MORE + name].flatten(0, 1)
    return rows[batch[WANTED]] if WANTED in batch else rows


def on_all_views(segments: Sequence[Segment]) -> list[Segment]:
    """The activation has the batch's own rows first, and then the further views."""

    def widened(segment: Segment) -> Segment:
        def run(x: Tensor, batch: Batch) -> Tensor:
            names = [name for name in segment.reads if MORE + name in batch]
            joined = {name: torch.cat([batch[name], further(batch, name)]) for name in names}
            return segment(x, {**batch, **joined})

        reads = (*segment.reads, *(MORE + name for name in segment.reads))
        return Segment(segment.name, run, segment.owns, reads)

    return [widened(segment) for segment in segments]
