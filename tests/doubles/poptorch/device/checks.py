"""What PopTorch's and PopART's compilers refuse in a graph or its options."""

import math

import torch

from .errors import Error

_SERIAL = 1

#: The options that the double knows, and the Python types that the native parser takes for each.
_OPTIONS = {
    "accumulateOuterFragmentSettings.excludedVirtualGraphs": (list, tuple, set),
    "accumulateOuterFragmentSettings.schedule": int,
    "automaticLossScalingSettings.enabled": bool,
    "autoRecomputation": int,
    "cachePath": str,
    "disableGradAccumulationTensorStreams": bool,
    "enableEngineCaching": bool,
    "enableFloatingPointChecks": bool,
    "enableStableNorm": bool,
    "enableStochasticRounding": bool,
    "instrumentWithHardwareCycleCounter": bool,
    "outlineThreshold": float,
    "partialsTypeMatMuls": str,
    "rearrangeAnchorsOnHost": bool,
    "replicatedCollectivesSettings.mergeAllReduceCollectives": bool,
    "replicatedCollectivesSettings.prepareScheduleForMergingCollectives": bool,
    "subgraphCopyingStrategy": int,
    "use_model": bool,
    "convolutionOptions": dict,
    "engineOptions": dict,
    "meanAccumulationAndReplicationReductionStrategy": int,
}


def check_options(options):
    for name, value in options.items():
        # PopTorch's own options, which their setters have checked, have underscores.
        kind = _OPTIONS.get(name, object if "_" in name else ())
        if not isinstance(value, kind):
            raise Error(f"Unknown option, or a value of the wrong type: {name}={value!r}")


def check_training(graph, options, optimizer, trained):
    # PopTorch replaces the default, serial schedule when it clips.
    clips = optimizer.get("maxGradNorm", math.inf) != math.inf
    schedule = options.get("accumulateOuterFragmentSettings.schedule", 0 if clips else _SERIAL)
    merges = options.get("replicatedCollectivesSettings.prepareScheduleForMergingCollectives")
    if merges and schedule == _SERIAL:
        raise Error("Incompatible accumulateOuterFragmentSchedule: merging cannot be Serial")
    if optimizer.get("accumType") and options["gradient_accumulation"] > 1:
        for name in trained:
            if graph.types[graph.variables[name]][1] == torch.float32:
                raise Error(f"scaledAddTo: the float gradient of {name} meets a half accumulator")


def final_loss(graph):
    """Return the slot of the one loss that no other loss is computed from."""
    if not graph.losses:
        raise Error("Couldn't find a loss in graph")
    final = [
        loss
        for loss in graph.losses
        if not any(other != loss and graph.sources[other] >> loss & 1 for other in graph.losses)
    ]
    if len(final) > 1:
        raise Error("Multiple independent losses found: the graph must have one final loss")
    return final[0]


def check_buffers(graph, options):
    changed = {slot for node in graph.nodes for slot in node.changes}
    replicated = options["replication_factor"] > 1 and options["broadcast_buffers"]
    if replicated and changed.intersection(graph.variables.values()):
        raise Error("A buffer changes in place: with replicas, call broadcastBuffers(False)")


def check_pipeline(graph, options, trained):
    """`trained` names the weights that get a gradient, and is None for inference.

    Returns the variables that are used on another IPU than they live on.
    """
    ipus = [0, *(ipu for _, ipu in graph.blocks)]
    forward = 1 + sum(before != after for before, after in zip(ipus, ipus[1:]))
    if trained is not None and options["gradient_accumulation"] < 2 * forward - 1:
        raise Error(f"gradientAccumulation is less than the pipeline's stages ({2 * forward - 1})")
    if trained is None and options["device_iterations"] < forward:
        raise Error(f"deviceIterations is less than the pipeline's stages ({forward})")
    nodes = [node for node in graph.nodes if any(map(graph.varies, node.reads))]
    if len({node.ipu for node in nodes}) < 2:
        return set()
    names = {slot: name for name, slot in graph.variables.items()}
    learning = sum(1 << graph.variables[name] for name in trained or ())
    made, stages, homes, travelling = {}, {}, {}, set()
    for node in nodes:
        if stages.setdefault(node.stage, node.ipu) != node.ipu:
            raise Error(f"Pipeline stage {node.stage} is on more than one IPU")
        differentiated = any(graph.upstream[slot] & learning for slot in node.reads)
        for slot in node.reads:
            if made.get(slot, 0) > node.stage:
                raise Error(f"Stage {node.stage} follows stage {made[slot]}: stage ids must rise")
            if slot not in names:
                continue
            # A frozen tensor that meets a gradient is read through a Detach that PopTorch puts at
            # the start of the graph, and so on IPU 0.
            ipu = 0 if differentiated and not learning >> slot & 1 else node.ipu
            if homes.setdefault(slot, ipu) != ipu:
                raise Error(f"Cannot copy variable {names[slot]} between IPUs when pipelining")
            travelling |= {names[slot]} if ipu != node.ipu else set()
        made.update(dict.fromkeys(node.writes, node.stage))
    return travelling
