"""`--fsdp`: weights, gradients and optimizer state, each cut into a shard for every replica."""

from __future__ import annotations

import importlib
from typing import Any, Sequence

from torch import Tensor, nn

from .mesh import Mesh


def shard(root: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh) -> None:
    """A block is gathered only while it runs. What lies outside the blocks is one more unit."""
    fsdp: Any = importlib.import_module("torch.distributed.fsdp")  # torch 2.0 has no fully_shard.
    meshes: Any = importlib.import_module("torch.distributed.device_mesh")
    replicas = meshes.DeviceMesh.from_group(mesh.data_parallel, mesh.device.type)
    for module in (*blocks, root):
        fsdp.fully_shard(module, mesh=replicas, reshard_after_forward=True)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def on_host(tensor: Any) -> Tensor:
    """A whole copy. Where it is sharded, every rank must ask."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).to("cpu", copy=True)


def placed_like(whole: Tensor, like: Any) -> Tensor:
    """A stored tensor of a parameter's shape, cut as that parameter is."""
    if not is_sharded(like) or whole.shape != like.shape:
        return whole
    tensors: Any = importlib.import_module("torch.distributed.tensor")
    return tensors.distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
