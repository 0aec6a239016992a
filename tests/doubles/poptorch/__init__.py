"""A strict stand-in for PopTorch 3.4 that computes on the CPU, for tests only.

It has the part of the interface that a trainer needs, refuses what PopTorch refuses, and keeps its
awkward habits. Any other name is missing. It cannot show whether an operator lowers, whether a
graph fits in memory, how fast it runs, or how half precision rounds and overflows.

`poptorch.device.compiled` lists what this process has compiled. `POPTORCH_DOUBLE_IPUS` is the
number of IPUs that the process can see (64 by default).
"""

from . import optim
from .device import Error, RecoverableError, UnrecoverableError, hardware_version
from .enums import (
    AutoStage,
    ConnectionType,
    DataLoaderMode,
    MeanReductionStrategy,
    OutputMode,
    ReductionType,
    SharingStrategy,
)
from .executor import PoplarExecutor, inferenceModel, trainingModel
from .loader import DataLoader
from .ops import (
    BeginBlock,
    custom_op,
    identity_loss,
    isRunningOnIpu,
    recomputationCheckpoint,
    removeBlocks,
)
from .options import Options, PipelinedExecution, ShardedExecution, TensorLocationSettings

__version__ = "3.4.0-double"
__all__ = [
    "AutoStage",
    "BeginBlock",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "MeanReductionStrategy",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "ShardedExecution",
    "SharingStrategy",
    "TensorLocationSettings",
    "UnrecoverableError",
    "custom_op",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "isRunningOnIpu",
    "optim",
    "recomputationCheckpoint",
    "removeBlocks",
    "trainingModel",
]


def ipuHardwareIsAvailable(num_ipus=1):
    """Whether such a device exists, which does not mean that it is free."""
    return hardware_version(num_ipus) != 0


def ipuHardwareVersion():
    assert hardware_version(), "No IPU hardware available"
    return hardware_version()
