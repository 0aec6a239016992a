"""A model's forward pass, recorded once as a list of operators and then replayed.

As on an IPU, the model's Python runs only while it is compiled. It sees its true dtypes then; the
replay computes in float32.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from .errors import Error

_LOSSES = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "mse_loss",
    "nll_loss2d_forward",
    "nll_loss_forward",
    "smooth_l1_loss",
}
_NEED_VALUES = {"_local_scalar_dense", "equal", "masked_select", "nonzero"}
_SLOW_IN_HALF = {"addmm", "bmm", "convolution", "mm"}
#: Operators that PopTorch lowers to a form with other numbers.
_LOWERED = {"log_sigmoid_forward": lambda x: (x.sigmoid().log(), x)}


@dataclass(frozen=True)
class Slot:
    """A tensor's place in the graph."""

    index: int


@dataclass
class Node:
    op: object
    args: tuple
    kwargs: dict
    reads: list
    #: The slot of each result, or None for a result that is not a tensor.
    writes: list
    changes: list
    stage: int
    ipu: int
    tracks_gradient: bool

    @property
    def name(self):
        return self.op.overloadpacket.__name__


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return [_map(function, item) for item in value]
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    return function(value)


def _listed(result):
    return result if isinstance(result, (list, tuple)) else [result]


def widen(value):
    """Return a tensor or a dtype in the form that the replay uses."""
    if isinstance(value, torch.Tensor):
        return value.float() if value.is_floating_point() else value
    return torch.float32 if value in (torch.float16, torch.float64) else value


def _evaluate(op, args, kwargs):
    """Run an operator for its shapes and dtypes, though the CPU may have no half kernel for it."""
    kinds = {x.dtype for x in tree_flatten(args)[0] if isinstance(x, torch.Tensor)}
    if torch.float16 not in kinds:
        return op(*args, **kwargs)
    if op.overloadpacket.__name__ not in _SLOW_IN_HALF:
        try:
            return op(*args, **kwargs)
        except RuntimeError:
            pass
    result = op(*_map(widen, args), **kwargs)
    if op._schema.is_mutable:
        return args[0]
    if torch.float32 in kinds:
        return result
    narrow = [x.half() if x.is_floating_point() else x for x in _listed(result)]
    return tuple(narrow) if isinstance(result, tuple) else narrow[0]


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.graph._record(op, args, kwargs or {})


