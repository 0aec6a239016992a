"""A compiled graph on its device, which holds its own copy of the weights and the moments."""

import hashlib
import logging
import os
import pickle
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from . import checks, clock, updates
from .errors import Error
from .graph import widen
from .target import Target

_FINAL, _EVERY_N, _ALL, _SUM = range(4)
_PIPELINED, _ON_DEMAND, _MEAN, _POST = 0, 1, 1, 1
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
#: Options that do not shape the executable.
_UNCACHED = {
    "auto_round_num_ipus",
    "cachePath",
    "compilation_progress_bar_fn",
    "connection_type",
    "distributed_process_id",
    "ipu_id",
    "ipu_version",
    "model_name",
    "random_seed",
    "use_model",
}


@dataclass
class Compilation:
    """What a test can learn about one compiled model."""

    training: bool
    #: As `Options.toDict` gives them.
    options: dict
    #: The optimizer as the device has it now: `groups[i]["learningRate"]` is (value, constant).
    optimizer: dict
    #: The stage and the IPU of each block, in the order of the forward pass.
    blocks: list
    ipus: int
    checkpoints: int
    cache_hit: bool
    #: Frozen variables that live on IPU 0, and are copied to another with every micro-batch.
    travelling: set
    #: The most copies of one tensor that a concatenation piles onto the same tiles.
    copies: int
    #: Each program that the device has run: Load, Step, WeightsToHost and so on.
    programs: list = field(default_factory=list)


compiled = []


