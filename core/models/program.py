"""A model as an ordered list of segments, which is the form that every backend runs."""

from __future__ import annotations

from typing import Any, Callable, Collection, Iterable, List, Mapping, Sequence, cast

from torch import Tensor, nn

from ...util.data.batches.batch_fields import Fields

Batch = Mapping[str, Tensor]
Link = Callable[[Tensor, Batch], Tensor]


class Segment(nn.Module):
    """One link of the chain: the running activation and the micro-batch in, an activation out.

    Its layers stay registered in the network alone, so no way of cutting renames a tensor. A
    segment that is one of a stack of blocks is named `STACK.N`.
    """

    def __init__(
        self, name: str, run: Link, owns: Sequence[str] = (), reads: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.name, self.run = name, run
        #: The parameters and modules that it uses, and the fields of the batch that it may read.
        self.owns, self.reads = tuple(owns), tuple(reads)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.run(x, batch)

    def holds(self, tensor: str) -> bool:
        return is_under(tensor, self.owns)

    def then(self, after: Link, owns: Sequence[str] = (), reads: Sequence[str] = ()) -> Segment:
        def both(x: Tensor, batch: Batch) -> Tensor:
            return after(self(x, batch), batch)

        return Segment(self.name, both, (*self.owns, *owns), (*self.reads, *reads))


def run_segments(segments: Iterable[Any], x: Tensor, batch: Batch) -> Tensor:
    for segment in segments:
        x = segment(x, batch)
    return x


def is_under(name: str, parents: Collection[str]) -> bool:
    """Whether it is one of these, or lies inside one. All lies inside ""."""
    return name in parents or (bool(name) and is_under(name.rpartition(".")[0], parents))


def ending_in(
    segments: Sequence[Segment], after: Link, owns: Sequence[str] = (), reads: Sequence[str] = ()
) -> list[Segment]:
    return [*segments[:-1], segments[-1].then(after, owns, reads)]


class Program(nn.Module):
    """The root module: a network, and what to compute with it from a batch.

    Unless it is an objective, it returns one float32 row for each image.
    """

    #: Whether a row's result depends on its micro-batch, which then must not be cut up.
    rows_interact = False

    def __init__(
        self, network: Any, segments: Sequence[Segment] = (), fields: Fields | None = None
    ) -> None:
        super().__init__()
        self.network = network  # A backbone.
        #: Modules that train with the network, and that only checkpoints hold.
        self.extras = nn.ModuleDict()
        self.segments = nn.ModuleList(segments)
        #: A frozen teacher's segments. The last of ours finds their result as `batch["teacher"]`.
        self.beside: list[Segment] = []
        #: What a batch holds beside `images`.
        self.fields = dict(fields or {})

    @property
    def chain(self) -> list[Segment]:
        return cast(List[Segment], list(self.segments))

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("images", *self.fields)

    def forward(self, batch: Batch) -> Tensor:
        return run_segments(self.chain, batch["images"], self.taught(batch))

    def taught(self, batch: Batch) -> Batch:
        if not self.beside:
            return batch
        return {**batch, "teacher": run_segments(self.beside, batch["images"], batch)}

    def tensors(self) -> dict[str, Tensor]:
        """The live parameters and saved buffers: the network's by its names, then `extras.*`."""
        extras = self.extras.state_dict(prefix="extras.", keep_vars=True)
        return {**self.network.state_dict(keep_vars=True), **extras}

    def trainable(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if tensor.requires_grad}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite some or all of `tensors()`."""
        live = self.tensors()
        for name, tensor in tensors.items():
            live[name].data.copy_(tensor)
