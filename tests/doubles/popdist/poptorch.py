"""PopTorch's options, with the replicas and the instances fixed by the launcher."""

import poptorch

import popdist


def _blocked(name):
    def refuse(self, *args, **kwargs):
        raise RuntimeError(f"Cannot call `{name}` with popdist.poptorch.Options")

    return refuse


class _Distributed(type(poptorch.Options().Distributed)):
    disable = _blocked("Distributed.disable")
    setEnvVarNames = _blocked("Distributed.setEnvVarNames")
    configureProcessId = _blocked("Distributed.configureProcessId")


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica=None):
        super().__init__()
        if ipus_per_replica is not None and not popdist.checkNumIpusPerReplica(ipus_per_replica):
            raise RuntimeError(
                f"The program has {ipus_per_replica} IPUs per replica, "
                f"and poprun was given {popdist.getNumIpusPerReplica()}"
            )
        super().useIpuId(0)  # poprun gives each instance its device.
        super().replicationFactor(popdist.getNumLocalReplicas())
        self.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())
        self.Distributed.__class__ = _Distributed

    replicationFactor = _blocked("replicationFactor")
    useIpuId = _blocked("useIpuId")