def _cloned(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _rows(parts, index):
    return [part[index].clone(memory_format=torch.contiguous_format) for part in parts]


def _with_own(shares, replica, own):
    """The gradient is a local reduce-scatter: the replica's own slice, with no sum."""
    return torch.cat([*shares[:replica], own, *shares[replica + 1 :]])


class Session:
    def __init__(self, graph, options, optimizer, groups):
        """`groups` lists the host's parameters for each group. Inference has no `optimizer`."""
        checks.check_options(options)
        checks.check_buffers(graph, options)
        self.graph, self.options, self.attached = graph, options, False
        self.training, self._trained = bool(optimizer), None
        self._host_state, self._scalars = {}, {}
        if self.training:
            self._prepare_training(optimizer, groups)
        self._random = any(torch.Tag.nondeterministic_seeded in n.op.tags for n in graph.nodes)
        self._target = Target(options, 1 + max((node.ipu for node in graph.nodes), default=0))
        if options["connection_type"] != _ON_DEMAND:
            self._target.acquire()
        travelling = set()
        try:
            if options["execution_mode"] == _PIPELINED:
                travelling = checks.check_pipeline(graph, options, self._trained)
        except Error:
            self._target.release()
            raise
        hit, ipus = self._use_cache(optimizer), self._target.ipus
        clock.passed += 0 if hit else clock.COMPILE_SECONDS
        self.record = Compilation(
            self.training,
            options,
            optimizer,
            graph.blocks,
            ipus,
            graph.checkpoints,
            hit,
            travelling,
            graph.most_copies(),
        )
        compiled.append(self.record)

    def _prepare_training(self, optimizer, groups):
        graph = self.graph
        self._loss = checks.final_loss(graph)
        group_of = {graph.names[id(p)]: index for index, group in enumerate(groups) for p in group}
        reached = {
            n for n, slot in graph.variables.items() if graph.upstream[self._loss] >> slot & 1
        }
        self._trained = {name: group_of.get(name) for name in graph.unfrozen if name in reached}
        if not self._trained:
            raise Error("No weight has a path to the loss")
        checks.check_training(graph, self.options, optimizer, self._trained)
        self._updater = updates.Updater(optimizer, self._trained)
        shapes = {name: graph.types[slot][0] for name, slot in graph.variables.items()}
        self._host_state = self._updater.initial_state(shapes)
        if self.options.get("automaticLossScalingSettings.enabled"):
            if all(dtype != torch.float16 for _, dtype in graph.types):
                raise Error("Automatic loss scaling found no gradients of type fp16")
            self._host_state["lossScaleUpdateFactor"] = torch.ones(())

    def _use_cache(self, optimizer):
        if not self.options.get("enableEngineCaching") or self._target.simulated:
            return False
        options = sorted(item for item in self.options.items() if item[0] not in _UNCACHED)
        fixed = optimizer and updates.constants(optimizer)
        key = (self.graph.text(), options, fixed, self._trained)
        key += (self._target.ipus, self._target.version, os.environ.get("POPLAR_ENGINE_OPTIONS"))
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:20]
        path = Path(self.options["cachePath"], f"{name}.popef")
        if path.exists():
            self.graph.adopt(pickle.loads(path.read_bytes()))
            return True
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_suffix(f".{os.getpid()}")
        scratch.write_bytes(pickle.dumps(self.graph.values()))
        scratch.replace(path)
        return False

    def _start(self, program):
        """Begin a program. Under poprun each one waits for every other instance."""
        if not self.attached:
            raise Error(f"{program}: the device is not attached")
        self.record.programs.append(program)
        if "POPDIST_NUM_TOTAL_REPLICAS" in os.environ:
            import popdist

            try:
                if popdist.getNumInstances() > 1:
                    popdist._channel.meet(f"{program} {self.training}")
            except RuntimeError as error:
                raise Error(f"The instances are out of step at {program}: {error}") from None

    def load(self):
        self._target.acquire()
        self.attached = True
        self._rng = [int.from_bytes(os.urandom(4), "big"), 0]
        self._start("Load")
        clock.passed += clock.LOAD_SECONDS
        if self.training:
            self._scalars = self._updater.scalars()

    def detach(self):
        self._target.release()
        self.attached = False
        self._replicas = self._state = None

    def write_weights(self, tensors):
        for name in self.graph.variables:
            if not tensors[name].is_contiguous():
                raise Error(f"{name} is not contiguous: PopTorch would copy its memory as it lies")
        self._host_weights = _cloned({name: tensors[name] for name in self.graph.variables})
        self._upload()

    def _upload(self):
        """One program writes both the weights and the moments, from PopART's host copies."""
        self._start("WeightsFromHost")
        trained = self._trained or ()
        with torch.inference_mode(False):
            wide = _cloned({name: widen(tensor) for name, tensor in self._host_weights.items()})
            self._state = _cloned(self._host_state)
            self._weights = {name: wide.pop(name).requires_grad_() for name in trained}
            # Replicas share their updates, but each has its own buffers.
            count = self.options["replication_factor"]
            self._replicas = [{**self._weights, **_cloned(wide)} for _ in range(count)]

    def read_weights(self, tensors):
        self._start("WeightsToHost")
        for name, tensor in self._replicas[0].items():
            self._host_weights[name] = tensors[name].data.copy_(tensor.detach()).clone()

    def set_optimizer(self, described):
        if updates.constants(described) != updates.constants(self._updater.described):
            raise Error("The new optimizer changes a value that was compiled in as a constant")
        self._updater = updates.Updater(described, self._trained)
        self._start("OptimizerFromHost")
        self._scalars, self.record.optimizer = self._updater.scalars(), described

    def read_optimizer(self):
        self._start("WeightsToHost")
        self._host_state = _cloned(self._state)
        return {"ipu_state": _cloned(self._state), "ipu_param": _cloned(self._scalars)}

    def write_optimizer(self, saved):
        """Saved rates land in a host buffer that is rewritten before the device next reads it."""
        for ours, key in ((self._host_state, "ipu_state"), (self._scalars, "ipu_param")):
            for name, old in ours.items():
                new = saved[key].get(name)
                if new is None:
                    logging.getLogger("poptorch").warning("Ignoring missing %s %s", key, name)
                elif (new.dtype, new.numel()) != (old.dtype, old.numel()):
                    raise Error(f"{name} has another size or dtype: PopTorch would copy garbage")
                else:
                    ours[name] = new.reshape(old.shape).clone()
        self._upload()

    def read_rng(self):
        self._start("RngStateToHost")
        return [self._rng[0] if self._random else 0, self._rng[1]]

    def write_rng(self, state):
        self._start("RngStateFromHost")
        self._rng = [state[0], state[1] if len(state) > 1 else 0]

    def run(self, inputs):
        """Rows are dealt out in the order [iteration, accumulation, replica, micro-batch]."""
        self._start("Step")
        options, graph = self.options, self.graph
        iterations = options["device_iterations"]
        each = options["gradient_accumulation"] * len(self._replicas)
        results = []
        with torch.inference_mode(False), torch.random.fork_rng([]):
            self._rng[1] += 1
            torch.default_generator.manual_seed(
                hash((*self._rng, options["distributed_process_id"])) % 2**32
            )
            inputs = [x.detach().to(_NARROWED.get(x.dtype, x.dtype)).to(x.dtype) for x in inputs]
            parts = [widen(x).chunk(iterations * each) if x.ndim else [widen(x)] for x in inputs]
            for index in range(iterations * each):
                replica, gathered = index % len(self._replicas), None
                if graph.gather and not replica:
                    shares = self._shares(parts, index)
                if graph.gather:
                    gathered = partial(_with_own, shares, self._first_replica() + replica)
                values = graph.replay(self._replicas[replica], _rows(parts, index), gathered)
                results.append([values[slot].detach().clone() for slot in graph.outputs])
                if self.training:
                    values[self._loss].sum().backward()
                    if (index + 1) % each == 0:
                        self._update()
        return [self._gather(slot, column) for slot, column in zip(graph.outputs, zip(*results))]

    def _first_replica(self):
        return self.options["distributed_process_id"] * len(self._replicas)

    def _shares(self, parts, index):
        """What each replica of the job gives to the gather, from a pass ahead of the real one."""
        (whole, own), instances = self.graph.gather, self.options["num_distributed_processes"]
        shares = torch.zeros(instances * len(self._replicas), *self.graph.types[own][0])
        if self.graph.types[whole][0] != (shares.numel(),):
            raise Error("ReplicatedAllGather's result is not the size of its example output")
        for replica, variables in enumerate(self._replicas):
            values = self.graph.replay(variables, _rows(parts, index + replica))
            shares[self._first_replica() + replica] = values[own].detach()
        if instances > 1:
            import popdist

            popdist._channel.add_up(shares)
        return shares

    @torch.no_grad()
    def _update(self):
        options, weights = self.options, self._weights
        instances = options["num_distributed_processes"]
        flat = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights.values()]
        flat = torch.cat([gradient.flatten() for gradient in flat])
        if instances > 1:
            import popdist

            popdist._channel.add_up(flat)
        postponed = 1
        if options["accumulation_and_replication_reduction_type"] == _MEAN:
            count = options["gradient_accumulation"] * len(self._replicas) * instances
            flat /= count
            if options["meanAccumulationAndReplicationReductionStrategy"] == _POST:
                postponed = count
        pieces = flat.split([weight.numel() for weight in weights.values()])
        gradients = {name: piece.view_as(weights[name]) for name, piece in zip(weights, pieces)}
        # With no accumulator, PopART widens a half gradient only if the accumulator's type is half.
        if options["gradient_accumulation"] == 1 and not self._updater.described.get("accumType"):
            for name, gradient in gradients.items():
                gradient.copy_(gradient.to(self._host_weights[name].dtype))
        self._updater.apply(weights, gradients, self._state, postponed)
        for name, weight in weights.items():
            weight.grad = None
            weight.copy_(weight.to(self._host_weights[name].dtype))

    def _gather(self, slot, results):
        replicas, mode = len(self._replicas), self.options["output_mode"]
        turns = torch.stack(results).unflatten(0, (-1, replicas))
        if mode == _SUM:
            turns = turns.sum(0, keepdim=True)
        elif mode != _ALL:
            period = len(turns) if mode == _FINAL else self.options["output_return_period"]
            turns = turns[period - 1 :: period]
        shape, dtype = self.graph.types[slot]
        joined = turns.flatten(0, 2) if shape else turns.flatten().squeeze(0)
        return joined.to(_NARROWED.get(dtype, dtype))
