"""PopTorch's options and optimizer, from a plan."""

from __future__ import annotations

from typing import Any

import torch

from ....util.errors import UserError
from ...planning.costs import distilled_values, rebuilt_values
from ...planning.plan import Plan
from ..optimizers import optimizer_options
from .sdk import popdist_module, poptorch_module

_USUAL_LOSS_SCALE, _LARGEST_LOSS_SCALE = 2**10, 2**18
_OVERLAP_MEMORY_OPTIMIZED = 3  # Of popart.AccumulateOuterFragmentSchedule.
#: They are part of the cache's key, so every way to start a run must have the same. The first
#: saves memory. The second lets devices wait for an instance that compiles or saves.
_ENGINE_OPTIONS = {"opt.enableMultiAccessCopies": "false", "target.hostSyncTimeout": "3000"}
_CLASSES = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD", "rmsprop": "RMSprop", "lamb": "LAMB"}


def training_options(plan: Plan, constants: str = "") -> Any:
    poptorch, s, batch = poptorch_module(), plan.settings, plan.batch
    options = _shared_options(plan, constants)
    options.deviceIterations(batch.iterations)
    options.Training.gradientAccumulation(batch.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(
        poptorch.MeanReductionStrategy.Running  # A sum of hundreds of fp16 values could overflow.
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
    # By default the IPUs update their weights one after another, and reduce each gradient on its
    # own. PopART refuses to merge collectives under that schedule. With clipping, PopTorch
    # chooses another itself.
    if plan.devices * batch.replicas > 1 and not s.clip_grad:
        options._Popart.set("accumulateOuterFragmentSettings.schedule", _OVERLAP_MEMORY_OPTIMIZED)
    if batch.replicas > 1:
        for name in ("prepareScheduleForMergingCollectives", "mergeAllReduceCollectives"):
            options._Popart.set(f"replicatedCollectivesSettings.{name}", True)
    return options


def evaluation_options(plan: Plan, iterations: int, constants: str) -> Any:
    options = _shared_options(plan, constants)
    options.deviceIterations(iterations)
    options.outputMode(poptorch_module().OutputMode.All)
    options.Precision.enableStochasticRounding(False)
    return options


def _shared_options(plan: Plan, constants: str) -> Any:
    poptorch, popdist, s = poptorch_module(), popdist_module(), plan.settings
    if popdist and not s.compile_only:  # These name a device, which an offline target refuses.
        options = popdist.poptorch.Options(ipus_per_replica=plan.devices)
    else:
        options = poptorch.Options()
        instance = popdist.getInstanceIndex() if popdist else 0
        options.Distributed.configureProcessId(instance, plan.batch.loaders)
        options.replicationFactor(plan.batch.local_replicas)
    with torch.random.fork_rng(devices=[]):  # This also seeds torch.
        options.randomSeed(s.seed)
    options.autoRoundNumIPUs(True)
    options._Popart.set("engineOptions", dict(_ENGINE_OPTIONS))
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


def loss_scale(plan: Plan) -> float:
    """The fp16 loss scale, or its starting value under automatic scaling."""
    s = plan.settings
    if s.precision != "fp16":
        return 1.0
    if s.loss_scale:
        return s.loss_scale
    if plan.request.task != "pretrain" or s.use_als:
        return float(_USUAL_LOSS_SCALE)
    # The loss is a mean, so its gradients shrink as the values grow in number. No one scale
    # suits both ViT-B, which would underflow, and a small model, which would overflow.
    values = (
        distilled_values(plan.spec, plan.teacher) if plan.teacher else rebuilt_values(plan.spec)
    )
    scale = 2 << values.bit_length()
    return float(min(max(scale, _USUAL_LOSS_SCALE), _LARGEST_LOSS_SCALE))


def make_optimizer(groups: list[dict[str, Any]], plan: Plan) -> Any:
    """Only what is passed to the constructor stays variable in the compiled graph.

    PopTorch would also update a trainable parameter that is in no group, so none is left out.
    """
    s = plan.settings
    options = optimizer_options(s)
    if s.clip_grad:
        options["max_grad_norm"] = s.clip_grad
    if s.precision == "fp16":
        options["loss_scaling"] = loss_scale(plan)
        # With no accumulator, only a half type makes PopART widen a gradient before unscaling it.
        is_wide = s.float32_accumulators and plan.batch.accumulation > 1
        options["accum_type"] = torch.float32 if is_wide else torch.float16
    if s.opt == "lamb":
        options.setdefault("eps", 1e-6)  # The default of the LAMB that the CPU uses.
        options["max_weight_norm"] = 65500.0
        for group in groups:
            if not group["matrices"]:
                group["max_weight_norm"] = 0.0  # No trust ratio for biases and norms.
    return getattr(poptorch_module().optim, _CLASSES[s.opt])(groups, **options)
