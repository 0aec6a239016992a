"""PopTorch's options and optimizer, from a plan."""

from __future__ import annotations

from typing import Any

import torch

from ....util.config.settings import Settings
from ....util.errors import UserError
from ...planning.plan import Plan
from ..optimizers import optimizer_options
from .sdk import popdist_module, poptorch_module

DEFAULT_LOSS_SCALE = 1024.0
_CLASSES = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD", "rmsprop": "RMSprop", "lamb": "LAMB"}


def training_options(plan: Plan, constants: str = "") -> Any:
    poptorch, s, batch = poptorch_module(), plan.settings, plan.batch
    options = _shared_options(plan, constants)
    options.deviceIterations(batch.iterations)
    options.Training.gradientAccumulation(batch.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(
        poptorch.MeanReductionStrategy.Running  # A sum of hundreds of halves could overflow.
    )
    # The default returns only the last micro-batch. A sum is enough for one update a call.
    options.outputMode(
        poptorch.OutputMode.Sum if batch.iterations == 1 else poptorch.OutputMode.All
    )
    if s.precision == "fp16":
        options.Precision.enableStochasticRounding(s.stochastic_rounding)
        options.Precision.setPartialsType(torch.half if s.half_partials else torch.float)
        if s.use_als:
            options.Training.setAutomaticLossScaling(True)
    if s.rts or s.offload_optimizer:
        location = poptorch.TensorLocationSettings().useOnChipStorage(not s.offload_optimizer)
        location.useReplicatedTensorSharding(s.rts and batch.local_replicas > 1)
        options.TensorLocations.setOptimizerLocation(location)
    return options


def evaluation_options(plan: Plan, iterations: int, constants: str) -> Any:
    options = _shared_options(plan, constants)
    options.deviceIterations(iterations)
    options.outputMode(poptorch_module().OutputMode.All)
    options.Precision.enableStochasticRounding(False)
    return options


def _shared_options(plan: Plan, constants: str) -> Any:
    poptorch, popdist, s = poptorch_module(), popdist_module(), plan.settings
    if popdist:
        options = popdist.poptorch.Options(ipus_per_replica=plan.devices)
    else:
        options = poptorch.Options()
        options.Distributed.disable()
        options.replicationFactor(plan.batch.replicas)
    with torch.random.fork_rng(devices=[]):  # This also seeds torch.
        options.randomSeed(s.seed)
    options.autoRoundNumIPUs(True)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    shares = s.memory_proportion
    options.setAvailableMemoryProportion(
        {f"IPU{ipu}": shares[ipu % len(shares)] for ipu in range(plan.devices)}
    )
    if s.ipu_model:
        options.useIpuModel(True)
    else:
        try:
            (plan.cache_dir / constants).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot make the cache {plan.cache_dir}: {error.strerror}. Choose a --cache_dir."
            ) from error
        options.enableExecutableCaching(str(plan.cache_dir / constants))
        if s.compile_only:
            options.useOfflineIpuTarget()
    return options


def loss_scale(s: Settings) -> float:
    """With automatic scaling, its starting value."""
    return (s.loss_scale or DEFAULT_LOSS_SCALE) if s.precision == "fp16" else 1.0


def make_optimizer(groups: list[dict[str, Any]], s: Settings) -> Any:
    """Only what is passed to the constructor stays variable in the compiled graph.

    PopTorch would also update a trainable parameter that is in no group, so none is left out.
    """
    options = optimizer_options(s)
    if s.clip_grad:
        options["max_grad_norm"] = s.clip_grad
    if s.precision == "fp16":
        options["loss_scaling"] = loss_scale(s)
        options["accum_type"] = torch.float16
    if s.opt == "lamb":
        options.setdefault("eps", 1e-6)  # The default of the LAMB that the CPU uses.
        options["max_weight_norm"] = 65500.0
        for group in groups:
            if not group["matrices"]:
                group["max_weight_norm"] = 0.0  # No trust ratio for biases and norms.
    return getattr(poptorch_module().optim, _CLASSES[s.opt])(groups, **options)
