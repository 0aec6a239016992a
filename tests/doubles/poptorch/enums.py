"""PopTorch's enumerations, with its numbering."""

from enum import IntEnum


def _numbered(name, members):
    return IntEnum(name, members, start=0, module=__name__)


AutoStage = _numbered("AutoStage", "SameAsIpu AutoIncrement")
ConnectionType = _numbered("ConnectionType", "Always OnDemand Never")
DataLoaderMode = _numbered("DataLoaderMode", "Sync Async AsyncRebatched")
MeanReductionStrategy = _numbered("MeanReductionStrategy", "Running Post PostAndLoss")
OutputMode = _numbered("OutputMode", "Final EveryN All Sum Default")
ReductionType = _numbered("ReductionType", "Sum Mean NoReduction")
SharingStrategy = _numbered("SharingStrategy", "SharedMemory FileSystem Fork ForkServer")
