"""The host's half of a compiled model: what it copies to and from the device, and when."""

import copy
import inspect
import weakref

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from . import ops, optim
from .device import Error, Graph, Session
from .enums import ConnectionType, MeanReductionStrategy, OutputMode
from .options import Options

#: Each model that is wrapped for training, and a weak reference to its executor.
_trainers = weakref.WeakKeyDictionary()


def trainingModel(model, options=None, optimizer=None):
    if model in _trainers:
        raise RuntimeError("The model has already been wrapped for training: destroy() that first")
    return PoplarExecutor(model, options, optimizer or optim.SGD(model.parameters(), lr=0.01))


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options, None)


def _refuse(message):
    raise Error(message, python=True)


def _watch(tensor, executor):
    """Make any use of a host tensor, even reading its shape, fetch all the weights first."""
    plain = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor

    class Watched(plain):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if executor() is not None:
                executor().copyWeightsToHostIfNeeded()
            return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})

        def __deepcopy__(self, memo):
            data = self.detach().clone()
            return data if plain is torch.Tensor else plain(data, self.requires_grad)

    tensor.__class__ = Watched


def _signature(leaf):
    return (leaf.dtype, tuple(leaf.shape)) if isinstance(leaf, torch.Tensor) else leaf


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        options = options or Options()
        if not isinstance(options, Options):
            _refuse(f"Invalid type: options is a {type(options)}")
        options._freeze()
        self.model, self.options = model, options.clone()
        self._training = optimizer is not None
        if self.options.output_mode == OutputMode.Default:
            self.options.outputMode(OutputMode.Final if self._training else OutputMode.All)
        if not self._training and options.Training.gradient_accumulation != 1:
            _refuse("An inference model needs a gradientAccumulation of 1")
        self.options._freeze()
        self._root = copy.copy(model)
        self._session = self._optimizer = self._described = None
        self._weights_stale = self._description_stale = self._rng_stale = False
        self._version = 0
        self._rng = [options.random_seed] if hasattr(options, "random_seed") else None
        if self._training:
            self.setOptimizer(optimizer)
            _trainers[model] = weakref.ref(self)
            for tensor in self._tensors().values():
                _watch(tensor, _trainers[model])

    def __getattr__(self, name):
        return getattr(self.__dict__["model"], name)

    def _tensors(self):
        return dict([*self._root.named_parameters(), *self._root.named_buffers()])

    def _compiled(self):
        if self._session is None:
            _refuse("The model has not been compiled, or has been destroyed")
        return self._session

    def isCompiled(self):
        return self._session is not None

    def isAttachedToDevice(self):
        return self.isCompiled() and self._session.attached

    def _flatten(self, args, kwargs):
        bound = inspect.signature(self._root.forward).bind(*args, **kwargs)
        return tree_flatten((bound.args, bound.kwargs))

    def compile(self, *args, **kwargs):
        if self.isCompiled():
            return
        leaves, layout = self._flatten(args, kwargs)
        options = self.options
        parts = options.device_iterations * options.replication_factor
        parts *= options.Training.gradient_accumulation

        def first_part(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            rows = len(leaf) if leaf.ndim else 1
            assert rows % parts == 0, f"Invalid batch dimension: {parts} does not divide {rows}"
            return (leaf[: rows // parts] if leaf.ndim else leaf).detach().contiguous()

        example = tree_unflatten([first_part(leaf) for leaf in leaves], layout)
        ops._Mark.strategy = options._execution_strategy
        graph = Graph(self._root, *example)
        groups = self._optimizer.param_groups if self._training else []
        groups = [group["params"] for group in groups]
        self._session = Session(graph, options.toDict(), self._described, groups)
        self._expected = [_signature(leaf) for leaf in leaves], layout
        if options.connection_type != ConnectionType.Never:
            self._load()

    def __call__(self, *args, **kwargs):
        assert self.options.connection_type != ConnectionType.Never, "Cannot run an offline model"
        self.compile(*args, **kwargs)
        if not self.isAttachedToDevice():
            self.attachToDevice()
        # Only an inference model around the very same module follows a trainer's weights.
        trainer = _trainers.get(self.model, lambda: None)()
        if not self._training and trainer is not None:
            trainer.copyWeightsToHostIfNeeded()
            if self._version != trainer._version:
                self.copyWeightsToDevice()
                self._version = trainer._version
        leaves, layout = self._flatten(args, kwargs)
        given = [_signature(leaf) for leaf in leaves]
        if (given, layout) != self._expected:
            _refuse(f"Input mismatch: compiled for {self._expected[0]}, but got {given}")
        self._write_optimizer()
        outputs = self._session.run([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
        self._rng_stale = True
        if self._training:
            self._weights_stale = self._optimizer.host_state_is_dirty = True
        return self._session.graph.arrange(outputs)

    def attachToDevice(self):
        self._compiled()
        assert self.options.connection_type != ConnectionType.Never, "Cannot attach when offline"
        if self.isAttachedToDevice():
            _refuse("Device is already attached")
        self._load()

    def _load(self):
        self._session.load()
        self.copyWeightsToDevice()
        if self._training:
            self._send_description()
            self._optimizer.ipu_state_is_dirty = self._optimizer.has_state()
            self._optimizer.host_state_is_dirty = not self._optimizer.has_state()
            self._write_optimizer()
        if self._rng is not None:
            self._session.write_rng(self._rng)

    def detachFromDevice(self):
        if not self._compiled().attached:
            _refuse("Device is not attached")
        self._read_rng()
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer()
        self._session.detach()

    def destroy(self):
        if not self.isCompiled():
            return
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer()
        self._session.detach()
        self._session = None
        if self._training and _trainers.pop(self.model, None):
            for tensor in self._tensors().values():
                if type(tensor).__name__ == "Watched":
                    tensor.__class__ = type(tensor).__base__

    def copyWeightsToHostIfNeeded(self):
        stale = self._weights_stale
        if stale:
            self.copyWeightsToHost()
        return stale

    def copyWeightsToHost(self):
        self._weights_stale = False
        self._compiled().read_weights(self._tensors())
        self._version += 1

    def copyWeightsToDevice(self):
        self._weights_stale = False
        self._read_optimizer()
        self._compiled().write_weights(self._tensors())

    def load_state_dict(self, state_dict, strict=True):
        result = self.model.load_state_dict(state_dict, strict)
        if self.isAttachedToDevice():
            self.copyWeightsToDevice()
        return result

    def setOptimizer(self, optimizer):
        if not isinstance(optimizer, optim.Optimizer):
            raise NotImplementedError("The double takes only poptorch.optim's optimizers")
        if self.isCompiled() and optimizer is not self._optimizer:
            self._read_optimizer()
            self._optimizer._executor = None
            optimizer.ipu_state_is_dirty = True
        self._optimizer, optimizer._executor = optimizer, self
        if optimizer.accum_type == torch.float16 and not self.isCompiled():
            running = {"meanAccumulationAndReplicationReductionStrategy": MeanReductionStrategy(0)}
            self.options.Training._values.update(running)
        if self.options._Popart.options.get("automaticLossScalingSettings.enabled"):
            optimizer.variable_attrs.markAsVariable("loss_scaling")
        described = optimizer._describe()
        self._description_stale |= described != self._described
        self._described = described
        if self.isAttachedToDevice():
            self._send_description()
            self._write_optimizer()

    def _send_description(self):
        if self._description_stale:
            self._session.set_optimizer(self._described)
            self._description_stale = False

    def _read_optimizer(self):
        if self._training and self._optimizer.host_state_is_dirty:
            self._optimizer._saved = self._compiled().read_optimizer()
            self._optimizer.host_state_is_dirty = self._optimizer.ipu_state_is_dirty = False

    def _write_optimizer(self):
        if self._training and self._optimizer.ipu_state_is_dirty:
            if self._optimizer.has_state():
                self.copyWeightsToHostIfNeeded()
                self._session.write_optimizer(self._optimizer.state_dict())
            self._optimizer.ipu_state_is_dirty = False

    def _read_rng(self):
        session = self._compiled()
        if self._rng_stale:
            self._rng, self._rng_stale = session.read_rng(), False
        return self._rng

    def _write_rng(self, state):
        session = self._compiled()
        self._rng, self._rng_stale = state.copy(), False
        if session.attached:
            session.write_rng(self._rng)

    rng_state = property(_read_rng, _write_rng)
