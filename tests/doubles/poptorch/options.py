"""Options that check their types and freeze once they are used."""

import copy
import os

import torch

from .enums import AutoStage, ConnectionType, MeanReductionStrategy, OutputMode, ReductionType


class _Group:
    """Named values. Each keeps the type that it first had, and reads as an attribute."""

    def __init__(self, **values):
        self._values = values
        self._is_frozen = False

    def __getattr__(self, name):
        try:
            return self.__dict__["_values"][name]
        except KeyError:
            raise AttributeError(f"Invalid attribute {name}") from None

    def __setattr__(self, name, value):
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            assert name in self._values, f"Invalid option {name}"
            self._put(**{name: value})

    def _put(self, **values):
        if self._is_frozen:
            raise AttributeError("Can't modify frozen Options")
        for name, value in values.items():
            expected = type(self._values.get(name, value))
            assert isinstance(value, expected), f"Unexpected type {type(value)} for option {name}"
            self._values[name] = value
        return self


def _typed(value, kind):
    assert isinstance(value, kind), f"Expected {kind.__name__}, got {value!r}"
    return value


class _Raw(_Group):
    """PopART's own options, whose names are checked only on compiling."""

    @property
    def options(self):
        return self._values

    def set(self, key, value):
        return self._put(**{key: value})


class _Precision(_Group):
    def __init__(self, raw):
        super().__init__()
        self._raw = raw

    def enableStochasticRounding(self, enabled):
        self._raw.set("enableStochasticRounding", enabled)
        return self

    def enableFloatingPointExceptions(self, enabled):
        self._raw.set("enableFloatingPointChecks", _typed(enabled, bool))
        return self

    def setPartialsType(self, dtype):
        name = {torch.float16: "half", torch.float32: "float"}.get(dtype)
        if name is None:
            raise ValueError("setPartialsType takes torch.float or torch.half")
        self._raw.set("partialsTypeMatMuls", name).set("convolutionOptions", {"partialsType": name})
        return self


class _Training(_Group):
    def __init__(self, raw):
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )
        self._raw = raw

    def gradientAccumulation(self, gradient_accumulation):
        return self._put(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type):
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError("The reduction must be ReductionType.Mean or ReductionType.Sum")
        return self._put(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(self, mean_reduction_strategy):
        return self._put(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled):
        self._raw.set("automaticLossScalingSettings.enabled", enabled)
        return self


class _Distributed(_Group):
    def __init__(self):
        super().__init__(
            distributed_process_id=int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)),
            num_distributed_processes=int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)),
        )

    def configureProcessId(self, process_id, num_processes):
        return self._put(distributed_process_id=process_id, num_distributed_processes=num_processes)

    def disable(self):
        return self.configureProcessId(0, 1)

    processId = property(lambda self: self.distributed_process_id)
    numProcesses = property(lambda self: self.num_distributed_processes)


class TensorLocationSettings(_Group):
    def useOnChipStorage(self, use=True):
        return self._put(onChip=int(_typed(use, bool)))

    def useReplicatedTensorSharding(self, use=True):
        return self._put(useReplicatedTensorSharding=int(_typed(use, bool)))

    def minElementsForOffChip(self, min_elements):
        return self._put(minElementsForOffChip=_typed(min_elements, int))

    def minElementsForReplicatedTensorSharding(self, min_elements):
        return self._put(minElementsForReplicatedTensorSharding=_typed(min_elements, int))


class _Locations(_Group):
    def setOptimizerLocation(self, location):
        return self._put(location_optimizer=dict(_typed(location, TensorLocationSettings)._values))


