"""The marks that a model leaves in its graph. Outside compilation they only pass tensors on."""

import torch

from .device import Error, graph


class _Mark:
    #: The execution strategy of the model that is being compiled.
    strategy = None

    def __init__(self, user_id, ipu_id):
        self.user_id, self.ipu_id = user_id, ipu_id

    def __call__(self, module, inputs):
        if isRunningOnIpu():
            stage = _Mark.strategy._stage(self.user_id or f"#{id(self)}", self.ipu_id)
            graph.begin_block(stage, stage if self.ipu_id is None else self.ipu_id)


def isRunningOnIpu():
    return graph.Graph.tracing is not None


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if not isinstance(layer_to_call, torch.nn.Module):
        raise Error("The layer is not an instance of torch.nn.Module", python=True)
    if any(isinstance(hook, _Mark) for hook in layer_to_call._forward_pre_hooks.values()):
        raise Error("The module has already been assigned to a block", python=True)
    layer_to_call.register_forward_pre_hook(_Mark(user_id, ipu_id))
    return layer_to_call


def removeBlocks(module):
    for hooks in (child._forward_pre_hooks for child in module.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Mark)]:
            del hooks[key]


def identity_loss(x, reduction):
    assert reduction in ("sum", "mean", "none"), "Unsupported reduction type"
    return graph.identity_loss(x, reduction)


def recomputationCheckpoint(*tensors):
    """One tensor gives a tensor, several a tuple, and a list or a tuple the same again."""
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        # As in PopTorch, a sequence of one tensor comes back as that tensor's rows.
        return type(tensors[0])(recomputationCheckpoint(*tensors[0]))
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError("All inputs must be tensors")
    kept = tuple(graph.checkpoint(tensor) for tensor in tensors)
    return kept[0] if len(kept) == 1 else kept


def custom_op(inputs, name, domain, domain_version, example_outputs, attributes=None):
    """Only PopART's own ReplicatedAllGather, which gives one flat tensor."""
    if (name, domain, domain_version, attributes) != (
        "ReplicatedAllGather",
        "ai.graphcore",
        1,
        None,
    ):
        raise Error(f"{domain}.{name} is not a registered operator")
    if not isRunningOnIpu():
        return example_outputs
    (x,), (like,) = inputs, example_outputs
    if x.ndim != 1 or like.ndim != 1 or like.dtype != x.dtype:
        raise Error("ReplicatedAllGather and its gradient are flat, and of the input's type")
    if x.requires_grad and not like.requires_grad:
        raise Error("The example output has no gradient, so PopTorch would detach the result")
    return [graph.all_gather(x, len(like) // len(x))]
