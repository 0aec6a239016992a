"""A stand-in for popdist, for tests only. `mpirun` and a few variables take the place of poprun.

    POPDIST_NUM_TOTAL_REPLICAS=2 POPDIST_NUM_IPUS_PER_REPLICA=4 mpirun -n 2 python ...

`POPDIST_NUM_LOCAL_REPLICAS` defaults to an even share. popdist's source is not public, so this
follows its user guide, and the way in which PopTorch and PopART call it.
"""

import os

from . import _channel


def _number(name, default):
    return int(os.environ.get(name, default))


def isPopdistEnvSet():
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def getNumTotalReplicas():
    return _number("POPDIST_NUM_TOTAL_REPLICAS", 1)


def getNumInstances():
    return _number("OMPI_COMM_WORLD_SIZE", 1) if isPopdistEnvSet() else 1


def getInstanceIndex():
    return _number("OMPI_COMM_WORLD_RANK", 0) if isPopdistEnvSet() else 0


def getLocalInstanceIndex():
    return _number("OMPI_COMM_WORLD_LOCAL_RANK", 0) if isPopdistEnvSet() else 0


def getNumLocalReplicas():
    return _number("POPDIST_NUM_LOCAL_REPLICAS", getNumTotalReplicas() // getNumInstances())


def getNumIpusPerReplica():
    return _number("POPDIST_NUM_IPUS_PER_REPLICA", 1)


def checkNumIpusPerReplica(expected):
    return not isPopdistEnvSet() or expected == getNumIpusPerReplica()


def init():
    if getNumLocalReplicas() * getNumInstances() != getNumTotalReplicas():
        raise RuntimeError("The replicas do not divide among the instances")
    _channel.connect(getInstanceIndex(), getNumInstances())
