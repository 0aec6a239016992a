"""PopART's weight updates, from a description of the optimizer.

A description has `defaults` and `groups`, which map names to (value, whether it is a constant).
"""

import math
from enum import IntEnum

import torch

from .errors import Error

Kind = IntEnum(
    "Kind",
    "SGD1 SGD2 ADAM ADAMW ADAMW_NO_BIAS RMSPROP RMSPROP_CENTERED LAMB LAMB_NO_BIAS",
    start=0,
    module=__name__,
)
_RMSPROP = (Kind.RMSPROP, Kind.RMSPROP_CENTERED)
_LAMB = (Kind.LAMB, Kind.LAMB_NO_BIAS)


def check(described):
    for group in (described["defaults"], *described["groups"]):
        if group["learningRate"] == (0, True):
            raise Error("Constant, zero learning rate")
        for name, (value, _) in group.items():
            if value < 0:
                raise Error(f"Negative {name} ({value})")


def constants(described):
    """Return what is compiled in: all but the values of the variable attributes."""
    fixed = {key: value for key, value in described.items() if key not in ("defaults", "groups")}
    fixed["optimizer_type"] = int(fixed["optimizer_type"])
    fixed["groups"] = [
        sorted((name, float(value) if constant else None) for name, (value, constant) in g.items())
        for g in (described["defaults"], *described["groups"])
    ]
    return sorted(fixed.items())


class Updater:
    """`groups` gives each trained weight's group. One that is in none takes the defaults."""

    def __init__(self, described, groups):
        check(described)
        self.described, self.kind = described, Kind(described["optimizer_type"])
        self.loss_scale = described["defaults"]["lossScaling"][0]
        self.pairs = {
            name: described["defaults"] if index is None else described["groups"][index]
            for name, index in groups.items()
        }

    def _has_momentum(self, name):
        return self.pairs[name]["momentum"] != (0, True)

    def initial_state(self, shapes):
        def dtype(key):
            return torch.float16 if self.described.get(key) else torch.float32

        first, second = dtype("firstOrderMomentumAccumType"), dtype("secondOrderMomentumAccumType")
        state = {}
        for name in self.pairs:
            if self.kind == Kind.SGD2:
                kinds = {"Accl1": dtype("velocityAccumType")} if self._has_momentum(name) else {}
            elif self.kind in _RMSPROP:
                kinds = {"Accl1": first}
                if self.kind == Kind.RMSPROP_CENTERED:
                    kinds["Accl2"] = second
                if self._has_momentum(name):
                    kinds["Accl3"] = torch.float32
            else:
                kinds = {"Accl1": first, "Accl2": second}
                if self.kind != Kind.LAMB_NO_BIAS:
                    state[f"Step___{name}"] = torch.zeros(())
            for prefix, kind in kinds.items():
                state[f"{prefix}___{name}"] = torch.zeros(shapes[name], dtype=kind)
            if self.described.get("useTfVariant"):
                state[f"Accl1___{name}"].fill_(1)
        return state

    def scalars(self):
        """Return the variable attributes, which PopART keeps as a tensor for each weight."""
        return {
            f"{key}___specific___{name}": torch.tensor(float(value))
            for name, pairs in self.pairs.items()
            for key, (value, constant) in pairs.items()
            if not constant
        }

    def apply(self, weights, gradients, state, postponed):
        """Update in place. `postponed` is the divisor of a mean that PopART takes last of all."""
        values = {name: {k: v for k, (v, _) in self.pairs[name].items()} for name in gradients}

        def average(prefix, name, decay, new, share=None):
            old = state[f"{prefix}___{name}"]
            old.copy_(old.float() * decay + new * (1 - decay if share is None else share))
            return old.float()

        if self.kind == Kind.SGD2:
            self._sgd(weights, gradients, values, average, postponed)
            return
        if self.kind == Kind.ADAM or self.kind in _RMSPROP:
            gradients = {n: g + values[n]["weightDecay"] * weights[n] for n, g in gradients.items()}
        for name, gradient in self._clipped(gradients).items():
            if self.kind in _RMSPROP:
                step = self._rmsprop(name, gradient, values[name], average)
            else:
                step = self._adam(name, weights[name], gradient, values[name], average, state)
            weights[name].sub_(step)

    def _clipped(self, tensors):
        limit = self.described.get("maxGradNorm", math.inf)
        if limit == math.inf:
            return tensors
        norm = sum(tensor.square().sum() for tensor in tensors.values()).sqrt()
        return {name: tensor * limit / norm.clamp(min=limit) for name, tensor in tensors.items()}

    def _sgd(self, weights, gradients, values, average, postponed):
        # PopART clips what enters the last operator, before the loss scale is taken out. With
        # momentum that is the velocity, not the gradient.
        scale, directions = self.loss_scale, {}
        for name, gradient in gradients.items():
            value = values[name]
            if not self._has_momentum(name):
                directions[name] = gradient * scale * postponed
                continue
            gradient = (gradient + value["weightDecay"] * weights[name]) * scale
            velocity = average("Accl1", name, value["momentum"], gradient, 1 - value["dampening"])
            ahead = value["nesterov"] and value["momentum"] > 0
            directions[name] = gradient + value["momentum"] * velocity if ahead else velocity
        for name, direction in self._clipped(directions).items():
            value = values[name]
            rate = value["learningRate"]
            if not self._has_momentum(name):
                rate *= 1 - value["dampening"]
                weights[name].mul_(1 - rate * value["weightDecay"])
                rate /= postponed
            weights[name].sub_(rate / scale * direction)

    def _adam(self, name, weight, gradient, value, average, state):
        first = average("Accl1", name, value["beta1"], gradient)
        second = average("Accl2", name, value["beta2"], gradient.square())
        # PopTorch never passes on AdamW's bias_correction=False.
        if self.kind != Kind.LAMB_NO_BIAS:
            count = state[f"Step___{name}"].add_(1).item()
            first = first / (1 - value["beta1"] ** count)
            second = second / (1 - value["beta2"] ** count)
        step = first / (second.sqrt() + value["eps"])
        if self.kind != Kind.ADAM:
            step += value["weightDecay"] * weight
        if self.kind in _LAMB and value["maxWeightNorm"] and weight.any() and step.any():
            step *= weight.norm().clamp(max=value["maxWeightNorm"]) / step.norm()
        return value["learningRate"] * step

    def _rmsprop(self, name, gradient, value, average):
        square = average("Accl1", name, value["alpha"], gradient.square())
        if self.kind == Kind.RMSPROP_CENTERED:
            square = square - average("Accl2", name, value["alpha"], gradient).square()
        tensorflow, rate = self.described["useTfVariant"], value["learningRate"]
        root = (square + value["eps"]).sqrt() if tensorflow else square.sqrt() + value["eps"]
        if not self._has_momentum(name):
            return rate * gradient / root
        if tensorflow:
            return average("Accl3", name, value["momentum"], gradient / root, rate)
        return rate * average("Accl3", name, value["momentum"], gradient / root, 1)
