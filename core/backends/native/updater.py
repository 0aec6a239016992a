"""A torch optimizer, with its state by parameter name so that any split of them can load it."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, Collection, Mapping

import torch
from torch import Tensor

from ..optimizers import OptimizerSpec, native_optimizer
from ..protocol import TrainerState
from .mesh import Mesh
from .processor import processor
from .runtime import Runtime
from .sharding import on_host, own_part, placed_like
from .transfers import sent_to_host
from .widening import WidenedProducts

_PREFIX = "optimizer/"


class Updater:
    """One of an objective's optimizers, over those of its parameters that this rank holds."""

    def __init__(
        self,
        spec: OptimizerSpec,
        held: Mapping[str, Tensor],
        runtime: Runtime,
        mesh: Mesh,
        compiled: bool = False,
    ) -> None:
        self.spec, self.held, s = spec, held, spec.settings

        def make(groups: Any, **_: Any) -> Any:
            return native_optimizer(groups, s, runtime.has_fused_adam)

        if s.rts and mesh.replicas > 1:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            # It deals the groups out in turn, so the small tensors come last to even the shares.
            groups = sorted(spec.groups(held), key=lambda group: not group["matrices"])
            maker: Any = make
            # A bucket packs parameters without padding, and compiled kernels take them as aligned.
            self.optimizer: Any = ZeroRedundancyOptimizer(
                groups, maker, mesh.data_parallel, parameters_as_bucket_view=not compiled
            )
            self.own = self.optimizer.optim
        else:
            self.optimizer = self.own = make(spec.groups(held))
        #: Muon orthogonalises in bfloat16, whatever the run's precision.
        self.widens = "muon" in s.opt and not runtime.is_cuda and not processor().has_bf16
        #: If the last update is still to be judged: whether it was finite, and its undoing.
        self.pending: tuple[Callable[[], Tensor], Callable[[], None]] | None = None

    def step(
        self, rate: float, step: int, divisor: Tensor | None, finite: Tensor, may_wait: bool
    ) -> None:
        """Unless the host `may_wait` to read `finite`, a bad update is made and then undone."""
        self._settle()
        self.spec.set_rate(self.optimizer.param_groups, rate, step)
        if self.own.defaults.get("fused"):  # The kernel unscales and skips, with no sync.
            self.own.grad_scale, self.own.found_inf = divisor, 1 - finite.float()
            self.optimizer.step()
            return
        if divisor is not None:
            for parameter in _parameters(self.own):
                own_part(parameter.grad).div_(divisor)
        with WidenedProducts() if self.widens else contextlib.nullcontext():
            if not may_wait:
                self._step_and_keep_if(finite)
            elif finite:
                self.optimizer.step()

    def _step_and_keep_if(self, finite: Tensor) -> None:
        """The next passes need the right weights, so the device chooses those.

        The optimizer's state, part of which is on the host, can wait until the next update.
        """
        self.pending = sent_to_host(finite), _snapshot({self.optimizer, self.own})
        weights = [own_part(parameter) for parameter in _parameters(self.optimizer)]
        before = torch._foreach_mul(weights, 1)
        self.optimizer.step()
        for weight, old in zip(weights, before):
            torch.where(finite, weight, old, out=weight)

    def _settle(self) -> None:
        if self.pending:
            (was_finite, undo), self.pending = self.pending, None
            if not was_finite():
                undo()

    def state(self) -> TrainerState:
        self._settle()
        return named_state(self.own, self.held)

    def load(self, tensors: Mapping[str, Tensor], others: Mapping[str, Any]) -> None:
        self.pending = None
        load_named_state(self.own, self.held, tensors, others)


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _snapshot(optimizers: Collection[Any]) -> Callable[[], None]:
    """Returns what puts their state, and their groups' counters, back as they are now."""

    def copied(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: x if isinstance(key, str) and key == "params" else copied(x)
                for key, x in value.items()
            }
        return value.clone() if isinstance(value, Tensor) else copy.copy(value)

    kept = [(x, copied(x)) for each in optimizers for x in (each.state, *each.param_groups)]

    def undo() -> None:
        for live, old in kept:
            live.clear()
            live.update(old)

    return undo


def named_state(optimizer: Any, parameters: Mapping[str, Tensor]) -> TrainerState:
    names = {id(parameter): name for name, parameter in parameters.items()}
    values = {}
    for owner, state in optimizer.state.items():
        if id(owner) in names:
            values.update({f"{names[id(owner)]}/{key}": value for key, value in state.items()})
        else:  # A few optimizers keep a counter here.
            values[f"*/{owner}"] = state
    for group in optimizer.param_groups:
        if "step" in group:
            values[f"{group['label']}/step"] = group["step"]
    tensors = {
        _PREFIX + key: on_host(value) for key, value in values.items() if isinstance(value, Tensor)
    }
    return TrainerState(tensors, {k: v for k, v in values.items() if not isinstance(v, Tensor)})


def load_named_state(
    optimizer: Any,
    parameters: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    others: Mapping[str, Any],
) -> None:
    values = {k[len(_PREFIX) :]: v.clone() for k, v in tensors.items() if k.startswith(_PREFIX)}
    by_owner: dict[str, dict[str, Any]] = {}
    for key, value in {**values, **others}.items():
        owner, _, entry = key.partition("/")
        by_owner.setdefault(owner, {})[entry] = value

    names = {id(parameter): name for name, parameter in parameters.items()}
    whole = optimizer.state_dict()
    whole["state"] = dict(by_owner.get("*", {}))
    for group, packed in zip(optimizer.param_groups, whole["param_groups"]):
        packed.update(by_owner.get(group["label"], {}))
        for parameter, index in zip(group["params"], packed["params"]):
            if names[id(parameter)] in by_owner:
                whole["state"][index] = {
                    key: placed_like(value, parameter) if isinstance(value, Tensor) else value
                    for key, value in by_owner[names[id(parameter)]].items()
                }
    optimizer.load_state_dict(whole)
    if optimizer.defaults.get("fused"):  # torch 2.0 leaves these counters on the CPU.
        for parameter, state in optimizer.state.items():
            state["step"] = state["step"].to(parameter.device, torch.float32)
