"""Real processes for tests, forked from a server that has already imported torch."""

import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from ipumae.__main__ import main
from ipumae.util.process.ranks import leave
from support import ROOT

PATIENCE_S = 180
SEARCH_PATH = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
_PRELOADED = (
    "pytest",
    "torch._dynamo",
    "timm.optim",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "sklearn.linear_model",
    "sklearn.neighbors",
    "imagecodecs",
    "ipumae.core.backends.native.backend",
    "ipumae.core.fit.job",
    "ipumae.core.training.job",
    "ipumae.util.report",
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def commands(*argvs):
    """Run these in turn, up to the first that fails."""
    return next((code for code in map(main, argvs) if code), 0)


def with_fault(fault, *argvs):
    """`fault` is a function of faults.py and its arguments."""
    fault[0](setattr, *fault[1:])
    return commands(*argvs)


def _variables(launcher, rank, size, port):
    if size == 1:
        return {}
    if launcher == "srun":
        job = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": size}
        return {**job, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank}
    return {**place, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def _enter(variables, transcript, function, arguments):
    gc.freeze()  # A collection would copy every page that is shared with the server.
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A real PopTorch may have started the server.
    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method("fork", force=True)
    for stream in (1, 2):
        os.dup2(os.open(transcript, os.O_WRONLY | os.O_APPEND), stream)
    code = function(*arguments)
    leave()  # A forked process runs no exit hooks.
    sys.exit(code)


class Job:
    """`size` ranks that each call `function`, and each lead a process group."""

    def __init__(self, size, function, *arguments, launcher="torchrun"):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([*_PRELOADED, "support.processes"])
        with mock.patch.dict(os.environ, PYTHONPATH=SEARCH_PATH):
            multiprocessing.forkserver.ensure_running()
        self.transcript = tempfile.NamedTemporaryFile()  # noqa: SIM115
        port, name = free_port(), self.transcript.name
        self.ranks = [
            context.Process(
                target=_enter,
                args=(_variables(launcher, rank, size, port), name, function, arguments),
            )
            for rank in range(size)
        ]
        for process in self.ranks:
            process.start()

    @property
    def text(self):
        return Path(self.transcript.name).read_text()

    def codes(self):
        """Wait for the end, and check that no process is left behind."""
        deadline = time.monotonic() + PATIENCE_S
        try:
            for process in self.ranks:
                process.join(max(0, deadline - time.monotonic()))
                assert process.exitcode is not None, f"the job hangs:\n{self.text}"
            wait_until(lambda: not self.survivors(), seconds=10)
        finally:
            for pid in self.survivors():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        return [process.exitcode for process in self.ranks]

    def succeed(self):
        assert not any(self.codes()), self.text
        return self

    def survivors(self):
        leaders = {process.pid for process in self.ranks}
        return [pid for pid, (_, group) in living().items() if group in leaders]


def living():
    """Each running process's parent and group, where there is a /proc to tell."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent, group = (path / "stat").read_text().rpartition(")")[2].split()[:3]
            if state != "Z":
                found[int(path.name)] = (int(parent), int(group))
    return found


def wait_until(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
