"""The machine that a graph is compiled for, and the pool of IPUs."""

import gc
import os
import time
import weakref

from .errors import Error

_NEVER = 2
_holders = weakref.WeakSet()


def _simulated():
    return any(os.environ.get(f"POPTORCH_{kind}IPU_MODEL", "0") != "0" for kind in ("", "SMALL_"))


def _installed():
    return int(os.environ.get("POPTORCH_DOUBLE_IPUS", 64))


def _rounded(ipus):
    return 1 << (ipus - 1).bit_length()


def hardware_version(ipus=1):
    return 2 if not _simulated() and ipus == _rounded(ipus) and ipus <= _installed() else 0


class Target:
    def __init__(self, options, ipus_per_replica):
        self.ipus = ipus_per_replica * options["replication_factor"]
        self.offline = options["connection_type"] == _NEVER
        self.simulated = options.get("use_model", _simulated())
        self._lost = False
        self.version = options.get("ipu_version", 2)
        if self.ipus > 64:
            raise Error(f"Too many IPUs requested ({self.ipus}) for one process")
        if self.simulated and self.offline:
            raise Error("An offline target is not supported for the IPU model")
        if self.simulated and options["replication_factor"] > 1:
            raise Error("Replicated graphs are not supported on the IPU model")
        if self.offline and "ipu_id" in options:
            raise Error("An offline target cannot have a device id")
        if self.offline or self.simulated:
            return
        if self.ipus != _rounded(self.ipus) and not options["auto_round_num_ipus"]:
            raise Error(f"{self.ipus} IPUs: PopTorch must reserve a power of 2")
        self.ipus = _rounded(self.ipus)
        if "POPDIST_NUM_TOTAL_REPLICAS" in os.environ:
            given = int(os.environ.get("POPDIST_NUM_IPUS_PER_REPLICA", 1))
            if ipus_per_replica > given:
                raise Error(f"Expected at least {ipus_per_replica} IPUs a replica, got {given}")
        elif options["num_distributed_processes"] > 1:
            raise Error("The options name several processes, and poprun has not joined the devices")

    def acquire(self):
        if self.offline or self.simulated or self in _holders:
            return
        assert not self._lost, "After a failed attach, PopTorch follows a null pointer"
        if self._free() < self.ipus:
            gc.collect()  # So that a failure does not depend on when the collector last ran.
        waits = os.environ.get("POPTORCH_WAIT_FOR_IPU", "0") != "0"
        while waits and self._free() < self.ipus <= _installed():
            time.sleep(0.01)
        if self._free() < self.ipus:
            self._lost = True
            # The product can tell the causes apart only by these words, so they are PopTorch's.
            message = f"Failed to acquire {self.ipus} IPU(s)"
            if not _installed():
                message += "\nNo IPU detected in the system."
            elif _installed() < self.ipus:
                message += f"\nNo device found on the system with {self.ipus} IPUs"
            raise Error(message)
        _holders.add(self)

    def release(self):
        _holders.discard(self)

    @staticmethod
    def _free():
        return _installed() - sum(holder.ipus for holder in _holders)
