"""The loader's workers: they are replaced, and they never outlive or hold up their caller."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.processes import SEARCH_PATH, Job, living, wait_until

from ipumae.util.data.batches import loader, workers
from ipumae.util.errors import UserError

BATCHES = np.arange(96).reshape(12, 8).tolist()


class Numbers:
    layout = {"n": ((), "int32"), "pid": ((), "int64")}

    def __init__(self, once=None, action=None):
        self.once, self.action = once, action

    def fill(self, keys, batch):
        batch["n"][:], batch["pid"][:] = -1, os.getpid()
        if self.once and 40 in keys and not self.once.exists():
            self.once.touch()
            self.action()
        batch["n"][:] = keys


def loaded(collater=None, **options):
    options = {"workers": 2, "chunk": 2, **options}
    with loader.load(collater or Numbers(), BATCHES, 8, **options) as batches:
        pairs = [(batch["n"].tolist(), batch["pid"].tolist()) for batch in batches]
    pids = {pid for _, part in pairs for pid in part}
    assert [numbers for numbers, _ in pairs] == BATCHES
    assert not pids & living().keys()
    return len(pids)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    ("action", "said"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "was stopped"),
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: time.sleep(600), "sent nothing"),
    ],
)
def test_a_lost_worker_is_replaced(action, said, ahead, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(workers, "FORKS", True)
    monkeypatch.setattr(loader, "_STALL_S", 0.5 if "nothing" in said else 60)
    assert loaded(Numbers(tmp_path / "once", action), ahead=ahead) >= 3
    assert said in caplog.text


def _refuse():
    raise UserError("the planted cause")


def test_a_workers_own_message_is_passed_on(tmp_path):
    with pytest.raises(UserError, match=r"^the planted cause$"):
        loaded(Numbers(tmp_path / "once", _refuse))


@pytest.mark.slow
def test_workers_that_are_not_forked(monkeypatch):
    monkeypatch.setattr(workers, "FORKS", False)
    assert loaded(workers=1) == 1


def test_inside_a_daemonic_process():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(loaded).get(60) == 2


def _with_few_files():
    spare = 24 + len(os.listdir("/dev/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare, spare))
    return int(not 1 < loaded(workers=32) < 24)


@pytest.mark.slow
def test_fewer_workers_start_where_few_files_may_be_open():
    assert "`ulimit -n` allows" in Job(1, _with_few_files).succeed().text


def test_an_interrupt_as_a_worker_starts_leaves_none(monkeypatch):
    fork, pids = os.fork, []

    def interrupted():
        if pid := fork():
            pids.append(pid)
            signal.raise_signal(signal.SIGINT)
        return pid

    monkeypatch.setattr(os, "fork", interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            loaded()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert pids and not living().keys() & pids


SCRIPT = """
import multiprocessing, os, signal
from ipumae.util.data.batches.loader import load
from ipumae.util.tracking.progress import Progress

Progress(0, 1, 1, shown=False).close()

class Pids:
    layout = {"pid": ((), "int64")}
    def fill(self, keys, batch):
        batch["pid"][:] = os.getpid()

def batches():
    with load(Pids(), [[0, 0]] * 99, 2, workers=2, chunk=1) as loaded:
        yield from loaded

left_open = batches()
pids = next(left_open)["pid"].tolist()
os.kill(pids[0], signal.SIGSTOP)
print(multiprocessing.get_start_method(allow_none=True), *pids)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="its collater cannot be pickled")
def test_a_script_with_no_main_guard_that_leaves_a_loader_open():
    env = {**os.environ, "PYTHONPATH": SEARCH_PATH}
    said = subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, timeout=120, text=True)
    method, *pids = said.split()
    assert (method, len(pids)) == ("None", 2)
    wait_until(lambda: not living().keys() & map(int, pids), seconds=10)
