"""Optimizers that only describe an update. The device does the arithmetic, and holds the state."""

import math
import numbers

import torch

from .device.updates import Kind

_ADAM_TYPES = ("accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type")
_ADAM = ("lr", "betas", "eps", "weight_decay")


class VariableAttributes:
    def __init__(self, variable, allowed):
        self._variable, self._allowed = set(variable), set(allowed)

    def isConstant(self, attr):
        return attr not in self._variable

    def markAsConstant(self, attr):
        assert attr in self._allowed, f"Unknown attribute {attr}"
        self._variable.discard(attr)

    def markAsVariable(self, attr):
        assert attr in self._allowed, f"Unknown attribute {attr}"
        self._variable.add(attr)


class Optimizer:
    """An attribute can change after compiling only if the constructor was given a value for it."""

    #: What a parameter group holds, in the order of the constructor's arguments.
    _per_group = ()
    #: What the optimizer holds as a whole, beside the loss scale and the accumulators' types.
    _whole = {}
    _types = _ADAM_TYPES

    def __init__(self, params, *args, **kwargs):
        whole = {"loss_scaling": 1.0, **dict.fromkeys(self._types, torch.float32), **self._whole}
        for name in kwargs:
            if name not in whole and name not in self._per_group:
                raise TypeError(f"__init__() got an unexpected keyword argument {name!r}")
        given = {**dict(zip(self._per_group, args)), **kwargs}
        given = {name: value for name, value in given.items() if value is not None}
        self._build(params, {name: given[name] for name in self._per_group if name in given})
        if "betas" in given:  # Newer torch would turn a list into the tuple that PopTorch needs.
            self.defaults["betas"] = given["betas"]
        for name, default in whole.items():
            setattr(self, name, given.get(name, default))
        for name in self._types:
            assert getattr(self, name) in (torch.float16, torch.float32), f"Bad {name}"
        self.variable_attrs = VariableAttributes(given, [*self.defaults, "loss_scaling"])
        self._saved = {"ipu_state": None, "ipu_param": None}
        self._executor = None
        self.ipu_state_is_dirty = self.host_state_is_dirty = False

    def _build(self, params, defaults):
        super().__init__(params, **defaults)

    def has_state(self):
        return None not in self._saved.values()

    def state_dict(self):
        if self._executor is not None:
            self._executor._read_optimizer()
        return {**self._saved, **torch.optim.Optimizer.state_dict(self)}

    def load_state_dict(self, state):
        torch.optim.Optimizer.load_state_dict(self, state)
        if any(key not in state for key in self._saved):
            raise RuntimeError("Only IPU optimizer states can be loaded onto the IPU")
        self._saved = {key: state[key] for key in self._saved}
        self.ipu_state_is_dirty, self.host_state_is_dirty = True, False

    def _describe(self):
        """Return what the compiler is told. Each number is paired with whether it is constant."""
        described = {"optimizer_type": self._kind()}
        described.update({_camel(n): getattr(self, n) == torch.float16 for n in self._types})
        for name in ("max_grad_norm", "use_tf_variant"):
            if name in self._whole:
                described[_camel(name)] = getattr(self, name)
        scale = self._pair("loss_scaling", self.loss_scaling)
        described["defaults"] = {**self._group(self.defaults), "lossScaling": scale}
        described["groups"] = [self._group(group) for group in self.param_groups]
        return described

    def _group(self, group):
        if group.get("amsgrad"):
            raise ValueError("Only non-amsgrad optimizers are supported")
        pairs = {}
        for name in self._per_group:
            value = group[name]
            if name == "betas":
                assert isinstance(value, tuple) and len(value) == 2, "Expected a pair for betas"
                pairs["beta1"], pairs["beta2"] = (self._pair(name, beta) for beta in value)
            elif name not in ("amsgrad", "centered"):
                pairs["learningRate" if name == "lr" else _camel(name)] = self._pair(name, value)
        return pairs

    def _pair(self, name, value):
        assert isinstance(value, numbers.Number), f"Expected a number for {name}, got {value!r}"
        return value, self.variable_attrs.isConstant(name)


def _camel(name):
    return name[0] + name.title().replace("_", "")[1:]


class SGD(Optimizer, torch.optim.SGD):
    _per_group = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
    _whole = {"max_grad_norm": math.inf, "use_combined_accum": False}
    _types = ("accum_type", "velocity_accum_type")

    def __init__(self, params, lr, *args, **kwargs):
        super().__init__(params, lr, *args, **kwargs)

    def _kind(self):
        if self.use_combined_accum:
            raise NotImplementedError("The double has only SGD's separate accumulator")
        return Kind.SGD2

    def _group(self, group):
        return {**super()._group(group), "velocityScaling": (1.0, True)}


class Adam(Optimizer, torch.optim.Adam):
    _per_group = (*_ADAM, "amsgrad")
    _whole = {"max_grad_norm": math.inf}

    def _kind(self):
        return Kind.ADAM


class AdamW(Optimizer, torch.optim.AdamW):
    _per_group = (*_ADAM, "amsgrad")
    _whole = {"max_grad_norm": math.inf, "bias_correction": True}

    def _kind(self):
        return Kind.ADAMW if self.bias_correction else Kind.ADAMW_NO_BIAS


class RMSprop(Optimizer, torch.optim.RMSprop):
    _per_group = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")
    _whole = {"use_tf_variant": False}

    def _kind(self):
        return Kind.RMSPROP_CENTERED if self.param_groups[0]["centered"] else Kind.RMSPROP


class LAMB(Optimizer, torch.optim.Optimizer):
    _per_group = (*_ADAM, "max_weight_norm")
    _whole = {"bias_correction": True}

    def _build(self, params, defaults):
        usual = dict(zip(self._per_group, (1e-3, (0.9, 0.999), 1e-8, 0.01, 65500.0)))
        torch.optim.Optimizer.__init__(self, params, {**usual, **defaults})

    def _kind(self):
        return Kind.LAMB if self.bias_correction else Kind.LAMB_NO_BIAS