class PipelinedExecution:
    _mode = 0

    def __init__(self, *args):
        if args and (len(args) > 1 or not isinstance(args[0], AutoStage)):
            raise NotImplementedError("The double takes an AutoStage, not a list of stages")
        self._increment = args == (AutoStage.AutoIncrement,)
        self._stages = {}

    def _stage(self, user_id, ipu):
        """Return a block's stage. A name that was seen before gets its old stage back."""
        if user_id not in self._stages:
            assert self._increment or ipu is not None, f"No IPU was specified for block {user_id}"
            self._stages[_typed(user_id, str)] = len(self._stages) + 1 if self._increment else ipu
        return self._stages[user_id]


class ShardedExecution(PipelinedExecution):
    _mode = 1


class Options(_Group):
    def __init__(self):
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            broadcast_buffers=True,
            auto_round_num_ipus=False,
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            connection_type=ConnectionType.Always.value,
            available_memory_proportion={},
        )
        self._popart = _Raw()
        self._precision = _Precision(self._popart)
        self._training = _Training(self._popart)
        self._distributed = _Distributed()
        self._locations = _Locations()
        self._execution_strategy = PipelinedExecution()
        if os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(os.environ["POPTORCH_CACHE_DIR"])

    Precision = property(lambda self: self._precision)
    Training = property(lambda self: self._training)
    Distributed = property(lambda self: self._distributed)
    TensorLocations = property(lambda self: self._locations)
    _Popart = property(lambda self: self._popart)

    def deviceIterations(self, device_iterations):
        return self._put(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor):
        return self._put(replication_factor=replication_factor)

    def broadcastBuffers(self, broadcast_buffers=True):
        return self._put(broadcast_buffers=broadcast_buffers)

    def autoRoundNumIPUs(self, auto_round_num_ipus=True):
        return self._put(auto_round_num_ipus=auto_round_num_ipus)

    def outputMode(self, output_mode, output_return_period=None):
        if _typed(output_mode, OutputMode) == OutputMode.EveryN:
            assert output_return_period, "EveryN needs an output_return_period"
        period = output_return_period or 1
        return self._put(output_mode=output_mode.value, output_return_period=period)

    def setExecutionStrategy(self, strategy):
        self._put()._execution_strategy = _typed(strategy, PipelinedExecution)
        return self

    def setAvailableMemoryProportion(self, available_memory_proportion):
        shares = available_memory_proportion
        assert all(key.startswith("IPU") for key in shares), f"Invalid key in {list(shares)}"
        return self._put(available_memory_proportion={int(k[3:]): v for k, v in shares.items()})

    def enableExecutableCaching(self, path):
        if path is not None:
            self._popart.set("cachePath", path)
        self._popart.set("enableEngineCaching", path is not None)
        return self

    def enableStableNorm(self, enabled):
        self._popart.set("enableStableNorm", enabled)
        return self

    def connectionType(self, connection_type):
        return self._put(connection_type=_typed(connection_type, ConnectionType).value)

    def useOfflineIpuTarget(self, ipu_version=2):
        return self.connectionType(ConnectionType.Never)._put(ipu_version=ipu_version)

    def useIpuModel(self, use_model):
        return self._put(use_model=use_model)

    def useIpuId(self, ipu_id):
        return self._put(ipu_id=_typed(ipu_id, int))

    def modelName(self, name):
        return self._put(model_name=name)

    def randomSeed(self, random_seed):
        torch.manual_seed(_typed(random_seed, int))
        return self._put(random_seed=random_seed)

    def showCompilationProgressBar(self, show=True):
        return self._put()

    def relaxOptimizerAttributesChecks(self, relax=True):
        return self._put()

    def clone(self):
        twin = copy.deepcopy(self)
        twin._freeze(False)
        return twin

    def toDict(self):
        assert self.output_mode != OutputMode.Default, "Pick an output mode first"
        merged = {"execution_mode": self._execution_strategy._mode}
        for group in self._groups():
            merged.update(group._values)
        return merged

    def _groups(self):
        return [self, *(value for value in vars(self).values() if isinstance(value, _Group))]

    def _freeze(self, frozen=True):
        for group in self._groups():
            group._is_frozen = frozen
