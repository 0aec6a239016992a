"""A model as an ordered list of segments, which is the form that every backend runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable, Mapping, Sequence

from torch import Tensor, nn

if TYPE_CHECKING:
    from .vit.encoder import Encoder

Batch = Mapping[str, Tensor]
Link = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class Segment:
    """One link of the chain: the running activation and the micro-batch in, an activation out."""

    name: str
    run: Link
    #: The network's parameters and modules that it uses.
    owns: tuple[str, ...]

    def holds(self, parameter: str) -> bool:
        return any(parameter == name or parameter.startswith(f"{name}.") for name in self.owns)

    def then(self, after: Link) -> Segment:
        return Segment(self.name, lambda x, batch: after(self.run(x, batch), batch), self.owns)


class Program(nn.Module):
    """A network and what to compute with it.

    A training program ends in its criterion, and returns a float32 vector of means over the
    micro-batch: the loss, then whatever else the host wants averaged. Any other program returns
    one float32 row for each image.
    """

    def __init__(
        self,
        network: Encoder,
        segments: Sequence[Segment],
        inputs: Sequence[str] = ("images",),
        criterion: nn.Module | None = None,
        rows_interact: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.criterion = criterion  # Registered, so that its tensors follow us to the device.
        self.segments = list(segments)
        self.inputs = tuple(inputs)
        #: Whether a row's result depends on its micro-batch, which then must not be cut up.
        self.rows_interact = rows_interact

    def forward(self, batch: Batch) -> Tensor:
        return run_segments(self.segments, batch["images"], batch)


def run_segments(segments: Sequence[Segment], x: Tensor, batch: Batch) -> Tensor:
    for segment in segments:
        x = segment.run(x, batch)
    return x