class Graph:
    #: The graph that is being recorded.
    tracing = None

    def __init__(self, model, args, kwargs):
        self.nodes, self.blocks, self.losses, self.constants = [], [], [], {}
        self.checkpoints = 0
        #: The slot of a ReplicatedAllGather's result, and the slot of its input.
        self.gather = None
        #: For each slot its shape and dtype, and as bit sets the slots that its value depends on
        #: and those that its gradient reaches.
        self.types, self.sources, self.upstream = [], [], []
        self._slots, self._alive = {}, []
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        # PopART's variables are floats, so an integer buffer is compiled in as a constant.
        held = {n: t for n, t in {**parameters, **buffers}.items() if t.is_floating_point()}
        self.variables = {name: self._add(tensor) for name, tensor in held.items()}
        self.names = {id(tensor): name for name, tensor in parameters.items()}
        self.unfrozen = [name for name, tensor in parameters.items() if tensor.requires_grad]
        leaves, layout = tree_flatten((args, kwargs))
        with torch.inference_mode(False), torch.random.fork_rng([]):
            leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
            self.inputs = [self._add(x) for x in leaves if isinstance(x, torch.Tensor)]
            self._given = (1 << len(self.types)) - 1
            before = {name: buffer.clone() for name, buffer in buffers.items()}
            args, kwargs = tree_unflatten(leaves, layout)
            Graph.tracing = self
            try:
                with _Recorder(self):
                    self._results, self._layout = tree_flatten(model(*args, **kwargs))
            finally:
                Graph.tracing = None
                for name, buffer in buffers.items():
                    buffer.data.copy_(before[name])
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            moved = self._slots.get(id(tensor)) != self.variables.get(name, -1)
            if moved and tensor.is_floating_point():
                raise Error(f"{name} is reassigned in the forward method", python=True)
        self._results = [self._refer(x) for x in self._results]
        self.outputs = [x.index for x in self._results if isinstance(x, Slot)]
        del self._slots, self._alive
        self._drop_dead_nodes()

    def _add(self, tensor):
        slot = self._slots.setdefault(id(tensor), len(self.types))
        if slot == len(self.types):
            self._alive.append(tensor)
            self.types.append((tuple(tensor.shape), tensor.dtype))
            self.sources.append(1 << slot)
            self.upstream.append(1 << slot)
        return slot

    def _refer(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._slots:
            self.constants[self._add(value)] = widen(value.detach().clone())
        return Slot(self._slots[id(value)])

    def varies(self, slot):
        return bool(self.sources[slot] & self._given)

    def _record(self, op, args, kwargs):
        name = op.overloadpacket.__name__
        held, named = _map(self._refer, args), _map(self._refer, kwargs)
        reads = [x.index for x in tree_flatten((held, named))[0] if isinstance(x, Slot)]
        if name in _NEED_VALUES and any(map(self.varies, reads)):
            raise Error(f"aten::{name} needs a tensor's values, which a static graph lacks")
        result = _evaluate(op, args, kwargs)
        writes = [self._add(x) if isinstance(x, torch.Tensor) else None for x in _listed(result)]
        changes = [slot for slot in writes if slot in reads and op._schema.is_mutable]
        if name == "native_batch_norm" and args[5]:
            changes = [x.index for x in held[3:5] if x is not None]
        tracked = torch.is_grad_enabled() and name != "detach"
        for slot in (slot for slot in writes if slot is not None):
            for source in reads:
                self.sources[slot] |= self.sources[source]
                if tracked and self.types[slot][1].is_floating_point:
                    self.upstream[slot] |= self.upstream[source]
        if name in _LOSSES:
            self.losses.append(writes[0])
        stage, ipu = self.blocks[-1] if self.blocks else (0, 0)
        held, named = _map(widen, held), _map(widen, named)
        self.nodes.append(Node(op, held, named, reads, writes, changes, stage, ipu, tracked))
        return result

    def _drop_dead_nodes(self):
        needed, kept = {*self.outputs, *self.losses}, []
        for node in reversed(self.nodes):
            if node.changes or needed.intersection(node.writes):
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]
        self.variables = {name: slot for name, slot in self.variables.items() if slot in needed}

    def replay(self, variables, inputs, gathered=None):
        """Return every slot's tensor for one micro-batch. `gathered` adds the other replicas."""
        values = {slot: tensor.clone() for slot, tensor in self.constants.items()}
        values.update((slot, variables[name]) for name, slot in self.variables.items())
        values.update(zip(self.inputs, inputs))

        def fetch(x):
            return values[x.index] if isinstance(x, Slot) else x

        for node in self.nodes:
            with torch.set_grad_enabled(node.tracks_gradient):
                op = _LOWERED.get(node.name, node.op)
                result = op(*_map(fetch, node.args), **_map(fetch, node.kwargs))
                if gathered and self.gather[0] in node.writes:
                    result = gathered(values[self.gather[1]])
            values.update(zip(node.writes, _listed(result)))
        return values

    def arrange(self, outputs):
        """Put flat outputs into the structure that the model returned."""
        outputs = iter(outputs)
        leaves = [next(outputs) if isinstance(x, Slot) else x for x in self._results]
        return tree_unflatten(leaves, self._layout)

    def most_copies(self):
        """Of one tensor in a concatenation. PopART keeps them all on the tiles of the original."""
        size = lambda slot: math.prod(self.types[slot][0])  # noqa: E731
        copies = {
            node.writes[0]: size(node.writes[0]) // size(node.reads[0])
            for node in self.nodes
            if node.name in ("expand", "repeat")
        }
        joined = (slot for node in self.nodes if node.name == "cat" for slot in node.reads)
        return max((copies.get(slot, 1) for slot in joined), default=1)

    def text(self):
        """What PopART's cache knows of the graph: not its weights' values, nor its constants'."""

        def blank(x):
            return "constant" if isinstance(x, float) else x

        nodes = [
            replace(node, args=_map(blank, node.args), kwargs=_map(blank, node.kwargs))
            for node in self.nodes
        ]
        return repr((nodes, self.types, self.variables, self.unfrozen, self.losses))

    def values(self):
        """Those of its constants, for `adopt`."""
        return [(node.args, node.kwargs) for node in self.nodes], self.constants

    def adopt(self, values):
        """Become the executable that the cache holds."""
        arguments, self.constants = values
        for node, (args, kwargs) in zip(self.nodes, arguments):
            node.args, node.kwargs = args, kwargs


def begin_block(stage, ipu):
    if Graph.tracing is not None:
        Graph.tracing.blocks.append((stage, ipu))


def identity_loss(x, reduction):
    loss = x.clone() if reduction == "none" else getattr(x, reduction)()
    if Graph.tracing is not None:
        Graph.tracing.losses.append(Graph.tracing._refer(loss).index)
    return loss


def all_gather(x, replicas):
    whole = torch.cat([x] * replicas)
    Graph.tracing.gather = (Graph.tracing._refer(whole).index, Graph.tracing._refer(x).index)
    return whole


def checkpoint(x):
    if Graph.tracing is not None:
        Graph.tracing.checkpoints += 1
    return x.clone()
