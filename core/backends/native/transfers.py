"""Copies between the host and a GPU that stall neither. On the CPU they do nothing."""

from __future__ import annotations

from typing import Any, Callable, Dict, Mapping

import torch
from torch import Tensor

from ....util.data.batches.batch_fields import HOST_ONLY


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """A copy from pageable memory would make the host wait for the work in hand."""
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def sent_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Start the copy, and return what waits for it."""
    if not tensor.is_cuda:
        return lambda: tensor
    landing = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    landing.copy_(tensor, non_blocking=True)
    landed = torch.cuda.Event()
    landed.record(torch.cuda.current_stream(tensor.device))

    def wait() -> Tensor:
        landed.synchronize()
        return landing

    return wait


class _OnItsWay(Dict[str, Tensor]):
    landed: Any


class Uploader:
    """Copies batches on a stream of its own, beside the running work."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def send(
        self, batch: Mapping[str, Tensor], then: Callable[[dict[str, Tensor]], None] | None = None
    ) -> dict[str, Tensor]:
        """Any thread may call this. `then` works on the copy, on the same stream."""
        moved = _OnItsWay()
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            for name, values in batch.items():
                moved[name] = values.clone() if name in HOST_ONLY else sent_to(self.device, values)
            if then:
                then(moved)
            moved.landed = self.stream.record_event()
        return moved

    def receive(self, sent: Any) -> dict[str, Tensor]:
        """Only the work that is queued from now on waits for the copy."""
        compute: Any = torch.cuda.current_stream(self.device)
        compute.wait_event(sent.landed)
        for values in sent.values():
            if values.is_cuda:
                values.record_stream(compute)
        return dict(sent)
